"""Every config of the Ampere kernels. A Hopper runs them by emulation, and a machine with no GPU in the interpreter."""

import pytest
import torch
from support import assert_accurate, inputs_for, problem

from flashtune.bench.run import results_of
from flashtune.core.kernel import Choice
from flashtune.hardware.cards import CARDS
from flashtune.kernels.ampere.backward.plan import Backward, Config, tiling_of
from flashtune.measure.accuracy import Checker
from flashtune.measure.inputs import raise_scores
from flashtune.runtime import passes
from flashtune.runtime.dispatch import device_of
from flashtune.tune.space import all_candidates


def every_policy(wanted, where):
    candidates = all_candidates(wanted, device_of(torch.empty(0, device=where).device))
    ours = [candidate.choice for candidate in candidates if candidate.kernel.family == "ampere"]
    assert ours, f"no config fits {wanted}"
    return [passes.Policy(forced={wanted.pass_: choice}, use_profiles=False, poison=True) for choice in ours]


@pytest.mark.parametrize("pass_", ["forward", "backward"])
@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (72, 72), (128, 128), (192, 128), (256, 256)])
def test_every_config_meets_the_accuracy_rule(ampere_device, pass_, dim, v_dim):
    """The peak lies in a full block of the queries, so their tiles are redone."""
    queries = 150 if ampere_device == "cuda" else 40
    shape = {"batch": 1, "queries": queries, "keys": 330, "heads": 1, "dim": dim, "v_dim": v_dim, "causal": True}
    inputs = inputs_for(ampere_device, pass_, **shape)
    if pass_ == "forward":
        raise_scores(inputs, (torch.arange(330, device=ampere_device) == 70) * 200.0)
    checker = Checker(inputs)
    for policy in every_policy(problem(pass_, **shape), ampere_device):
        with passes.using(policy):
            assert checker.refusal(checker.flashtune_results()) is None, policy.forced


@pytest.mark.parametrize("features", [{"window": (70, 20), "dropout": 0.2}, {"varlen": True, "softcap": 5.0}], ids=str)
def test_d_s_may_borrow_the_buffer_of_d_out(ampere_device, features):
    """Over several steps and heads, each of which must get its own dO back."""
    shape = {"batch": 2, "queries": 140, "heads": 2, "kv_heads": 1, "dim": 128} | features
    config = Config(128, 64, 8, 8)
    assert tiling_of(problem(**shape), config).d_s_borrows
    with passes.using(passes.Policy({"backward": Choice.of(Backward(), config)}, use_profiles=False, poison=True)):
        assert_accurate(inputs_for(ampere_device, **shape))


@pytest.mark.parametrize(
    ("card", "dim", "heads", "default"),
    [
        ("rtx4090", 80, 16, Config(128, 64, 8, 4)),
        ("rtx4090", 96, 16, Config(128, 64, 8, 8)),
        ("rtx4090", 96, 1, Config(64, 64, 4, 2)),
        ("rtx4090", 128, 16, Config(64, 64, 4, 2)),
        ("a100", 96, 16, Config(64, 64, 4, 2)),
    ],
    ids=lambda value: str(value).upper(),
)
def test_eight_warps_replace_a_lone_program_of_four(card, dim, heads, default):
    configs = Backward().configs(problem(queries=4096, heads=heads, dim=dim), CARDS[card].device)
    assert configs[0] == default and Config(128, 64, 8, 8) in configs


@pytest.mark.parametrize("split", [False, True])
def test_a_group_is_summed_in_one_program_or_in_several(ampere_device, split):
    shape = {"batch": 1, "queries": 200, "heads": 6, "kv_heads": 2, "window": (70, 20)}
    policies = every_policy(problem(**shape), ampere_device)
    with passes.using(next(p for p in policies if ("split_heads", split) in p.forced["backward"].settings)):
        assert_accurate(inputs_for(ampere_device, **shape))


@pytest.mark.gpu
def test_all_but_dq_has_the_same_bits_on_every_run(ampere_device):
    inputs = inputs_for(ampere_device, queries=2000, heads=8, kv_heads=2, dim=128, causal=True)
    first, *later = (results_of(inputs.run, inputs) for _ in range(5))
    assert all(torch.equal(first[name], one[name]) for one in later for name in first if name != "d_q")
