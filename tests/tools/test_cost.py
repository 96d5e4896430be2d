"""The cost model beside timings of the Ampere kernels, taken on an H200 that emulated an A100 (Triton 3.6).

With `occupancy_of`, each program's shared memory was padded until no more of them shared an SM than on that card.
"""

import json
from dataclasses import replace
from statistics import geometric_mean

import pytest
from support import ROOT, problem

from flashtune.core.problem import Problem
from flashtune.hardware.cards import CARDS, known_card
from flashtune.kernels.registry import kernels_for
from flashtune.tune.cost import estimate_us
from flashtune.tune.space import all_candidates, shortlist

MEASURED = json.loads((ROOT / "tests/data/emulated-a100.json").read_text())
A100 = CARDS["a100"].device


def estimated_and_measured(case):
    wanted = Problem(**{name.replace("pass", "pass_"): value for name, value in case["problem"].items()})
    kernel = kernels_for(A100, wanted.pass_)[0]
    host = CARDS["h200"]
    shared_per_sm = CARDS[case.get("occupancy_of", "h200")].device.shared_per_sm
    host = replace(host, device=replace(host.device, shared_per_sm=shared_per_sm))
    for timing in case["timings"]:
        footprint = kernel.footprint(wanted, replace(kernel.configs(wanted, A100)[0], **timing["config"]))
        yield estimate_us(wanted, footprint, host, timing["spill_bytes"]), timing["time_us"]


def test_the_config_that_it_ranks_first_is_near_the_fastest():
    cases = [list(estimated_and_measured(case)) for case in MEASURED]
    losses = [min(pairs)[1] / min(measured for _, measured in pairs) for pairs in cases]
    assert max(losses) < 1.08 and geometric_mean(losses) < 1.02


def test_every_estimate_is_within_a_quarter():
    ratios = [estimated / measured for case in MEASURED for estimated, measured in estimated_and_measured(case)]
    assert 0.75 < min(ratios) and max(ratios) < 1.25


@pytest.mark.parametrize("card", [name for name, card in CARDS.items() if card.device.capability // 10 in (8, 12)])
@pytest.mark.parametrize("pass_", ["forward", "backward"])
def test_tune_tries_both_families_and_the_model_prefers_the_new_one(card, pass_, monkeypatch):
    monkeypatch.setattr("flashtune.kernels.common.gluon_base.INTERPRETED", False)
    device = known_card(card).device
    tried = shortlist(all_candidates(problem(pass_, batch=4, queries=4096, heads=16, dim=128), device), device)
    assert [candidate.kernel.family for candidate in tried].count("ampere") >= 4
    assert tried[-1].kernel.family == "portable"
    assert min(tried, key=lambda candidate: candidate.estimate_us(device)).kernel.family == "ampere"


@pytest.mark.parametrize(
    ("wanted", "settings"),
    [
        (problem(queries=4096, dim=64), {"block_inner": 32}),
        (problem(queries=4096, dim=128), {"separate_dk_dv": True}),
        (problem(queries=4096, dim=256), {"block_outer": 32}),
        (problem("decode", queries=16, keys=8192, heads=32, kv_heads=8, dim=128), {"warps": 8}),
    ],
    ids=str,
)
def test_a_b200_defaults_to_the_config_that_spills_less(wanted, settings):
    kernel = kernels_for(CARDS["b200"].device, wanted.pass_)[0]
    on_b200, on_h200 = (kernel.configs(wanted, CARDS[n].device) for n in ("b200", "h200"))
    assert vars(on_b200[0]).items() >= settings.items() and on_b200[0] != on_h200[0] and set(on_b200) == set(on_h200)
