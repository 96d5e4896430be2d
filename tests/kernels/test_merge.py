"""merge_attention."""

from itertools import pairwise

import pytest
import torch
from support import INF, NAN, inputs_for, randn

from flashtune import flash_attn_func, merge_attention
from flashtune.measure.accuracy import Checker


@pytest.fixture(params=["cpu", "kernels"])
def where(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr("flashtune.runtime.passes.uses_kernels", lambda q: False)
    return "cuda" if request.param == "kernels" and torch.cuda.is_available() else "cpu"


def parts_of(where, count, shape, dtype=torch.float32):
    outs = [randn(where, *shape, dtype=dtype, grad=True) for _ in range(count)]
    return outs, [randn(where, *shape[:-3], shape[-2], shape[-3], dtype=torch.float32, grad=True) for _ in outs]


def in_float64(outs, lses):
    logits = torch.stack(lses).double()
    return (logits.softmax(0).mT[..., None] * torch.stack(outs).double()).sum(0), logits.logsumexp(0)


def test_attention_over_parts_merges_into_that_over_all_keys(where):
    inputs = inputs_for(where, queries=20, keys=100, heads=4, kv_heads=2, dtype="float16")
    (q, k, v), d_lse = (inputs.tensors[name] for name in "qkv"), randn(where, 2, 4, 20, dtype=torch.float32)
    parts = (flash_attn_func(q, k[:, a:b], v[:, a:b], return_lse=True) for a, b in pairwise([0, 7, 7, 64, 100]))
    out, lse = merge_attention(*zip(*parts, strict=True))
    d_q, d_k, d_v = torch.autograd.grad([out, lse], [q, k, v], [inputs.d_out, d_lse])
    results = {"out": out.detach(), "lse": lse.detach(), "d_q": d_q, "d_k": d_k, "d_v": d_v}
    assert Checker(inputs, d_lse).refusal(results) is None


def test_autocast_to_another_dtype_changes_nothing(where):
    outs, lses = parts_of(where, 2, (2, 3, 4, 8), torch.float16)
    with torch.autocast(where, torch.bfloat16):
        found = merge_attention(outs, lses)
    torch.testing.assert_close(found, merge_attention(outs, lses), atol=0, rtol=0)


@pytest.mark.parametrize(("count", "shape"), [(1, (2, 3, 4, 8)), (3, (37, 3, 72)), (19, (2, 5, 3, 1)), (2, (0, 2, 8))])
def test_results_and_gradients(where, count, shape):
    outs, lses = parts_of(where, count, shape)
    outs[0], lses[-1] = outs[0].mT.contiguous().mT, lses[-1].mT.contiguous().mT * 30
    found, expected = merge_attention(outs, lses), in_float64(outs, lses)
    incoming = [torch.randn_like(one) for one in found]
    ours = torch.autograd.grad(found, outs + lses, incoming)
    theirs = torch.autograd.grad(expected, outs + lses, [one.double() for one in incoming])
    torch.testing.assert_close([*found, *ours], [*expected, *theirs], atol=2e-5, rtol=2e-5, check_dtype=False)


def test_an_empty_part_counts_for_nothing(where):
    outs, lses = parts_of(where, 3, (4, 2, 16), torch.bfloat16)
    with torch.no_grad():
        outs[1].fill_(NAN), outs[2].fill_(INF), lses[1].fill_(-INF), lses[2].fill_(INF)
        outs[0][0], lses[0][:, 0] = NAN, -INF
    out, lse = merge_attention(outs, lses)
    assert torch.equal(out[1:], outs[0][1:]) and torch.equal(lse, lses[0]) and not out[0].any()
    gradients = torch.autograd.grad([out, lse], outs + lses, [torch.ones_like(out), torch.ones_like(lse)])
    assert [float(one.sum()) for one in gradients] == pytest.approx([96, 0, 0, 6, 0, 0], abs=1e-4)


def test_it_compiles_whole(where):
    outs, lses = parts_of(where, 2, (2, 5, 3, 16))
    compiled = torch.compile(merge_attention, fullgraph=True, backend="aot_eager")
    found, expected = (torch.autograd.grad(run(outs, lses)[0].square().sum(), lses) for run in (compiled, in_float64))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_bad_arguments_are_named():
    (a, b), (x, y) = parts_of("cpu", 2, (2, 5, 3, 16))
    for outs, lses, words in [
        ([], [], "at least one"),
        ([a, b], [x], "2 outs and 1 lses"),
        ([a, b[:1]], [x, y], r"outs\[1\] has shape"),
        ([a.transpose(1, 2)], [x], r"lses\[0\] has shape .* transpose"),
        ([a, b.half()], [x, y], r"outs\[1\] has dtype"),
        ([a], [x.half()], r"lses\[0\] has dtype"),
        ([a], [None], r"lses\[0\] must be a torch.Tensor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            merge_attention(outs, lses)
