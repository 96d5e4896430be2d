"""Forward mode and second derivatives through PyTorch's interfaces, in float64 on the CPU path."""

import gc
import weakref

import pytest
import torch
from support import NAN, recorded
from test_transforms import OFFSETS, doubles, looped
from torch import func
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flashtune
from flashtune import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flashtune import scaled_dot_product_attention as sdpa
from flashtune.ops.operators import DOUBLE_BACKWARD, JVP
from flashtune.runtime.request import Options

Q, KV = (2, 4, 4, 3), (2, 5, 2, 3)
SLOPES = torch.tensor([0.5, 0.2, 0.1, 0.0], dtype=torch.float64)
PADDING = (torch.arange(5) < torch.tensor([[5], [2]]))[:, None, None]


def with_dropout(q, k, v):
    torch.manual_seed(1)
    return flash_attn_func(q, k, v, 0.3)


CALLS = {  # a function, and the shape of each of its arguments
    "causal": (lambda q, k, v: flash_attn_func(q, k, v, causal=True), Q, KV, (2, 5, 2, 2)),
    "window": (lambda q, k, v: flash_attn_func(q, k, v, window_size=(1, 1), softmax_scale=-0.7), Q, KV, KV),
    "softcap and alibi": (lambda q, k: flash_attn_func(q, k, k, softcap=1.5, alibi_slopes=SLOPES), Q, KV),
    "sinks and lse": (lambda q, k, s: flash_attn_func(q, k, k, causal=True, sinks=s, return_lse=True), Q, KV, (4,)),
    "empty rows": (lambda q, k, s: flash_attn_func(q, k, k, causal=True, sinks=s), Q, (2, 2, 2, 3), (4,)),
    "bias": (lambda q, k, bias: flash_attn_func(q, k, k, attn_mask=bias, softcap=2.0), Q, KV, (4, 4, 5)),
    "key bias": (lambda q, k, bias: flash_attn_func(q, k, k, attn_mask=bias), Q, KV, (2, 1, 1, 5)),
    "padding": (lambda q, k, v: flash_attn_func(q, k, v, attn_mask=PADDING), Q, KV, KV),
    "dropout": (with_dropout, Q, KV, KV),
    "qkvpacked": (flashtune.flash_attn_qkvpacked_func, (2, 4, 3, 2, 3)),
    "kvpacked": (flashtune.flash_attn_kvpacked_func, Q, (2, 5, 2, 2, 3)),
    "varlen": (
        lambda q, k, s: flash_attn_varlen_func(q, k, k, OFFSETS, OFFSETS, 3, 3, sinks=s, return_lse=True),
        (6, 4, 3),
        (6, 2, 3),
        (4,),
    ),
    "sdpa": (lambda q, k, bias: sdpa(q, k, k, bias, is_causal=True), (2, 3, 4), (5, 4), (3, 5)),
}


@pytest.mark.parametrize("name", CALLS)
def test_gradcheck_and_gradgradcheck(name):
    function, *shapes = CALLS[name]
    inputs, batched = [doubles(*shape, grad=True) for shape in shapes], name in ("sdpa", "empty rows")
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_forward_grad=batched, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, check_batched_grad=batched, fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_the_gradient_of_a_tangent(name):
    function, *shapes = CALLS[name]

    def with_tangent(*tensors):
        results = func.jvp(function, tensors[: len(shapes)], tensors[len(shapes) :])
        return tuple(torch.utils._pytree.tree_leaves(results))

    assert gradcheck(with_tangent, [doubles(*shape, grad=True) for shape in shapes * 2], fast_mode=True)


@pytest.mark.parametrize("name", ["sinks and lse", "key bias", "varlen"])
def test_every_way_to_a_hessian_product_agrees(name):
    """With one argument varied at a time, too, so that vmap maps each tangent alone."""
    function, *shapes = CALLS[name]
    inputs = [doubles(*shape) for shape in shapes]
    for place, x in enumerate(inputs):

        def loss(x, place=place):
            results = function(*inputs[:place], x, *inputs[place + 1 :])
            return sum(result.sin().sum() for result in torch.utils._pytree.tree_leaves(results))

        ways = [
            lambda u: func.jvp(func.grad(loss), (x,), (u,))[1],  # noqa: B023
            lambda u: func.vjp(func.grad(loss), x)[1](u)[0],  # noqa: B023
            lambda u: func.grad(lambda x: func.jvp(loss, (x,), (u,))[1])(x),  # noqa: B023
        ]
        directions = doubles(3, *x.shape)
        wanted = looped(lambda u: functional.hvp(loss, x, u)[1], [0])(directions)  # noqa: B023
        for way in ways:
            assert_close(torch.vmap(way)(directions), wanted)


def penalty(loss, x):
    return torch.autograd.grad(loss(x.requires_grad_()), x, create_graph=True)[0].square().sum()


def dual_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


DERIVATIVES = {
    "jvp": lambda f, x: func.jvp(f, (x,), (x,)),
    "jvp(vmap)": lambda f, x: func.jvp(torch.vmap(f), (x,), (x,)),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "linearize": lambda f, x: func.linearize(f, x)[1](x),
    "dual": dual_tangent,
    "dual without grad": lambda f, x: dual_tangent(torch.no_grad()(f), x),
    "dual through backward": lambda f, x: dual_tangent(lambda x: torch.autograd.grad(f(x), x)[0], x.requires_grad_()),
    "backward through a dual": lambda f, x: torch.autograd.grad(dual_tangent(f, x.requires_grad_()), x),
    "hessian": lambda f, x: func.hessian(f)(x),
    "jacrev(jacrev)": lambda f, x: func.jacrev(func.jacrev(f))(x),
    "jacrev(jacfwd)": lambda f, x: func.jacrev(func.jacfwd(f))(x),
    "functional.hessian": lambda f, x: functional.hessian(f, x, vectorize=True),
    "functional.vhp": lambda f, x: functional.vhp(f, x, x),
    "functional.hvp": lambda f, x: functional.hvp(f, x, x),
    "functional.jvp": lambda f, x: torch.autograd.grad(functional.jvp(f, x.requires_grad_(), x, True)[1], x),
    "penalty": lambda f, x: torch.autograd.grad(penalty(f, x), x),
    "checkpointed": lambda f, x: torch.autograd.grad(penalty(lambda x: checkpoint(f, x, use_reentrant=False), x), x),
    "penalty of func.grad": lambda f, x: torch.autograd.grad(func.grad(f)(x.requires_grad_()).square().sum(), x),
    "compiled dual": lambda f, x: compiled(lambda x: dual_tangent(f, x))(x),
    "dual in a graph that is not traced again": lambda f, x: compiled(lambda x: dual_tangent(f, x), "eager")(x),
    "compiled jvp in training": lambda f, x: torch.autograd.grad(
        compiled(lambda x: func.jvp(f, (x * 1,), (x.cos(),))[1])(x.requires_grad_()), x
    ),
    "compiled penalty": lambda f, x: compiled(func.grad(lambda x: func.grad(f)(x).square().sum()))(x),
}


def written_out(q, k, v):
    """PyTorch's softmax has no gradient through the tangent of a dual tensor."""
    weights = (q @ k.mT * q.shape[-1] ** -0.5).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def loss_with(attention):
    return lambda x: (x + attention(x, x * 2, x.sin())).square().sum()


@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_are_pytorchs(name, monkeypatch):
    x, found = doubles(2, 2, 3, 4), DERIVATIVES[name]
    ours = found(loss_with(sdpa), x.clone())
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert_close(ours, found(loss_with(written_out), x.clone()))


def flex(q, k, v):
    return flashtune.flex_attention(q, k, v, lambda score, *_: score.tanh())


MISSING = {
    "forward-mode derivative of a tangent": lambda x: func.jacfwd(func.jacfwd(loss_with(sdpa)))(x),
    "third derivative": lambda x: func.jacrev(func.jacrev(func.jacrev(loss_with(sdpa))))(x[:, :1]),
    "forward-mode derivative of a tangent,": lambda x: func.jacfwd(func.hessian(loss_with(sdpa)))(x[:, :1]),
    "third derivative. ": lambda x: functional.hvp(loss_with(sdpa), x.requires_grad_(), x, True)[1].sum().backward(),
    "forward-mode derivative of a cache": lambda x: func.jvp(lambda c: flash_attn_with_kvcache(x, c, c), (x,), (x,)),
    "forward-mode .* score_mod": lambda x: dual_tangent(loss_with(flex), x),
    "second derivative under a score_mod": lambda x: penalty(loss_with(flex), x).backward(),
    "forward-mode derivative for alibi_slopes": lambda x: dual_tangent(
        lambda slopes: flash_attn_func(x, x, x, alibi_slopes=slopes), SLOPES[:3]
    ),
    "gradient for alibi_slopes": lambda x: dual_tangent(
        lambda x: flash_attn_func(x, x, x, alibi_slopes=SLOPES[:3].clone().requires_grad_()).sum(), x
    ).backward(),
}


@pytest.mark.parametrize("message", MISSING)
def test_a_missing_derivative_is_an_error(message):
    with pytest.raises(RuntimeError, match=f"flashtune has no {message}"):
        MISSING[message](doubles(1, 2, 3, 4))


def test_a_jvp_is_one_pass_and_a_penalty_five():
    x = doubles(1, 2, 3, 4)
    with recorded() as ran:
        func.jvp(loss_with(sdpa), (x,), (x,))
        penalty(loss_with(sdpa), x).backward()
    assert [one.call.problem.pass_ for one in ran] == "jvp forward backward jvp double_backward backward".split()


def test_a_tangent_is_freed_with_its_graph():
    gc.disable()
    try:
        tangent = dual_tangent(lambda x: sdpa(x, x, x), doubles(1, 2, 3, 4, grad=True))
        storage = weakref.ref(tangent.untyped_storage())
        del tangent
        assert storage() is None
    finally:
        gc.enable()


def test_flops_are_counted():
    x = doubles(1, 2, 3, 4)
    with FlopCounterMode(display=False) as counter:
        dual_tangent(lambda x: sdpa(x, x, x), x)
    assert counter.get_total_flops() == 6 * (2 * 2 * 3 * 3 * 4)


def test_the_operators_pass_opcheck():
    tensors = {
        prefix + name: doubles(*shape) for prefix in ("", "t_") for name, shape in zip("qkv", (Q, KV, KV), strict=True)
    }
    options = Options(causal=True)
    tensors |= JVP(tensors, options) | {"d_out": doubles(*Q)}
    for operator in (JVP, DOUBLE_BACKWARD):
        torch.library.opcheck(operator.overload, tuple(operator.flatten(tensors, options)))


def test_rows_that_no_sequence_owns_do_not_reach_a_second_derivative():
    q, sinks = doubles(7, 2, 3, grad=True), doubles(2, grad=True)
    out = flash_attn_varlen_func(q, q, q, OFFSETS, OFFSETS, 3, 3, sinks=sinks)

    def second(filler):
        d_out = q.detach().masked_fill(torch.arange(7)[:, None, None] >= 5, filler)
        first = torch.autograd.grad(out, (q, sinks), d_out, create_graph=True)
        return torch.autograd.grad(sum(one.square().sum() for one in first), (q, sinks), retain_graph=True)

    assert_close(second(NAN), second(0.0))
