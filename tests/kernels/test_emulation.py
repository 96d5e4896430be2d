"""FLASHTUNE_EMULATE: another card's kernels on the GPU at hand, and never mistaken for that card."""

import ctypes
from itertools import product

import pytest
from support import problem, python

from flashtune.compiler.driver import check, libcuda, open_gpu
from flashtune.compiler.resources import Resources, resources_of
from flashtune.core.errors import FlashtuneError
from flashtune.hardware.cards import CARDS
from flashtune.hardware.cuda import cuda_device
from flashtune.hardware.emulation import planned_device
from flashtune.runtime.describe import call_of
from flashtune.runtime.dispatch import select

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


@pytest.mark.parametrize(("card", "host"), [*product(["a100", "a10", "rtx4090", "h100"], ["h200"]), ("a10", "l4")])
def test_padding_leaves_the_hosts_sm_as_many_programs_as_the_cards(monkeypatch, card, host):
    monkeypatch.setenv("FLASHTUNE_EMULATE", card)
    card, host = CARDS[card].device, CARDS[host].device
    device = planned_device(host)
    for threads, registers, shared in product((32, 128, 256), (24, 96, 255), range(0, card.shared_per_block, 1008)):
        program = Resources(threads, registers, 0, shared)
        padded = program._replace(shared_bytes=shared + program.padding_on(device))
        assert padded.blocks_per_sm(host) == program.blocks_per_sm(card)
        assert shared <= padded.shared_bytes <= host.shared_per_block
        assert (padded == program) == (program.blocks_per_sm(host) == program.blocks_per_sm(card))


@pytest.mark.gpu
@pytest.mark.parametrize("pass_", ["forward", "backward", "decode"])
def test_the_driver_agrees_on_the_occupancy(older_card, pass_):
    device, gpu = planned_device(cuda_device(0)), open_gpu(0)
    chosen = select(call_of(problem(pass_, queries=1 if pass_ == "decode" else 4096, keys=4096, dim=128)), device)
    for launch, binary in zip(chosen.plan.launches, chosen.binaries, strict=True):
        resources, blocks = resources_of(launch, binary), ctypes.c_int()
        with gpu:
            sizes = gpu.primary.load(binary), resources.threads, ctypes.c_size_t(binary.launch_bytes)
            check(libcuda().cuOccupancyMaxActiveBlocksPerMultiprocessor(ctypes.byref(blocks), *sizes), "asking")
        assert blocks.value == resources.blocks_per_sm(device), binary.name


ASSEMBLE = """
import os
from support import problem
from flashtune.hardware.cards import CARDS
from flashtune.hardware.emulation import planned_device
from flashtune.runtime import dispatch
from flashtune.tune.space import all_candidates

os.environ["FLASHTUNE_EMULATE"] = "rtx4090"
call = all_candidates(problem("forward", dim=256), CARDS["rtx4090"].device)[0].call
for device in (planned_device(CARDS["h200"].device), CARDS["rtx4090"].device):
    chosen = dispatch.select(call, device)
    binary = chosen.binaries[0]
    assert binary is dispatch.select(call, device).binaries[0]
    flags = binary.cubin[48:52]  # of the ELF header; one of its bytes is the architecture
    print(chosen.choice.kernel, 90 in flags, binary.launch_bytes > device.shared_per_block)
"""


@pytest.mark.compiles
def test_its_binaries_are_the_hosts_and_padded_and_are_kept_apart_from_the_cards(tmp_path):
    done = python("-c", ASSEMBLE, TRITON_CACHE_DIR=tmp_path)
    assert done.stdout.splitlines() == ["ampere.forward True True", "ampere.forward False False"], done.stderr


@pytest.mark.gpu
def test_bench_says_so_and_tune_stores_nothing(profile_dir):
    bench = python("-m", "flashtune", "bench", "--suite", "fp32", "--peers", "none", FLASHTUNE_EMULATE="rtx3090")
    assert "RTX 3090 (emulated on " in bench.stdout, bench.stderr
    tune = python("-m", "flashtune", "tune", "--quick", FLASHTUNE_EMULATE="rtx3090")
    assert tune.returncode == 2 and "FLASHTUNE_EMULATE" in tune.stderr and not list(profile_dir.glob("*.json"))
