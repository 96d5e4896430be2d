"""One step of the Hopper forward kernel: a warp group's softmax of one key tile, beside its product with the last."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..common.dropout import kept
from ..common.numerics import INF
from ..common.ranges import nth_key_tile, sees_keys
from ..common.scores import Scoring, add_alibi, apply_mask, squash
from ..common.softmax import finite_max, shrink_factor
from .boxes import matrix
from .channel import receive, release
from .exponential import inner_weights
from .forward_loader import Shape, Shared
from .primitives import (
    GROUP_ROWS,
    as_operand,
    finish_first,
    keep_where,
    pack,
    pass_turn,
    pin,
    product_layout,
    seldom_scale_rows,
    take_turn,
    unpack,
    widen,
)

# Past this, the residue of `score * c - max * c` is no longer far below a weight's rounding.
LARGEST_PLAIN_LOGIT = gl.constexpr(1024.0)
SLACK = gl.constexpr(8.0)  # in powers of two; such weights are far from overflowing fp16


class Arguments(NamedTuple):
    """The kernel's arguments that the warp groups need."""

    tensors: Any
    shared: Any
    statistics: Any
    batch: Any
    scoring: Any
    dropout: Any


class Context(NamedTuple):
    """What stays the same while a warp group works on one tile of queries."""

    stream: Any  # unused without dropout
    sequence: Any
    tiles: Any
    careful_steps: Any  # these come first, and update the maximum
    head: Any
    first_query: Any
    group: Any
    careful: Any  # every step is, since the first try left the safe range or a key mask has holes


class State(NamedTuple):
    """`weights` are those of the last tile, packed. They are not yet part of `row_sum` and `out`.

    `row_sum` is [64, 8]: eight equal sums from the tensor cores, or eight parts that need no exchange between threads.
    """

    row_max: Any
    weights: Any
    row_sum: Any
    out: Any


@gluon.jit
def start_scores(shared: Shared, q: gl.shared_memory_descriptor, keys: gl.tensor, shape: Shape) -> gl.tensor:
    """`q` may also be a tensor in registers."""
    k = matrix(receive(shared.k, keys)).permute((1, 0))
    unused = gl.zeros([GROUP_ROWS, shape.block_k], gl.float32, product_layout(shape.block_k))
    if shape.tail:
        HALF: gl.constexpr = shape.width // 2
        dots = warpgroup_mma(q.slice(0, HALF, 1), k.slice(0, HALF), unused, use_acc=False, is_async=True)
        dots = warpgroup_mma(q.slice(HALF, shape.tail, 1), k.slice(HALF, shape.tail), dots, is_async=True)
    else:
        dots = warpgroup_mma(q, k, unused, use_acc=False, is_async=True)
    return dots


@gluon.jit
def to_scores(
    arguments: Arguments, context: Context, dots: gl.tensor, n: gl.tensor, MAY_BE_EDGE: gl.constexpr
) -> gl.tensor:
    sequence, KEYS = context.sequence, dots.shape[1]
    first_key = nth_key_tile(context.tiles, n, KEYS)
    queries = context.first_query + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, dots.type.layout))
    columns = gl.arange(0, dots.shape[1], gl.SliceLayout(0, dots.type.layout))
    keys = (first_key + columns)[None, :]
    scores = add_alibi(
        arguments.scoring, sequence, context.head, squash(arguments.scoring, dots), queries[:, None], keys
    )
    if MAY_BE_EDGE:
        if arguments.scoring.key_mask is not None:
            if sequence.holes != 0:
                scores = apply_mask(arguments.scoring, sequence, context.head, scores, queries[:, None], keys)
        if n < context.tiles.edges:
            scores = gl.where(sees_keys(arguments.batch, sequence, queries, first_key, columns), scores, -INF)
    return scores


@gluon.jit
def add_weights(row_sum: gl.tensor, packed: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Sums are of the rounded weights, the ones that multiply V. Otherwise a one-hot row is a rounding step off."""
    parts = gl.sum(widen(packed, dtype).reshape([GROUP_ROWS, packed.shape[1] // 8, 8]), 1)
    return pin(row_sum + gl.convert_layout(parts, row_sum.type.layout, assert_trivial=True))


@gluon.jit
def start_output(
    arguments: Arguments, context: Context, state: State, keys: gl.tensor, n: gl.tensor, shape: Shape
) -> tuple[gl.tensor, ...]:
    """Start adding the weights of tile `n` to the output and the sums. Also returns the operand that is in use."""
    weights, row_sum = unpack(state.weights, arguments.shared.out.dtype), state.row_sum
    if arguments.dropout is not None:  # afterwards, the weights would need registers beside the operand
        row_sum = add_weights(row_sum, state.weights, arguments.shared.out.dtype)
    if arguments.dropout is not None:
        LAYOUT: gl.constexpr = product_layout(shape.block_k)
        rows = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
        columns = gl.arange(0, shape.block_k, gl.SliceLayout(0, LAYOUT))[None, :]
        keep = kept(context.stream, context.first_query, rows, nth_key_tile(context.tiles, n, shape.block_k), columns)
        weights = keep_where(weights, keep)
    weights = as_operand(weights, shape.width)
    out = warpgroup_mma(weights, matrix(receive(arguments.shared.v, keys)), state.out, is_async=True)
    if shape.sums_by_product:
        row_sum = warpgroup_mma(as_operand(weights, 8), arguments.shared.ones.permute((1, 0)), row_sum, is_async=True)
    return out, row_sum, weights


@gluon.jit
def finish_output(out: gl.tensor, row_sum: gl.tensor, weights: gl.tensor, shape: Shape) -> tuple[gl.tensor, gl.tensor]:
    if shape.sums_by_product:
        out, row_sum, weights = warpgroup_mma_wait(0, deps=[out, row_sum, weights])
    else:
        out, weights = warpgroup_mma_wait(0, deps=[out, weights])
    return out, row_sum


@gluon.jit
def scale_rows(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return x * gl.convert_layout(factor, gl.SliceLayout(1, x.type.layout))[:, None]


@gluon.jit
def add_late(arguments: Arguments, row_sum: gl.tensor, packed: gl.tensor, shape: Shape) -> gl.tensor:
    """Sum the weights while their product runs, unless `start_output` has seen to it."""
    if arguments.dropout is None and not shape.sums_by_product:
        row_sum = add_weights(row_sum, packed, arguments.shared.out.dtype)
    return row_sum


@gluon.jit
def is_huge(scoring: Scoring, row_max: gl.tensor) -> gl.tensor:
    return ~(gl.abs(row_max * scoring.to_log2) <= LARGEST_PLAIN_LOGIT)


@gluon.jit
def raised_max(scoring: Scoring, context: Context, row_max: gl.tensor, scores: gl.tensor) -> gl.tensor:
    """A careful tile lets the maximum lag a little, and so seldom rescales. A huge maximum is never behind."""
    highest = gl.max(scores, 1)
    lags = context.careful & ((highest - row_max) * scoring.to_log2 < SLACK) & ~is_huge(scoring, highest)
    return gl.where(lags, row_max, gl.maximum(row_max, highest))


@gluon.jit
def edge_weights(scoring: Scoring, context: Context, scores: gl.tensor, row_max: gl.tensor) -> gl.tensor:
    """A careful tile subtracts first, as `weights_below` does."""
    row_max = finite_max(row_max)
    offset = row_max * scoring.to_log2
    if context.careful:
        scores, offset = pin(scores - row_max[:, None]), gl.zeros_like(offset)
    return gl.exp2(scores * scoring.to_log2 - offset[:, None])


@gluon.jit
def first_state(arguments: Arguments, context: Context, dots: gl.tensor, shape: Shape) -> State:
    scores = to_scores(arguments, context, dots, context.careful_steps * 0, True)
    row_max = gl.max(scores, 1)
    weights = pack(edge_weights(arguments.scoring, context, scores, row_max), arguments.shared.out.dtype)
    out = gl.zeros([GROUP_ROWS, shape.width], gl.float32, product_layout(shape.width))
    return State(row_max, weights, gl.zeros([GROUP_ROWS, 8], gl.float32, product_layout(8)), out)


@gluon.jit
def step(
    arguments: Arguments,
    context: Context,
    state: State,
    q: gl.shared_memory_descriptor,
    keys: gl.tensor,
    n: gl.tensor,
    shape: Shape,
    EDGE: gl.constexpr,
) -> State:
    """The scores and weights of tile `n`, beside the output of tile `n - 1`, which is item `keys` of the channels."""
    shared, scoring = arguments.shared, arguments.scoring
    if shape.take_turns:  # one group's products then run under the other's softmax
        take_turn(context.group)
    dots = start_scores(shared, q, keys + 1, shape)
    out, row_sum, operand = start_output(arguments, context, state, keys, n - 1, shape)
    if shape.take_turns:
        pass_turn(context.group, shape.groups)
    row_sum = add_late(arguments, row_sum, state.weights, shape)
    dots = warpgroup_mma_wait(2 if shape.sums_by_product else 1, deps=[dots])
    release(shared.k, keys + 1)

    scores, row_max = to_scores(arguments, context, dots, n, EDGE), state.row_max
    if EDGE or not shape.fixed_max:
        row_max = raised_max(scoring, context, row_max, scores)
    if EDGE:
        weights = edge_weights(scoring, context, scores, row_max)
    else:
        offset = (finite_max(row_max) * scoring.to_log2)[:, None]
        weights = inner_weights(scores, scoring.to_log2, offset, shape.polynomial_every)
    weights = finish_first(weights)

    out, row_sum = finish_output(out, row_sum, operand, shape)
    release(shared.v, keys)
    if EDGE or not shape.fixed_max:
        shrink = shrink_factor(scoring, state.row_max, row_max)
        out, row_sum = seldom_scale_rows(out, shrink), scale_rows(row_sum, shrink)
    return State(row_max, pack(weights, operand.dtype), row_sum, out)
