"""The host side of the Hopper backward kernel: what it takes, its configs and its launches."""

from dataclasses import dataclass, replace

import triton
from triton.experimental.gluon import language as gl

from flashtune.compiler.ptx import drop_group_syncs, share_operands
from flashtune.core.call import Call, View
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import COUNTER, Constant, Plan, Pointer, TensorMap
from flashtune.core.problem import Problem

from ...common.block_lists import plan_block_lists
from ...common.block_map import varies_by_head
from ...common.finite_keys import plan_finite_keys
from ...common.gluon_base import common_refusal
from ...common.head_splits import HeadSplits, has_hidden_shortage, plan_head_splits, plan_head_sums, split_options
from ...common.prepare import STATISTICS, Scratch, plan_prepare
from ...common.scheduler import Schedule, schedule_argument
from ...common.survey import plan_survey
from ...common.tensors import rows_argument, rows_arguments
from ...portable.captured_gradients import plan_captured_gradients
from ...portable.mask_gradient import plan_mask_gradient
from ..parts.mask_loader import staged_bytes, tma_mask_argument
from ..parts.mbarriers import SPARE_BYTES
from ..parts.tiles import ATOM, box_width, chunk_count, covered_dim, tile_width
from ..parts.tma import key_tma_argument, tma_argument, tma_refusal
from ..parts.wgmma import MMA_ROWS
from .arguments import BackwardTensors, BackwardTiling
from .dq_sums import COUNTERS, SUBTILE, subtile_count, subtile_width
from .narrow import narrow_kernel
from .row_kernels import clear_hidden_kernel, finish_kernel
from .staging import SUM_ROW
from .wide import wide_kernel


@dataclass(frozen=True)
class Config:
    block_q: int
    stages: int
    split_heads: bool


# The ptxas of Triton 3.9 otherwise spills, and then serialises the WGMMAs.
FEWER_REGISTERS = "--register-usage-level=2" if tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9) else None
# Over more keys, programs drift so far apart that the last tile of a counted sum waits for longer than it saves.
LONGEST_COUNTED = 8192


def is_wide(problem: Problem) -> bool:
    dims = covered_dim(problem.head_dim), covered_dim(problem.v_dim)
    return sum(dims) > 320 or max(dims) > 192


def _mask_bytes(call: Call) -> int:
    """Returns the size of a mask's element in shared memory, or 0 if the head dims leave no room for a mask there."""
    return staged_bytes(call) if tile_width(max(call.problem.head_dim, call.problem.v_dim)) <= 128 else 0


def tiling_of(problem: Problem, config: Config, mask_bytes: int = 0) -> BackwardTiling:
    """Derives the tiling from the head dims. Registers and shared memory are both full, so there is nothing to tune."""
    dim, v_dim, steps = covered_dim(problem.head_dim), covered_dim(problem.v_dim), (config.block_q, config.stages)
    if is_wide(problem):
        return BackwardTiling(dim, v_dim, 64, *steps, counted=problem.deterministic)
    counted = problem.deterministic or (problem.keys <= LONGEST_COUNTED and not problem.is_custom)
    if config.block_q == 128:
        return BackwardTiling(dim, v_dim, 128, *steps, counted, defers_dq=True, defers_store=not counted)
    dim = max(dim, covered_dim(SUBTILE.value + 1))  # so that each warp group has a subtile of dQ
    width = tile_width(dim) + tile_width(v_dim)
    # Triton hands the roles their arguments through shared memory, of which the widest tiles leave a few bytes.
    few_arguments = not (problem.score_terms or problem.is_custom or problem.dropout)
    spare_slots = 2 + (256 - width) // 32 - mask_bytes if width <= 256 else int(few_arguments and width <= 320)
    return replace(
        BackwardTiling(dim, v_dim, 128, *steps, counted),
        low_registers=dim + v_dim > 256,
        prefetches=dim + v_dim <= 192,
        defers_store=dim + v_dim != 256,
        first_slots=1 + (spare_slots > 0),
        second_slots=1 + (spare_slots > 1),
        one_d_out=width > 320,
    )


class Backward(Kernel):
    family, pass_ = "hopper", "backward"

    def refusal(self, call: Call, device: Device) -> str | None:
        if call.problem.deterministic and call.problem.has_block_lists:
            return "under a dense mask or a mask_mod it sums dQ in no fixed order"
        return common_refusal(call.problem) or tma_refusal(call, "q", "k", "v", "d_out", "d_q", "d_k", "d_v")

    def drawback(self, problem: Problem, device: Device) -> str | None:
        if problem.varlen or max(problem.head_dim, problem.v_dim) > 64:
            return None
        if problem.keys <= 64:
            return "its tiles of 128 keys would be half empty"
        if problem.keys <= 128 and 2 * problem.batch * problem.heads < device.sms:
            return "one tile of keys for each head would leave most SMs idle"
        return None

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        splits = split_options(problem, device)
        if _outgrows_l2(problem, device):
            splits = tuple(sorted(splits, reverse=True))
        blocks: tuple[int, ...] = (64,)
        if max(problem.head_dim, problem.v_dim) <= 64 and problem.mask != "dense":  # a mask needs the room
            blocks = (64, 128) if problem.score_mod else (128,)  # and a score_mod may need the registers
        return [Config(block_q, 2, split) for block_q in blocks for split in splits]

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        tiling = tiling_of(problem, config)
        width = tile_width(tiling.dim) + tile_width(tiling.v_dim)
        shared = 2 * width * (tiling.block_k + config.stages * config.block_q) + 512 * config.block_q
        shared -= tiling.one_d_out * 2 * tile_width(tiling.v_dim) * config.block_q
        share = 0.6 if is_wide(problem) else 0.75
        return Footprint(tiling.block_k, config.block_q, 8, config.stages + 1, shared, share)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, views, plan = call.problem, call.views, Plan()
        tiling, attention = tiling_of(problem, config, _mask_bytes(call)), plan_survey(plan, call, device)
        call, wide = plan_finite_keys(plan, call, tiling.block_k), is_wide(problem)
        by_queries = schedule_argument(call, device, "q", tiling.block_q, problem.heads)
        slots, d_q = by_queries.tiles, rows_argument(views["d_q"])
        statistics = plan.scratch("float32", slots * STATISTICS.value, tiling.block_q)
        sums = plan.scratch("float32", slots * tiling.block_q * tiling.dim // SUM_ROW.value, SUM_ROW.value)
        counters = Pointer(plan.scratch("int32", slots, COUNTERS.value), aligned=True) if tiling.counted else None
        cleared = Pointer(sums, aligned=True) if wide or not tiling.counted else None
        layout = map(Constant, (tiling.dim, COUNTERS.value, True))
        scratch = Scratch(Pointer(statistics, aligned=True), counters, cleared, *layout)
        splits = problem.group if config.split_heads or varies_by_head(call) or has_hidden_shortage(call, device) else 1
        split = plan_head_splits(plan, call, splits, problem.dtype)
        tensors = _tensors(call, tiling, by_queries, statistics, sums, counters, split)
        swept = _swept_bytes(problem) * tensors.heads
        schedule = schedule_argument(call, device, "k", tiling.block_k, problem.heads // tensors.heads, swept)
        with_lists, schedule = plan_block_lists(plan, call, attention, schedule, tiling.block_q, "backwards")
        plan_prepare(plan, call, attention, scratch, by_queries, pdl=True)

        sweep = tensors, with_lists, schedule, Pointer(COUNTER), tiling.argument()
        kernel, rewrites = (wide_kernel, []) if wide else (narrow_kernel, [drop_group_syncs])
        if chunk_count(tiling.dim) > 1 or chunk_count(tiling.v_dim) > 1:
            rewrites.append(share_operands)
        options = {"registers": 168, "spare_shared": SPARE_BYTES, "ptxas_options": FEWER_REGISTERS, "pdl": True}
        programs = min(schedule.tiles, device.sms)
        plan.add(kernel, programs, *sweep, rewrites=tuple(rewrites), label=problem.label, **options)

        if cleared:
            subtiles = slots * subtile_count(tiling.block_q, tiling.dim)
            plan.add(finish_kernel, subtiles, scratch, d_q, call.scale, attention.batch, by_queries, pdl=True)
        if with_lists.lists is not None:
            hidden = rows_argument(split.d_k), rows_argument(split.d_v), attention.batch, schedule, with_lists.lists
            plan.add(clear_hidden_kernel, schedule.tiles, *hidden, pdl=True)
        plan_head_sums(plan, call, split, pdl=True)
        if with_lists.lists is None and _hides_keys(call):  # last, since the head sums add up garbage at those keys
            schedule = schedule_argument(call, device, "k", MMA_ROWS.value, problem.kv_heads)
            unseen = *rows_arguments(call, "d_k", "d_v"), attention.batch, schedule, None
            plan.add(clear_hidden_kernel, schedule.tiles, *unseen, pdl=True)
        plan_mask_gradient(plan, call, attention, device)
        plan_captured_gradients(plan, call, attention, device)
        return plan


def _tensors(
    call: Call,
    tiling: BackwardTiling,
    by_queries: Schedule,
    statistics: View,
    sums: View,
    counters: Pointer | None,
    split: HeadSplits,
) -> BackwardTensors:
    views, varlen, atom = call.views, call.problem.varlen, (MMA_ROWS.value, ATOM.value)
    box_widths = box_width(tiling.dim), box_width(tiling.v_dim)
    q, d_out = (tma_argument(views[n], tiling.block_q, box_widths[i], varlen) for i, n in enumerate(("q", "d_out")))
    k, v = (key_tma_argument(call, views[n], tiling.block_k, box_widths[i]) for i, n in enumerate("kv"))
    if is_wide(call.problem):
        gradients = Pointer(sums, aligned=True), None, rows_argument(split.d_k), rows_argument(split.d_v)
    else:
        narrowest = subtile_width(tiling.block_q, tiling.dim, subtile_count(tiling.block_q, tiling.dim) - 1)
        box = SUBTILE.value * narrowest // SUM_ROW.value, SUM_ROW.value
        d_q = tma_argument(views["d_q"], *atom, varlen) if tiling.counted else None
        d_k, d_v = (key_tma_argument(call, view, *atom) for view in (split.d_k, split.d_v))
        gradients = TensorMap(sums, box, gl.NVMMASharedLayout(0, 32)), d_q, d_k, d_v  # type: ignore[assignment]
    slots = TensorMap(statistics, (STATISTICS.value, tiling.block_q), gl.NVMMASharedLayout(0, 32))
    deterministic, heads = int(call.problem.deterministic), call.problem.group // split.splits
    mask = tma_mask_argument(call, tiling.block_q, MMA_ROWS.value) if _mask_bytes(call) else None
    return BackwardTensors(q, k, v, d_out, mask, *gradients, slots, counters, deterministic, by_queries, heads)


def _swept_bytes(problem: Problem) -> int:
    """Returns the bytes of Q, dO and the sums of dQ that a sweep over one head touches."""
    return 8 * problem.queries * problem.head_dim


def _outgrows_l2(problem: Problem, device: Device) -> bool:
    """Whether programs that each sweep a whole group would fetch Q, dO and dQ from memory at every step.

    Causal tiles differ in length, so their programs drift apart, and the further the more heads they sweep.
    """
    left, right = problem.window_size
    return left < 0 <= right and _swept_bytes(problem) * problem.group > device.l2_bytes // 4


def _hides_keys(call: Call) -> bool:
    """Whether some key may lie outside its sequence's [key_begin, key_end)."""
    problem = call.problem
    out_of_sight = problem.keys > problem.queries and (call.top_left or problem.window[0] >= 0)
    return problem.varlen or problem.mask == "keys" or out_of_sight
