"""A forward pass with too few tiles of queries splits its keys."""

from dataclasses import replace

import pytest
import torch
from support import assert_accurate, inputs_for, problem

from flashtune.core.plan import Plan
from flashtune.hardware.cards import CARDS
from flashtune.kernels.common import key_splits
from flashtune.kernels.registry import kernels_for
from flashtune.measure.accuracy import Checker
from flashtune.measure.inputs import raise_scores
from flashtune.runtime.describe import call_of
from flashtune.runtime.request import Options

CHUNK = problem("forward", batch=1, queries=256, keys=32768, heads=8, kv_heads=1, dim=128, causal=True)


@pytest.fixture
def joins(monkeypatch):
    """Even short sequences are split, as on a large card. Lists the launches that join them."""
    found, add = [], Plan.add
    split = key_splits.with_key_splits

    def note(plan, function, *arguments, **options):
        found.extend([function] * (function is key_splits.join_kernel))
        add(plan, function, *arguments, **options)

    def on_a_large_card(plan, call, device, *tiles):
        return split(plan, call, replace(device, sms=132), *tiles)

    for module in ("portable.forward_plan", "ampere.forward.plan", "hopper.forward.plan", "hopper.wide.plan"):
        monkeypatch.setattr(f"flashtune.kernels.{module}.with_key_splits", on_a_large_card)
    monkeypatch.setattr(key_splits, "FEWEST_KEYS", 90)
    monkeypatch.setattr(Plan, "add", note)
    return found


@pytest.mark.parametrize(
    "features",
    [
        {"causal": True, "queries": 200, "heads": 1, "batch": 1},
        {"mask": "keys", "dropout": 0.2, "dim": 80, "dtype": "float16", "heads": 1},
        {"pass_": "forward", "causal": True, "sinks": True, "alibi": True, "softcap": 5.0, "kv_heads": 1},
        {"pass_": "forward", "causal": True, "page_size": 16, "lengths": [300, 20], "kv_heads": 1},
        {"pass_": "forward", "dim": 512, "causal": True, "batch": 1, "kv_heads": 1},
    ],
    ids=str,
)
def test_split_keys_give_the_whole_result(kernel_device, joins, features):
    assert_accurate(inputs_for(kernel_device, **{"queries": 80, "keys": 300} | features))
    assert joins


@pytest.mark.parametrize(("pass_", "slope"), [("forward", 30.0), ("backward", 3.0), ("backward", -0.3)])
def test_splits_may_differ_hugely_in_their_scores(kernel_device, joins, pass_, slope):
    inputs = inputs_for(kernel_device, pass_, batch=1, queries=80, keys=300, heads=1)
    raise_scores(inputs, torch.arange(300, device=kernel_device) * slope)
    assert_accurate(inputs)
    assert joins


def test_fp32_counts_keys_that_weigh_less_than_a_sums_last_bit_in_each_split(joins):
    where = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = inputs_for(where, batch=1, queries=64, keys=4096, heads=2, dtype="float32")
    raise_scores(inputs, (torch.arange(4096, device=where) == 0) * 23)
    checker = Checker(inputs)
    assert checker.refusal({"out": inputs.run().detach()}) is None


@pytest.mark.parametrize(
    ("changes", "options", "programs"),
    [({}, {}, 128), ({}, {"deterministic": True}, 16), ({"keys": 1024}, {}, 16), ({"batch": 5}, {}, 80)],
)
def test_only_a_call_that_would_leave_the_card_idle_is_split(changes, options, programs):
    wanted, card = replace(CHUNK, **changes), CARDS["h200"].device
    kernel = kernels_for(card, "forward")[0]
    plan = kernel.plan(call_of(wanted, None, Options(**options)), kernel.configs(wanted, card)[0], card)
    assert wanted.routed(may_decode=True).pass_ == "forward" and plan.launches[0].programs == programs
