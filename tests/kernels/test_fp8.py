"""Queries, keys and values in FP8."""

import pytest
import torch
from support import NAN, assert_accurate, inputs_for, randn

from flashtune import flash_attn_func, flash_attn_qkvpacked_func, flash_attn_with_kvcache
from flashtune.measure.accuracy import Checker

FP8, ON_GPU = torch.float8_e4m3fn, torch.cuda.is_available()


def fp8_inputs(device, pass_="forward", **features):
    shape = {"queries": 700 if ON_GPU else 90, "heads": 4, "kv_heads": 2} | features
    return inputs_for(device, pass_, fp8_cache=True, fp8_queries=True, **shape)


@pytest.mark.parametrize(
    "features",
    [
        {},
        {"dim": 128, "causal": True, "spread": 6.0},
        {"dim": 256, "window": (30, 5), "batch": 1},
        {"dim": 80, "softcap": 5.0, "sinks": True, "batch": 1},
        {"dim": 128, "varlen": True, "causal": True, "alibi": True},
        {"varlen": True, "causal": True, "page_size": 16, "step": ((1, 60, 90), (1, 1, 70))},
        {"pass_": "decode", "queries": 2, "keys": 300, "dim": 128},
    ],
    ids=str,
)
def test_features(device, features):
    assert assert_accurate(fp8_inputs(device, **features))["out"].dtype == torch.bfloat16


@pytest.mark.parametrize("card", ["as it is", "without FP8"])
def test_descales_may_be_negative_absent_or_broadcast(kernel_device, monkeypatch, card):
    if card == "without FP8":
        monkeypatch.setattr("flashtune.core.device.Device.has_fp8", False)
    inputs = fp8_inputs(kernel_device, batch=1)
    inputs.tensors |= {
        "q_descale": torch.tensor(-1 / 256, device=kernel_device),
        "k_descale": torch.ones(2, device=kernel_device),
    }
    checker = Checker(inputs)
    del inputs.tensors["k_descale"]
    assert checker.refusal(checker.flashtune_results()) is None


def test_a_long_flat_tail_behind_a_sink_keeps_its_weight(device):
    keys = 2**15 if ON_GPU else 2**11
    q, k, v = (torch.zeros(1, length, 1, 64, device=device) for length in (130 if ON_GPU else 17, keys, keys))
    q[..., 0], k[:, 0, :, 0], v[:, 1:] = 8.0, 9.0, 1.0
    out = flash_attn_func(q.to(FP8), k.to(FP8), v.to(FP8))
    tail = (keys - 1) / (keys - 1 + torch.tensor(9.0).exp())
    torch.testing.assert_close(out.float().cpu(), tail.expand(out.shape), atol=0, rtol=2**-7)


def test_a_packed_neighbour_may_hold_nan(device):
    inputs = fp8_inputs(device, varlen=True, causal=True, heads=2)
    expected, first = inputs.run(), inputs.q_lengths[0]
    for name in "qkv":
        inputs.tensors[name][first:] = torch.tensor(NAN).to(FP8)
    assert torch.equal(inputs.run()[:first], expected[:first])


def test_it_works_packed_compiled_and_under_autocast(cpu_path):
    where = "cuda" if ON_GPU else "cpu"
    qkv, half = randn(where, 1, 200, 3, 2, 64).to(FP8), torch.tensor(0.5, device=where)
    expected = flash_attn_func(*qkv.unbind(2), q_descale=half)
    with torch.autocast(where, torch.float16):
        out = torch.compile(flash_attn_qkvpacked_func, fullgraph=True, backend="aot_eager")(qkv, q_descale=half)
    assert out.dtype == torch.bfloat16 and torch.equal(out, expected)


def test_what_it_cannot_do_is_an_error(cpu_path):
    wide = randn("cpu", 1, 4, 2, 16)
    narrow = wide.to(FP8)
    with pytest.raises(RuntimeError, match="no backward pass"):
        flash_attn_func(narrow.clone().requires_grad_(), narrow, narrow).sum().backward()
    with pytest.raises(TypeError, match="unless the keys and values are FP8 too"):
        flash_attn_func(narrow, wide, wide)
    with pytest.raises(TypeError, match="v has dtype"):
        flash_attn_func(narrow, narrow, wide)
    with pytest.raises(ValueError, match="q_descale is for"):
        flash_attn_func(wide, narrow, narrow, q_descale=torch.ones(1))
    with pytest.raises(TypeError, match="q has dtype"):
        flash_attn_with_kvcache(narrow, narrow, narrow)
