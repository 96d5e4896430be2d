"""Sequences whose keys fit one tile."""

import pytest
from support import assert_accurate, inputs_for, problem

from flashtune.hardware.cards import CARDS
from flashtune.runtime import dispatch, passes
from flashtune.tune.space import all_candidates

H100 = CARDS["h100"].device
CASES = {
    "windows of an image": {"queries": 49, "dim": 32},
    "a prompt, in splits": {"batch": 1, "queries": 600, "keys": 77, "heads": 4, "kv_heads": 1, "dim": 40, "v_dim": 24},
    "causal, more queries": {"queries": 150, "keys": 64, "causal": True, "dtype": "float16"},
    "window, more keys": {"queries": 30, "keys": 128, "window": (20, 3), "softcap": 5.0, "alibi": True},
    "dropout and padding": {"queries": 70, "keys": 60, "dropout": 0.2, "mask": "keys", "sinks": True},
    "dense mask": {"queries": 20, "keys": 33, "mask": "dense"},
}


@pytest.mark.parametrize("name", CASES)
def test_one_sweep_gives_every_gradient(name):
    inputs = inputs_for("cuda" if not dispatch.INTERPRETED else "cpu", **CASES[name])
    candidates = all_candidates(inputs.problem, dispatch.device_of(inputs.d_out.device))
    choice = next(c.choice for c in candidates if getattr(c.config, "one_sweep", False))
    with passes.using(passes.Policy(forced={"backward": choice}, poison=True)):
        assert_accurate(inputs)


@pytest.mark.parametrize("shape", [{"keys": 129}, {"keys": 0}, {"keys": 20, "varlen": True}])
def test_one_sweep_is_offered_only_if_the_keys_surely_fit(shape):
    assert not any(getattr(c.config, "one_sweep", False) for c in all_candidates(problem(**shape), H100))


@pytest.mark.parametrize(
    ("wanted", "family"),
    [
        (problem("forward", batch=4096, queries=49, dim=32), "portable"),
        (problem("forward", batch=4096, queries=65, dim=32), "hopper"),
        (problem("forward", batch=1, heads=12, kv_heads=12, queries=512), "portable"),
        (problem("forward", batch=8, heads=12, kv_heads=12, queries=512), "hopper"),
        (problem("forward", batch=1, heads=1, kv_heads=1, queries=2048), "hopper"),
        (problem(batch=4096, queries=49, dim=32), "portable"),
        (problem(batch=4096, queries=49, dim=32, varlen=True), "hopper"),
        (problem(batch=2, queries=4096, keys=77), "portable"),
        (problem(batch=80, queries=4096, keys=77), "hopper"),
    ],
    ids=str,
)
def test_the_default_on_hopper_is_the_family_whose_tiles_fit(wanted, family):
    kernels = dispatch.in_default_order(dispatch.usable_kernels(wanted, H100), wanted, H100)
    assert kernels[0].family == family and {kernel.family for kernel in kernels} == {"hopper", "portable"}
