"""The Hopper forward kernel: one warp loads, and two or three warp groups compute 64 queries each.

A warp group runs the softmax of one key tile while the tensor cores multiply the weights of the tile before by V.

Softmax does not care which constant is subtracted; a running maximum only guards the range. So only the edge tiles,
which come first, update the maximum. The inner tiles keep it fixed, and need no maximum and no rescaling. A tile of
queries whose sums then leave the safe range is handed back to the loading warp, and redone with every step careful.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from ..common.dropout import Dropout, kept, open_stream
from ..common.numerics import INF
from ..common.ranges import nth_key_tile, sees_keys
from ..common.schedule import Schedule
from ..common.scores import Scoring, add_alibi, apply_mask, squash
from ..common.sequences import Batch, find_sequence, statistic_index
from ..common.softmax import Statistics, finish_rows, finite_max, shrink_factor, weights_below
from .boxes import Span, corner, matrix
from .channel import box_buffers, open_channel, receive, release, slot_of, start_count
from .exponential import inner_weights
from .forward_loader import Shape, Shared, Tensors, load_tiles, tiles_to_visit
from .primitives import (
    GROUP_ROWS,
    as_operand,
    finish_first,
    keep_where,
    named_barrier,
    pack,
    pin,
    product_layout,
    ptx,
    sync_warps,
    tma_store,
    unpack,
    widen,
)
from .work import CAREFUL, IDLE, STOP, Item, next_item, open_work

# Past this, the residue of the inner tiles' `score * c - max * c` is no longer far below a weight's rounding.
LARGEST_PLAIN_LOGIT = gl.constexpr(1024.0)
LARGEST_SUM = gl.constexpr(2.0**100)


class Arguments(NamedTuple):
    """The kernel's arguments that the warp groups need."""

    tensors: Any
    shared: Any
    statistics: Any
    batch: Any
    scoring: Any
    dropout: Any


class Counts(NamedTuple):
    """The number of the next item in each channel."""

    items: Any
    queries: Any
    keys: Any


class Context(NamedTuple):
    """What stays the same while a warp group works on one tile of queries."""

    shared: Any
    batch: Any
    scoring: Any
    stream: Any
    sequence: Any
    tiles: Any
    head: Any
    first_query: Any
    q: Any


class State(NamedTuple):
    """`weights` are those of the last tile, packed. They are not yet part of `row_sum` and `out`.

    `row_sum` is [64, 8]: eight equal sums from the tensor cores, or eight parts that need no exchange between threads.
    """

    row_max: Any
    weights: Any
    row_sum: Any
    out: Any


@gluon.jit
def start_scores(context: Context, keys: gl.tensor, shape: Shape) -> gl.tensor:
    k = matrix(receive(context.shared.k, keys)).permute((1, 0))
    unused = gl.zeros([GROUP_ROWS, shape.block_k], gl.float32, product_layout(shape.block_k))
    return warpgroup_mma(context.q, k, unused, use_acc=False, is_async=True)


@gluon.jit
def to_scores(context: Context, dots: gl.tensor, n: gl.tensor, MAY_BE_EDGE: gl.constexpr) -> gl.tensor:
    sequence, KEYS = context.sequence, dots.shape[1]
    first_key = nth_key_tile(context.tiles, n, KEYS)
    queries = context.first_query + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, dots.type.layout))
    columns = gl.arange(0, dots.shape[1], gl.SliceLayout(0, dots.type.layout))
    keys = (first_key + columns)[None, :]
    scores = add_alibi(context.scoring, sequence, context.head, squash(context.scoring, dots), queries[:, None], keys)
    if MAY_BE_EDGE:
        if context.scoring.key_mask is not None:
            if sequence.holes != 0:
                scores = apply_mask(context.scoring, sequence, context.head, scores, queries[:, None], keys)
        if n < context.tiles.edges:
            scores = gl.where(sees_keys(context.batch, sequence, queries, first_key, columns), scores, -INF)
    return scores


@gluon.jit
def add_weights(row_sum: gl.tensor, packed: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Sums are of the rounded weights, the ones that multiply V. Otherwise a one-hot row is a rounding step off."""
    parts = gl.sum(widen(packed, dtype).reshape([GROUP_ROWS, packed.shape[1] // 8, 8]), 1)
    return pin(row_sum + gl.convert_layout(parts, row_sum.type.layout, assert_trivial=True))


@gluon.jit
def start_output(context: Context, state: State, keys: gl.tensor, n: gl.tensor, shape: Shape) -> tuple[gl.tensor, ...]:
    """Start adding the weights of tile `n` to the output and the sums. Also returns the operand that is in use."""
    weights, row_sum = unpack(state.weights, context.q.dtype), state.row_sum
    if shape.row_sums == "early":
        row_sum = add_weights(row_sum, state.weights, context.q.dtype)
    if context.stream is not None:
        LAYOUT: gl.constexpr = product_layout(shape.block_k)
        rows = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
        columns = gl.arange(0, shape.block_k, gl.SliceLayout(0, LAYOUT))[None, :]
        keep = kept(context.stream, context.first_query, rows, nth_key_tile(context.tiles, n, shape.block_k), columns)
        weights = keep_where(weights, keep)
    weights = as_operand(weights, shape.width)
    out = warpgroup_mma(weights, matrix(receive(context.shared.v, keys)), state.out, is_async=True)
    if shape.row_sums == "product":
        row_sum = warpgroup_mma(as_operand(weights, 8), context.shared.ones.permute((1, 0)), row_sum, is_async=True)
    return out, row_sum, weights


@gluon.jit
def finish_output(out: gl.tensor, row_sum: gl.tensor, weights: gl.tensor, shape: Shape) -> tuple[gl.tensor, gl.tensor]:
    if shape.row_sums == "product":
        out, row_sum, weights = warpgroup_mma_wait(0, deps=[out, row_sum, weights])
    else:
        out, weights = warpgroup_mma_wait(0, deps=[out, weights])
    return out, row_sum


@gluon.jit
def scale_rows(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return x * gl.convert_layout(factor, gl.SliceLayout(1, x.type.layout))[:, None]


@gluon.jit
def step(
    context: Context, state: State, keys: gl.tensor, n: gl.tensor, GROUP: gl.constexpr, shape: Shape, EDGE: gl.constexpr
) -> State:
    """The scores and weights of tile `n`, beside the output of tile `n - 1`, which is item `keys` of the channels."""
    shared, scoring = context.shared, context.scoring
    if shape.take_turns:  # one group's products then run under the other's softmax
        ptx(named_barrier("sync", GROUP))
    dots = start_scores(context, keys + 1, shape)
    out, row_sum, operand = start_output(context, state, keys, n - 1, shape)
    if shape.take_turns:
        ptx(named_barrier("arrive", (GROUP + 1) % shape.groups))
    if shape.row_sums == "late":
        row_sum = add_weights(row_sum, state.weights, operand.dtype)
    dots = warpgroup_mma_wait(2 if shape.row_sums == "product" else 1, deps=[dots])
    release(shared.k, keys + 1)

    scores, row_max = to_scores(context, dots, n, EDGE), state.row_max
    if EDGE or not shape.fixed_max:
        row_max = gl.maximum(row_max, gl.max(scores, 1))
    if EDGE:
        weights = weights_below(scoring, scores, row_max)
    else:
        offset = (finite_max(row_max) * scoring.to_log2)[:, None]
        weights = inner_weights(scores, scoring.to_log2, offset, shape.polynomial_every)
    weights = finish_first(weights)

    out, row_sum = finish_output(out, row_sum, operand, shape)
    release(shared.v, keys)
    if EDGE or not shape.fixed_max:
        shrink = shrink_factor(scoring, state.row_max, row_max)
        out, row_sum = scale_rows(out, shrink), scale_rows(row_sum, shrink)
    return State(row_max, pack(weights, operand.dtype), row_sum, out)


@gluon.jit
def sweep(
    context: Context, careful_steps: gl.tensor, queries: gl.tensor, keys: gl.tensor, GROUP: gl.constexpr, shape: Shape
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The maximum, sum and unnormalised output of each row."""
    shared = context.shared
    ROWS: gl.constexpr = gl.SliceLayout(1, product_layout(shape.block_k))
    dots = warpgroup_mma_wait(0, deps=[start_scores(context, keys, shape)])
    release(shared.k, keys)
    if shape.q_in_registers:
        release(shared.q, queries)
    scores = to_scores(context, dots, careful_steps * 0, True)
    row_max = gl.max(scores, 1)
    weights = pack(weights_below(context.scoring, scores, row_max), context.q.dtype)
    row_sum = gl.zeros([GROUP_ROWS, 8], gl.float32, product_layout(8))
    state = State(
        row_max, weights, row_sum, gl.zeros([GROUP_ROWS, shape.width], gl.float32, product_layout(shape.width))
    )

    for n in range(1, careful_steps):
        state = step(context, state, keys, n, GROUP, shape, True)
        keys += 1
    for n in range(careful_steps, context.tiles.count):
        state = step(context, state, keys, n, GROUP, shape, False)
        keys += 1

    if not shape.q_in_registers and not shape.out_through_q:
        release(shared.q, queries)
    out, row_sum, operand = start_output(context, state, keys, context.tiles.count - 1, shape)
    if shape.row_sums == "late":
        row_sum = add_weights(row_sum, state.weights, operand.dtype)
    tma.store_wait(0)
    out, row_sum = finish_output(out, row_sum, operand, shape)
    release(shared.v, keys)
    sync_warps()  # the last output has left its buffer, and all four warps are done with Q
    row_sum = gl.max(row_sum, 1) if shape.row_sums == "product" else gl.sum(row_sum, 1)
    return state.row_max, gl.convert_layout(row_sum, ROWS), out


@gluon.jit
def attend(arguments: Arguments, item: Item, counts: Counts, GROUP: gl.constexpr, shape: Shape) -> gl.tensor:
    """One warp group's share of one item. Returns the number of key tiles that it took."""
    tensors, shared, statistics, batch, scoring, dropout = arguments
    items, queries, keys = counts
    sequence = find_sequence(batch, item.number)
    tiles = tiles_to_visit(batch, sequence, item.start, shape)
    careful_steps = gl.where((item.order == CAREFUL) | (sequence.holes != 0), tiles.count, gl.maximum(tiles.edges, 1))
    stream = None if dropout is None else open_stream(dropout, sequence.number * batch.heads + item.head)
    first_query = item.start + GROUP * GROUP_ROWS
    if item.order == CAREFUL:  # the first try's output must not land after this one's
        ptx("cp.async.bulk.wait_group 0;")
    q = matrix(receive(shared.q, queries))
    if shape.q_in_registers:
        q = q.load(gl.DotOperandLayout(0, product_layout(shape.block_k), 2))
    context = Context(shared, batch, scoring, stream, sequence, tiles, item.head, first_query, q)
    row_max, row_sum, out = sweep(context, careful_steps, queries, keys, GROUP, shape)

    rows = first_query + gl.arange(0, GROUP_ROWS, row_max.type.layout)
    valid = rows < sequence.queries
    safe = (gl.abs(row_max * scoring.to_log2) <= LARGEST_PLAIN_LOGIT) & (row_sum <= LARGEST_SUM)
    if shape.fixed_max:
        safe &= gl.abs(gl.convert_layout(gl.sum(out, 1), row_max.type.layout)) < INF
    failed = valid & ~safe & (careful_steps < tiles.count)
    shared.verdicts.index(slot_of(shared.work, items) * shape.groups + GROUP).store(failed.to(gl.int32))

    index = statistic_index(batch, sequence, item.head, rows)
    factor = finish_rows(statistics, scoring, item.head, row_max, row_sum, index, valid)
    if dropout is not None:
        factor *= dropout.rescale
    matrix(shared.out.index(GROUP)).store(scale_rows(out, factor).to(q.dtype))
    fence_async_shared()
    sync_warps()
    span = Span(sequence.q_batch, sequence.q_start, sequence.queries, item.head)
    tma_store(tensors.out.descriptor, corner(tensors.out, span, first_query), shared.out.index(GROUP))
    if shape.out_through_q:
        tma.store_wait(0)
        release(shared.q, queries)
    return tiles.count


@gluon.jit
def compute(arguments: Arguments, GROUP: gl.constexpr, shape: Shape) -> None:
    shared = arguments.shared
    items, queries, keys = start_count(), start_count() + GROUP, start_count()
    if shape.take_turns and GROUP == shape.groups - 1:
        ptx(named_barrier("arrive", 0))
    item = next_item(shared.work, items)
    while item.order != STOP:
        if item.order != IDLE:
            keys += attend(arguments, item, Counts(items, queries, keys), GROUP, shape).to(gl.uint32)
            queries += shape.groups
        release(shared.work, items)
        items += 1
        item = next_item(shared.work, items)
    tma.store_wait(0)


@gluon.jit
def forward_kernel(
    tensors: Tensors,
    statistics: Statistics,
    batch: Batch,
    schedule: Schedule,
    scoring: Scoring,
    dropout: Dropout | None,
    counter: gl.tensor,
    shape: Shape,
) -> None:
    GROUPS: gl.constexpr = shape.groups
    q = open_channel(box_buffers(tensors.q, GROUPS, GROUP_ROWS, shape.width), 1, 2)
    k = open_channel(box_buffers(tensors.k, shape.stages, shape.block_k, shape.width), GROUPS, 2 + GROUPS)
    v = open_channel(
        box_buffers(tensors.v, shape.stages, shape.block_k, shape.width), GROUPS, 2 + GROUPS + shape.stages
    )
    out = q.buffers if shape.out_through_q else box_buffers(tensors.out, GROUPS, GROUP_ROWS, shape.width)
    ones = gl.allocate_shared_memory(q.buffers.dtype, [8, shape.block_k], gl.NVMMASharedLayout(128, 16))
    ones.store(gl.full(ones.shape, 1, ones.dtype, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])))
    verdicts = gl.allocate_shared_memory(gl.int32, [2 * GROUPS, GROUP_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    shared = Shared(open_work(GROUPS), q, k, v, out, ones, verdicts)
    fence_async_shared()

    arguments = Arguments(tensors, shared, statistics, batch, scoring, dropout)
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (compute, (arguments, 0, shape)),
                (compute, (arguments, 1, shape)),
                (load_tiles, (tensors, shared, batch, schedule, counter, shape)),
            ],
            [4, 1],
            [shape.registers, shape.loader_registers],
        )
    else:
        gl.warp_specialize(
            [
                (compute, (arguments, 0, shape)),
                (compute, (arguments, 1, shape)),
                (compute, (arguments, 2, shape)),
                (load_tiles, (tensors, shared, batch, schedule, counter, shape)),
            ],
            [4, 4, 1],
            [shape.registers, shape.registers, shape.loader_registers],
        )
