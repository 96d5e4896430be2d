"""`scaled_dot_product_attention` means what PyTorch's does."""

import inspect

import pytest
import torch
from support import NAN, randn

from flashtune import scaled_dot_product_attention

PLAIN = (2, 4, 20, 32), (2, 4, 30, 32), (2, 4, 30, 32)
CASES = {
    "plain": (PLAIN, {}),
    "causal, more keys": (PLAIN, {"is_causal": True, "scale": 0.3}),
    "causal, more queries": ((PLAIN[1], PLAIN[0], PLAIN[0]), {"is_causal": True}),
    "causal, one query": (((2, 4, 1, 32), *PLAIN[1:]), {"is_causal": True}),
    "gqa": (((2, 4, 20, 32), (2, 2, 30, 32), (2, 2, 30, 32)), {"enable_gqa": True}),
    "unlike K and V heads": (((2, 4, 20, 32), (2, 2, 30, 32), (2, 1, 30, 32)), {"enable_gqa": True}),
    "V dim": (((2, 4, 20, 32), (2, 4, 30, 32), (2, 4, 30, 48)), {}),
    "two axes": (((20, 32), (30, 32), (30, 32)), {}),
    "three axes": (((3, 20, 32), (3, 30, 32), (3, 30, 32)), {"attn_mask": (3, 1, 30)}),
    "five axes": (((2, 2, 2, 20, 32), (1, 2, 1, 30, 32), (2, 1, 2, 30, 32)), {"attn_mask": (2, 1, 1, 20, 30)}),
    "broadcast query": (((1, 1, 20, 32), *PLAIN[1:]), {}),
    "mask": (PLAIN, {"attn_mask": (20, 30)}),
    "empty": (((2, 4, 0, 32), *PLAIN[1:]), {}),
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_pytorch(device, name):
    shapes, options = CASES[name]
    shapes, options = [*shapes, *filter(None, [options.get("attn_mask")])], dict(options)
    options.pop("attn_mask", None)
    leaves = [randn(device, *shape, dtype=torch.float16, grad=True) for shape in shapes]
    wide = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
    out = scaled_dot_product_attention(*leaves, **options)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = torch.nn.functional.scaled_dot_product_attention(*wide, **options)
    upstream = torch.randn_like(out)
    results = out, *torch.autograd.grad(out, leaves, upstream)
    wanted = expected, *torch.autograd.grad(expected, wide, upstream.cpu().double())
    torch.testing.assert_close([result.cpu().double() for result in results], wanted, atol=6e-3, rtol=3e-3)


def test_causal_prefill_ignores_the_rest_of_a_static_cache(device):
    q, k = randn(device, 1, 2, 6, 64), randn(device, 1, 2, 16, 64)
    expected = scaled_dot_product_attention(q, k[:, :, :6], k[:, :, :6], is_causal=True)
    k[:, :, 6:] = NAN
    torch.testing.assert_close(scaled_dot_product_attention(q, k, k, is_causal=True), expected)


def test_dropping_everything_gives_zeros(device):
    q = randn(device, 1, 2, 6, 64)
    assert not scaled_dot_product_attention(q, q, q, dropout_p=1.0).any()


def test_signature():
    names = "query key value attn_mask dropout_p is_causal scale enable_gqa"
    assert list(inspect.signature(scaled_dot_product_attention).parameters) == names.split()
