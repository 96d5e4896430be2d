"""The backward pass in two sweeps, one that owns queries (dQ) and one that owns keys (dK, dV).

Each sweep recomputes the scores. That costs two more MMAs than a single sweep, but nothing is summed with atomics,
so the result is the same on every run.
"""

from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Constant, Plan, Pointer, Stride
from flashtune.core.problem import Problem

from ..common.attention import Attention
from ..common.block_lists import list_order, plan_block_lists
from ..common.blocks import count_of_kind, key_blocks, listed, nth_entry, nth_of_kind, query_blocks
from ..common.delta import Delta, delta_argument, store_delta
from ..common.dropout import with_gain
from ..common.finite_keys import plan_finite_keys
from ..common.head_splits import plan_head_splits, plan_head_sums, split_options, wanted_splits
from ..common.matmul import matmul, uses_limbs
from ..common.numerics import nan_if, round_to
from ..common.scheduler import Schedule, find_tile, first_slot, schedule_argument
from ..common.sequences import Batch, Sequence
from ..common.survey import plan_survey
from ..common.tensors import Rows, rows_argument, store_rows, zero_tile
from . import stored_scores
from .budget import fits, fp32_configs, limb_bytes, mask_bytes, row_widths, safe_block, spills
from .captured_gradients import plan_captured_gradients
from .few_keys import plan_one_sweep
from .gradients import RowStatistics, Saved, load_keys, load_queries, load_statistics, saved_argument, score_gradients
from .mask_gradient import plan_mask_gradient
from .stored_scores import StoredConfig


class PaddedStatistics(NamedTuple):
    """A copy of the row statistics, padded to whole tiles. The first sweep writes it, for the second to load wide."""

    base: tl.tensor  # (3, rows)
    stride: tl.tensor
    schedule: Schedule  # the tiles of the first sweep


def plan_padded_statistics(plan: Plan, schedule: Schedule, each: int) -> PaddedStatistics:
    scratch = plan.scratch("float32", each, schedule.tiles * schedule.block.value)
    return PaddedStatistics(Pointer(scratch, aligned=True), Stride(scratch.shape[1], 16), schedule)


@triton.jit
def first_row(
    copy: PaddedStatistics, batch: Batch, sequence: Sequence, number: tl.tensor, head: tl.tensor
) -> tl.tensor:
    return copy.base + first_slot(copy.schedule, batch, sequence, number, head).to(tl.int64) * copy.schedule.block


@triton.jit
def store_padded(copy: PaddedStatistics, at: tl.tensor, statistics: RowStatistics) -> None:
    for n in tl.static_range(3):
        tl.store(at + n * copy.stride, statistics[n])


@triton.jit
def load_padded(copy: PaddedStatistics, at: tl.tensor) -> RowStatistics:
    return RowStatistics(tl.load(at), tl.load(at + copy.stride), tl.load(at + 2 * copy.stride))


@triton.jit
def delta_kernel(delta: Delta, batch: Batch, schedule: Schedule) -> None:
    work, sequence = find_tile(schedule, batch, tl.program_id(0))
    store_delta(delta, batch, sequence.q, work.start + tl.arange(0, schedule.block), work.head)


@triton.jit
def dq_kernel(d_q: Rows, saved: Saved, copy: PaddedStatistics, attention: Attention, BLOCK_K: tl.constexpr) -> None:
    BLOCK_Q: tl.constexpr = copy.schedule.block
    batch = attention.batch
    work, sequence = find_tile(copy.schedule, batch, tl.program_id(0))
    if work.start >= sequence.q.length:
        return
    rows = work.start + tl.arange(0, BLOCK_Q)
    statistics = load_statistics(saved, batch, sequence.q, rows, work.head)
    queries = load_queries(saved, sequence, work.start, work.head, statistics)
    store_padded(copy, first_row(copy, batch, sequence, work.number, work.head) + rows, statistics)

    total, blocks = zero_tile(d_q, BLOCK_Q), key_blocks(batch, sequence, work.start, BLOCK_Q, BLOCK_K)
    blocks = listed(attention.lists, sequence, work.head, work.start, blocks)
    for PARTIAL in tl.static_range(2):
        for block in range(count_of_kind(blocks, PARTIAL)):
            first = nth_of_kind(blocks, block, BLOCK_K, PARTIAL)
            keys = load_keys(saved, sequence, first, work.head // batch.group, BLOCK_K, PARTIAL)
            entry = nth_entry(blocks, block)
            d_qk = score_gradients(saved, attention, sequence, queries, keys, PARTIAL, False, entry).d_qk
            total = matmul(attention.mma, round_to(d_qk, keys.k.tile.dtype), keys.k.tile, total)
    store_rows(d_q, sequence.q, rows, work.head, total * attention.variant.scale)


@triton.jit
def dk_dv_kernel(
    d_k: Rows | None,
    d_v: Rows | None,
    saved: Saved,
    copy: PaddedStatistics,
    attention: Attention,
    schedule: Schedule,
    heads: tl.tensor,
    BLOCK_Q: tl.constexpr,
) -> None:
    """A program sums over `heads` query heads: its KV head's whole group, or a split of it."""
    BLOCK_K: tl.constexpr = schedule.block
    DTYPE: tl.constexpr = saved.k.base.dtype.element_ty
    batch = attention.batch
    work, sequence = find_tile(schedule, batch, tl.program_id(0))
    if work.start >= sequence.k.length:
        return
    keys = load_keys(saved, sequence, work.start, work.head * heads // batch.group, BLOCK_K, True)
    k_total, v_total = zero_tile(saved.k, BLOCK_K), zero_tile(saved.v, BLOCK_K)
    v_total = nan_if(sequence.faulty, v_total)  # clamping P to 1 loses the NaN in the statistics
    closed_form = query_blocks(batch, sequence, work.start, BLOCK_K, BLOCK_Q)
    for n in range(heads):
        head = work.head * heads + n
        blocks = listed(attention.lists, sequence, head, work.start, closed_form)
        for PARTIAL in tl.static_range(2):
            for block in range(count_of_kind(blocks, PARTIAL)):
                first = nth_of_kind(blocks, block, BLOCK_Q, PARTIAL)
                at = first_row(copy, batch, sequence, sequence.number, head) + first + tl.arange(0, BLOCK_Q)
                queries = load_queries(saved, sequence, first, head, load_padded(copy, at))
                entry = nth_entry(blocks, block)
                gradients = score_gradients(saved, attention, sequence, queries, keys, PARTIAL, True, entry)
                if d_v is not None:
                    v_total = matmul(attention.mma, round_to(gradients.p, DTYPE), queries.d_out.tile, v_total)
                if d_k is not None:
                    k_total = matmul(attention.mma, round_to(gradients.d_qk, DTYPE), queries.q.tile, k_total)
    rows = work.start + tl.arange(0, BLOCK_K)
    if d_k is not None:
        store_rows(d_k, sequence.k, rows, work.head, k_total * attention.variant.scale)
    if d_v is not None:
        store_rows(d_v, sequence.k, rows, work.head, with_gain(attention.dropout, v_total))


@dataclass(frozen=True)
class Config:
    block_outer: int  # rows of the gradient that a program sums
    block_inner: int  # rows of the other operand that it loads in one step
    warps: int
    stages: int
    separate_dk_dv: bool = False  # a sweep for each: one more MMA, but half the accumulators
    split_heads: bool = False
    one_sweep: bool = False  # `block_outer` holds all the keys: see few_keys.py


CONFIGS = [
    Config(128, 64, 8, 3),
    Config(128, 32, 8, 3),
    Config(128, 64, 8, 3, separate_dk_dv=True),
    Config(64, 64, 4, 2),
    Config(64, 32, 4, 3),
    Config(128, 32, 8, 2, separate_dk_dv=True),
    Config(64, 64, 4, 2, separate_dk_dv=True),
    Config(64, 32, 4, 2, separate_dk_dv=True),
    Config(32, 32, 4, 2),
    Config(32, 32, 4, 2, separate_dk_dv=True),
    Config(32, 16, 8, 2, separate_dk_dv=True),
    Config(16, 16, 4, 2),
]
# The configs for fp32, by where an MMA reads its operands and then by the widest row.
FP32_CONFIGS = {
    "shared": {
        64: [Config(128, 64, 8, 2), Config(64, 64, 4, 2), Config(64, 32, 4, 2), Config(128, 32, 8, 2)],
        128: [
            Config(128, 32, 8, 1),
            Config(128, 32, 8, 1, separate_dk_dv=True),
            Config(32, 32, 4, 1, separate_dk_dv=True),
            Config(64, 32, 4, 2, separate_dk_dv=True),
        ],
        256: [Config(16, 16, 4, 2)],
    },
    "registers": {
        32: [Config(128, 16, 4, 2), Config(64, 16, 4, 2), Config(64, 32, 4, 2)],
        64: [Config(32, 32, 4, 1), Config(32, 32, 4, 2), Config(64, 16, 4, 1)],
        128: [Config(32, 32, 4, 1, separate_dk_dv=True), Config(16, 32, 4, 1)],
        256: [Config(16, 16, 4, 2)],
    },
}
ONE_SWEEP = [
    Config(64, 64, 4, 2, one_sweep=True),
    Config(64, 32, 4, 2, one_sweep=True),
    Config(128, 128, 8, 2, one_sweep=True),
    Config(128, 32, 8, 2, one_sweep=True),
]
SMALLEST = Config(16, 16, 8, 1, separate_dk_dv=True)
MOST_CONFIGS = 6
SHORT = 64  # keys. Up to here, a tile of stored scores would be mostly empty.


class Backward(Kernel):
    family, pass_ = "portable", "backward"

    def configs(self, problem: Problem, device: Device) -> list[Config | StoredConfig]:
        stored = stored_scores.configs(problem, device)
        held = [] if problem.is_latent else self._holding(problem, device)
        return [*stored, *held] if problem.keys > SHORT else [*held, *stored]

    def _holding(self, problem: Problem, device: Device) -> list[Config]:
        """The configs that hold whole rows of the gradients in registers."""

        def held(c: Config) -> int:
            # Besides two tiles of scores, a thread holds three statistics for each of its columns.
            return c.block_outer * ((max if c.separate_dk_dv else sum)(row_widths(problem)) + 4 * c.block_inner)

        def holds_the_keys(c: Config) -> bool:
            accumulators = c.block_outer * (sum(row_widths(problem)) + 2 * c.block_inner)
            return 0 < problem.keys <= c.block_outer and fits(problem, device, self.footprint(problem, c), accumulators)

        if uses_limbs(problem):
            found = fp32_configs(problem, device, FP32_CONFIGS, self.footprint)
        else:
            found = [c for c in CONFIGS if fits(problem, device, self.footprint(problem, c), held(c))][:MOST_CONFIGS]
            found.sort(key=lambda c: spills(device, c.warps, held(c)))
        found.append(SMALLEST)
        if problem.mask == "dense" and max(row_widths(problem)) <= 64:  # the mask's tiles make tall configs slower
            found.sort(key=lambda config: config.block_outer != 64)
        found = [replace(config, split_heads=split) for split in split_options(problem, device) for config in found]
        # One sweep will not do for a packed batch, whose max_seqlen_k is unchecked, nor under block lists.
        return found if problem.varlen or problem.mask_mod else [*list(filter(holds_the_keys, ONE_SWEEP))[:2], *found]

    def footprint(self, problem: Problem, config: Config | StoredConfig) -> Footprint:
        if isinstance(config, StoredConfig):
            return stored_scores.footprint(config)
        outer, inner, warps, stages, separate, *_ = astuple(config)
        staged = (outer + stages * inner) * sum(row_widths(problem)) + 2 * outer * inner
        if config.one_sweep:  # O and dO, for delta
            staged += stages * inner * 2 * row_widths(problem)[1]
        staged *= problem.item_bytes
        if uses_limbs(problem) and not config.one_sweep:
            staged = limb_bytes(problem, outer * sum(row_widths(problem)), inner, stages)
        shared = staged + mask_bytes(problem, outer, inner, stages)
        return Footprint(outer, inner, warps, stages, shared, 0.5 if config.one_sweep else 0.37 if separate else 0.42)

    def plan(self, call: Call, config: Config | StoredConfig, device: Device) -> Plan:
        problem, plan = call.problem, Plan()
        if isinstance(config, Config):
            call = plan_finite_keys(plan, call, max(config.block_outer, config.block_inner))
        attention = plan_survey(plan, call, device)
        if isinstance(config, StoredConfig):
            plan_delta(plan, call, device, attention, delta_argument(call))
            stored_scores.plan_bands(plan, call, device, attention, config)
        elif config.one_sweep:
            options = {"warps": config.warps, "stages": config.stages, "label": problem.label}
            plan_one_sweep(plan, call, device, attention, config.block_outer, config.block_inner, **options)
        else:
            sweeps = Sweeps(dq_kernel, dk_dv_kernel, (saved_argument(call),), len(RowStatistics._fields))
            plan_sweeps(plan, call, device, attention, config, sweeps)
        plan_mask_gradient(plan, call, attention, device)
        plan_captured_gradients(plan, call, attention, device)
        return plan


class Sweeps(NamedTuple):
    """The two kernels of a pass that goes as the backward pass does, and what they read."""

    dq: Any
    dk_dv: Any
    saved: tuple[Any, ...]  # the arguments that follow their outputs
    statistics: int  # of each row, in `PaddedStatistics`


def plan_delta(plan: Plan, call: Call, device: Device, attention: Attention, delta: Delta) -> None:
    schedule = schedule_argument(call, device, "q", safe_block(call.problem, call.problem.v_dim), call.problem.heads)
    plan.add(delta_kernel, schedule.tiles, delta, attention.batch, schedule)


def plan_sweeps(plan: Plan, call: Call, device: Device, attention: Attention, config: Config, sweeps: Sweeps) -> None:
    problem, saved, outer, inner = call.problem, sweeps.saved, config.block_outer, Constant(config.block_inner)
    row_bytes = (problem.head_dim + problem.v_dim) * problem.item_bytes
    options = {"warps": config.warps, "stages": config.stages, "label": problem.label}
    plan_delta(plan, call, device, attention, delta_argument(call))

    schedule = schedule_argument(call, device, "q", outer, problem.heads, problem.keys * row_bytes // problem.group)
    sweep, schedule = plan_block_lists(plan, call, attention, schedule, config.block_inner, list_order(problem))
    copy = plan_padded_statistics(plan, schedule, sweeps.statistics)
    plan.add(sweeps.dq, schedule.tiles, rows_argument(call.views["d_q"]), *saved, copy, sweep, inner, **options)

    splits = wanted_splits(problem, device, outer) if config.split_heads else 1
    split, heads = plan_head_splits(plan, call, splits, "float32"), problem.group // splits
    d_k, d_v, swept = rows_argument(split.d_k), rows_argument(split.d_v), problem.queries * row_bytes * heads
    schedule = schedule_argument(call, device, "k", outer, problem.heads // heads, swept)
    sweep, schedule = plan_block_lists(plan, call, attention, schedule, config.block_inner, list_order(problem))
    for outputs in [(d_k, None), (None, d_v)] if config.separate_dk_dv else [(d_k, d_v)]:
        plan.add(sweeps.dk_dv, schedule.tiles, *outputs, *saved, copy, sweep, schedule, heads, inner, **options)
    plan_head_sums(plan, call, split, pdl=False)
