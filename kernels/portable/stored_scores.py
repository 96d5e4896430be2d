"""The backward pass for head dims past 256, whose dK and dV no tile of useful height can hold in registers.

At such dims a score costs far more to compute than to store. So one kernel stores P and dS of a *band* of queries, and
the gradients are three plain matrix products of those. That is five MMAs, all in large tiles and in a fixed order. A
band has about as many rows as fill the card, so the memory grows with the keys alone.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint
from flashtune.core.plan import Constant, Plan, Pointer, ceil_div
from flashtune.core.problem import Problem

from ..common.attention import Attention
from ..common.blocks import key_blocks, query_blocks
from ..common.head_splits import HeadSplits, by_tokens, plan_head_sums, wanted_splits
from ..common.numerics import dot, nan_if, round_to
from ..common.scheduler import Schedule, WorkTile, find_tile, schedule_argument, slot_in_head
from ..common.sequences import Batch, Sequence, key_exists
from ..common.tensors import Rows, address_in, load_columns, rows_argument, store_columns
from .budget import fits
from .gradients import CHUNK, KeyBlock, Operand, QueryBlock, Saved, load_statistics, saved_argument, score_gradients

ROWS_PER_SM = 64  # of a band: two programs of dQ share each tile of 128
FEWEST_ROWS = 1024  # for each KV head. With fewer, adding to the sums of dK and dV would take longer than the products.


@dataclass(frozen=True)
class StoredConfig:
    block: int  # queries and keys of a tile
    columns: int  # of a gradient, in one program
    warps: int
    stages: int
    waves: int = 1  # a band fills the card so many times


CONFIGS = [StoredConfig(128, 256, 8, 4), StoredConfig(128, 256, 8, 4, 2), StoredConfig(128, 256, 8, 3)]
CONFIGS += [StoredConfig(128, 128, 8, 3), StoredConfig(128, 128, 8, 2), StoredConfig(64, 128, 4, 3)]


class Band(NamedTuple):
    """P and dS are (sequences × heads, `count` slots of queries, all slots of keys)."""

    first: tl.tensor  # slot
    count: tl.tensor
    by_queries: Schedule
    by_keys: Schedule


def footprint(config: StoredConfig) -> Footprint:
    shared = 2 * config.stages * CHUNK.value * (config.block + config.columns)
    return Footprint(config.block, config.block, config.warps, config.stages, shared, 0.6)


def configs(problem: Problem, device: Device) -> list[StoredConfig]:
    """It skips no blocks by lists, which a `BlockMask` needs."""
    if not problem.is_wide or problem.dtype == "float32" or problem.mask_mod:
        return []
    return [config for config in CONFIGS if fits(problem, device, footprint(config), config.block * config.columns)]


def plan_bands(plan: Plan, call: Call, device: Device, attention: Attention, config: StoredConfig) -> None:
    problem, block, (batch, *_) = call.problem, config.block, call.views["q"].shape
    attention = attention._replace(batch=attention.batch._replace(key_alignment=Constant(2**30)))
    splits, heads = wanted_splits(by_tokens(call), device, block // 4), batch * problem.heads
    by_queries = schedule_argument(call, device, "q", block, problem.heads)
    by_keys = schedule_argument(call, device, "k", block, problem.kv_heads * splits)
    rows = max(config.waves * ROWS_PER_SM * device.sms // heads, FEWEST_ROWS // problem.group, block)
    count = min(rows // block, by_queries.slots)
    p, d_s = (Pointer(plan.scratch(problem.dtype, heads, count * block, by_keys.slots * block), True) for _ in "pd")
    keys = call.views["k"].shape[:2]
    sums = [plan.scratch("float32", *keys, by_keys.heads, dim) for dim in (problem.head_dim, problem.v_dim)]
    d_q, d_k, d_v = map(rows_argument, (call.views["d_q"], *sums))
    saved, columns = saved_argument(call), Constant(config.columns)
    options = {"warps": config.warps, "stages": config.stages, "label": problem.label}
    left, right = problem.window_size
    seen = max(ceil_div(problem.keys if min(left, right) < 0 else min(problem.keys, left + right + block), block), 1)
    gain = attention.dropout.gain if attention.dropout else 1.0
    dq_programs = heads * count * ceil_div(problem.head_dim, config.columns)
    dk_programs, dv_programs = (by_keys.tiles * ceil_div(total.shape[3], config.columns) for total in sums)

    for first in range(0, by_queries.slots, count):
        band = Band(first, count, by_queries, by_keys)
        shared = attention.batch, band, columns
        plan.add(scores_kernel, heads * count * seen, p, d_s, saved, attention, band, seen, **options)
        plan.add(band_dq_kernel, dq_programs, d_q, d_s, saved.k, call.scale, *shared, **options)
        plan.add(band_dk_dv_kernel, dk_programs, d_k, d_s, saved.q, call.scale, *shared, **options)
        plan.add(band_dk_dv_kernel, dv_programs, d_v, p, saved.d_out, gain, *shared, **options)
    plan_head_sums(plan, call, HeadSplits(splits, *sums), pdl=False)


@triton.jit
def _tile_of_queries(band: Band, batch: Batch, head: tl.tensor, place: tl.tensor) -> tuple[WorkTile, Sequence]:
    """`head` counts through the sequences too. The last band may have places past the last slot, which get no rows."""
    slots, slot = band.by_queries.slots, band.first + place
    work, sequence = find_tile(band.by_queries, batch, head * slots + tl.maximum(slots - 1 - slot, 0))
    return WorkTile(work.number, work.head, tl.where(slot < slots, work.start, sequence.q.length)), sequence


@triton.jit
def _offsets(
    band: Band,
    batch: Batch,
    sequence: Sequence,
    number: tl.tensor,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    """Where a [queries, keys] tile of one head's scores lies."""
    BLOCK: tl.constexpr = band.by_queries.block
    slot = (sequence.q.batch * batch.heads + head) * band.count + slot_in_head(batch, sequence.q, number, BLOCK)
    rows = (slot - band.first).to(tl.int64) * BLOCK + queries
    return (rows * band.by_keys.slots + slot_in_head(batch, sequence.k, number, BLOCK))[:, None] * BLOCK + keys[None, :]


@triton.jit
def scores_kernel(
    p: tl.tensor, d_s: tl.tensor, saved: Saved, attention: Attention, band: Band, programs_each: tl.tensor
) -> None:
    """A tile of queries has `programs_each`, and each takes one block of keys unless `max_seqlen_k` was too small."""
    BLOCK: tl.constexpr = band.by_queries.block
    batch, place, rest = attention.batch, tl.program_id(0) % band.count, tl.program_id(0) // band.count
    work, sequence = _tile_of_queries(band, batch, rest // programs_each, place)
    if work.start >= sequence.q.length:
        return
    blocks, kv_head = key_blocks(batch, sequence, work.start, BLOCK, BLOCK), work.head // batch.group
    for block in range(blocks.first + rest % programs_each, blocks.end, programs_each):
        first_key = block * BLOCK
        rows, columns = work.start + tl.arange(0, BLOCK), first_key + tl.arange(0, BLOCK)
        q = Operand(None, address_in(saved.q, sequence.q, rows, work.head), rows < sequence.q.length)
        d_out = Operand(None, address_in(saved.d_out, sequence.q, rows, work.head), rows < sequence.q.length)
        k = Operand(None, address_in(saved.k, sequence.k, columns, kv_head), key_exists(sequence, columns))
        v = Operand(None, address_in(saved.v, sequence.k, columns, kv_head), key_exists(sequence, columns))
        statistics = load_statistics(saved, batch, sequence.q, rows, work.head)
        queries = QueryBlock(work.start, work.head, q, d_out, statistics)
        found = score_gradients(saved, attention, sequence, queries, KeyBlock(first_key, k, v), True, False)
        at = _offsets(band, batch, sequence, work.number, work.head, rows, columns)
        tl.store(p + at, round_to(found.p, p.dtype.element_ty))
        tl.store(d_s + at, round_to(found.d_qk, d_s.dtype.element_ty))


@triton.jit
def band_dq_kernel(
    d_q: Rows, d_s: tl.tensor, k: Rows, scale: tl.tensor, batch: Batch, band: Band, COLUMNS: tl.constexpr
) -> None:
    BLOCK: tl.constexpr = band.by_queries.block
    CHUNKS: tl.constexpr = (d_q.dim + COLUMNS - 1) // COLUMNS
    column, tile = tl.program_id(0) % CHUNKS * COLUMNS, tl.program_id(0) // CHUNKS
    work, sequence = _tile_of_queries(band, batch, tile // band.count, band.count - 1 - tile % band.count)
    if work.start >= sequence.q.length:
        return
    rows, blocks = work.start + tl.arange(0, BLOCK), key_blocks(batch, sequence, work.start, BLOCK, BLOCK)
    total = tl.zeros([BLOCK, COLUMNS], tl.float32)
    for step in range(blocks.first * (BLOCK // CHUNK), blocks.end * (BLOCK // CHUNK)):
        keys = tl.arange(0, CHUNK) + step * CHUNK
        scores = tl.load(d_s + _offsets(band, batch, sequence, work.number, work.head, rows, keys))
        starts = address_in(k, sequence.k, keys, work.head // batch.group)
        total = dot(scores, load_columns(k, starts, key_exists(sequence, keys), column, COLUMNS), total)
    store_columns(d_q, address_in(d_q, sequence.q, rows, work.head), rows < sequence.q.length, column, total * scale)


@triton.jit
def band_dk_dv_kernel(
    sums: Rows, scores: tl.tensor, other: Rows, factor: tl.tensor, batch: Batch, band: Band, COLUMNS: tl.constexpr
) -> None:
    """Adds the band's dSᵀ Q or Pᵀ dO to the sums, which the first band starts."""
    BLOCK: tl.constexpr = band.by_keys.block
    CHUNKS: tl.constexpr = (sums.dim + COLUMNS - 1) // COLUMNS
    column, heads = tl.program_id(0) % CHUNKS * COLUMNS, batch.heads // band.by_keys.heads
    work, sequence = find_tile(band.by_keys, batch, tl.program_id(0) // CHUNKS)
    blocks = query_blocks(batch, sequence, work.start, BLOCK, BLOCK)
    in_band = band.first - slot_in_head(batch, sequence.q, work.number, BLOCK)
    first, end = tl.maximum(blocks.first, in_band), tl.minimum(blocks.end, in_band + band.count)
    if (work.start >= sequence.k.length) | ((first >= end) & (band.first > 0)):
        return
    keys, total = work.start + tl.arange(0, BLOCK), tl.zeros([BLOCK, COLUMNS], tl.float32)
    steps = tl.maximum(end - first, 0) * (BLOCK // CHUNK)
    for step in range(heads * steps):
        head, rows = work.head * heads + step // steps, first * BLOCK + step % steps * CHUNK + tl.arange(0, CHUNK)
        tile = tl.load(scores + _offsets(band, batch, sequence, work.number, head, rows, keys))
        starts = address_in(other, sequence.q, rows, head)
        total = dot(tl.trans(tile), load_columns(other, starts, rows < sequence.q.length, column, COLUMNS), total)
    starts, exists = address_in(sums, sequence.k, keys, work.head), keys < sequence.k.length
    so_far = load_columns(sums, starts, exists & (band.first > 0), column, COLUMNS)
    store_columns(sums, starts, exists, column, nan_if(sequence.faulty, so_far + total * factor))
