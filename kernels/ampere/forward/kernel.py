"""The Ampere forward kernel: a program owns a tile of queries, and each of its warps whole rows of that.

V is copied while Q Kᵀ runs, and the next K during the softmax and P V, so one buffer of each is enough to hide both.
An *online* step raises the row maximum and rescales, as usual. A *fixed* step does neither: see common/fixed_max.py.
"""

from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.attention import Attention
from ...common.blocks import Blocks, block_count, key_blocks, leading_count, listed, nth_block, nth_full_block
from ...common.dropout import Philox, kept, seed_philox
from ...common.fixed_max import in_safe_range
from ...common.gluon_base import Tiling, indices
from ...common.kv_layout import KVLayout
from ...common.numerics import INF, round_pairs
from ...common.scheduler import Schedule, find_tile
from ...common.scores import ScoreBlock, forward_scores
from ...common.sequences import Sequence, queries_to_read
from ...common.softmax import Softmax, Statistics, exp_below, finish_softmax, finite_max, initial_sums
from ...common.tensors import Rows
from ...common.variant import ScoreIndex
from ..parts.mma import accumulate_chunks, accumulator, accumulators, as_operand, in_registers, mma_nt
from ..parts.tiles import allocate_tiles, commit_copies, fetch_keys, fetch_queries, stage, store_chunks, wait_for_copies
from .row_sums import add_row_sums, whole_row_sums


@dataclass(frozen=True)
class Config:
    block_q: int
    block_k: int
    warps: int
    stages: int = 1
    q_in_registers: bool = False
    row_sum_mma: bool = False  # row sums on the tensor cores, as P times a matrix of ones
    registers: int = 255  # for each thread; fewer let more programs share an SM
    fixed_max: bool = True


@dataclass(frozen=True, kw_only=True)
class ForwardTiling(Config, Tiling):
    dim: int  # as `covered_dim` gives it
    v_dim: int
    first_is_partial: bool


class QueryTile(NamedTuple):
    """What stays the same while a program runs."""

    sequence: Sequence
    head: gl.tensor
    kv_head: gl.tensor
    first_query: gl.tensor
    blocks: Blocks
    philox: Philox
    q: gl.tuple
    k: gl.tuple  # all stages
    v: gl.tuple


@gluon.jit
def forward_kernel(
    q: Rows,
    out: Rows,
    kv: KVLayout,
    statistics: Statistics,
    attention: Attention,
    schedule: Schedule,
    tiling: ForwardTiling,
) -> None:
    batch = attention.batch
    work, sequence = find_tile(schedule, batch, gl.program_id(0))
    if work.start >= sequence.q.length:
        return
    blocks = key_blocks(batch, sequence, work.start, tiling.block_q, tiling.block_k, tiling.first_is_partial)
    blocks = listed(attention.lists, sequence, work.head, work.start, blocks)
    queries = stage(allocate_tiles(q, 1, tiling.block_q, tiling.dim), 0)
    k = allocate_tiles(kv.k, tiling.stages, tiling.block_k, tiling.dim)
    v = allocate_tiles(kv.v, tiling.stages, tiling.block_k, tiling.v_dim)
    place = sequence, work.head, work.head // batch.group, work.start, blocks
    philox = seed_philox(attention.dropout, batch, sequence, work.head)
    tile = QueryTile(*place, philox, queries, k, v)
    fetch_queries(queries, q, queries_to_read(batch, sequence), work.head, work.start, block_count(blocks) > 0)
    _start_copies(tile, kv, tiling)
    if tiling.q_in_registers:
        wait_for_copies(2 * tiling.stages - 2)
        tile = QueryTile(*place, philox, in_registers(queries, tiling.warps), k, v)

    state, count = _empty(sequence, tiling), block_count(blocks)
    online_steps = count
    if tiling.fixed_max:
        online_steps = gl.where(sequence.holes != 0, count, gl.minimum(leading_count(blocks), count))
    for n in range(online_steps):
        state = _step(state, tile, kv, attention, n, tiling, True)
    if tiling.fixed_max:
        for n in range(online_steps, count):
            state = _step(state, tile, kv, attention, n, tiling, False)
        if (online_steps < count) & _is_unsafe(state, tile, attention, tiling):
            wait_for_copies(0)
            _start_copies(tile, kv, tiling)
            state = _empty(sequence, tiling)
            for n in range(count):
                state = _step(state, tile, kv, attention, n, tiling, True)
    wait_for_copies(0)

    total = Softmax(state.row_max, whole_row_sums(state.row_sum, tiling.row_sum_mma), state.out)
    rows = work.start + indices(state.row_sum)[0]
    factor = finish_softmax(statistics, attention, total, sequence.q, rows, work.head)
    store_chunks(out, sequence.q, work.head, work.start, [chunk * factor[:, None] for chunk in state.out])


@gluon.jit
def _empty(sequence: Sequence, tiling: ForwardTiling) -> Softmax:
    row_sum = initial_sums(sequence, accumulator(tiling.block_q, 8, tiling.warps))
    row_max = gl.full([tiling.block_q], -INF, gl.float32, gl.SliceLayout(1, row_sum.type.layout))
    return Softmax(row_max, row_sum, accumulators(tiling.block_q, tiling.v_dim, tiling.warps))


@gluon.jit
def _is_unsafe(state: Softmax, tile: QueryTile, attention: Attention, tiling: ForwardTiling) -> gl.tensor:
    """Whether any row of the tile left the safe range of the fixed maximum, so that the tile must be redone."""
    row_sum = whole_row_sums(state.row_sum, tiling.row_sum_mma)
    safe = in_safe_range(attention.variant, state.row_max, row_sum) & (state.row_max != -INF)
    if tile.v[0].dtype == gl.bfloat16:  # products of finite fp16 values cannot overflow
        for chunk in gl.static_range(len(state.out)):
            safe &= gl.abs(gl.sum(state.out[chunk], 1)) < INF
    exists = tile.first_query + indices(state.row_sum)[0] < tile.sequence.q.length
    return gl.max((exists & ~safe).to(gl.int32), 0) != 0


@gluon.jit
def _fetch(buffers: gl.tuple, tile: QueryTile, kv: KVLayout, tensor: Rows, n: gl.tensor, ONLINE: gl.constexpr) -> None:
    """Starts copying the `n`th block, or zeros past the last. A fixed step fetches only full blocks, with no bounds."""
    BLOCK: gl.constexpr = buffers[0].shape[1]
    first = nth_block(tile.blocks, n, BLOCK) if ONLINE else nth_full_block(tile.blocks, n, BLOCK)
    fetch_keys(stage(buffers, n), kv, tensor, tile.sequence, tile.kv_head, first, n < block_count(tile.blocks), ONLINE)
    commit_copies()


@gluon.jit
def _start_copies(tile: QueryTile, kv: KVLayout, tiling: ForwardTiling) -> None:
    for n in gl.static_range(tiling.stages):
        _fetch(tile.k, tile, kv, kv.k, gl.to_tensor(n), True)
        if n + 1 < tiling.stages:
            _fetch(tile.v, tile, kv, kv.v, gl.to_tensor(n), True)


@gluon.jit
def _step(
    state: Softmax,
    tile: QueryTile,
    kv: KVLayout,
    attention: Attention,
    n: gl.tensor,
    tiling: ForwardTiling,
    ONLINE: gl.constexpr,
) -> Softmax:
    """Folds the `n`th block of keys into the softmax. Only an online step can meet a partial block."""
    BLOCK: gl.constexpr = tiling.block_k
    variant, row_max, row_sum, out = attention.variant, state.row_max, state.row_sum, state.out
    wait_for_copies(2 * tiling.stages - 2)
    _fetch(tile.v, tile, kv, kv.v, n + (tiling.stages - 1), ONLINE)
    qk = mma_nt(tile.q, stage(tile.k, n), tiling.warps)
    wait_for_copies(2 * tiling.stages - 2)
    _fetch(tile.k, tile, kv, kv.k, n + tiling.stages, ONLINE)

    first_key = nth_block(tile.blocks, n, BLOCK) if ONLINE else nth_full_block(tile.blocks, n, BLOCK)
    rows, columns = indices(qk)
    at = ScoreIndex(tile.sequence, tile.head, (tile.first_query + rows)[:, None], (first_key + columns)[None, :])
    block = ScoreBlock(at, tile.first_query, rows, first_key, columns)
    scores = forward_scores(attention, kv, qk, block, tile.blocks, n, ONLINE)
    if ONLINE:
        row_max = gl.maximum(row_max, gl.max(scores, 1))
        rescale = exp_below(variant, state.row_max, row_max)[:, None]
        p = exp_below(variant, scores, row_max[:, None])
        row_sum, out = row_sum * rescale, [chunk * rescale for chunk in out]
    else:
        p = gl.exp2(scores * variant.to_log2 - (finite_max(row_max) * variant.to_log2)[:, None])

    p = round_pairs(p, tile.v[0].dtype)
    row_sum = add_row_sums(row_sum, p, tiling.row_sum_mma, 0 if ONLINE else 2)
    if attention.dropout is not None:
        keep = kept(tile.philox, tile.first_query, rows[:, None], first_key, columns[None, :])
        p = gl.where(keep, p, gl.zeros_like(p))
    return Softmax(row_max, row_sum, accumulate_chunks(out, as_operand(p), stage(tile.v, n)))
