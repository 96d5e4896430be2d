"""What both backward kernels do to a tile of transposed scores, [keys, queries]."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.dropout import kept, open_stream
from ..common.numerics import INF
from ..common.ranges import QueryTiles, query_tiles, seen_by_queries
from ..common.scores import add_alibi, apply_mask
from ..common.sequences import Sequence, find_sequence
from .backward_loader import Shape, Shared
from .backward_rows import DELTA, LOG_SUM, SHIFT, SHIFTED, TERMS
from .boxes import matrix
from .channel import Channel, slot_of
from .primitives import GROUP_ROWS, as_operand, product_layout, reinterpret, round_positive
from .work import Item, in_every_thread


class Arguments(NamedTuple):
    """The kernel's arguments that the warp groups need."""

    tensors: Any
    shared: Any
    batch: Any
    scoring: Any
    dropout: Any


class Context(NamedTuple):
    """What stays the same while a warp group works on one tile of keys."""

    tensors: Any
    shared: Any
    batch: Any
    scoring: Any
    dropout: Any
    number: Any  # as in `Tile`
    sequence: Any
    tiles: Any
    first_key: Any  # of this warp group
    key_bias: Any  # from a key mask


@gluon.jit
def open_tile(
    arguments: Arguments, item: Item, first_key: gl.tensor, shape: Shape
) -> tuple[Sequence, QueryTiles, gl.tensor]:
    """The members of a `Context` that take work."""
    sequence = find_sequence(arguments.batch, item.number)
    tiles = query_tiles(arguments.batch, sequence, item.start, shape.block_k, shape.block_q)
    keys = first_key + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, product_layout(shape.block_q)))[:, None]
    bias = apply_mask(arguments.scoring, sequence, item.head, gl.zeros_like(keys, dtype=gl.float32), keys, keys)
    return sequence, tiles, bias


@gluon.jit
def terms_of(shared: Shared, steps: gl.tensor, TERM: gl.constexpr) -> gl.shared_memory_descriptor:
    QUERIES: gl.constexpr = shared.terms.shape[2]
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    rows = reinterpret(shared.terms, gl.float32, [shared.terms.shape[0] * TERMS, QUERIES], FLAT)
    return rows.index(slot_of(shared.q, steps) * TERMS + TERM)


@gluon.jit
def is_shifted(shared: Shared, steps: gl.tensor) -> gl.tensor:
    return gl.max(terms_of(shared, steps, SHIFTED).slice(0, 1).load(in_every_thread(1, 4)), 0) != 0


@gluon.jit
def to_scores(
    context: Context, squashed: gl.tensor, shifted: gl.tensor, steps: gl.tensor, tile: gl.tensor, head: gl.tensor
) -> gl.tensor:
    sequence, scoring, tiles = context.sequence, context.scoring, context.tiles
    COLUMNS: gl.constexpr = gl.SliceLayout(0, squashed.type.layout)
    first_query, columns = tile * squashed.shape[1], gl.arange(0, squashed.shape[1], COLUMNS)
    queries = (first_query + columns)[None, :]
    keys = context.first_key + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, squashed.type.layout))
    scores = add_alibi(scoring, sequence, head, squashed, queries, keys[:, None])
    if scoring.key_mask is not None:
        scores += context.key_bias
    if shifted | (tile < tiles.inner_first) | (tile >= tiles.inner_end):
        scores = gl.where(seen_by_queries(context.batch, sequence, keys, first_query, columns), scores, -INF)
        if shifted:
            shift = terms_of(context.shared, steps, SHIFT).load(COLUMNS)[None, :]
            scores = gl.where(shift != 0, gl.minimum(scores - shift, 0.0), scores)
    return scores


@gluon.jit
def sole_buffer(channel: Channel, steps: gl.tensor) -> gl.shared_memory_descriptor:
    """The index is 0. With a constant, the compiler hoists some forty operand descriptors and spills them."""
    return matrix(channel.buffers.index((steps >> 31).to(gl.int32)))


@gluon.jit
def kept_weights(context: Context, weights: gl.tensor, shape: Shape) -> gl.tensor:
    dtype: gl.constexpr = context.shared.d_scores.dtype
    return as_operand(weights.to(dtype) if context.dropout is None else round_positive(weights, dtype), shape.width)


@gluon.jit
def signed_weights(
    context: Context, scores: gl.tensor, steps: gl.tensor, tile: gl.tensor, head: gl.tensor
) -> gl.tensor:
    """Those that dropout drops are negative."""
    QUERIES: gl.constexpr = scores.shape[1]
    COLUMNS: gl.constexpr = gl.SliceLayout(0, scores.type.layout)
    log_sum = terms_of(context.shared, steps, LOG_SUM).load(COLUMNS)[None, :]
    weights = gl.exp2(scores * context.scoring.to_log2 - log_sum)
    if context.dropout is not None:
        stream = open_stream(context.dropout, context.sequence.number * context.batch.heads + head)
        rows = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, scores.type.layout))[:, None]
        columns = gl.arange(0, QUERIES, COLUMNS)[None, :]
        weights = gl.where(kept(stream, tile * QUERIES, columns, context.first_key, rows), weights, -weights)
    return weights


@gluon.jit
def score_gradients(context: Context, slope: gl.tensor, d_weights: gl.tensor, steps: gl.tensor) -> gl.tensor:
    """`slope` is the signed weights, times the slope of the tanh under softcap."""
    delta = terms_of(context.shared, steps, DELTA).load(gl.SliceLayout(0, slope.type.layout))[None, :]
    if context.dropout is not None:
        d_scores = gl.abs(slope) * gl.where(slope > 0, d_weights * context.dropout.rescale - delta, -delta)
    else:
        d_scores = slope * (d_weights - delta)
    return d_scores.to(context.shared.d_scores.dtype)
