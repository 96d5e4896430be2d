"""FLASHTUNE_EMULATE: another card's kernels on the GPU at hand, and never mistaken for that card."""

import pytest
from support import python

from flashtune.core.errors import FlashtuneError
from flashtune.hardware.cards import CARDS
from flashtune.hardware.emulation import planned_device

H200 = CARDS["h200"].device


@pytest.mark.parametrize("unset", ["", " "])
def test_an_empty_variable_changes_nothing(monkeypatch, unset):
    monkeypatch.setenv("FLASHTUNE_EMULATE", unset)
    assert planned_device(H200) is H200


def test_it_has_the_cards_instructions_and_sram_and_the_hosts_sms(monkeypatch):
    monkeypatch.setenv("FLASHTUNE_EMULATE", "RTX 4090")
    device = planned_device(H200)
    assert (device.capability, device.runs_on, device.shared_per_block, device.sms) == (89, 90, 99 * 1024, 132)
    assert device.name == "NVIDIA GeForce RTX 4090 (emulated on NVIDIA H200)"


@pytest.mark.parametrize(
    ("card", "host", "said"),
    [
        ("a101", "h200", "FLASHTUNE_EMULATE names an unknown card 'a101'; choose one of a100"),
        ("rtx5090", "h200", "lacks its instructions"),
        ("h100", "b200", "lacks its instructions"),
        ("l4", "a100", "lacks its instructions"),
        ("a100", "rtx4090", "lacks its shared memory"),
    ],
)
def test_what_cannot_be_emulated_is_refused(monkeypatch, card, host, said):
    monkeypatch.setenv("FLASHTUNE_EMULATE", card)
    with pytest.raises(FlashtuneError, match=said):
        planned_device(CARDS[host].device)


ASSEMBLE = """
import os
from support import problem
from flashtune.hardware.cards import CARDS
from flashtune.hardware.emulation import planned_device
from flashtune.runtime import dispatch
from flashtune.tune.space import all_candidates

os.environ["FLASHTUNE_EMULATE"] = "a100"
call = all_candidates(problem("forward", dim=32), CARDS["a100"].device)[0].call
for device in (planned_device(CARDS["h200"].device), CARDS["a100"].device):
    chosen = dispatch.select(call, device)
    flags = chosen.binaries[0].cubin[48:52]  # of the ELF header; one of its bytes is the architecture
    print(chosen.choice.kernel, 90 in flags)
"""


@pytest.mark.compiles
def test_its_binaries_are_the_hosts_and_are_kept_apart_from_the_cards(tmp_path):
    done = python("-c", ASSEMBLE, TRITON_CACHE_DIR=tmp_path)
    assert done.stdout.splitlines() == ["ampere.forward True", "ampere.forward False"], done.stderr


@pytest.mark.gpu
def test_bench_says_so_and_tune_stores_nothing(profile_dir):
    bench = python("-m", "flashtune", "bench", "--suite", "fp32", "--peers", "none", FLASHTUNE_EMULATE="rtx3090")
    assert "RTX 3090 (emulated on " in bench.stdout, bench.stderr
    tune = python("-m", "flashtune", "tune", "--quick", FLASHTUNE_EMULATE="rtx3090")
    assert tune.returncode == 2 and "FLASHTUNE_EMULATE" in tune.stderr and not list(profile_dir.glob("*.json"))
