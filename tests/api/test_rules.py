"""Calls and files are judged by the same rules."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from support import problem

from flashtune import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, flex_attention
from flashtune.runtime.describe import input_layouts, problem_of
from flashtune.runtime.request import Options
from flashtune.runtime.shape_class import Layout

FP8 = torch.float8_e4m3fn


def draw_problem(draw):
    def rarely(usual, *others):
        return draw.choice(others) if draw.random() < 0.15 else usual

    dim, v_dim = rarely((64, 64), (512, 512), (576, 512), (576, 512), (520, 64), (64, 520), (576, 576))
    mask_mod = rarely("", "query >= key")
    return problem(
        draw.choice(["forward", "backward", "decode"]),
        queries=draw.choice([1, 4, 99]),
        keys=2**31 if draw.random() < 0.02 else 512,
        heads=4,
        kv_heads=rarely(2, 1, 3, 4, 8),
        dim=dim,
        v_dim=v_dim,
        dtype=rarely("bfloat16", "float16", "float32"),
        dropout=rarely(0.0, 0.5, 0.5, 1.0, -0.5),
        softcap=rarely(0.0, 5.0, 5.0, -1.0, float("inf")),
        mask=rarely("none", "dense"),
        page_size=rarely(0, 16),
        score_mod=rarely("", "score * 2.0", "score * 2.0", "score > 0"),
        mask_mod=mask_mod,
        block_size=draw.choice([(0, 0), (64, 64), (64, 2**31)]) if mask_mod else (0, 0),
        **{name: rarely(False, True) for name in ("alibi", "sinks", "varlen", "fp8_cache", "fp8_queries", "draft")},
    )


def posed_by_its_call(drawn):
    """The problem of a call on a GPU with these features, or None if the call is refused."""
    views = input_layouts(drawn)
    if drawn.pass_ == "backward":
        views["d_out"] = views["q"]
    gpu = torch.device("cuda", 0)
    tensors = {name: Layout(one.shape, one.strides, getattr(torch, one.dtype), gpu, 0) for name, one in views.items()}
    options = Options(
        score_numbers=(("softcap", drawn.softcap),),
        dropout=drawn.dropout,
        max_seqlen_q=drawn.queries,
        max_seqlen_k=drawn.keys,
        cached="cache_seqlens" in tensors and not drawn.varlen,
        score_mod=drawn.score_mod,
        mask_mod=drawn.mask_mod,
        block_q=drawn.block_size[0],
        block_k=drawn.block_size[1],
    )
    try:
        return problem_of(tensors, options, "backward" if drawn.pass_ == "backward" else None)
    except (TypeError, ValueError):
        return None


def test_calls_and_files_agree():
    """A problem that a file may hold can be run, and the problem of a call that runs can be stored."""
    draw, outcomes = random.Random(0), Counter()
    for drawn in (draw_problem(draw) for _ in range(3000)):
        posed, violation = posed_by_its_call(drawn), drawn.violation(on_gpu=True)
        if drawn.refusal() is None:
            assert posed and replace(posed, pass_=drawn.pass_, mask=drawn.mask) == drawn, drawn
        if posed:
            assert posed.refusal() is None, drawn
        outcomes[violation and violation.field] += 1
    assert outcomes[None] > 500 and len(outcomes) >= 15, outcomes


Q = torch.zeros(1, 4, 2, 16)
OFFSETS = torch.tensor([0, 4], dtype=torch.int32)
BROKEN = [
    (lambda: flash_attn_func(Q, Q, Q, 1.0), ValueError, "dropout_p is 1.0, but"),
    (lambda: flash_attn_func(Q, Q, Q[..., :0]), ValueError, r"v has shape \(1, 4, 2, 0\); expected a head dim"),
    (lambda: flash_attn_with_kvcache(Q, Q[:, :, :0], Q[:, :, :0]), ValueError, "k_cache has shape .* divides the 2"),
    (lambda: flash_attn_func(Q, Q.to(FP8), Q.to(FP8)), TypeError, "q has dtype torch.float32, but an FP8 cache"),
    (lambda: flash_attn_varlen_func(*[Q[0]] * 3, OFFSETS, OFFSETS, 4, 4, softcap=float("inf")), ValueError, "softcap"),
]


@pytest.mark.parametrize(("call", "error", "message"), BROKEN, ids=[message for *_, message in BROKEN])
def test_a_broken_rule_names_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_block_mask_with_no_mask_mod_still_hides_its_empty_blocks(cpu_path):
    from torch.nn.attention.flex_attention import BlockMask

    counts, indices = torch.ones(1, 1, 1, dtype=torch.int32), torch.zeros(1, 1, 1, 2, dtype=torch.int32)
    first_block = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=4, seq_lengths=(4, 8))
    first_block.mask_mod = None
    q, k = torch.randn(1, 1, 4, 16), torch.randn(1, 1, 8, 16)
    found = flex_attention(q, k, k, block_mask=first_block)
    torch.testing.assert_close(found, flex_attention(q, k[:, :, :4], k[:, :, :4]))
