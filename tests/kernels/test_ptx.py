"""The PTX rewrites, on what each supported Triton really emits. store_ptx.py writes those files."""

import lzma
import re
from itertools import pairwise

import pytest
from ptx_checks import barrier_faults
from support import ROOT, python

from flashtune.compiler.ptx import (
    MissedOptimisation,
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
def test_the_backward_kernel_loses_the_syncs_of_its_warp_groups_and_nothing_else(release):
    before = stored("backward", release)
    kept = [line for line in instructions(before) if not re.match(r"bar(rier)?\.sync\s+\d+, 128;", line)]
    assert instructions(drop_group_syncs(before)) == kept != instructions(before)


SYNC, STORE, LOAD = "bar.sync 0, 128;", "st.shared.b32 [%r1], %r2;", "ld.shared.b32 %r3, [%r4];"
ARRIVE = "{ elect.sync _|p, -1; @p mbarrier.arrive.shared.b64 _, [at+-8]; }"
WAIT = "{ again: mbarrier.try_wait.parity.shared.b64 p, [at+-8], %r5; @!p bra.uni again; }"
WGMMA = MMA.replace("OPERAND", "%r1,%r2")
NEEDED = {
    "a layout conversion": [STORE, SYNC, LOAD],
    "a predicated store": [f"@%p1 {STORE}", "add.s32 %r4, %r4, 4;", SYNC, SYNC, "// no sync", LOAD],
    "matrices": ["stmatrix.sync.aligned.m8n8.x1.b16 [%r1], {%r2};", SYNC, "ldmatrix.sync.aligned.x1.b16 {%r3}, [%r4];"],
    "a buffer that is reused": [LOAD, SYNC, STORE],
    "an operand of a WGMMA": [STORE, "fence.proxy.async.shared::cta;", SYNC, WGMMA],
    "an operand that is overwritten": [WGMMA, "wgmma.wait_group.sync.aligned 0;", SYNC, STORE],
    "a wait for something else": [STORE, SYNC, WAIT, LOAD],
    "an arrival with no wait": [STORE, ARRIVE, SYNC, LOAD],
    "a loop": ["$L__BB0_1:", SYNC, LOAD, ARRIVE, WAIT, STORE, "@%p1 bra $L__BB0_1;"],
    "a branch round the handshake": [STORE, "@%p1 bra $L__BB0_1;", ARRIVE, WAIT, "$L__BB0_1:", SYNC, LOAD],
    "a table of branches": [
        STORE,
        "$T: .branchtargets\n$A,\n$B;",
        "brx.idx %r1, $T;",
        "$A:",
        "ret;",
        "$B:",
        SYNC,
        LOAD,
    ],
    "a branch to nowhere": [STORE, SYNC, "bra $L__BB0_9;"],
    "one thread's arrival": [LOAD, SYNC, "@%p1 mbarrier.arrive.shared.b64 _, [%r1];"],
    "a TMA store": [STORE, SYNC, "@%p1 cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%rd1, {%r1}], [%r2];"],
    "one thread's wait for TMA": ["cp.async.bulk.wait_group.read 0;", SYNC, ARRIVE],
    "a new mbarrier": ["@%p1 mbarrier.init.shared.b64 [%r1], 1;", SYNC, WAIT],
    "cp.async": ["cp.async.wait_group 0;", SYNC, WAIT, LOAD],
    "an atomic": ["atom.shared.add.u32 %r1, [%r2], 1;", SYNC, LOAD],
    "a generic address": ["st.b32 [%rd1], %r2;", SYNC, LOAD],
    "global memory": ["st.global.b32 [%rd1], %r2;", SYNC, "ld.global.b32 %r3, [%rd2];"],
    "another role's arrival": [SYNC, "ret;", "bar.arrive 0, 128;"],
}


@pytest.mark.parametrize("rewrite", [drop_group_syncs, drop_syncs_before_waits])
@pytest.mark.parametrize("case", NEEDED)
def test_a_sync_that_is_needed_stays(case, rewrite):
    with pytest.raises(MissedOptimisation):
        rewrite("\n".join(NEEDED[case]))


def test_one_sync_that_is_needed_costs_no_other():
    handshake, conversion = [STORE, ARRIVE, SYNC, WAIT, LOAD, WAIT], NEEDED["a layout conversion"]
    for rewrite in (drop_group_syncs, drop_syncs_before_waits):
        assert rewrite(" ".join(handshake + conversion)) == " ".join(handshake + conversion).replace(SYNC, "", 1)
    backward = stored("backward", "3.8").replace("wgmma.fence", "\n".join([*conversion, "wgmma.fence"]), 1)
    assert len(re.findall(r"bar\.sync\s+\d+, 128;", drop_group_syncs(backward))) == 1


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
def test_a_rewrite_that_matches_nothing_says_whether_the_kernel_needs_it(rewrite):
    with pytest.raises(RewriteError) as raised:
        rewrite(".visible .entry kernel() { ret; }")
    assert isinstance(raised.value, MissedOptimisation) == (rewrite is not REPLICATE)


WITH_MISSES = """
import pytest, triton
from flashtune.compiler import ptx
from flashtune.compiler.compile import compile_launch
from flashtune.core.plan import Launch

@triton.jit
def empty():
    pass

optional = ptx.drop_group_syncs, ptx.drop_syncs_before_waits, ptx.share_operands, ptx.evict_first
binary = compile_launch(Launch(empty, 1, (), rewrites=optional), 90)
assert binary.cubin and len(binary.missed_optimisations) == 4
with pytest.raises(ptx.RewriteError):
    compile_launch(Launch(empty, 1, (), rewrites=(*optional, ptx.ReplicateConsumer(2, 232, 40))), 90)
"""


def test_a_kernel_does_without_an_optimisation_that_misses(tmp_path):
    (tmp_path / "misses.py").write_text(WITH_MISSES)
    done = python(tmp_path / "misses.py", TRITON_CACHE_DIR=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize(
    "unknown",
    [
        "bar.sync 0;",
        "bar.sync 7, 64;",
        "barrier.cta.sync.aligned %r1, 128;",
        "barrier.sync 1, 256;",
        "mbarrier.init.shared.b64 [%r1], 1;",
        "cvt.u64.u32 %rd1, %tid.x;",
        "mov.u32 %r1, %ntid.x;",
    ],
)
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
        "BB1:",
    ],
)
def test_an_operand_is_shared_only_while_it_holds_the_same(between):
    def program(middle):
        first, second = MMA.replace("OPERAND", "%r1,%r2"), MMA.replace("OPERAND", "%r3,%r4")
        return "\n".join(["mov.b32 %r3, %r1;", "mov.b32 %r4, %r2;", first, middle, second])

    assert share_operands(program("add.s32 %r7, %r1, %r3;")).count("{%r1,%r2}") == 2
    with pytest.raises(RewriteError):
        share_operands(program(between))


def test_operands_in_registers_of_an_unknown_kind_are_not_shared():
    with pytest.raises(MissedOptimisation):
        share_operands("\n".join(MMA.replace("OPERAND", operand) for operand in ("%f1,%f2", "%f3,%f4")))


@pytest.mark.parametrize("kernel", ["forward", "decode"])
def test_a_barrier_with_two_users_is_noticed(kernel):
    ptx = stored(kernel, "3.8")
    first, second = list(dict.fromkeys(re.findall(r"\[at\+-\d+\]", ptx)))[:2]
    shared_use = re.sub(rf"((?:arrive|try_wait)[^\[;]*){re.escape(second)}", rf"\1{first}", ptx)
    overlapping = ptx.replace(second, f"[at+{int(first[4:-1]) + 8}]")
    assert not barrier_faults(ptx) and barrier_faults(shared_use) and barrier_faults(overlapping)


def test_the_allocator_hands_out_each_barrier_once():
    wanted = ((2, 9), (8, 4), (1, 1), (20, 1))
    places = [mbarriers._offset(wanted, n) + 8 * index for n, (count, _) in enumerate(wanted) for index in range(count)]
    assert places == list(range(-mbarriers.SPARE_BYTES, mbarriers._FLAG.value, 8))
    with pytest.raises(ValueError, match="256 bytes, of 248"):
        mbarriers._offset((*wanted, (1, 1)), 0)
