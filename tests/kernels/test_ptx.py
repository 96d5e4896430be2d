"""The PTX rewrites, on what each supported Triton really emits. store_ptx.py writes those files."""

import lzma
import re
from itertools import pairwise

import pytest
from ptx_checks import barrier_faults
from support import ROOT

from flashtune.compiler.ptx import (
    ReplicateConsumer,
    RewriteError,
    drop_group_syncs,
    drop_syncs_before_waits,
    evict_first,
    share_operands,
)
from flashtune.kernels.hopper.parts import mbarriers

RELEASES = ["3.6", "3.7", "3.8", "3.9"]
REPLICATE = ReplicateConsumer(4, 112, 32)
MMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r90,%r91}, {OPERAND}, %rd1, p, 1, 1, 0;"


def stored(kernel, release):
    return lzma.decompress((ROOT / f"tests/data/ptx/{kernel}-{release}.ptx.xz").read_bytes()).decode()


def instructions(ptx):
    return [line for line in map(str.strip, ptx.splitlines()) if ";" in line and not line.startswith((".", "//"))]


def syncs_before_waits(ptx):
    lines = instructions(ptx)
    return sum("bar.sync" in a and b.startswith("mbarrier.try_wait") for a, b in pairwise(lines))


@pytest.mark.parametrize("release", RELEASES)
def test_no_sync_is_left_before_a_wait_and_nothing_else_goes(release):
    before = stored("forward", release)
    after = drop_syncs_before_waits(before)
    assert syncs_before_waits(before) > 0 and syncs_before_waits(after) == 0
    assert len(instructions(before)) - len(instructions(after)) == syncs_before_waits(before)


@pytest.mark.parametrize("release", RELEASES)
def test_only_the_syncs_of_one_warp_group_are_dropped(release):
    before = stored("forward", release)
    dropped = set(instructions(before)) - set(instructions(drop_group_syncs(before)))
    assert {" ".join(line.split()) for line in dropped} == {"bar.sync 0, 128;"}


@pytest.mark.parametrize("release", RELEASES)
def test_the_consumer_is_replicated(release):
    before = stored("forward", release)
    ptx = REPLICATE(before)
    assert ".reqntid 640" in ptx and ".maxnreg 96" in ptx
    assert set(re.findall(r"setmaxnreg\.(\w+)\S+ (\d+)", ptx)) == {("inc", "112"), ("dec", "32")}
    assert not re.search(r"bar\.sync\s+0,|mov\.u32\s+%r\d+, %tid\.x", ptx)
    assert ptx.count("@first mbarrier.init") == len(re.findall(r"@%p\d+ mbarrier\.init", before)) > 0


@pytest.mark.parametrize("release", RELEASES)
def test_row_sums_read_the_registers_that_p_v_reads(release):
    mmas = re.findall(r"wgmma\S+m64n(\d+)k16\S+ \{[^}]*\}, \{([^}]*)\}", share_operands(stored("forward", release)))
    p_v, row_sums = ([operand for columns, operand in mmas if columns == wanted] for wanted in ("64", "8"))
    assert p_v == row_sums != []


@pytest.mark.parametrize("release", RELEASES)
def test_every_tma_load_of_the_decode_kernel_evicts_first(release):
    before = stored("decode", release)
    assert evict_first(before).count("L2::cache_hint") == before.count("cp.async.bulk.tensor") > 0


@pytest.mark.parametrize("rewrite", [REPLICATE, drop_group_syncs, drop_syncs_before_waits, share_operands, evict_first])
def test_a_rewrite_that_matches_nothing_raises(rewrite):
    with pytest.raises(RewriteError):
        rewrite(".visible .entry kernel() { ret; }")


@pytest.mark.parametrize("unknown", ["bar.sync 0;", "bar.sync 7, 64;", "mbarrier.init.shared.b64 [%r1], 1;"])
def test_replication_refuses_what_the_groups_would_share(unknown):
    with pytest.raises(RewriteError):
        REPLICATE(stored("forward", "3.8") + unknown)


@pytest.mark.parametrize(
    "between",
    [
        "add.s32 %r1, %r1, 1;",
        "add.s32 %r3, %r3, 1;",
        "@%p1 mov.b32 %r3, %r7;",
        "ld.shared.v2.b32 {%r8, %r3}, [%r9];",
        "{ .reg .b32 t; mov.u32 t, 1; cvt.rn.bf16x2.f32 %r4, %r8, %r9; }",
        "wgmma.wait_group.sync.aligned 0;",
        "$L__BB0_1:",
    ],
)
def test_an_operand_is_shared_only_while_it_holds_the_same(between):
    def program(middle):
        first, second = MMA.replace("OPERAND", "%r1,%r2"), MMA.replace("OPERAND", "%r3,%r4")
        return "\n".join(["mov.b32 %r3, %r1;", "mov.b32 %r4, %r2;", first, middle, second])

    assert share_operands(program("add.s32 %r7, %r1, %r3;")).count("{%r1,%r2}") == 2
    with pytest.raises(RewriteError):
        share_operands(program(between))


@pytest.mark.parametrize("kernel", ["forward", "decode"])
def test_a_barrier_with_two_users_is_noticed(kernel):
    ptx = stored(kernel, "3.8")
    first, second = list(dict.fromkeys(re.findall(r"\[at\+-\d+\]", ptx)))[:2]
    shared_use = re.sub(rf"((?:arrive|try_wait)[^\[;]*){re.escape(second)}", rf"\1{first}", ptx)
    overlapping = ptx.replace(second, f"[at+{int(first[4:-1]) + 8}]")
    assert not barrier_faults(ptx) and barrier_faults(shared_use) and barrier_faults(overlapping)


def test_the_allocator_hands_out_each_barrier_once():
    wanted = ((2, 9), (8, 4), (1, 1), (21, 1))
    places = [mbarriers._offset(wanted, n) + 8 * index for n, (count, _) in enumerate(wanted) for index in range(count)]
    assert places == list(range(-mbarriers.SPARE_BYTES, 0, 8))
    with pytest.raises(ValueError, match="264 bytes, of 256"):
        mbarriers._offset((*wanted, (1, 1)), 0)
