"""Decoding with too few rows for a WGMMA's 64. Both WGMMAs swap their operands (swap-AB).

The scores are K Qᵀ, [keys, rows], and the output is Vᵀ P, [dim, rows]. plain_layout.py is for more rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ...common import split_kv
from ...common.gluon_base import Smem, indices, sync_warps
from ...common.kv_layout import descale
from ...common.numerics import INF
from ...common.partials import TileRows, rows_of, store_partial_statistics
from ...common.scores import ScoreBlock, decode_scores
from ...common.sequences import Sequence
from ...common.softmax import Softmax, exp_below, finish_softmax, initial_sums
from ...common.split_kv import Segment
from ...common.tensors import address_in, padded
from ...common.variant import ScoreIndex
from ..parts.kv_loader import absent_pages
from ..parts.pipeline import Pipeline
from ..parts.wgmma import mma_layout
from .arguments import DecodeArguments
from .fp8 import widened_columns

MOST_ROWS = 32  # with more, the plain layout is faster


@gluon.jit
def _places(ROWS: gl.constexpr) -> gl.tensor:
    """Numbers the tile's rows, which are an accumulator's columns."""
    return gl.arange(0, ROWS, gl.SliceLayout(0, mma_layout(ROWS)))


@gluon.jit
def own_rows(arguments: DecodeArguments, segment: Segment, ROWS: gl.constexpr) -> TileRows:
    return rows_of(arguments.splits, arguments.attention.batch, segment, _places(ROWS))


@gluon.jit
def zeros(SIZE: gl.constexpr, ROWS: gl.constexpr) -> gl.tensor:
    return gl.zeros([SIZE, ROWS], gl.float32, mma_layout(ROWS))


@gluon.jit
def empty_softmax(sequence: Sequence, BLOCK_K: gl.constexpr, ROWS: gl.constexpr) -> Softmax:
    """Its output is a dummy. `row_sum` is [keys, rows], which saves each step a reduction across warps."""
    row_max = gl.full([ROWS], -INF, gl.float32, gl.SliceLayout(0, mma_layout(ROWS)))
    return Softmax(row_max, initial_sums(sequence, zeros(BLOCK_K, ROWS)), row_max)


@gluon.jit
def softmax_step(
    arguments: DecodeArguments,
    segment: Segment,
    own: TileRows,
    state: Softmax,
    kq: gl.tensor,
    n: gl.tensor,
    k: Pipeline,
    p_buffer: Smem,
) -> tuple[Softmax, gl.tensor]:
    """Folds block `n` in, and leaves its P in shared memory. Returns the new state and the output's rescale factors."""
    first_key, keys = segment.sequence.key_begin + n * kq.shape[0], indices(kq)[0]
    at = ScoreIndex(segment.sequence, own.heads[None, :], own.positions[None, :], first_key + keys[:, None])
    block, variant = ScoreBlock(at, 0, own.positions, first_key, keys), arguments.attention.variant
    scores = decode_scores(arguments.attention, arguments.kv, kq, block, absent_pages(arguments.kv, k), SWAP_AB=True)
    row_max = gl.maximum(state.row_max, gl.max(scores, 0))
    rescale, p = exp_below(variant, state.row_max, row_max)[None, :], exp_below(variant, scores, row_max[None, :])
    p_buffer.permute((1, 0)).store(p.to(p_buffer.dtype))
    fence_async_shared()
    sync_warps()
    return Softmax(row_max, state.row_sum * rescale + p, state.out), rescale


@gluon.jit
def store_results(
    arguments: DecodeArguments, segment: Segment, state: Softmax, out: gl.tuple, FP8: gl.constexpr
) -> None:
    """Stores the chunks of the output if the segment is a whole sequence, and else a partial result."""
    WIDTH: gl.constexpr = padded(arguments.out.dim)
    CHUNK: gl.constexpr = out[0].shape[0]
    ROWS: gl.constexpr = out[0].shape[1]
    splits, attention, own = arguments.splits, arguments.attention, own_rows(arguments, segment, ROWS)
    total, valid = Softmax(state.row_max, gl.sum(state.row_sum, 0), state.out), (own.rows < own.queries.length)[None, :]
    out = [descale(arguments.kv.v_descale, segment.sequence.number, split_kv.own_kv_head(splits), one) for one in out]
    columns = (widened_columns(indices(out[0])[0]) if FP8 else indices(out[0])[0])[:, None]
    if arguments.splits.of_items is None and segment.whole:
        factor = finish_softmax(arguments.statistics, attention, total, own.queries, own.rows, own.heads)
        at = address_in(arguments.out, own.queries, own.rows, own.heads)[None, :] + columns
        for chunk in gl.static_range(len(out)):
            wanted = valid & (columns < arguments.out.dim - chunk * CHUNK)
            gl.store(at + chunk * CHUNK, (out[chunk] * factor[None, :]).to(at.dtype.element_ty), wanted)
    else:
        index = store_partial_statistics(splits, attention.batch, segment, total, _places(ROWS))
        partial = splits.outs + index[None, :] * WIDTH + columns
        for chunk in gl.static_range(len(out)):
            gl.store(partial + chunk * CHUNK, out[chunk], valid & (columns < WIDTH - chunk * CHUNK))
