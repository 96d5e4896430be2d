"""Under the switch, a program gets the derivatives that PyTorch's fused kernels lack."""

import pytest
import torch
from support import recorded
from test_switch import close
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashtune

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


def test_a_call_that_no_tangent_reaches_is_trained_inside_a_jvp(switched):
    x, weight = torch.randn(2, 1, 2, 16, 16, **switched)

    def scaled_by_attention(x):
        bias = weight.sin()
        return x * functional.scaled_dot_product_attention(2 * weight, bias, bias, bias)

    def gradient():
        out, tangent = func.jvp(scaled_by_attention, (x,), (x.cos(),))
        return torch.autograd.grad((out + tangent).sum(), weight)

    weight.requires_grad_()
    found = gradient()
    with sdpa_kernel(SDPBackend.MATH):
        close(found, gradient())


def test_first_derivatives_that_stay_with_pytorch_keep_their_bits(switched):
    x = torch.randn(1, 2, 12, 16, **switched)
    with recorded() as ran:
        found = func.grad(loss)(x)
    flashtune.disable()
    assert not ran and torch.equal(found, func.grad(loss)(x))
    with pytest.raises(RuntimeError, match=r"derivative for .* is not implemented"):
        penalty(x)
