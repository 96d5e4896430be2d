"""Every way from a caller to a launch, on few kernel variants. This is the core of `.ci/gpu quick`."""

import json
import sys

import pytest
import torch
import torch.nn.functional as F
from support import python, recorded
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close

import flashtune

pytestmark = pytest.mark.gpu
DEVICE, BATCH, HEADS, DIM = "cuda", 2, 4, 64
LENGTHS = 1000, 1000, 1100, 1000  # a first call, the same again, a new length, and back


def draw(length):
    return torch.randn(BATCH, HEADS, length, DIM, device=DEVICE, dtype=torch.float16)


def causal_mask(length):
    return torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()


def padding_mask(length):
    real = torch.tensor([length, length // 3], device=DEVICE)
    return torch.arange(length, device=DEVICE) < real.view(BATCH, 1, 1, 1)


def exact(q, k, v, mask):
    scores = q.double() @ k.double().mT * DIM**-0.5
    return (scores.masked_fill(~mask, -torch.inf).softmax(-1) @ v.double()).to(q.dtype)


def dense(module, q, k, v):
    return module.scaled_dot_product_attention(q, k, v, is_causal=True)


def padded(module, q, k, v):
    return module.scaled_dot_product_attention(q, k, v, padding_mask(k.shape[2]))


def flash(module, *qkv):
    return module.flash_attn_func(*(x.transpose(1, 2) for x in qkv), causal=True).transpose(1, 2)


def packed(module, *qkv):
    length = qkv[0].shape[2]
    rows = (x.transpose(1, 2).flatten(0, 1) for x in qkv)
    starts = length * torch.arange(BATCH + 1, device=DEVICE, dtype=torch.int32)
    out = module.flash_attn_varlen_func(*rows, starts, starts, length, length, causal=True)
    return out.unflatten(0, (BATCH, length)).transpose(1, 2)


def blocks(module, q, k, v):
    mask = flex.create_block_mask(lambda b, h, query, key: query >= key, None, None, q.shape[2], k.shape[2], DEVICE)
    return module.flex_attention(q, k, v, block_mask=mask)


@pytest.mark.parametrize(
    ("attend", "module", "compiled"),
    [
        *((attend, flashtune, False) for attend in (dense, padded, flash, packed, blocks)),
        (dense, F, False),
        (padded, F, False),
        (blocks, flex, False),
        (dense, flashtune, True),
        (dense, F, True),
    ],
)
def test_training_and_inference(request, attend, module, compiled):
    if module is not flashtune:
        request.getfixturevalue("switched")
    function = torch.compile(attend, fullgraph=True, dynamic=True) if compiled else attend
    for length in LENGTHS:
        qkv, d_out = [draw(length).requires_grad_() for _ in range(3)], draw(length)
        outs = function(module, *qkv), exact(*qkv, (padding_mask if attend is padded else causal_mask)(length))
        assert_close(*([out, *torch.autograd.grad(out, qkv, d_out)] for out in outs), atol=1e-2, rtol=1e-2)
        with torch.no_grad():
            assert_close(function(module, *qkv), outs[1], atol=1e-2, rtol=1e-2)
    with recorded() as ran:
        torch.autograd.grad(function(module, *qkv), qkv, d_out)
    assert len(ran) == 2


def test_decoding_from_a_cache_that_grows():
    q, k, v = (draw(LENGTHS[0]) for _ in range(3))
    wanted = exact(q, k, v, causal_mask(LENGTHS[0]))
    for length in range(LENGTHS[0] - 3, LENGTHS[0]):
        token, keys, values = q[:, :, length - 1 : length], k[:, :, :length], v[:, :, :length]
        sliced = flashtune.scaled_dot_product_attention(token, keys, values)
        cached = flashtune.flash_attn_with_kvcache(*(x.transpose(1, 2) for x in (token, k, v)), cache_seqlens=length)
        assert_close([sliced, cached.transpose(1, 2)], [wanted[:, :, length - 1 : length]] * 2, atol=1e-2, rtol=1e-2)


def test_trace_times_the_launches(tmp_path):
    program = f"""
import flashtune, torch
q = torch.randn({BATCH, HEADS, LENGTHS[0], DIM}, device={DEVICE!r}, dtype=torch.float16)
for _ in range(3):
    flashtune.scaled_dot_product_attention(q, q, q, is_causal=True)
    torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
"""
    done = python("-m", "flashtune", "trace", "--json", "--", sys.executable, "-c", program, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    shapes = json.loads(done.stdout)["shapes"]
    assert sorted((shape["via"].split()[0], shape["calls"]) for shape in shapes) == [("flashtune", 3), ("sdpa", 3)]
    assert all(shape["share_of_roofline"] for shape in shapes)
