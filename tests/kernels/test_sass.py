"""The checks for faults of ptxas."""

import lzma

import pytest
from support import ROOT, python

from flashtune.compiler.ptx import add_descriptors_in_halves
from flashtune.compiler.sass import find_fault

DESCRIPTOR = ["UMOV UR6, 0x40", "UMOV UR7, 0x40000040"]
MMA = "HGMMA.64x32x16.F32.BF16 R24, {}, gdesc[UR4], R24, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, {:#x}"
HOPPER_FORWARD = """
from support import problem
from flashtune.hardware.cards import CARDS
from flashtune.runtime.describe import call_of
from flashtune.runtime.dispatch import select

print(select(call_of(problem("forward", queries=1024)), CARDS["h100"].device).choice.kernel)
"""


def fault_of(*lines):
    return find_fault("\n".join(text if ":" in text else f" /*{n:04x}*/ {text} ;" for n, text in enumerate(lines)))


def test_a_kernel_that_crashed_on_an_h200_is_found_out():
    sass = lzma.decompress((ROOT / "tests/data/ptx/miscompiled-12.8.sass.xz").read_bytes()).decode()
    assert find_fault(sass) == "a WGMMA's descriptor comes from UR59, which is unset"


@pytest.mark.compiles
def test_compiling_a_hopper_kernel_prints_nothing(tmp_path):
    done = python("-c", HOPPER_FORWARD, TRITON_CACHE_DIR=tmp_path)
    assert (done.stdout, done.stderr) == ("hopper.forward\n", "")


def test_a_descriptor_is_followed_through_spills():
    spilled = ["MOV R9, UR20", "R2UR UR6, R9", DESCRIPTOR[1], MMA.format("R4")]
    assert fault_of("UMOV UR20, 0x40", *spilled) is None
    assert "UR20" in fault_of(*spilled)
    assert "UR20" in fault_of("@P0 BRA `(.L_x_0)", "UMOV UR20, 0x40", ".L_x_0:", *spilled)


def test_an_operand_in_shared_memory_needs_its_descriptor_too():
    both = "HGMMA.64x32x16.F32.BF16 R24, gdesc[UR4], R24, gsb0"
    assert "UR5" in fault_of(*DESCRIPTOR, both)
    assert fault_of(*DESCRIPTOR, "UIADD3.64 UR4, UR6, 0x2, URZ", both) is None


@pytest.mark.parametrize(
    ("left_in_flight", "write", "is_fault"),
    [
        (0, "MOV R11, RZ", False),
        (1, "MOV R11, RZ", True),
        (1, "MOV R7, RZ", False),
        (2, "MOV R7, RZ", True),
        (2, "LDS.128 R0, [R20]", False),
        (2, "IMAD.WIDE R10, R0, R1, R2", True),
        (2, "STS [R4], R8", False),
    ],
)
def test_operands_are_in_use_until_their_wait(left_in_flight, write, is_fault):
    fault = fault_of(*DESCRIPTOR, MMA.format("R4"), MMA.format("R8"), WAIT.format(left_in_flight), write)
    assert (fault is not None) == is_fault


def test_an_operand_is_followed_round_a_loop():
    loop = [".L_x_0:", "MOV R4, R40", MMA.format("R4")]
    assert "MOV at 0x0003" in fault_of(*DESCRIPTOR, *loop, "@P0 BRA `(.L_x_0)", WAIT.format(0))
    assert fault_of(*DESCRIPTOR, *loop, WAIT.format(0), "@P0 BRA `(.L_x_0)") is None


def test_only_descriptors_are_added_in_halves():
    ptx = """cvt.u64.u32 %rd1, %r1;
    add.s64 %rd2, %rd1, -9223371899415822272;
    add.s64 %rd3, %rd1, 16;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r2}, {%r3}, %rd2, p, 1, 1, 0;"""
    before, after = ptx.split("\n"), add_descriptors_in_halves(ptx).split("\n")
    assert f"add.u32 low, low, 64; mov.b64 %rd2, {{low, {0x80000020}}};" in after.pop(1)
    assert after == [before[0], *before[2:]]
