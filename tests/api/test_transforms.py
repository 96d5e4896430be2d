"""torch.vmap and torch.func, and the errors for the inputs that have no gradient."""

import pytest
import torch
from support import NAN, randn
from torch import func
from torch.autograd import forward_ad, functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import flashtune
from flashtune import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flashtune import scaled_dot_product_attention as sdpa

MAPPED = 3
OFFSETS = torch.tensor([0, 2, 5], dtype=torch.int32)


def doubles(*shape, grad=False):
    return randn("cpu", *shape, dtype=torch.float64, grad=grad)


def pytorch_sdpa(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)


def looped(function, in_dims):
    def run(*tensors):
        each = ([t if d is None else t.select(d, n) for t, d in zip(tensors, in_dims, strict=True)] for n in range(3))
        return torch.stack([function(*arguments) for arguments in each])

    return run


def test_gradients_flow_through_vmap_in_a_residual_block(device):
    x = randn(device, MAPPED, 1, 2, 20, 64, dtype=torch.float16, grad=True)
    wide = x.detach().double().requires_grad_()
    (x + torch.vmap(sdpa)(x, x, x)).sum().backward()
    (wide + pytorch_sdpa(wide, wide, wide)).sum().backward()
    assert_close(x.grad.double(), wide.grad, atol=0.02, rtol=0.01)


Q, KV, PACKED = (2, 5, 4, 8), (2, 5, 2, 8), (5, 2, 8)
CALLS = {  # a function, and the shape of each of its arguments
    "plain": (lambda q, k, v: flash_attn_func(q, k, v, causal=True, softcap=2.0), Q, KV, KV),
    "lse": (lambda q, k, s: flash_attn_func(q, k, k, sinks=s, return_lse=True)[1], Q, KV, (4,)),
    "bias": (lambda q, k, bias: flash_attn_func(q, k, k, attn_mask=bias), Q, KV, (5, 5)),
    "key bias": (lambda q, k, bias: flash_attn_func(q, k, k, attn_mask=bias), Q, KV, (2, 1, 1, 5)),
    "bias and sinks": (lambda q, bias, s: flash_attn_func(q, q, q, attn_mask=bias, sinks=s), Q, (4, 1, 5), (4,)),
    "bool mask": (lambda q, m: flash_attn_func(q, q, q, attn_mask=m > 0) + m.sum(), Q, (2, 1, 5, 5)),
    "slopes": (lambda q, s: flash_attn_func(q, q, q, alibi_slopes=s.detach()) + s.sum(), Q, (4,)),
    "qkvpacked": (flashtune.flash_attn_qkvpacked_func, (2, 5, 3, 2, 8)),
    "kvpacked": (flashtune.flash_attn_kvpacked_func, Q, (2, 5, 2, 2, 8)),
    "varlen": (lambda q, k: flash_attn_varlen_func(q, k, k, OFFSETS, OFFSETS, 3, 3), (5, 4, 8), PACKED),
    "varlen qkv": (lambda qkv: flashtune.flash_attn_varlen_qkvpacked_func(qkv, OFFSETS, 3), (5, 3, 2, 8)),
    "varlen kv": (
        lambda q, kv: flashtune.flash_attn_varlen_kvpacked_func(q, kv, OFFSETS, OFFSETS, 3, 3),
        PACKED,
        (5, 2, 1, 8),
    ),
    "sdpa": (lambda q, k, bias: sdpa(q, k, k, bias, is_causal=True), (2, 3, 8), (5, 8), (3, 5)),
}


@pytest.mark.parametrize("name", CALLS)
def test_vmap_is_a_loop_whichever_arguments_are_mapped(name):
    function, *shapes = CALLS[name]
    count = len(shapes)
    for dims in {(0,) * count, *(tuple(-1 if n == m else None for n in range(count)) for m in range(count))}:
        leaves = [
            doubles(*(s if d is None else (MAPPED, *s) if d == 0 else (*s, MAPPED)), grad=True)
            for s, d in zip(shapes, dims, strict=True)
        ]
        outs = torch.vmap(function, dims)(*leaves), looped(function, dims)(*leaves)
        assert_close(*outs)
        assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in outs))

        def gradients(*tensors):
            each = func.grad(lambda *t: function(*t).square().sum(), tuple(range(count)))(*tensors)
            return torch.cat([gradient.flatten() for gradient in each])

        assert_close(torch.vmap(gradients, dims)(*leaves), looped(gradients, dims)(*leaves))


def test_vmap_makes_one_call():
    class Counter(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.calls += operator.namespace == "flashtune"
            return operator(*args, **kwargs or {})

    x = doubles(4, MAPPED, *Q)
    with Counter() as counter:
        out = torch.vmap(torch.vmap(flash_attn_func))(x, x, x)
    assert counter.calls == 1
    assert_close(out, flash_attn_func(*[x.flatten(0, 2)] * 3).view_as(x))


def test_vmap_over_nothing():
    x = doubles(0, *Q)
    assert torch.vmap(flash_attn_func)(x, x, x).shape == x.shape


def test_vmap_over_offsets():
    q, offsets = doubles(*PACKED), torch.tensor([[0, 1, 5], [0, 5, 5], [0, 3, 4]], dtype=torch.int32)

    def attend(cu):
        return flash_attn_varlen_func(q, q, q, cu, cu, 5, 5)

    assert_close(torch.vmap(attend)(offsets), looped(attend, [0])(offsets))


def test_vmap_appends_to_each_cache():
    q, caches, lengths = (
        doubles(MAPPED, 2, 1, 2, 8),
        doubles(2, MAPPED, 2, 9, 2, 8),
        torch.randint(8, (MAPPED, 2)).int(),
    )
    copies = caches.clone()

    def step(q, k_cache, v_cache, lengths):
        return flash_attn_with_kvcache(q, k_cache, v_cache, q * 2, q * 3, cache_seqlens=lengths)

    assert_close(torch.vmap(step)(q, *caches, lengths), looped(step, [0] * 4)(q, *copies, lengths))
    assert torch.equal(caches, copies)
    with pytest.raises(ValueError, match="vmap over k_cache too"):
        torch.vmap(step, (0, None, None, 0))(q, *caches[:, 0], lengths)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_randomness_in_both_passes(device, randomness):
    v = torch.eye(16, device=device, dtype=torch.float16)[None, :, None].repeat(MAPPED, 1, 1, 1, 1)

    def mask_and_gradient(v):
        out, pull_back = func.vjp(lambda v: flash_attn_func(v.detach() * 0, v.detach(), v, 0.5), v)
        return out, pull_back(v)[0]

    out, d_v = torch.vmap(mask_and_gradient, randomness=randomness)(v)
    assert torch.equal(out[0], out[1]) == (randomness == "same") and 0.3 < (out == 0).float().mean() < 0.7
    assert_close(d_v, out.transpose(2, 4))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(mask_and_gradient)(v)


FIRST_DERIVATIVES = {
    "grad": lambda f, x: func.grad(lambda x: f(x).square().sum())(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "vmap(jacrev)": lambda f, x: torch.vmap(func.jacrev(f))(x),
    "grad(vmap)": lambda f, x: func.grad(lambda x: torch.vmap(f)(x).square().sum())(x),
    "vectorized jacobian": lambda f, x: functional.jacobian(f, x, vectorize=True),
    "create_graph": lambda f, x: torch.autograd.grad(f(x.requires_grad_()).square().sum(), x, create_graph=True),
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "compiled": lambda f, x: torch.compile(
        torch.vmap(func.grad(lambda x: f(x).square().sum())), fullgraph=True, backend="aot_eager"
    )(x),
}


@pytest.mark.parametrize("name", FIRST_DERIVATIVES)
def test_first_derivatives_are_pytorchs(name):
    x, derive = doubles(2, 2, 3, 4), FIRST_DERIVATIVES[name]
    assert_close(derive(lambda x: sdpa(x, x, x), x), derive(lambda x: pytorch_sdpa(x, x, x), x))


def with_a_dual(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")])
@pytest.mark.parametrize("q_grad", [False, True])
def test_an_input_with_no_gradient_is_an_error_only_in_the_backward_pass(wrap, q_grad):
    q, slopes = doubles(*Q, grad=q_grad), doubles(4, grad=True)
    out = wrap(lambda q, slopes: flash_attn_func(q, q, q, alibi_slopes=slopes))(q, slopes)
    assert_close(out, flash_attn_func(q, q, q, alibi_slopes=slopes.detach()))
    with pytest.raises(RuntimeError, match="flashtune has no gradient for alibi_slopes"):
        out.sum().backward()


@pytest.mark.parametrize("name", ["alibi_slopes", "softmax_scale", "softcap"])
def test_a_parameter_with_no_gradient_is_an_error_only_if_that_is_asked_for(name):
    q, value = doubles(*Q, grad=True), torch.nn.Parameter(doubles(4 if name == "alibi_slopes" else 1).abs())
    out, wanted = (flash_attn_func(q, q, q, **{name: given}) for given in (value, value.detach()))
    for mode in (torch.no_grad, torch.inference_mode):
        assert_close(mode()(flash_attn_func)(q, q, q, **{name: value}), wanted)
    compiled = torch.compile(flash_attn_func, backend="aot_eager")(q, q, q, **{name: value})
    assert_close([out, compiled], [wanted] * 2)
    assert_close(*(torch.autograd.grad(one.square().sum(), q, retain_graph=True) for one in (out, wanted)))
    for one in (out, compiled):
        with pytest.raises(RuntimeError, match=f"flashtune has no gradient for {name}"):
            one.sum().backward()
    with pytest.raises((RuntimeError, TypeError), match=f"flashtune has no gradient for {name}"):
        func.grad(lambda value: flash_attn_func(q, q, q, **{name: value}).sum())(value)
    with pytest.raises(RuntimeError, match="flashtune has no forward-mode"):
        with_a_dual(lambda value: flash_attn_func(q, q, q, **{name: value}), value.detach())


def test_a_cache_has_no_gradient():
    q = doubles(*Q, grad=True)
    with pytest.raises(RuntimeError, match="no backward pass for flash_attn_with_kvcache"):
        (q + flash_attn_with_kvcache(q, q, q)).sum().backward()


def test_rows_that_no_sequence_owns_do_not_reach_the_sinks_gradient(device):
    q, sinks = randn(device, 32, 2, 64), randn(device, 2, dtype=torch.float32, grad=True)
    offsets = torch.tensor([0, 9, 20], dtype=torch.int32, device=device)
    out = flash_attn_varlen_func(q, q, q, offsets, offsets, 11, 11, sinks=sinks)
    unowned = torch.arange(32, device=device)[:, None, None] >= 20
    found, wanted = (torch.autograd.grad(out, sinks, q.masked_fill(unowned, x), retain_graph=True) for x in (NAN, 0))
    assert_close(found, wanted)
    assert wanted[0].abs().min() > 0
