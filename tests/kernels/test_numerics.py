"""Scores and padding made to break a softmax."""

import pytest
import torch
from support import INF, NAN, assert_accurate, inputs_for

from flashtune import flash_attn_func
from flashtune.measure.accuracy import Checker
from flashtune.measure.inputs import raise_scores

DTYPES = ["bfloat16", "float16", pytest.param("float32", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("nats", "key"),
    [(10, 0), (20, 0), (30, 0), (20, 200), (30, 399), (100, 140), (3000, 140)],
)
def test_one_hot_rows(device, dtype, nats, key):
    # The largest error sits on one element of each head, so it takes many heads to make it a fair statistic.
    # The interpreter affords them only where they matter most: where the key leaves the others a share.
    size = {"queries": 400 if device == "cuda" else 40, "heads": 32 if device == "cuda" or nats < 20 else 2}
    inputs = inputs_for(device, batch=1, keys=400, dtype=dtype, **size)
    raise_scores(inputs, (torch.arange(400, device=device) == key) * nats)
    assert_accurate(inputs)


@pytest.mark.parametrize("nats", [21, 22, 23])
@pytest.mark.parametrize("shape", [{"queries": 32}, {"pass_": "decode", "queries": 1}], ids=["forward", "decode"])
def test_fp32_counts_blocks_that_each_weigh_less_than_a_sums_last_bit(device, shape, nats):
    inputs = inputs_for(device, **{"pass_": "forward"} | shape, batch=1, heads=2, keys=4096, dtype="float32")
    raise_scores(inputs, (torch.arange(4096, device=device) == 0) * nats)
    assert_accurate(inputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("slope", [1.0, -1.0, -0.05])
def test_scores_that_rise_or_fall_steeply_along_the_keys(device, dtype, causal, slope):
    """A maximum that is fixed after the first tile overflows on these, or leaves the first tile's weights to vanish."""
    keys = 1000 if device == "cuda" else 300
    inputs = inputs_for(
        device, batch=1, queries=keys if device == "cuda" else 40, keys=keys, dtype=dtype, causal=causal
    )
    raise_scores(inputs, torch.arange(keys, device=device) * slope)
    assert_accurate(inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_many_tiles_leave_the_safe_range_at_once(kernel_device, dim):
    inputs = inputs_for(kernel_device, batch=8, queries=1500, heads=8, dim=dim, causal=True, spread=40.0)
    assert_accurate(inputs)


def test_huge_equal_scores(device):
    q, k, v = (
        torch.full((1, 1, 1, 64), 133120.0, dtype=torch.bfloat16, device=device, requires_grad=True) for _ in range(3)
    )
    out = flash_attn_func(q, k, v)
    assert torch.equal(out, v)
    d_q, d_k, d_v = torch.autograd.grad(out, (q, k, v), torch.ones_like(out))
    assert not d_q.any() and not d_k.any() and (d_v == 1).all()


def test_huge_equal_scores_over_many_tiles(device):
    inputs = inputs_for(device, "forward", batch=1, queries=200, keys=512)
    for name in "qk":
        inputs.tensors[name].fill_(133120.0)
    assert_accurate(inputs)


@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-35, 50.0])
def test_any_scale(device, scale):
    inputs = inputs_for(device, batch=1, queries=150, keys=300, causal=True)
    inputs.extra["softmax_scale"] = scale
    assert_accurate(inputs)


@pytest.mark.parametrize("hidden", [False, -INF, "min"])
def test_fully_masked_rows(device, hidden):
    inputs = inputs_for(device, queries=200, causal=True, mask="keys")
    mask = torch.ones(2, 1, 1, 200, dtype=torch.bool, device=device)
    mask[1, ..., :150] = False
    if hidden is not False:
        mask = torch.where(mask, 0.0, torch.finfo(torch.bfloat16).min if hidden == "min" else hidden).bfloat16()
    inputs.tensors["attn_mask"] = mask
    results = Checker(inputs).flashtune_results() if hidden == "min" else assert_accurate(inputs)
    for name in ("out", "d_q", "d_k", "d_v"):
        assert results[name].isfinite().all()
        assert hidden == "min" or not results[name][1, :150].any()


def assert_nan_is_unseen(inputs, names, where, compared=slice(None)):
    checker = Checker(inputs)
    with torch.no_grad():
        for name in names:
            inputs.tensors[name][where] = NAN
    results = checker.flashtune_results()
    del results["lse"]
    for name, result in results.items():
        results[name] = checker.expected[name].clone()
        results[name][compared] = result[compared]
    assert checker.refusal(results) is None


def test_nan_in_the_padding(device):
    inputs = inputs_for(device, queries=150, mask="keys", lengths=[150, 70])
    assert_nan_is_unseen(inputs, "kv", (1, slice(70, None)))


def test_nan_before_a_window(device):
    inputs = inputs_for(device, queries=50, keys=300, causal=True, window=(37, -1))
    assert_nan_is_unseen(inputs, "kv", (slice(None), slice(300 - 50 - 37)))


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_nan_in_neighbouring_packed_sequences(kernel_device, dropout):
    inputs = inputs_for(kernel_device, batch=3, queries=150, varlen=True, dropout=dropout, lengths=[50, 150, 70])
    rows = torch.arange(270, device=kernel_device)
    assert_nan_is_unseen(inputs, "qkv", (rows < 50) | (rows >= 200), compared=slice(50, 200))


def test_nan_in_a_visible_key_is_not_hidden(device):
    inputs = inputs_for(device, "forward", batch=1, queries=200, keys=400)
    inputs.tensors["k"][0, 130, 0] = NAN
    out = inputs.run()
    assert out[:, :, 0].isnan().all() and out[:, :, 1].isfinite().all()
