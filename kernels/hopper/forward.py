"""The Hopper forward kernel: two warps pick tiles and load, and two or four warp groups compute 64 queries each.

A warp group runs the softmax of one key tile while the tensor cores multiply the weights of the tile before by V.

Softmax does not care which constant is subtracted; a running maximum only guards the range. So only the edge tiles,
which come first, update the maximum. The inner tiles keep it fixed, and need no maximum and no rescaling. A tile of
queries whose sums then leave the safe range is handed back, and redone with every step careful.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from ..common.dropout import Dropout, open_stream
from ..common.numerics import INF
from ..common.ranges import KeyTiles, visible_keys
from ..common.schedule import Schedule
from ..common.scores import Scoring
from ..common.sequences import Batch, Sequence, clamp, find_sequence, statistic_index
from ..common.softmax import Statistics, finish_rows, finite_max
from .boxes import Span, corner, matrix
from .channel import box_buffers, open_channel, receive, release, slot_of, start_count
from .copies import COMPILED_OTHER_REGISTERS, own_group
from .forward_loader import NEAR_END, Shape, Shared, Tensors, load_tiles, pick_tiles, tiles_to_visit
from .forward_steps import (
    Arguments,
    Context,
    State,
    add_late,
    finish_output,
    first_state,
    is_huge,
    scale_rows,
    start_output,
    start_scores,
    step,
)
from .primitives import (
    GROUP_ROWS,
    pass_turn,
    product_layout,
    ptx,
    sync_warps,
    tma_store,
)
from .signals import open_signals
from .work import CAREFUL, IDLE, STOP, Item, next_item, open_work

LARGEST_SUM = gl.constexpr(2.0**100)


@gluon.jit
def own_tiles(
    batch: Batch, sequence: Sequence, tiles: KeyTiles, first_query: gl.tensor, KEYS: gl.constexpr
) -> KeyTiles:
    """`tiles` without the first ones that lie wholly to the right of a warp group's queries. One edge always stays."""
    _, inner_high = visible_keys(batch, sequence, first_query)
    _, high = visible_keys(batch, sequence, first_query + GROUP_ROWS - 1)
    end = clamp(gl.cdiv(high - tiles.origin, KEYS), tiles.inner_end + 1, tiles.end)
    inner_end = gl.maximum(gl.minimum((inner_high - 1 - tiles.origin) // KEYS, end - 1), tiles.inner_end)
    inner_end = gl.where(tiles.inner_first == tiles.first, inner_end, tiles.inner_end)  # or left edges come between
    count = end - tiles.first
    return KeyTiles(
        tiles.origin, tiles.first, tiles.inner_first, inner_end, end, count - inner_end + tiles.inner_first, count
    )


@gluon.jit
def open_tile(arguments: Arguments, item: Item, group: gl.tensor, shape: Shape) -> tuple[Context, gl.tensor]:
    """Also returns the number of key tiles that come before this warp group's first."""
    batch, dropout = arguments.batch, arguments.dropout
    sequence, first_query = find_sequence(batch, item.number), item.start + group * GROUP_ROWS
    tiles = tiles_to_visit(batch, sequence, item.start, shape)
    skipped = tiles.count
    if shape.skips:
        tiles = own_tiles(batch, sequence, tiles, first_query, shape.block_k)
    skipped -= tiles.count
    careful = (item.order == CAREFUL) | (sequence.holes != 0)
    careful_steps = gl.where(careful, tiles.count, gl.maximum(tiles.edges, 1))
    stream = item.head if dropout is None else open_stream(dropout, sequence.number * batch.heads + item.head)
    if item.order == CAREFUL:  # the first try's output must not land after this one's
        ptx("cp.async.bulk.wait_group 0;")
    return Context(stream, sequence, tiles, careful_steps, item.head, first_query, group, careful), skipped


@gluon.jit
def store_results(arguments: Arguments, context: Context, state: State, items: gl.tensor, shape: Shape) -> None:
    """Store the output and the statistics of item `items`, and say whether it must be redone."""
    shared, sequence, row_max, group = arguments.shared, context.sequence, state.row_max, context.group
    row_sum = gl.max(state.row_sum, 1) if shape.sums_by_product else gl.sum(state.row_sum, 1)
    row_sum = gl.convert_layout(row_sum, row_max.type.layout)
    rows = context.first_query + gl.arange(0, GROUP_ROWS, row_max.type.layout)
    valid = rows < sequence.queries
    safe = ~is_huge(arguments.scoring, finite_max(row_max)) & (row_sum <= LARGEST_SUM)
    if shape.fixed_max and shared.out.dtype == gl.bfloat16:  # products of finite fp16 values cannot overflow
        safe &= gl.abs(gl.convert_layout(gl.sum(state.out, 1), row_max.type.layout)) < INF
    safe &= (row_max != -INF) | (context.careful_steps >= context.tiles.count)  # the inner tiles need a maximum
    failed = valid & ~safe & ~context.careful

    index = statistic_index(arguments.batch, sequence, context.head, rows)
    factor = finish_rows(arguments.statistics, arguments.scoring, context.head, row_max, row_sum, index, valid)
    if arguments.dropout is not None:
        factor *= arguments.dropout.rescale
    tma.store_wait(0)
    sync_warps()  # the last output has left its buffer, and all four warps are done with Q
    shared.verdicts.index(slot_of(shared.work, items) * shape.groups + group).store(failed.to(gl.int32))
    matrix(shared.out.index(group)).store(scale_rows(state.out, factor).to(shared.out.dtype))
    fence_async_shared()
    sync_warps()
    boxes, span = arguments.tensors.out, Span(sequence.q_batch, sequence.q_start, sequence.queries, context.head)
    tma_store(boxes.descriptor, corner(boxes, span, context.first_query), shared.out.index(group))


class Counts(NamedTuple):
    """The number of the current item in each channel."""

    items: Any
    queries: Any
    keys: Any


@gluon.jit
def attend(arguments: Arguments, item: Item, counts: Counts, group: gl.tensor, shape: Shape) -> gl.tensor:
    """One warp group's share of one item. Returns the number of key tiles that it took."""
    shared, keys = arguments.shared, counts.keys
    if shape.skips:
        context, skipped = open_tile(arguments, item, group, shape)
        for _ in range(skipped):
            receive(shared.k, keys)
            release(shared.k, keys)
            receive(shared.v, keys)
            release(shared.v, keys)
            keys += 1
    q = matrix(receive(shared.q, counts.queries))
    if shape.q_in_registers:
        q = q.load(gl.DotOperandLayout(0, product_layout(shape.block_k), 2))
    dots = start_scores(shared, q, keys, shape)
    if not shape.skips:
        context, skipped = open_tile(arguments, item, group, shape)
    dots = warpgroup_mma_wait(0, deps=[dots])
    release(shared.k, keys)
    state = first_state(arguments, context, dots, shape)

    for n in range(1, context.careful_steps):
        state = step(arguments, context, state, q, keys, n, shape, True)
        keys += 1
    for n in range(context.careful_steps, context.tiles.count):
        state = step(arguments, context, state, q, keys, n, shape, False)
        keys += 1
    if not shape.out_through_q:
        release(shared.q, counts.queries)

    out, row_sum, operand = start_output(arguments, context, state, keys, context.tiles.count - 1, shape)
    out, row_sum = finish_output(out, add_late(arguments, row_sum, state.weights, shape), operand, shape)
    release(shared.v, keys)
    store_results(arguments, context, State(state.row_max, state.weights, row_sum, out), counts.items, shape)
    if shape.out_through_q:
        tma.store_wait(0)
        release(shared.q, counts.queries)
    return skipped + context.tiles.count


@gluon.jit
def compute(arguments: Arguments, shape: Shape) -> None:
    work, group = arguments.shared.work, own_group()
    items, queries, keys = start_count(), start_count() + group.to(gl.uint32), start_count()
    if shape.take_turns:
        if group == shape.groups - 1:
            pass_turn(group, shape.groups)
    item = next_item(work, items)
    while item.order != STOP:
        if item.order != IDLE:
            keys += attend(arguments, item, Counts(items, queries, keys), group, shape).to(gl.uint32)
            queries += shape.groups
        release(work, items)
        items += 1
        item = next_item(work, items)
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
    Q_SLOTS: gl.constexpr = GROUPS if shape.out_through_q else 2 * GROUPS
    open_signals(NEAR_END, 1, 1)
    q = open_channel(box_buffers(tensors.q, Q_SLOTS, GROUP_ROWS, shape.width), 4, 3)
    k = open_channel(box_buffers(tensors.k, shape.stages, shape.block_k, shape.width), 4 * GROUPS, 3 + Q_SLOTS)
    v = open_channel(
        box_buffers(tensors.v, shape.stages, shape.block_k, shape.width), 4 * GROUPS, 3 + Q_SLOTS + shape.stages
    )
    out = q.buffers if shape.out_through_q else box_buffers(tensors.out, GROUPS, GROUP_ROWS, shape.width)
    verdicts = gl.allocate_shared_memory(gl.int32, [2 * GROUPS, GROUP_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ones = out
    if shape.sums_by_product:
        ones = gl.allocate_shared_memory(q.buffers.dtype, [8, shape.block_k], gl.NVMMASharedLayout(128, 16))
        ones.store(gl.full(ones.shape, 1, ones.dtype, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])))
    shared = Shared(open_work(4 * GROUPS + 1), q, k, v, out, ones, verdicts)
    fence_async_shared()

    arguments = Arguments(tensors, shared, statistics, batch, scoring, dropout)
    gl.warp_specialize(
        [
            (compute, (arguments, shape)),
            (load_tiles, (tensors, shared, batch, shape)),
            (pick_tiles, (tensors, shared, batch, schedule, counter, shape)),
        ],
        [1, 1],
        [COMPILED_OTHER_REGISTERS, COMPILED_OTHER_REGISTERS],
    )
