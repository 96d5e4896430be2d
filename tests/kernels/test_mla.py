"""Decoding against MLA's latent cache, whose first 512 columns are also the values."""

from itertools import pairwise

import pytest
import torch
from support import NAN, assert_accurate, inputs_for, randn, recorded

from flashtune import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flashtune.measure.accuracy import Checker

ON_GPU = torch.cuda.is_available()
KEYS = 3000 if ON_GPU else 100


def latent_inputs(device, queries=1, heads=8, lengths=(KEYS, 0, 33), **features):
    shape = {"batch": len(lengths), "queries": queries, "keys": KEYS, "heads": heads, "kv_heads": 1, "causal": True}
    return inputs_for(device, "decode", dim=576, v_dim=512, lengths=list(lengths), spread=2.0, **shape | features)


@pytest.mark.parametrize(
    "features",
    [
        {},
        {"queries": 3, "heads": 6, "page_size": 64, "dtype": "float16"},
        {"page_size": 1, "window": (40, -1), "sinks": True, "softcap": 5.0},
        {"queries": 4, "heads": 2, "page_size": 24, "draft": True, "causal": False},
        {"queries": 2, "heads": 4, "page_size": 16, "varlen": True},
        {"queries": 2, "heads": 15, "page_size": 32},
        {"queries": 3, "heads": 13, "page_size": 16, "window": (40, -1), "alibi": True},
        {"fp8_cache": True, "heads": 4},
        {"fp8_cache": True, "queries": 2, "page_size": 32, "dtype": "float16"},
        {"fp8_cache": True, "page_size": 3, "sinks": True},
        {"dtype": "float32", "heads": 4, "kv_heads": 2, "alibi": True},
        pytest.param({"queries": 4, "heads": 128, "page_size": 64}, marks=pytest.mark.gpu),
        pytest.param({"heads": 128, "lengths": [KEYS] * 64}, marks=pytest.mark.gpu),
        pytest.param(
            {"heads": 16, "queries": 2, "lengths": range(0, KEYS, 11), "page_size": 256}, marks=pytest.mark.gpu
        ),
    ],
    ids=str,
)
def test_features(device, features):
    with recorded() as ran:
        assert_accurate(latent_inputs(device, **features))
    assert [(one.call.problem.pass_, one.call.has_values_in_keys) for one in ran] == [("decode", True)]


def test_a_packed_sequence_has_the_same_bits_beside_one_with_more_queries(device):
    q, cache = randn(device, 7, 8, 576), randn(device, 4, 64, 1, 576)
    table, lengths = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([[0, 1], [2, 3]], [100, 90]))

    def first_row(*offsets):
        count, cu_queries = len(offsets) - 1, torch.tensor(offsets, dtype=torch.int32, device=device)
        cached = {"block_table": table[:count], "seqused_k": lengths[:count], "causal": True, "deterministic": True}
        sizes = max(b - a for a, b in pairwise(offsets)), 128
        return flash_attn_varlen_func(q[: offsets[-1]], cache, cache[..., :512], cu_queries, None, *sizes, **cached)[0]

    assert torch.equal(first_row(0, 1), first_row(0, 1, 7))


@pytest.mark.parametrize("splits", [0, 3])
def test_unused_slots_may_hold_nan(device, splits):
    inputs = latent_inputs(device, 2, 4, (70, 1), page_size=16)
    checker, (cache, table) = Checker(inputs), (inputs.tensors[name] for name in ("k", "block_table"))
    cache[table[0, 4], 6:] = cache[table[1, 0], 1:] = cache[table[1, 1:].long()] = NAN
    table[0, 5:], inputs.extra["num_splits"] = -1, splits
    assert checker.refusal(checker.flashtune_results()) is None


def test_values_that_are_no_view_are_read_as_they_are(device):
    inputs = latent_inputs(device, heads=4, lengths=[70])
    assert_accurate(inputs)
    inputs.tensors["v"] = torch.randn_like(inputs.tensors["k"])[..., :512]  # the same shape and strides
    assert_accurate(inputs)


@pytest.mark.parametrize("compiled", [False, True])
def test_appending(device, compiled):
    q, whole = randn(device, 2, 2, 4, 576), randn(device, 2, 40, 1, 576)
    lengths, cache, new = torch.full((2,), 38, dtype=torch.int32, device=device), whole.clone(), whole[:, 38:]
    cache[:, 38:] = NAN

    def step(q, cache, new):
        return flash_attn_with_kvcache(q, cache, cache[..., :512], new, new[..., :512], cache_seqlens=lengths)

    with recorded() as ran:
        out = (torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step)(q, cache, new)
    assert torch.equal(cache, whole) and ran[-1].call.has_values_in_keys
    assert torch.equal(out, flash_attn_with_kvcache(q, whole, whole[..., :512], cache_seqlens=lengths + 2))


@pytest.mark.gpu
def test_a_graph_follows_the_lengths(kernel_device):
    inputs, graph = latent_inputs("cuda", 2, 16, page_size=64), torch.cuda.CUDAGraph()
    inputs.run()
    with torch.cuda.graph(graph):
        out = inputs.run()
    inputs.k_lengths = [5, KEYS, 700]
    inputs.tensors["cache_seqlens"].copy_(torch.tensor(inputs.k_lengths))
    graph.replay()
    assert Checker(inputs).refusal({"out": out}) is None


def test_what_it_cannot_do_is_an_error():
    where = "cuda" if ON_GPU else "cpu"
    q, cache, cos = randn(where, 1, 1, 2, 576, grad=True), randn(where, 1, 8, 1, 576), randn(where, 8, 32)
    with pytest.raises(RuntimeError, match="no backward pass"):
        flash_attn_with_kvcache(q, cache, cache[..., :512]).sum().backward()
    new = cache[:, :1].clone()
    with pytest.raises(ValueError, match="rotate its last 64"):
        flash_attn_with_kvcache(q, cache, cache[..., :512], new, new[..., :512], cos, cos, 3)
    if ON_GPU:
        with pytest.raises(ValueError, match="in fp32 or FP8 only over a cache"):
            flash_attn_func(q.float(), cache.float(), cache.float()[..., :512])
