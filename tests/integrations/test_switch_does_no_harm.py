"""A program sees the same strides, saved tensors, random numbers and errors with the switch as without it."""

import itertools
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, python, recorded
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import flashtune
from flashtune.core.counts import counts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

ON_A_GPU = torch.cuda.is_available()
LENGTH, DIM = (192, 64) if ON_A_GPU else (12, 16)  # on a GPU, large enough for the fast kernels
FUSED = [SDPBackend.FLASH_ATTENTION, *[SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION] * ON_A_GPU]
close = partial(assert_close, atol=2e-2 if ON_A_GPU else 1e-4, rtol=2e-2 if ON_A_GPU else 1e-4)


def sdpa(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


def draw(like, count=3, shape=(2, 2, LENGTH, DIM)):
    return [torch.randn(shape, **like, requires_grad=True) for _ in range(count)]


def without_the_switch(function):
    flashtune.disable()
    try:
        return function()
    finally:
        flashtune.enable()


def fast_passes(ran):
    assert not ON_A_GPU or not any(bound.kernel.startswith("portable") for bound in ran)
    return [bound.call.problem.pass_ for bound in ran]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_dropout_mask_again(switched, own_kernels, reentrant, deterministic):
    """The loss is linear in v, so it equals ⟨dv, v⟩ only if both runs dropped the same probabilities."""
    q, k, v = draw(switched)
    mask, weights = torch.rand(LENGTH, LENGTH, device=q.device) < 0.8, torch.randn_like(v)
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    try:
        with recorded() as ran:
            out = checkpoint(lambda *qkv: sdpa(*qkv, mask, 0.4), q, k, v, use_reentrant=reentrant)
            out.backward(weights)
    finally:
        torch.use_deterministic_algorithms(False)
    per_column = [(a.double() * b.double()).sum(2) for a, b in ((v.grad, v), (out, weights))]
    close(*per_column)
    assert fast_passes(ran) == ["forward", "forward", "backward"] * (ON_A_GPU and not deterministic)


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_selective_checkpointing_saves_what_its_policy_lists(switched, own_kernels, saves, compiled):
    stems = "flash_attention", "efficient_attention", "cudnn_attention", "flash_attention_for_cpu"
    listed = [getattr(torch.ops.aten, f"_scaled_dot_product_{stem}").default for stem in stems * saves]
    contexts = partial(create_selective_checkpoint_contexts, listed)

    def layer(*qkv):
        return checkpoint(lambda *t: sdpa(*t, is_causal=True).sin(), *qkv, use_reentrant=False, context_fn=contexts)

    def gradients(function):
        return torch.autograd.grad(function(*qkv).sum(), qkv)

    qkv = draw(switched)
    with recorded() as ran:
        found = gradients(torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer)
    assert fast_passes(ran) == ["forward"] * (2 - saves) + ["backward"]
    close(found, without_the_switch(lambda: gradients(layer)))


def test_selective_checkpointing_saves_flex_attention(switched, own_kernels, monkeypatch):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)  # it bars CPU training
    contexts = partial(
        create_selective_checkpoint_contexts, lambda _, op, *a, **k: op is torch.ops.higher_order.flex_attention
    )

    def layer(*qkv):
        return checkpoint(lambda *t: flex_attention(*t).sin(), *qkv, use_reentrant=False, context_fn=contexts)

    with recorded() as ran:
        torch.compile(layer, backend="aot_eager", fullgraph=True)(*draw(switched)).sum().backward()
    assert fast_passes(ran) == ["forward", "backward"]


@pytest.mark.parametrize("backend", [*FUSED, None], ids=str)
def test_the_output_has_pytorchs_strides(switched, backend):
    """With no back end named, five axes make PyTorch take its math back end."""
    sizes = (2, 3, LENGTH) if backend else (2, 1, 3, LENGTH)
    for order in list(itertools.permutations(range(len(sizes))))[:: 1 if backend else 6]:
        stored = torch.randn(*(sizes[axis] for axis in order), DIM, **switched)
        q = stored.permute(*map(order.index, range(len(sizes))), -1)
        with sdpa_kernel(backend) if backend else nullcontext(), recorded() as ran:
            found, wanted = sdpa(q, q, q), without_the_switch(partial(sdpa, q, q, q))
        assert len(ran) == 1 and found.squeeze().stride() == wanted.squeeze().stride(), order
        close(found, wanted)


def test_the_strides_follow_a_change_of_back_end(switched):
    q = draw(switched, 1, (LENGTH, 2, 3, DIM))[0].detach().permute(1, 2, 0, 3)

    def strides():
        for backend in [*FUSED, SDPBackend.MATH]:
            with sdpa_kernel([backend, *FUSED], set_priority=True):
                yield sdpa(q, q, q).stride()

    assert [*strides()] == without_the_switch(lambda: [*strides()])


@pytest.mark.parametrize("order", [(1, 2, 0, 3), (1, 0, 2, 3), (0, 2, 1, 3)])
def test_flex_attention_has_pytorchs_strides_and_is_taken_in_inference_mode(switched, order):
    sizes = 2, 3, LENGTH, DIM
    q = torch.randn([sizes[order.index(axis)] for axis in range(4)], **switched).permute(order)
    wanted = without_the_switch(lambda: flex_attention(q, q, q))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), recorded() as ran:
            found = flex_attention(q, q, q)
        assert len(ran) == 1 and found.stride() == wanted.stride()
        close(found, wanted)


@pytest.mark.parametrize("rows", [1, LENGTH])
def test_a_bool_mask_is_the_programs_to_change(switched, rows):
    qkv = draw(switched)
    with torch.inference_mode():
        made_in_inference = torch.rand(2, 1, rows, LENGTH, device=qkv[0].device) < 0.7

    def gradients(mask):
        out = sdpa(*qkv, mask.expand(2, 2, LENGTH, LENGTH))
        if not mask.is_inference():
            mask.logical_not_()
        return torch.autograd.grad(out.sum(), qkv)

    wanted = without_the_switch(lambda: gradients(made_in_inference))
    with recorded() as ran:
        for mask in (made_in_inference, made_in_inference.clone(), made_in_inference.clone()):
            close(gradients(mask), wanted)
    assert [bound.call.problem.mask for bound in ran] == ["keys" if rows == 1 else "dense"] * 6


def penalty_gradient(x):
    (gradient,) = torch.autograd.grad(sdpa(x, x, x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().mean(), x)


def test_a_program_that_knows_nothing_of_cudnn_gets_its_second_derivative(switched):
    (x,) = draw(switched | {"dtype": torch.float32}, 1)
    with torch.backends.cuda.sdp_kernel(enable_flash=False, enable_math=True, enable_mem_efficient=False):
        close(penalty_gradient(x), without_the_switch(lambda: penalty_gradient(x)))


def test_where_pytorch_would_run_math_all_that_math_allows_still_works(switched, own_kernels):
    """Five axes make it do so."""
    (x,) = draw(switched, 1, (2, 1, 2, LENGTH, DIM))

    def changed_in_place():
        q = x * 1
        out = sdpa(q, q, x).mul_(2)
        q.zero_()
        return torch.autograd.grad(out.sum(), x)

    with recorded() as ran:
        found = changed_in_place(), penalty_gradient(x)
    assert fast_passes(ran)[:3] == ["forward", "backward", "forward"]
    close(found, without_the_switch(lambda: (changed_in_place(), penalty_gradient(x))))


def test_wrong_calls_raise_pytorchs_errors(switched):
    (x,) = draw(switched, 1)
    whole = torch.ones(LENGTH, LENGTH, device=x.device)
    wrong = [
        lambda: sdpa(x, x),
        lambda: sdpa(x, x, None),
        lambda: sdpa(x, x, x, whole.double()),
        lambda: sdpa(x, x, x, is_causal="yes"),
        lambda: sdpa(x, x, x, scale=[1.0]),
        lambda: sdpa(*[x[None]] * 3, whole.bool(), is_causal=True),
        lambda: sdpa(x[0, 0, 0, 0], x, x),
    ]

    def error_of(call):
        with pytest.raises((TypeError, RuntimeError, IndexError)) as caught:
            call()
        return caught.type, str(caught.value)

    assert [*map(error_of, wrong)] == without_the_switch(lambda: [*map(error_of, wrong)])
    assert not counts["flashtune"]


def test_in_place_of_pytorchs_function():
    done = python("-m", "flashtune", "run", "--", sys.executable, ROOT / "tests/support/holders.py", interpret=True)
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr


CACHED = """
import torch, flashtune
from concurrent.futures import ThreadPoolExecutor
flashtune.enable()
from torch._functorch._aot_autograd import autograd_cache

def key_of_a_graph(*args, **kwargs):
    print(autograd_cache_key(*args, **kwargs)[0])
    raise autograd_cache.BypassAOTAutogradCache("only the key is wanted")

def work():
    torch.compiler.config.cache_key_tag = "the program's own"
    torch.compile(lambda x: x.t())(torch.ones(2, 2))

autograd_cache_key, autograd_cache.autograd_cache_key = autograd_cache.autograd_cache_key, key_of_a_graph
with ThreadPoolExecutor(1) as worker:
    for _ in range(2):
        worker.submit(work).result()
        flashtune.disable()
"""


@pytest.mark.host
def test_a_graph_compiled_in_a_thread_is_cached_apart():
    done = python("-c", CACHED)
    assert len(set(done.stdout.split())) == 2, done.stderr
