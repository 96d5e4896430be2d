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

print(select(call_of(problem("forward", queries=4096)), CARDS["h100"].device).choice.kernel)
"""


def listing(*lines):
    return "\n".join(text if ":" in text else f" /*{n:04x}*/ {text} ;" for n, text in enumerate(lines))


def fault_of(*lines):
    return find_fault(listing(*lines))


def miscompiled():
    return lzma.decompress((ROOT / "tests/data/ptx/miscompiled-12.8.sass.xz").read_bytes()).decode()


def test_a_kernel_that_crashed_on_an_h200_is_found_out():
    assert find_fault(miscompiled()) == "a WGMMA's descriptor comes from UR59, which is unset"


@pytest.mark.parametrize("earlier", ["S2UR UR{}, SR_CTAID.X", "UMOV UR{}, 0x40000040", "UMOV UR{}, 0x10"])
def test_it_is_found_out_if_its_registers_were_used_before(earlier):
    uses = "".join(f" /*0000*/ {earlier.format(number)} ;\n" for number in range(63))
    assert "set for something else" in find_fault(uses + miscompiled())


@pytest.mark.parametrize(
    "stale",
    [
        ["S2UR UR7, SR_CTAID.X"],
        ["ULDC.64 UR6, c[0x0][0x210]"],
        ["ULDC UR6, c[0x0][0x210]"],
        ["LDG.E R9, desc[UR8][R2.64]", "R2UR UR6, R9"],
        ["S2R R9, SR_TID.X", "SHF.R.U32.HI R9, RZ, 0x5, R9", "STL [R1+0x8], R9", "LDL R3, [R1+0x8]", "R2UR UR7, R3"],
        ["UIADD3.X UR7, UR7, 0x40000040, URZ, UP0, !UPT"],
        ["UMOV UR7, 0x3", "@UP0 UMOV UR7, 0x40000040"],
        [".L_x_0:", "UIADD3 UR7, UR7, 0x1, URZ", "@P0 BRA `(.L_x_0)"],
    ],
)
def test_a_descriptor_is_not_made_from_something_else(stale):
    assert "set for something else" in fault_of(*DESCRIPTOR, *stale, MMA.format("R4"))


def swap(a, b):
    return [f"ULOP3.LUT {result}, {a}, {b}, URZ, 0x3c, !UPT" for result in (a, b, a)]


ADDRESS = ["S2UR UR9, SR_CgaCtaId", "USHF.R.U32.HI UR9, URZ, 0x4, UR9", "USGXT.U32 UR6, UR9, 0xe"]


@pytest.mark.parametrize(
    "sound",
    [
        ["UMOV UR7, URZ", "UIADD3 UR6, UP0, UR6, 0x2, URZ", "UIADD3.X UR7, UR7, -0x7fffffe0, URZ, UP0, !UPT"],
        [DESCRIPTOR[1], "UIADD3 UR6, UP0, UR6, -0x2, URZ", "UIADD3.X UR7, UR7, -0x1, URZ, UP0, !UPT"],
        ["UMOV UR7, URZ", "UMOV UR8, 0xfffffffe", "UMOV UR9, 0x7fffffdf", "UIADD3.64 UR6, UR6, -UR8, URZ"],
        ["UMOV UR7, UR6", "UMOV UR6, 0x40000040", *swap("UR6", "UR7")],
        ["MOV R8, UR6", "MOV R9, 0x40000040", "STL.64 [R1], R8", "LDL R3, [R1+0x4]", "R2UR UR7, R3"],
        ["HFMA2.MMA R3, -RZ, RZ, 2, 3.814697265625e-06", "R2UR UR7, R3"],
    ],
)
def test_the_ways_that_ptxas_makes_a_descriptor_are_sound(sound):
    assert fault_of(*ADDRESS, *sound, MMA.format("R4")) is None
    assert fault_of(*ADDRESS, *sound, *swap("UR6", "UR7"), MMA.format("R4")) is not None


def test_an_unusual_descriptor_is_sound_if_the_ptx_has_it():
    sass = listing(DESCRIPTOR[0], "UMOV UR7, 0x40000080", MMA.format("R4"))
    assert find_fault(sass) and not find_fault(sass, f"add.s64 %rd2, %rd1, {0x40000080 << 32 | 2};")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("/*", "/* "),
        ("/*0001*/", "0001"),
        (" ;", ""),
        ("HGMMA", "XMMA"),
        ("HGMMA", "IGMMA"),
        ("gdesc", "desc"),
        (".L_x_0:", ""),
        (".L_x_", "$L"),
        ("@P0 BRA `(.L_x_0)", "BRX R2"),
        ("@P0 BRA `(.L_x_0)", "EXIT"),
        ("gsb0, 0x0", "gsb0, all"),
    ],
)
def test_a_listing_that_cannot_be_followed_is_not_sound(old, new):
    sass = listing(*DESCRIPTOR, "@P0 BRA `(.L_x_0)", ".L_x_0:", MMA.format("R4"), WAIT.format(0))
    assert find_fault(sass) is None and "cannot be checked" in find_fault(sass.replace(old, new))


@pytest.mark.parametrize("sass", ["", "nvdisasm fatal: unknown format", " /*0000*/ EXIT ;"])
def test_a_listing_with_no_wgmma_is_not_sound(sass):
    assert "cannot be checked" in find_fault(sass)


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


def test_a_commit_of_its_own_ends_a_group_and_needs_no_descriptor():
    """The backward pass at head dim 192 has them."""
    commit, begun = "HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0", [*DESCRIPTOR, MMA.format("R4")]
    assert fault_of(*begun, commit, WAIT.format(1), "MOV R4, RZ") is None
    assert "overwrites" in fault_of(*begun, commit, WAIT.format(2), "MOV R4, RZ")
    assert "unknown form" in fault_of(*begun, commit.replace("RZ, gdesc", "R8, gdesc"))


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
    for other in (ptx.replace("-9223371899415822272", "-2"), f"mov.b64 %rd1, %rd8;\n{ptx}"):  # these may carry
        assert add_descriptors_in_halves(other) == other
