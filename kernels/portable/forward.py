"""The forward pass, as in FlashAttention-2: a program owns a tile of queries, and sweeps the keys that they see."""

from dataclasses import astuple, dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Constant, Plan
from flashtune.core.problem import Problem

from ..common.attention import Attention
from ..common.block_lists import list_order, plan_block_lists
from ..common.blocks import BlockRange, count_of_kind, key_blocks, listed, mask_block, nth_entry, nth_of_kind
from ..common.dropout import Philox, kept, seed_philox
from ..common.finite_keys import plan_finite_keys
from ..common.kv_layout import (
    KVLayout,
    descale,
    descale_scores,
    kv_argument,
    load_block,
    locate,
    quantised_argument,
    widen,
)
from ..common.masks import apply_mask_mod
from ..common.matmul import matmul, uses_limbs
from ..common.numerics import INF, dot, round_to
from ..common.scheduler import Schedule, find_tile, schedule_argument
from ..common.sequences import Batch, Sequence, key_exists
from ..common.softmax import Softmax, Statistics, exp_below, finish_softmax, initial_sums, statistics_argument
from ..common.survey import plan_survey, with_listed_tiles
from ..common.tensors import Rows, load_rows, rows_argument, store_rows, zero_tile
from ..common.variant import ScoreIndex, modify_scores, read_draft, read_mask
from .budget import fits, fp32_configs, limb_bytes, mask_bytes, row_widths


class Queries(NamedTuple):
    """A tile of queries that share a KV head."""

    tile: tl.tensor
    sequence: Sequence
    first: tl.tensor
    rows: tl.tensor  # counted from `first`
    head: tl.tensor  # a scalar, or a column with one for each row
    kv_head: tl.tensor
    philox: Philox | None
    tail: tl.tensor | None = None  # MLA's last 64 columns, which are multiplied apart from the first 512


class State(NamedTuple):
    softmax: Softmax
    carry: tl.tensor  # what rounding has dropped from the row sums, for fp32 inputs


@triton.jit
def forward_kernel(
    q: Rows, out: Rows, kv: KVLayout, stats: Statistics, attention: Attention, schedule: Schedule, BLOCK_K: tl.constexpr
) -> None:
    batch = attention.batch
    work, sequence = find_tile(schedule, batch, tl.program_id(0))
    if work.start >= sequence.q.length:
        return
    rows, head = tl.arange(0, schedule.block), work.head
    philox = seed_philox(attention.dropout, batch, sequence, head)
    tile = widen(load_rows(q, sequence.q, work.start + rows, head), out.base.dtype.element_ty)
    queries = Queries(tile, sequence, work.start, rows, head, head // batch.group, philox)

    state = empty_state(sequence, out, schedule.block)
    blocks = listed(attention.lists, sequence, head, work.start, _blocks(kv, batch, queries, BLOCK_K))
    for PARTIAL in tl.static_range(2):
        for n in range(count_of_kind(blocks, PARTIAL)):
            first_key = nth_of_kind(blocks, n, BLOCK_K, PARTIAL)
            state = attend(state, queries, kv, attention, first_key, BLOCK_K, PARTIAL, nth_entry(blocks, n), PARTIAL)

    factor = finish_softmax(stats, attention, state.softmax, sequence.q, work.start + rows, head)
    factor = descale(kv.v_descale, sequence.number, queries.kv_head, factor)
    store_rows(out, sequence.q, work.start + rows, head, state.softmax.out * factor[:, None])


@triton.jit
def attend(
    state: State,
    q: Queries,
    kv: KVLayout,
    attention: Attention,
    first_key: tl.tensor,
    BLOCK_K: tl.constexpr,
    PARTIAL: tl.constexpr,
    entry: tl.tensor | None = None,
    IRREGULAR: tl.constexpr = False,
) -> State:
    """One step of the online softmax: fold in a block of keys. `entry` is a partial block's, in its list.

    Only an `IRREGULAR` block may hold the tokens of a draft, or keys whose page does not exist.
    """
    sequence, variant, columns = q.sequence, attention.variant, tl.arange(0, BLOCK_K)
    keys, queries = first_key + columns, q.first + q.rows
    exists = key_exists(sequence, keys) if PARTIAL else None
    place = locate(kv, sequence.k, keys, exists)
    at = ScoreIndex(sequence, q.head, queries[:, None], keys[None, :])
    if IRREGULAR and kv.block_table is not None:
        exists = place[2]

    k = load_block(kv.k, place, q.kv_head, exists, q.tile.dtype)
    if kv.k_tail is not None and k.dtype == tl.float32:
        qk = _dot_pairwise(q.tile, k)
    else:
        qk = matmul(attention.mma, q.tile, tl.trans(k), None)
    if kv.k_tail is not None:
        k_tail = load_block(kv.k_tail, place, q.kv_head, exists, q.tile.dtype)
        qk = matmul(attention.mma, q.tail, tl.trans(k_tail), qk)
    qk = descale_scores(kv, sequence.number, q.kv_head, qk)
    scores = read_mask(variant, modify_scores(variant, qk, at)[0], at, PARTIAL)
    if IRREGULAR and kv.block_table is not None:
        scores = tl.where(place[2][None, :], scores, -INF)
    if IRREGULAR and variant.draft is not None:
        scores = read_draft(variant.draft, attention.batch, scores, at)
    if PARTIAL:
        scores = apply_mask_mod(attention, scores, at, entry)
        scores = mask_block(attention.batch, sequence, scores, queries, first_key, columns)

    old, carry = state.softmax, state.carry
    row_max = tl.maximum(old.row_max, tl.max(scores, 1))
    rescale, p = exp_below(variant, old.row_max, row_max), exp_below(variant, scores, row_max[:, None])
    if q.tile.dtype == tl.float32:
        row_sum, carry = _add_with_carry(old.row_sum * rescale, carry * rescale + tl.sum(p, 1))
    else:
        row_sum = old.row_sum * rescale + tl.sum(p, 1)

    if attention.dropout is not None:
        p = tl.where(kept(q.philox, q.first, q.rows[:, None], first_key, columns[None, :]), p, 0.0)
    v = k if kv.v is None else load_block(kv.v, place, q.kv_head, exists, q.tile.dtype)
    out = matmul(attention.mma, round_to(p, v.dtype), v, old.out * rescale[:, None], NEAREST=True)
    return State(Softmax(row_max, row_sum, out), carry)


@triton.jit
def _blocks(kv: KVLayout, batch: Batch, q: Queries, BLOCK_K: tl.constexpr) -> BlockRange:
    """If the block table has holes, every block is partial."""
    blocks = key_blocks(batch, q.sequence, q.first, q.rows.shape[0], BLOCK_K)
    full_end = blocks.full_end
    if kv.block_table is not None:
        full_end = tl.where(q.sequence.holes != 0, blocks.full_first, full_end)
    return BlockRange(blocks.origin, blocks.first, blocks.full_first, full_end, blocks.end)


@triton.jit
def _add_with_carry(total: tl.tensor, term: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Kahan's sum. Beside a key that leads by 20 nats, a plain one would drop all later blocks."""
    rounded = total + term
    return rounded, term - (rounded - total)


@triton.jit
def _dot_pairwise(q: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Q Kᵀ as eight sums. One chain of 512 FMAs rounds too much for the accuracy rule."""
    if q.shape[1] == 64:
        total = dot(q, tl.trans(k), None)
    else:  # an FMA, since Triton would fold a plain addition back into the chain
        left_q, right_q = _halves(q)
        left_k, right_k = _halves(k)
        total = tl.fma(_dot_pairwise(left_q, left_k), 1.0, _dot_pairwise(right_q, right_k))
    return total


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), (0, 2, 1)))


@triton.jit
def empty_state(sequence: Sequence, out: Rows, ROWS: tl.constexpr) -> State:
    zeros = tl.zeros([ROWS], tl.float32)
    return State(Softmax(tl.full([ROWS], -INF, tl.float32), initial_sums(sequence, zeros), zero_tile(out, ROWS)), zeros)


@dataclass(frozen=True)
class Config:
    block_q: int
    block_k: int
    warps: int
    stages: int


# Large tiles reuse each key more often. The first that fits the card's SRAM is the untuned default.
CONFIGS = [
    Config(128, 64, 8, 3),
    Config(128, 64, 4, 3),
    Config(128, 128, 8, 3),
    Config(128, 128, 8, 2),
    Config(128, 64, 8, 2),
    Config(64, 64, 4, 3),
    Config(64, 64, 4, 2),
    Config(64, 128, 4, 2),
    Config(128, 32, 8, 2),
    Config(64, 32, 4, 2),
    Config(64, 32, 8, 2),
    Config(32, 32, 4, 2),
    Config(32, 32, 8, 2),
    Config(16, 32, 4, 2),
    Config(16, 16, 4, 2),
]
# For fp32: by where an MMA reads its operands, then by the widest row.
FP32_CONFIGS = {
    "shared": {
        64: [Config(128, 64, 8, 2), Config(64, 32, 4, 2), Config(64, 64, 4, 2), Config(128, 32, 8, 2)],
        128: [Config(64, 32, 4, 2), Config(128, 32, 8, 2), Config(64, 16, 4, 2), Config(32, 32, 4, 2)],
        256: [Config(16, 32, 4, 2), Config(64, 32, 4, 1), Config(16, 16, 4, 2)],
    },
    "registers": {
        32: [Config(128, 32, 4, 2), Config(64, 32, 4, 2)],
        64: [Config(128, 16, 4, 2), Config(64, 32, 4, 2)],
        128: [Config(32, 32, 4, 2), Config(64, 32, 4, 2), Config(32, 64, 4, 1)],
        256: [Config(16, 32, 4, 1), Config(16, 16, 4, 2)],
    },
}
SHORT = Config(64, 64, 4, 1)  # a sequence is one block, so there is nothing to stage
SMALLEST = Config(16, 16, 8, 1)
MOST_CONFIGS = 8


class Forward(Kernel):
    family, pass_ = "portable", "forward"

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        def feasible(c: Config) -> bool:
            accumulators = c.block_q * (row_widths(problem)[1] + 1.25 * c.block_k)
            return fits(problem, device, self.footprint(problem, c), accumulators)

        short = [SHORT] if problem.queries <= SHORT.block_q and problem.keys <= SHORT.block_k else []
        if uses_limbs(problem):
            tall = fp32_configs(problem, device, FP32_CONFIGS, self.footprint)
        else:
            tall = list(filter(feasible, CONFIGS))[:MOST_CONFIGS]
        return [*filter(feasible, short), *tall, SMALLEST]

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        (dim, v_dim), (queries, keys, warps, stages) = row_widths(problem), astuple(config)
        staged = (stages * keys * (dim + v_dim) + queries * (dim + keys)) * problem.item_bytes
        if uses_limbs(problem):
            staged = limb_bytes(problem, queries * dim, keys, stages)
        shared = staged + mask_bytes(problem, queries, keys, stages)
        return Footprint(queries, keys, warps, stages, shared, peak_share=0.6)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, plan = call.problem, Plan()
        call = plan_finite_keys(plan, call, config.block_k)
        head_bytes = problem.keys * (problem.head_dim + problem.v_dim) * problem.kv_item_bytes // problem.group
        schedule = schedule_argument(call, device, "q", config.block_q, problem.heads, head_bytes)
        q, out = quantised_argument(call.views["q"], device), rows_argument(call.views["out"])
        tensors = q, out, kv_argument(call, device), statistics_argument(call)
        schedule = with_listed_tiles(plan, call, schedule)
        attention = plan_survey(plan, call, device, schedule)
        sweep = plan_block_lists(plan, call, attention, schedule, config.block_k, list_order(problem))
        arguments = *tensors, *sweep, Constant(config.block_k)
        options = {"warps": config.warps, "stages": config.stages, "label": call.problem.label}
        plan.add(forward_kernel, schedule.tiles, *arguments, **options)
        return plan
