"""Decoding with enough queries and heads to fill a WGMMA's 64 rows: the scores are [rows, keys], as in prefill."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from ...common.gluon_base import indices
from ...common.partials import partial_index, rows_of, store_partial_statistics
from ...common.scores import ScoreBlock, decode_scores
from ...common.softmax import Softmax, finish_softmax
from ...common.split_kv import Segment
from ...common.tensors import address_in, padded
from ...common.variant import ScoreIndex
from ..parts.kv_loader import absent_pages
from ..parts.online_softmax import empty_rows, fold_scores, rescaled, with_whole_sums
from ..parts.pipeline import Pipeline
from ..parts.tiles import start_accumulate, start_mma_nt, wait_accumulate
from ..parts.wgmma import MMA_ROWS, accumulator, mma_layout, scale_rows
from .arguments import DecodeArguments, DecodeSmem, DecodeTiling


@gluon.jit
def attend_plain_layout(
    arguments: DecodeArguments, smem: DecodeSmem, k: Pipeline, segment: Segment, tiling: DecodeTiling
) -> Pipeline:
    """Attends to a whole segment, whose Q is in shared memory. Returns `k`, advanced past the segment's blocks."""
    state, out = empty_rows(segment.sequence, tiling.block_k), (accumulator(tiling.v_width),)
    for n in range(segment.first, segment.end):
        qk = warpgroup_mma_wait(0, deps=[start_mma_nt((smem.q,), k.wait_for_chunks(tiling.width))])
        k.release()
        state, rescale, p = softmax_step(arguments, segment, state, qk, n, k)
        out = add_values(out, rescale, p.to(smem.q.dtype), smem.v.in_step_with(k).wait_for_chunks(tiling.v_width))
        smem.v.in_step_with(k).release()
        k = k.advance()
    store_columns(arguments, segment, out, finish_rows(arguments, segment, state, tiling.block_k), 0)
    return k


@gluon.jit
def _places(COLUMNS: gl.constexpr) -> gl.tensor:
    """Numbers the rows of an accumulator that has `COLUMNS` columns."""
    return gl.arange(0, MMA_ROWS, gl.SliceLayout(1, mma_layout(COLUMNS)))


@gluon.jit
def softmax_step(
    arguments: DecodeArguments, segment: Segment, state: Softmax, qk: gl.tensor, n: gl.tensor, k: Pipeline
) -> tuple[Softmax, gl.tensor, gl.tensor]:
    """Does `fold_scores` for block `n`."""
    attention, first_key = arguments.attention, segment.sequence.key_begin + n * qk.shape[1]
    own, columns = rows_of(arguments.splits, attention.batch, segment, _places(qk.shape[1])), indices(qk)[1]
    at = ScoreIndex(segment.sequence, own.heads[:, None], own.positions[:, None], (first_key + columns)[None, :])
    block = ScoreBlock(at, 0, own.positions, first_key, columns)
    scores = decode_scores(attention, arguments.kv, qk, block, absent_pages(arguments.kv, k), SWAP_AB=False)
    return fold_scores(attention.variant, state, scores)


@gluon.jit
def add_values(out: gl.tuple, rescale: gl.tensor, p: gl.tensor, values: gl.tuple) -> gl.tuple:
    return wait_accumulate(0, start_accumulate(rescaled(out, rescale), p, values))


@gluon.jit
def finish_rows(arguments: DecodeArguments, segment: Segment, state: Softmax, BLOCK_K: gl.constexpr) -> gl.tensor:
    """Store the rows' statistics. Returns what their output must be multiplied by."""
    ROWS: gl.constexpr = state.row_max.type.layout
    splits, attention, places = arguments.splits, arguments.attention, _places(BLOCK_K)
    total = with_whole_sums(state)
    factor = gl.full([MMA_ROWS], 1.0, gl.float32, ROWS)
    if arguments.splits.of_items is None and segment.whole:
        own = rows_of(splits, attention.batch, segment, places)
        factor = finish_softmax(arguments.statistics, attention, total, own.queries, own.rows, own.heads)
    else:
        store_partial_statistics(splits, attention.batch, segment, total, places)
    return factor


@gluon.jit
def store_columns(
    arguments: DecodeArguments, segment: Segment, out: gl.tuple, factor: gl.tensor, FIRST: gl.constexpr
) -> None:
    """Stores the output if the segment is a whole sequence, and else a partial result for the combine kernel."""
    WIDTH: gl.constexpr = padded(arguments.out.dim)
    CHUNK: gl.constexpr = out[0].shape[1]
    own = rows_of(arguments.splits, arguments.attention.batch, segment, _places(CHUNK))
    valid, columns = (own.rows < own.queries.length)[:, None], FIRST + indices(out[0])[1][None, :]
    if arguments.splits.of_items is None and segment.whole:
        at = address_in(arguments.out, own.queries, own.rows, own.heads)[:, None] + columns
        for chunk in gl.static_range(len(out)):
            wanted = valid & (columns < arguments.out.dim - chunk * CHUNK)
            gl.store(at + chunk * CHUNK, scale_rows(out[chunk], factor).to(at.dtype.element_ty), wanted)
    else:
        index = partial_index(arguments.splits, arguments.attention.batch, segment, _places(CHUNK))
        partial = arguments.splits.outs + index[:, None] * WIDTH + columns
        for chunk in gl.static_range(len(out)):
            gl.store(partial + chunk * CHUNK, out[chunk], valid & (columns < WIDTH - chunk * CHUNK))
