"""From Sᵀ = K Qᵀ to P and dS. The tiles are transposed, [keys, queries], so P and dS are WGMMA's register operands."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.attention import Attention
from ...common.blocks import Blocks, QueryStep
from ...common.dropout import kept, seed_philox, with_gain
from ...common.gluon_base import Smem, indices
from ...common.prepare import SHIFTED, STATISTICS
from ...common.scores import ScoreBlock, backward_scores
from ...common.sequences import Sequence, find_sequence
from ...common.variant import ScoreIndex, key_bias_of, visible_derivative
from ..parts.compat import reinterpret
from ..parts.mask_loader import mask_subtile
from ..parts.pipeline import Pipeline
from ..parts.scheduler import Work
from ..parts.warps import in_every_thread
from ..parts.wgmma import accumulator, diagonals, mma_layout, round_positive
from .arguments import BackwardArguments, BackwardTensors, BackwardTiling, Loads
from .dq_sums import Neighbours, find_neighbours
from .producer import blocks_to_sweep


class KeyTile(NamedTuple):
    """What stays the same while a warp group works on one tile of keys."""

    tensors: BackwardTensors
    loads: Loads
    attention: Attention
    work: Work
    sequence: Sequence
    blocks: Blocks
    neighbours: Neighbours
    first_key: gl.tensor  # the first of this warp group's keys
    key_bias: gl.tensor


@gluon.jit
def describe_tile(arguments: BackwardArguments, work: Work, FIRST: gl.constexpr, tiling: BackwardTiling) -> gl.tuple:
    """Returns the fields of `KeyTile` from `work` on. This warp group's keys begin `FIRST` keys into the tile."""
    attention, sequence = arguments.attention, find_sequence(arguments.attention.batch, work.number)
    blocks = blocks_to_sweep(arguments, sequence, work, tiling)
    neighbours = find_neighbours(attention.batch, sequence, work.start, tiling.block_k, tiling.block_q)
    keys = work.start + FIRST + indices(accumulator(tiling.block_q))[0][:, None]
    key_bias = key_bias_of(attention.variant, sequence, keys, gl.zeros_like(keys, dtype=gl.float32))
    return work, sequence, blocks, neighbours, work.start + FIRST, key_bias


@gluon.jit
def slot_in_loop(pipeline: Pipeline, q: Pipeline) -> gl.tensor:
    """Returns a slot that stays the same, disguised as varying, or the compiler would hoist and spill descriptors."""
    return pipeline.slot() + (q.count >> 31).to(gl.int32)


@gluon.jit
def _statistic(loads: Loads, q: Pipeline, WHICH: gl.constexpr) -> Smem:
    SHAPE: gl.constexpr = [loads.statistics.shape[0] * STATISTICS, loads.statistics.shape[2]]
    rows = reinterpret(loads.statistics, gl.float32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return rows.index(q.slot() * STATISTICS + WHICH)


@gluon.constexpr_function
def _interleaved(size: int) -> gl.DistributedLinearLayout:
    registers = [[1], [2], *([1 << bit] for bit in range(4, size.bit_length() - 1))]
    return gl.DistributedLinearLayout(registers, [[4], [8], [0], [0], [0]], [[0], [0]], [], [size])


@gluon.jit
def for_columns(loads: Loads, q: Pipeline, WHICH: gl.constexpr) -> gl.tensor:
    """Loads one statistic of the slot's queries, as a row. They are interleaved, so one load gets a thread four."""
    SIZE: gl.constexpr = loads.statistics.shape[2]
    stored = _statistic(loads, q, WHICH).load(_interleaved(SIZE))
    values = stored.reshape(SIZE // 16, 4, 2, 2).permute(0, 2, 1, 3).reshape(SIZE)
    return gl.convert_layout(values, gl.SliceLayout(0, mma_layout(SIZE)), assert_trivial=True)[None, :]


@gluon.jit
def is_shifted(loads: Loads, q: Pipeline) -> gl.tensor:
    return gl.max(_statistic(loads, q, SHIFTED).slice(0, 1).load(in_every_thread(1, 4)), 0) != 0


@gluon.jit
def masked_scores(
    tile: KeyTile, kq: gl.tensor, shifted: gl.tensor, q: Pipeline, now: QueryStep, GROUP: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Returns the scores, and their derivative."""
    attention, first_query = tile.attention, now.block * kq.shape[1]
    rows, columns = indices(kq)
    keys = tile.first_key + rows
    at = ScoreIndex(tile.sequence, now.head, (first_query + columns)[None, :], keys[:, None])
    distance = None if attention.variant.score_mod is None else -diagonals(kq, tile.first_key - first_query)
    staged = None if tile.tensors.mask is None else mask_subtile(tile.loads.mask, q, GROUP).permute((1, 0))
    block = ScoreBlock(at, first_query, columns, 0, keys)
    scores, derivative = backward_scores(
        attention, kq, block, tile.blocks, now, tile.key_bias, for_columns, (tile.loads, q), shifted, distance, staged
    )
    return scores, visible_derivative(attention.variant, scores, derivative)


@gluon.jit
def signed_p(tile: KeyTile, scores: gl.tensor, lse: gl.tensor, now: QueryStep) -> gl.tensor:
    """Returns P, negated where dropout drops it. The sign carries the dropout mask, which so takes no registers."""
    attention = tile.attention
    rows, columns = indices(scores)
    p = gl.exp2(scores * attention.variant.to_log2 - lse)
    if attention.dropout is not None:
        philox = seed_philox(attention.dropout, attention.batch, tile.sequence, now.head)
        p = gl.where(kept(philox, now.block * p.shape[1], columns[None, :], tile.first_key, rows[:, None]), p, -p)
    return p


@gluon.jit
def kept_p(tile: KeyTile, p: gl.tensor) -> gl.tensor:
    """Applies dropout to the signed P, and rounds it for dV's WGMMA."""
    DTYPE: gl.constexpr = tile.loads.q.buffers.dtype
    return p.to(DTYPE) if tile.attention.dropout is None else round_positive(p, DTYPE)


@gluon.jit
def score_gradients(tile: KeyTile, slope: gl.tensor, d_p: gl.tensor, delta: gl.tensor) -> gl.tensor:
    """Returns dS, rounded. `slope` is the signed P times the scores' derivative."""
    if tile.attention.dropout is None:
        d_s = slope * (d_p - delta)
    else:
        d_s = gl.abs(slope) * gl.where(slope > 0, with_gain(tile.attention.dropout, d_p) - delta, -delta)
    return d_s.to(tile.loads.q.buffers.dtype)
