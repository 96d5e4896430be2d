"""Generation over a cache."""

import pytest
import torch
from support import NAN, assert_accurate, inputs_for, randn

import flashtune
from flashtune import flash_attn_func, flash_attn_with_kvcache
from flashtune.measure.accuracy import Checker


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_close(got, expected):
    torch.testing.assert_close(got.float(), expected.float(), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize(
    "features",
    [
        {},
        {"queries": 5, "causal": True},
        {"queries": 3, "causal": True, "window": (100, -1), "sinks": True},
        {"softcap": 2.0, "alibi": True, "dtype": "float16"},
        {"page_size": 16},
        {"page_size": 5, "queries": 2, "causal": True},
        {"fp8_cache": True},
        {"fp8_cache": True, "page_size": 16, "dtype": "float16"},
        {"heads": 71, "kv_heads": 1, "dim": 40},
        {"heads": 2, "dim": 256},
        {"dtype": "float32"},
        {"mask": "keys"},
        {"mask": "dense", "queries": 4},
        {"varlen": True, "queries": 4, "causal": True, "page_size": 16},
    ],
    ids=str,
)
def test_decode_features(device, features):
    shape = {"batch": 4, "queries": 1, "keys": 600, "heads": 8, "kv_heads": 2} | features
    assert_accurate(inputs_for(device, "decode", lengths=[600, 0, 65, 333], spread=2.0, **shape))


@pytest.mark.parametrize("page_size", [0, 16, 48, 256])
@pytest.mark.parametrize("dim", [64, 128])
def test_chunked_prefill(device, page_size, dim):
    inputs = inputs_for(
        device,
        "decode",
        queries=150,
        keys=500,
        kv_heads=1,
        dim=dim,
        causal=True,
        page_size=page_size,
        lengths=[500, 201],
    )
    assert_accurate(inputs)


def test_packed_prefill_over_pages(device):
    assert_accurate(
        inputs_for(
            device, "forward", batch=3, queries=150, keys=300, kv_heads=1, varlen=True, causal=True, page_size=16
        )
    )


@pytest.mark.parametrize("splits", [1, 2, 7, 1000])
def test_any_number_of_splits(device, splits):
    inputs = inputs_for(device, "decode", batch=3, queries=1, keys=700, heads=8, kv_heads=2, lengths=[700, 3, 300])
    inputs.extra["num_splits"] = splits
    assert_accurate(inputs)


@pytest.mark.gpu
def test_a_large_uneven_batch(kernel_device):
    lengths = [20000, *range(299)]
    assert_accurate(
        inputs_for("cuda", "decode", batch=300, queries=1, keys=20000, heads=8, kv_heads=2, lengths=lengths)
    )


@pytest.mark.parametrize("queries", [1, 100])
@pytest.mark.parametrize("page_size", [0, 16])
def test_nan_where_nothing_is_valid(device, page_size, queries):
    lengths = [1, 33, 65, 127]
    inputs = inputs_for(
        device,
        "decode",
        batch=4,
        queries=queries,
        keys=128,
        heads=4,
        kv_heads=2,
        causal=True,
        page_size=page_size,
        lengths=lengths,
    )
    checker, tensors = Checker(inputs), inputs.tensors
    for number, length in enumerate(lengths):
        unused = torch.arange(length, 128, device=device)
        at = (tensors["block_table"][number, unused // 16].long(), unused % 16) if page_size else (number, unused)
        tensors["k"][at] = tensors["v"][at] = NAN
        if page_size:
            tensors["block_table"][number, -(-length // 16) :] = -1
    assert checker.refusal(checker.flashtune_results()) is None


@pytest.mark.parametrize("queries", [1, 100])
def test_left_pad_hides_nan(device, queries):
    inputs = inputs_for(device, "decode", queries=queries, keys=300, causal=True, lengths=[300, 200])
    inputs.tensors["cache_leftpad"] = ints(device, [37, 150])
    checker = Checker(inputs)
    for name in "kv":
        inputs.tensors[name][0, :37] = inputs.tensors[name][1, :150] = NAN
    assert checker.refusal(checker.flashtune_results()) is None


def test_cache_batch_idx_selects_rows(device):
    q, new, rows = randn(device, 2, 1, 4, 64), randn(device, 2, 1, 2, 64), ints(device, [3, 1])
    k, v = randn(device, 4, 100, 2, 64), randn(device, 4, 100, 2, 64)
    own_k, own_v, lengths = k[rows.long()], v[rows.long()], ints(device, [70, 9])
    out = flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=lengths, cache_batch_idx=rows)
    assert torch.equal(out, flash_attn_with_kvcache(q, own_k, own_v, new, new, cache_seqlens=lengths))
    assert torch.equal(k[rows.long()], own_k) and torch.equal(k[3, 70], new[0, 0])


def rotated(x, positions, cos, sin, interleaved):
    pairs = cos.shape[1]
    turn, x = torch.complex(cos.float(), sin.float())[positions][:, :, None], x.float().clone()
    first, second = (
        (x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2])
        if interleaved
        else (x[..., :pairs], x[..., pairs : 2 * pairs])
    )
    turned = torch.complex(first, second) * turn
    first[:], second[:] = turned.real, turned.imag
    return x.bfloat16()


@pytest.mark.parametrize(("interleaved", "causal", "pairs"), [(True, True, 32), (False, True, 24), (False, False, 32)])
def test_rotary(device, interleaved, causal, pairs):
    q, k, v = randn(device, 2, 3, 10, 64), randn(device, 2, 3, 2, 64), randn(device, 2, 3, 2, 64)
    caches, lengths = [randn(device, 2, 64, 2, 64) for _ in range(2)], ints(device, [40, 7])
    angles = torch.rand(64, pairs, device=device) * 6
    table = angles.cos().bfloat16(), angles.sin().bfloat16()
    positions = lengths[:, None].long() + torch.arange(3, device=device)
    copies = [cache.clone() for cache in caches]
    turned_q = rotated(q, positions if causal else positions[:, :1], *table, interleaved)
    expected = flash_attn_with_kvcache(
        turned_q, *copies, rotated(k, positions, *table, interleaved), v, cache_seqlens=lengths, causal=causal
    )
    out = flash_attn_with_kvcache(q, *caches, k, v, *table, lengths, causal=causal, rotary_interleaved=interleaved)
    assert_close(out, expected)
    assert_close(caches[0], copies[0])


def test_append_to_an_fp8_cache_divides_and_saturates(device):
    caches = [torch.zeros(1, 8, 1, 64, device=device).to(torch.float8_e4m3fn) for _ in range(2)]
    q, new, descale = (
        randn(device, 1, 1, 1, 64),
        torch.full((1, 1, 1, 64), 3.0, device=device).bfloat16(),
        torch.tensor(0.5, device=device),
    )
    new[..., 0] = 1e4
    out = flash_attn_with_kvcache(q, *caches, new, new, cache_seqlens=0, k_descale=descale, v_descale=descale)
    assert caches[0][0, 0, 0, :2].float().tolist() == [448, 6] and out[0, 0, 0, :2].tolist() == [224, 3]


@pytest.mark.parametrize("graph", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("paged", [False, True])
def test_token_by_token_equals_one_causal_forward(kernel_device, paged, graph):
    device, steps = kernel_device, 150 if kernel_device == "cuda" else 17
    q, k, v = (randn(device, 2, steps, heads, 64) for heads in (8, 2, 2))
    caches = [
        torch.full((20, 16, 2, 64) if paged else (2, 160, 2, 64), NAN, device=device, dtype=q.dtype) for _ in "kv"
    ]
    table = torch.randperm(20, device=device).int().view(2, 10) if paged else None
    lengths, token = ints(device, [0, 0]), [tensor[:, :1].clone() for tensor in (q, k, v)]

    def step():
        return flash_attn_with_kvcache(token[0], *caches, *token[1:], cache_seqlens=lengths, block_table=table)

    if graph:
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):  # with no warm-up: even the first call must not synchronise
            out = step()
    outs = []
    for position in range(steps):
        for target, source in zip(token, (q, k, v), strict=True):
            target.copy_(source[:, position : position + 1])
        outs.append(captured.replay() or out.clone() if graph else step())
        lengths += 1
    assert_close(torch.cat(outs, 1), flash_attn_func(q, k, v, causal=True))


def test_append_past_the_end_is_an_error_for_an_int(device):
    q, cache = randn(device, 1, 1, 2, 64), randn(device, 1, 16, 2, 64)
    with pytest.raises(ValueError, match=r"cache_seqlens \(16\) plus 1"):
        flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=16)


def test_a_short_query_takes_the_decode_path_unless_a_gradient_is_needed(kernel_device):
    q, k = randn(kernel_device, 1, 8, 1, 64), randn(kernel_device, 1, 2, 4096, 64)
    mask = torch.ones(1, 1, 1, 4096, dtype=torch.bool, device=kernel_device)
    explained = flashtune.explain(flashtune.scaled_dot_product_attention, q, k, k, mask, enable_gqa=True)
    assert list(explained.passes) == ["decode"]
    q, k = q.transpose(1, 2), k.transpose(1, 2)
    assert list(flashtune.explain(q, k, k).passes) == ["decode"]
    assert list(flashtune.explain(q.requires_grad_(), k, k).passes) == ["forward", "backward"]
