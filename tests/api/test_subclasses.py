"""Tensors whose storage is not simply their values: causal bias objects, DTensors and unknown subclasses."""

from typing import ClassVar

import pytest
import torch
from support import ROOT, python, randn
from torch.nn import functional
from torch.nn.attention.bias import CausalBias, CausalVariant, causal_lower_right, causal_upper_left
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from flashtune import explain, flash_attn_func, flash_attn_with_kvcache
from flashtune import scaled_dot_product_attention as sdpa


@pytest.mark.parametrize(("bias", "wanted"), [(causal_lower_right, [1.5, 2]), (causal_upper_left, [0, 0.5])])
def test_a_causal_bias_needs_no_mask(device, bias, wanted):
    q, k = torch.zeros(2, 2, 2, 8, device=device).half(), randn(device, 2, 2, 5, 8, dtype=torch.float16)
    v = torch.arange(5, device=device).half()[:, None].expand_as(k).contiguous()
    assert sdpa(q, k, v, bias(2, 5))[1, 1, :, 0].tolist() == wanted
    assert sdpa(q[0, 0], k[0, 0], v[0, 0], bias(2, 5))[:, 0].tolist() == wanted
    assert flash_attn_func(*(t.transpose(1, 2) for t in (q, k, v)), attn_mask=bias(2, 5))[1, :, 1, 0].tolist() == wanted
    assert "mask" not in "".join(one.problem for one in explain(sdpa, q, k, v, bias(2, 5)).passes.values())


@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")])
def test_a_causal_bias_has_the_gradients_of_its_mask(bias, wrap):
    leaves, mask = [randn("cpu", 2, 2, n, 8, dtype=torch.float64, grad=True) for n in (3, 7, 7)], bias(3, 7)
    outs = wrap(sdpa)(*leaves, mask), sdpa(*leaves, mask._materialize())
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in outs))
    with pytest.raises(ValueError, match="causal bias for"):
        sdpa(*leaves, bias(3, 6))
    with pytest.raises(TypeError, match="converted or copied from a causal bias"):
        sdpa(*leaves, mask.double())


class Logged(torch.Tensor):
    """It only looks on, as MONAI's MetaTensor does."""

    seen: ClassVar = []

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.seen.append(str(function))
        return super().__torch_function__(function, types, args, kwargs)


class Forgetful(torch.Tensor):
    """Its results are plain tensors, as those of torchvision's classes are."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


class Boxed(torch.Tensor):
    """Its storage is NaN, and its values lie elsewhere."""

    @staticmethod
    def __new__(cls, values):
        boxed = torch.full_like(values, torch.nan).as_subclass(cls)
        boxed.content = values
        return boxed

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return function(*(a.content if isinstance(a, cls) else a for a in args), **kwargs or {})


class Lazy(torch.Tensor):
    """Like a causal bias, it has a meaning for PyTorch's attention alone."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is functional.scaled_dot_product_attention:
            return function(*args[:3], is_causal=True)
        return super().__torch_function__(function, types, args, kwargs)


class Tabled(torch.Tensor):
    handlers: ClassVar = {functional.scaled_dot_product_attention: lambda q, *_: q}

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function in cls.handlers:
            return cls.handlers[function](*args)
        return super().__torch_function__(function, types, args, kwargs)


class SlidingBias(CausalBias):
    pass


class Renamed(torch.Tensor):
    pass


@pytest.mark.parametrize("wrap", [lambda t: t.as_subclass(Logged), lambda t: t.as_subclass(Forgetful), Boxed])
@pytest.mark.parametrize("function", [sdpa, lambda *t: flash_attn_func(*t[:3], attn_mask=t[3])])
def test_a_subclass_is_handed_the_call(wrap, function):
    leaves = [randn("cpu", 1, 8, 8, 8, dtype=torch.float64, grad=True) for _ in range(4)]
    for position, leaf in enumerate(leaves):
        outs = function(*leaves[:position], wrap(leaf), *leaves[position + 1 :]), function(*leaves)
        assert type(outs[0]) is type(wrap(leaf) + 1)
        assert_close(*outs)
        assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in outs))


def test_a_subclass_runs_on_the_kernels_and_may_be_a_cache(device):
    q, caches = randn(device, 1, 1, 2, 64), randn(device, 2, 1, 32, 2, 64)
    copies = caches.clone()
    Logged.seen.clear()
    out = flash_attn_with_kvcache(q, *caches.as_subclass(Logged), q, q, cache_seqlens=9)
    assert "flashtune.attention.default" in Logged.seen
    assert_close(out, flash_attn_with_kvcache(q, *copies, q, q, cache_seqlens=9))
    assert torch.equal(caches, copies)


@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize("cls", [Lazy, Tabled, SlidingBias])
def test_a_subclass_that_singles_out_pytorchs_attention_is_refused(cls, position):
    tensors = [randn("cpu", 1, 2, 8, 8, dtype=torch.float64) for _ in range(4)]
    tensors[position] = cls(CausalVariant.UPPER_LEFT, 8, 8) if cls is SlidingBias else tensors[0].as_subclass(cls)
    with pytest.raises(TypeError, match=["query", "key", "value", "attn_mask"][position] + f" is a {cls.__name__}"):
        sdpa(*tensors)


def test_a_subclass_that_knows_its_own_values_runs():
    a, b = (randn("cpu", 1, 2, 8, 8, dtype=torch.float64) for _ in range(2))
    assert_close(sdpa(a.as_subclass(Renamed), a, b).as_subclass(torch.Tensor), sdpa(a, a, b))
    assert_close(sdpa(TwoTensor(a, b), a, b).b, sdpa(b, a, b))


def test_a_lazily_negated_tensor_is_negated(device):
    q = randn(device, 1, 8, 2, 64)
    assert_close(flash_attn_func(q, q, torch._neg_view(q)), flash_attn_func(q, q, -q))


def test_dtensors_and_context_parallel_on_two_ranks(tmp_path):
    done = python(ROOT / "tests/support/two_ranks.py", tmp_path / "rendezvous", timeout=300)
    assert done.returncode == 0 and done.stdout.count("passed") == 2, done.stderr
