"""The gradient of an additive mask, in the mask's own shape.

A program owns one tile of the mask and sums over every axis along which the mask is broadcast. So the memory is the
mask's, not batch × heads × queries × keys, and the order of the sum is fixed. Where the tiles are too few to fill the
card, several programs share the sequences and heads of each, and a second kernel adds their sums.
"""

from math import prod
from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call, View
from flashtune.core.device import Device
from flashtune.core.plan import Constant, Plan, ceil_div
from flashtune.core.problem import Problem

from ..common.attention import Attention
from ..common.blocks import mask_block
from ..common.numerics import INF, round_to
from ..common.sequences import find_sequence
from ..common.tensors import Rows, mask_argument
from ..common.variant import ScoreIndex, read_mask
from .budget import row_widths, safe_block
from .gradients import Saved, load_keys, load_queries, load_statistics, saved_argument, score_gradients
from .tangents import Tangents, gradient_tangents, load_query_tangents, load_row_tangents

PROGRAMS_PER_SM = 6
FEWEST_STEPS = 8  # a program that shares its tile must take this many steps to pay for its partial sum
CHUNK = tl.constexpr(512)


class Extents(NamedTuple):
    """Counts of sequences, query blocks, heads and key blocks."""

    batch: tl.tensor
    queries: tl.tensor
    heads: tl.tensor
    keys: tl.tensor


class Steps(NamedTuple):
    """A range of the (sequence, head) pairs that share a tile of the mask."""

    first: tl.tensor
    end: tl.tensor
    heads: tl.tensor  # heads that are summed for each sequence


class Tiling(NamedTuple):
    block_q: int
    block_k: int
    warps: int
    stages: int


def tiling_of(problem: Problem, device: Device) -> Tiling:
    """Each step loads new rows on both sides, so it takes as many stages as fit."""
    copies = 2 if problem.pass_ == "double_backward" else 1  # the tangents are loaded too
    block = safe_block(problem, 2 * copies * max(problem.head_dim, problem.v_dim))
    stage_bytes = 2 * copies * block * (sum(row_widths(problem)) * problem.item_bytes + 8)
    return Tiling(block, block, 4, 1 if block < 64 else max(1, min(3, device.shared_per_block // stage_bytes)))


def plan_mask_gradient(
    plan: Plan, call: Call, attention: Attention, device: Device, tangents: Tangents | None = None
) -> None:
    """With `tangents`, it sums the tangent of dS instead."""
    d_mask, problem = call.views.get("d_mask"), call.problem
    if d_mask is None:
        return
    block_q, block_k, warps, stages = tiling_of(problem, device)
    whole = problem.batch, ceil_div(problem.queries, block_q), problem.heads, ceil_div(problem.keys, block_k)
    owned = Extents(*(1 if size == 1 else count for size, count in zip(d_mask.shape, whole, strict=True)))
    summed = Extents(*(count if size == 1 else 1 for size, count in zip(d_mask.shape, whole, strict=True)))
    tiles, steps = prod(owned), summed.batch * summed.heads
    splits = max(1, min(PROGRAMS_PER_SM * device.sms // max(tiles, 1), steps // FEWEST_STEPS))
    sums = plan.scratch("float32", splits, *d_mask.shape) if splits > 1 else None
    target = mask_argument(sums.select(0, 0) if sums else d_mask)
    arguments = (
        target,
        prod(d_mask.shape) * (splits > 1),
        splits,
        saved_argument(call),
        tangents,
        attention,
        owned,
        summed,
    )
    constants = map(Constant, (d_mask.shape[1] == 1, d_mask.shape[3] == 1, block_q, block_k, stages))
    plan.add(mask_gradient_kernel, tiles * splits, *arguments, *constants, warps=warps)
    if sums:
        plan_sum_splits(plan, sums.select(0, 0), splits, d_mask)


def plan_sum_splits(plan: Plan, first: View, splits: int, d_mask: View) -> None:
    """The other splits' sums follow the `first`, whose rows may be longer than the mask's."""
    arguments = mask_argument(first), splits, mask_argument(d_mask), Extents(*d_mask.shape)
    plan.add(sum_splits_kernel, ceil_div(prod(d_mask.shape), CHUNK.value), *arguments)


@triton.jit
def _unravel(n: tl.tensor, extents: Extents) -> Extents:
    keys, n = n % extents.keys, n // extents.keys
    heads, n = n % extents.heads, n // extents.heads
    return Extents(n // extents.queries, n % extents.queries, heads, keys)


@triton.jit
def _address(mask: Rows, at: Extents) -> tl.tensor:
    return mask.base + (at.batch * mask.batch + at.heads * mask.head + at.queries * mask.row + at.keys * mask.column)


@triton.jit
def _store(d_mask: Rows, at: Extents, values: tl.tensor, valid: tl.tensor) -> None:
    tl.store(_address(d_mask, at), round_to(values, d_mask.base.dtype.element_ty), valid)


@triton.jit
def _add_steps(
    total: tl.tensor,
    saved: Saved,
    tangents: Tangents | None,
    attention: Attention,
    at: Extents,
    steps: Steps,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Adds to `total` the dS of the tile that begins `at`, for each sequence and head of `steps`."""
    batch, first, heads = attention.batch, steps.first, steps.heads
    rows, columns = at.queries + tl.arange(0, total.shape[0]), tl.arange(0, total.shape[1])
    sequence = find_sequence(batch, at.batch)
    index = ScoreIndex(sequence, at.heads, rows[:, None], (at.keys + columns)[None, :])
    bias = read_mask(attention.variant, tl.zeros_like(total), index)
    bias = mask_block(batch, sequence, bias, rows, at.keys, columns)
    end = tl.where(tl.max((bias != -INF).to(tl.int32)) > 0, steps.end, first)
    number, head = first // heads, first % heads
    for _ in tl.range(first, end, num_stages=STAGES):
        sequence = find_sequence(batch, at.batch + number)
        statistics = load_statistics(saved, batch, sequence.q, rows, at.heads + head)
        queries = load_queries(saved, sequence, at.queries, at.heads + head, statistics)
        keys = load_keys(saved, sequence, at.keys, (at.heads + head) // batch.group, total.shape[1], True)
        block = score_gradients(saved, attention, sequence, queries, keys, False, False, None, bias)
        if tangents is None:
            total += block.d_scores
        else:
            t_statistics = load_row_tangents(tangents, batch, sequence, rows, at.heads + head)
            t_queries = load_query_tangents(tangents, sequence, queries, t_statistics)
            t_keys = load_keys(tangents, sequence, at.keys, (at.heads + head) // batch.group, total.shape[1], True)
            t_block = gradient_tangents(saved, tangents, attention, queries, t_queries, keys, t_keys, block, False)
            total += t_block.d_scores
        number, head = number + (head + 1 == heads), tl.where(head + 1 == heads, 0, head + 1)
    return total


@triton.jit
def mask_gradient_kernel(
    d_mask: Rows,
    split_stride: tl.tensor,
    splits: tl.tensor,
    saved: Saved,
    tangents: Tangents | None,
    attention: Attention,
    owned: Extents,
    summed: Extents,
    ONE_ROW: tl.constexpr,
    ONE_COLUMN: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tiles, batch = tl.num_programs(0) // splits, attention.batch
    split, own = tl.program_id(0) // tiles, _unravel(tl.program_id(0) % tiles, owned)
    each = tl.cdiv(summed.batch * summed.heads, splits)
    steps = Steps(split * each, tl.minimum((split + 1) * each, summed.batch * summed.heads), summed.heads)
    total = tl.zeros([BLOCK_Q, BLOCK_K], tl.float32)
    for n in range(summed.queries * summed.keys if ONE_ROW or ONE_COLUMN else 1):
        first_query, first_key = (own.queries + n // summed.keys) * BLOCK_Q, (own.keys + n % summed.keys) * BLOCK_K
        corner = Extents(own.batch, first_query, own.heads, first_key)
        total = _add_steps(total, saved, tangents, attention, corner, steps, STAGES)

    query = own.queries * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    key = own.keys * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    if ONE_ROW:
        total, query = tl.sum(total, 0, keep_dims=True), tl.zeros([1, 1], tl.int32)
    if ONE_COLUMN:
        total, key = tl.sum(total, 1, keep_dims=True), tl.zeros([1, 1], tl.int32)
    target = Rows(d_mask.base + split * split_stride, d_mask.batch, d_mask.row, d_mask.head, d_mask.column, 0)
    _store(target, Extents(own.batch, query, own.heads, key), total, (query < batch.queries) & (key < batch.keys))


@triton.jit
def sum_splits_kernel(sums: Rows, splits: tl.tensor, d_mask: Rows, shape: Extents) -> None:
    size, place = shape.batch * shape.queries * shape.heads * shape.keys, tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    total, at = tl.zeros([CHUNK], tl.float32), _unravel(place, shape)
    for split in range(splits):
        total += tl.load(_address(sums, at) + split * size, place < size)
    _store(d_mask, at, total, place < size)
