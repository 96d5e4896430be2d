"""The Ampere backward kernel: a program keeps dK and dV of a tile of keys in registers, and sweeps the queries.

The scores are transposed, [keys, queries]. If each warp holds whole rows of them, P and dS stay in registers for dV
and dK. Otherwise they pass through shared memory, and each warp has a near-square subtile of every MMA.

At head dim 128, K, V, Q and dO of such a step take 96 KiB, which is all that a consumer card has. dS then borrows the
buffer of dO, which is free by then. The next dO can only follow dQ, so it arrives while the next P is computed.
"""

from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.attention import Attention
from ...common.blocks import Blocks, QueryStep, block_count, first_query_step, listed, next_query_step, query_blocks
from ...common.dropout import kept, seed_philox, with_gain
from ...common.gluon_base import Smem, Tiling, indices, start_copy, sync_warps
from ...common.kv_layout import KVLayout
from ...common.numerics import round_pairs
from ...common.prepare import DELTA, LSE, SHIFTED, STATISTICS, Scratch
from ...common.scheduler import Schedule, find_tile, first_slot
from ...common.scores import ScoreBlock, backward_scores
from ...common.sequences import Sequence
from ...common.tensors import Rows
from ...common.variant import ScoreIndex, key_bias_of, visible_derivative
from ..parts import mma, tiles
from ..parts.mma import mma_nt
from ..parts.tiles import stage
from .dq_sums import add_to_sums


@dataclass(frozen=True)
class Config:
    block_k: int
    block_q: int
    warps: int
    key_warps: int  # warps along the keys of the score tile; the others lie along its queries
    stages: int = 1
    k_in_registers: bool = False
    v_in_registers: bool = False  # V then takes no shared memory
    split_heads: bool = False


@dataclass(frozen=True, kw_only=True)
class BackwardTiling(Config, Tiling):
    dim: int  # as `covered_dim` gives it
    v_dim: int
    sum_warps: int  # warps along the keys of the dK and dV accumulators
    d_s_borrows: bool  # the buffer of dO


class BackwardTensors(NamedTuple):
    q: Rows
    kv: KVLayout
    d_out: Rows
    d_k: Rows
    d_v: Rows
    scratch: Scratch
    by_queries: Schedule  # numbers the slots of `scratch`
    heads: gl.tensor  # query heads that a program sums over


class KeyTile(NamedTuple):
    """What stays the same while a program runs."""

    sequence: Sequence
    first_key: gl.tensor
    blocks: Blocks
    key_bias: gl.tensor
    first_slot: gl.tensor  # the sequence's first slot of scratch memory, for head 0
    k: gl.tuple  # in shared memory
    k_operand: gl.tuple
    v_operand: gl.tuple


class Buffers(NamedTuple):
    q: gl.tuple  # all stages, here and in the next two
    d_out: gl.tuple
    statistics: Smem
    p: Smem
    d_s: Smem


@gluon.jit
def backward_kernel(tensors: BackwardTensors, attention: Attention, schedule: Schedule, tiling: BackwardTiling) -> None:
    batch = attention.batch
    work, sequence = find_tile(schedule, batch, gl.program_id(0))
    if work.start >= sequence.k.length:
        return
    blocks = query_blocks(batch, sequence, work.start, tiling.block_k, tiling.block_q)
    blocks = listed(attention.lists, sequence, work.head * tensors.heads, work.start, blocks)
    first_head, steps = work.head * tensors.heads, block_count(blocks) * tensors.heads
    k = stage(tiles.allocate_tiles(tensors.kv.k, 1, tiling.block_k, tiling.dim), 0)
    v = stage(tiles.allocate_tiles(tensors.kv.v, 1, tiling.block_k, tiling.v_dim), 0)
    tiles.fetch_keys(k, tensors.kv, tensors.kv.k, sequence, first_head // batch.group, work.start, steps > 0, True)
    tiles.fetch_keys(v, tensors.kv, tensors.kv.v, sequence, first_head // batch.group, work.start, steps > 0, True)
    tiles.commit_copies()
    if tiling.k_in_registers or tiling.v_in_registers:
        tiles.wait_for_copies(0)
    if tiling.v_in_registers:
        v = mma.in_registers(v, tiling.key_warps)
        sync_warps()

    keys = work.start + indices(mma.accumulator(tiling.block_k, tiling.block_q, tiling.key_warps))[0][:, None]
    key_bias = key_bias_of(attention.variant, sequence, keys, gl.zeros_like(keys, dtype=gl.float32))
    slot = first_slot(tensors.by_queries, batch, sequence, work.number, 0)
    k_operand = mma.in_registers(k, tiling.key_warps) if tiling.k_in_registers else k
    tile, buffers = KeyTile(sequence, work.start, blocks, key_bias, slot, k, k_operand, v), _allocate(tensors, tiling)

    d_k = mma.accumulators(tiling.block_k, tiling.dim, tiling.sum_warps)
    d_v = mma.accumulators(tiling.block_k, tiling.v_dim, tiling.sum_warps)
    now = first_query_step(batch, blocks, first_head, tensors.heads, tiling.block_k, tiling.block_q)
    _fetch(tensors, tile, buffers, now, steps * 0, steps, tiling)
    for n in range(steps):
        following = next_query_step(batch, blocks, now, first_head, tensors.heads)
        tiles.wait_for_copies(0)
        if tiling.d_s_borrows:
            _fetch_rows(buffers.d_out, tensors.d_out, tile, now, n, steps)
            tiles.commit_copies()
        if tiling.stages == 2:
            _fetch(tensors, tile, buffers, following, n + 1, steps, tiling)
        d_k, d_v = _add_to_dk_dv(d_k, d_v, attention, tile, buffers, now, n, tiling)
        if tiling.stages == 1:
            _fetch(tensors, tile, buffers, following, n + 1, steps, tiling)
        _add_to_dq(tensors, tile, buffers.d_s, now, tiling)
        now = following
    tiles.wait_for_copies(0)

    d_k = [chunk * attention.variant.scale for chunk in d_k]
    tiles.store_chunks(tensors.d_k, sequence.k, work.head, work.start, d_k)
    d_v = [with_gain(attention.dropout, chunk) for chunk in d_v]
    tiles.store_chunks(tensors.d_v, sequence.k, work.head, work.start, d_v)


@gluon.jit
def _allocate(tensors: BackwardTensors, tiling: BackwardTiling) -> Buffers:
    SCORES: gl.constexpr = [tiling.block_k, tiling.block_q]
    SLOTS: gl.constexpr = [tiling.stages, STATISTICS, tiling.block_q]
    q = tiles.allocate_tiles(tensors.q, tiling.stages, tiling.block_q, tiling.dim)
    d_out = tiles.allocate_tiles(tensors.d_out, tiling.stages, tiling.block_q, tiling.v_dim)
    statistics = gl.allocate_shared_memory(gl.float32, SLOTS, gl.SwizzledSharedLayout(4, 1, 1, [1, 0]))
    d_s = tiles.reuse(d_out[0].index(0), SCORES) if tiling.d_s_borrows else tiles.allocate(q[0].dtype, SCORES)
    p = d_s if tiling.key_warps == tiling.warps else tiles.allocate(d_s.dtype, SCORES)
    return Buffers(q, d_out, statistics, p, d_s)


@gluon.jit
def _slot(tensors: BackwardTensors, tile: KeyTile, step: QueryStep) -> gl.tensor:
    return (tile.first_slot + step.head * tensors.by_queries.slots + step.block).to(gl.int64)


@gluon.jit
def _statistics(buffers: Buffers, n: gl.tensor) -> Smem:
    return stage((buffers.statistics,), n)[0]


@gluon.jit
def _fetch_rows(stages: gl.tuple, tensor: Rows, tile: KeyTile, step: QueryStep, n: gl.tensor, steps: gl.tensor) -> None:
    tiles.fetch_queries(
        stage(stages, n), tensor, tile.sequence.q, step.head, step.block * stages[0].shape[1], n < steps
    )


@gluon.jit
def _fetch(
    tensors: BackwardTensors,
    tile: KeyTile,
    buffers: Buffers,
    step: QueryStep,
    n: gl.tensor,
    steps: gl.tensor,
    tiling: BackwardTiling,
) -> None:
    """Start copying what the `n`th step needs, or zeros past the last."""
    BLOCK: gl.constexpr = tensors.by_queries.block
    _fetch_rows(buffers.q, tensors.q, tile, step, n, steps)
    if not tiling.d_s_borrows:
        _fetch_rows(buffers.d_out, tensors.d_out, tile, step, n, steps)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [gl.num_warps(), 1], [1, 0])
    rows, columns = indices(gl.zeros([STATISTICS, BLOCK], gl.int32, LAYOUT))
    at = tensors.scratch.statistics + _slot(tensors, tile, step) * (STATISTICS * BLOCK)
    start_copy(_statistics(buffers, n), at + (rows[:, None] * BLOCK + columns[None, :]), n < steps)
    tiles.commit_copies()


@gluon.jit
def _for_columns(statistics: Smem, scores: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    """Loads one statistic of the block's queries, as a row. SHIFTED is a single flag for the whole block."""
    if WHICH == SHIFTED:
        found = gl.max(statistics.slice(0, 1, dim=1).slice(WHICH, 1).load(scores.type.layout)) != 0
    else:
        found = statistics.slice(WHICH, 1).load(scores.type.layout)
    return found


@gluon.jit
def _probabilities(
    attention: Attention, tile: KeyTile, kq: gl.tensor, statistics: Smem, now: QueryStep
) -> tuple[gl.tensor, gl.tensor]:
    """Returns P before dropout, and the scores' derivative."""
    first_query = now.block * kq.shape[1]
    rows, columns = indices(kq)
    keys = tile.first_key + rows
    at = ScoreIndex(tile.sequence, now.head, (first_query + columns)[None, :], keys[:, None])
    block, source = ScoreBlock(at, first_query, columns, 0, keys), (statistics, kq)
    scores, derivative = backward_scores(attention, kq, block, tile.blocks, now, tile.key_bias, _for_columns, source)
    p = gl.exp2(scores * attention.variant.to_log2 - _for_columns(statistics, kq, LSE))
    return p, visible_derivative(attention.variant, scores, derivative)


@gluon.jit
def _add_to_dk_dv(
    d_k: gl.tuple,
    d_v: gl.tuple,
    attention: Attention,
    tile: KeyTile,
    buffers: Buffers,
    now: QueryStep,
    n: gl.tensor,
    tiling: BackwardTiling,
) -> tuple[gl.tuple, gl.tuple]:
    """Accumulates one step's dK and dV. Afterwards dS is in shared memory, and all warps are done with Q and dO."""
    DTYPE: gl.constexpr = buffers.d_s.dtype
    WHOLE_ROWS: gl.constexpr = tiling.key_warps == tiling.warps
    q, d_out, statistics = stage(buffers.q, n), stage(buffers.d_out, n), _statistics(buffers, n)
    p, derivative = _probabilities(attention, tile, mma_nt(tile.k_operand, q, tiling.key_warps), statistics, now)
    kept_p = p
    if attention.dropout is not None:
        rows, columns = indices(p)
        philox = seed_philox(attention.dropout, attention.batch, tile.sequence, now.head)
        keep = kept(philox, now.block * tiling.block_q, columns[None, :], tile.first_key, rows[:, None])
        kept_p = gl.where(keep, p, 0.0)
    if tiling.d_s_borrows:
        tiles.wait_for_copies(0)
    if WHOLE_ROWS:
        d_v = mma.accumulate_chunks(d_v, mma.as_operand(round_pairs(kept_p, DTYPE)), d_out)
    else:
        buffers.p.store(round_pairs(kept_p, DTYPE))

    d_p = mma_nt(tile.v_operand, d_out, tiling.key_warps)
    if attention.dropout is not None:
        d_p = gl.where(keep, with_gain(attention.dropout, d_p), 0.0)
    d_s = round_pairs(p * derivative * (d_p - _for_columns(statistics, p, DELTA)), DTYPE)
    if tiling.d_s_borrows:
        sync_warps()  # all warps are done with dO
    buffers.d_s.store(d_s)
    if WHOLE_ROWS:
        d_k = mma.accumulate_chunks(d_k, mma.as_operand(d_s), q)
        sync_warps()
    else:
        sync_warps()
        d_v = mma.accumulate_chunks(d_v, mma.load_operand(buffers.p, tiling.sum_warps), d_out)
        d_k = mma.accumulate_chunks(d_k, mma.load_operand(buffers.d_s, tiling.sum_warps), q)
        if tiling.stages == 1:
            sync_warps()
    return d_k, d_v


@gluon.jit
def _add_to_dq(tensors: BackwardTensors, tile: KeyTile, d_s: Smem, now: QueryStep, tiling: BackwardTiling) -> None:
    sums = tensors.scratch.dq_sums + _slot(tensors, tile, now) * (tiling.block_q * tiling.dim)
    for chunk in gl.static_range(len(tile.k)):
        _add_dq_chunk(sums + chunk * 8 * tile.k[0].shape[1], d_s, tile.k[chunk], tiling)


@gluon.jit
def _add_dq_chunk(sums: gl.tensor, d_s: Smem, k: Smem, tiling: BackwardTiling) -> None:
    ROW_WARPS: gl.constexpr = mma.squarest(tiling.block_q, k.shape[1], tiling.warps)
    zeros = mma.accumulator(tiling.block_q, k.shape[1], ROW_WARPS)
    share = mma.accumulate(zeros, mma.load_operand(d_s.permute((1, 0)), ROW_WARPS), k)
    add_to_sums(sums, share, ROW_WARPS, tiling.dim)
