"""Under the switch, a program gets the derivatives that PyTorch's fused kernels lack."""

from contextlib import nullcontext

import pytest
import torch
from support import recorded
from test_switch import close
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashtune
from flashtune.intercept.dispatcher import namer

pytestmark = pytest.mark.usefixtures("cpu_path")


def loss(x):
    mask = torch.arange(12, device=x.device).expand(12, 12).sin().to(x.dtype)
    out = functional.scaled_dot_product_attention(x, x.cos(), x, is_causal=True, scale=0.2)
    return (out + functional.scaled_dot_product_attention(x, x, x.cos(), mask)).float().square().mean()


def penalty(x, loss=loss):
    (gradient,) = torch.autograd.grad(loss(x.requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(100 * gradient.square().sum(), x)


def dual(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss(forward_ad.make_dual(x, x))).tangent


def through_a_layer(x):
    torch.manual_seed(0)
    layer = nn.MultiheadAttention(16, 1, batch_first=True).to(x)
    return penalty(x, lambda x: layer(x[0], x[0], x[0], need_weights=False)[0].float().square().mean())


PROGRAMS = {
    "jvp": lambda x: func.jvp(loss, (x,), (x,)),
    "dual": dual,
    "penalty": penalty,
    "penalty of a layer": through_a_layer,
    "grad of grad": func.grad(lambda x: 100 * func.grad(loss)(x).square().sum()),
    "compiled grad of grad": torch.compile(
        func.grad(lambda x: 100 * func.grad(loss)(x).square().sum()), fullgraph=True, backend="aot_eager"
    ),
    "jvp of grad": lambda x: func.jvp(func.grad(loss), (x,), (100 * x,)),
    "compiled jvp": torch.compile(lambda x: func.jvp(loss, (x,), (x.cos(),)), fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize(("name", "is_slower"), [("penalty", False), *((name, True) for name in PROGRAMS)])
def test_it_runs_whether_or_not_a_plain_call_would_be_taken(switched, monkeypatch, name, is_slower):
    if is_slower:
        monkeypatch.setattr("flashtune.integrations.switch.verdict._judge", lambda *_: "PyTorch was faster")
    x = torch.randn(1, 2, 12, 16, **switched)
    with recorded() as ran:
        found = PROGRAMS[name](x.clone())
    assert "jvp" in [one.call.problem.pass_ for one in ran]
    with sdpa_kernel(SDPBackend.MATH), torch.compiler.set_stance("force_eager"), recorded() as ran:
        close(found, PROGRAMS[name](x.clone()))
    assert not ran


@pytest.mark.parametrize("name", ["jvp", "dual", "compiled jvp", "penalty", "grad of grad", "jvp of grad"])
def test_each_call_counts_once_whatever_its_derivatives(switched, name):
    PROGRAMS[name](torch.randn(1, 2, 12, 16, **switched))
    stats = flashtune.stats()
    assert stats["ran"] + sum(stats["passed_on"].values()) == 2


@pytest.mark.parametrize(
    ("backend", "has_bias"),
    [
        (None, True),
        pytest.param(SDPBackend.CUDNN_ATTENTION, False, marks=pytest.mark.gpu),
        pytest.param(SDPBackend.EFFICIENT_ATTENTION, False, marks=pytest.mark.gpu),
    ],
)
def test_a_call_that_no_tangent_reaches_is_trained_inside_a_jvp(switched, backend, has_bias):
    """Left to itself, cuDNN gives a wrong gradient with no error, and the others raise."""
    x, weight = torch.randn(2, 1, 2, 16, 16, **switched)

    def scaled_by_attention(x):
        bias = weight.sin()
        return x * functional.scaled_dot_product_attention(2 * weight, bias, bias, bias if has_bias else None)

    def gradient():
        out, tangent = func.jvp(scaled_by_attention, (x,), (x.cos(),))
        return torch.autograd.grad((out + tangent).sum(), weight)

    weight.requires_grad_()
    with sdpa_kernel(backend) if backend else nullcontext():
        found = gradient()
    with sdpa_kernel(SDPBackend.MATH):
        close(found, gradient())


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_call_that_pytorch_can_run_inside_a_jvp_stays_with_it(switched, is_trained):
    x, weight = torch.randn(2, 1, 2, 16, 16, **switched)
    weight.requires_grad_(is_trained)

    def results():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out, _ = func.jvp(lambda x: x * functional.scaled_dot_product_attention(*[2 * weight] * 3), (x,), (x,))
        return out, *(torch.autograd.grad(out.sum(), weight) if is_trained else ())

    with recorded() as ran:
        found = results()
    flashtune.disable()
    assert not ran
    close(found, results())


def test_an_argument_that_the_dispatcher_leaves_out_has_its_default():
    by_name = namer(torch.ops.aten._scaled_dot_product_efficient_attention_backward.default)
    given = by_name(*range(11), scale=0.5)
    assert (given["query"], given["is_causal"], given["scale"]) == (1, False, 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "dtype", "dim", "masks"),
    [
        (SDPBackend.FLASH_ATTENTION, torch.float16, 60, "none causal"),
        (SDPBackend.CUDNN_ATTENTION, torch.float16, 64, "none causal padding"),
        (SDPBackend.EFFICIENT_ATTENTION, torch.float16, 64, "none causal padding learned"),
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32, 64, "none causal padding learned"),
    ],
    ids=["flash", "cudnn", "efficient", "efficient-fp32"],
)
def test_each_of_pytorchs_fused_kernels_gets_a_second_derivative(switched, monkeypatch, backend, dtype, dim, masks):
    monkeypatch.setattr("flashtune.integrations.switch.verdict._judge", lambda *_: "PyTorch was faster")
    qkv, bias = torch.randn(3, 2, 2, 70, dim, device="cuda"), torch.randn(1, 2, 70, 70, device="cuda")
    padding = torch.arange(70, device="cuda") < torch.tensor([70, 33], device="cuda").view(2, 1, 1, 1)

    def second_derivatives(mask, dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in (qkv, bias)[: 1 + (mask == "learned")]]
        attn_mask = {"padding": padding, "learned": leaves[-1]}.get(mask)
        out = functional.scaled_dot_product_attention(*leaves[0], attn_mask, is_causal=mask == "causal")
        gradients = torch.autograd.grad(out.float().square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(one.float().square().sum() for one in gradients) / 100, leaves)

    for mask in masks.split():
        with sdpa_kernel(backend), recorded() as ran:
            found = second_derivatives(mask, dtype)
        assert [one.call.problem.pass_ for one in ran] == ["jvp", "double_backward"]
        with sdpa_kernel(SDPBackend.MATH):
            wanted = second_derivatives(mask, torch.float64)
        for ours, exact in zip(found, wanted, strict=True):
            assert (ours - exact).norm() < (1e-4 if dtype == torch.float32 else 1e-2) * exact.norm(), mask


def test_first_derivatives_that_stay_with_pytorch_keep_their_bits(switched):
    x = torch.randn(1, 2, 12, 16, **switched)
    with recorded() as ran:
        found = func.grad(loss)(x)
    flashtune.disable()
    assert not ran and torch.equal(found, func.grad(loss)(x))
    with pytest.raises(RuntimeError, match=r"derivative for .* is not implemented"):
        penalty(x)
