"""The Hopper backward kernel up to head dim 128, in one pass: a program owns 128 keys and sweeps their queries.

Each of two warp groups keeps dK and dV of 64 keys in registers, and works on transposed scores, [keys, queries].
dQ needs both groups' keys, so they swap the scores' gradients through shared memory, and each adds half of the
tile's dQ to an fp32 sum by TMA. The order of those additions varies from run to run.

dQ lags one step behind. So the groups need not run in step, and each has a product under way whenever it does
arithmetic: dQ during the exponentials, and dV during the scores' gradients.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from ..common.dropout import Dropout
from ..common.schedule import Schedule
from ..common.scores import Scoring, squash
from ..common.sequences import Batch
from .backward_loader import Shape, Shared, Tensors, first_tile, following, load_tiles, open_inputs
from .backward_scores import (
    Arguments,
    Context,
    is_shifted,
    kept_weights,
    open_tile,
    score_gradients,
    signed_weights,
    sole_buffer,
    to_scores,
)
from .boxes import Boxes, Span, corner, matrix
from .channel import (
    box_buffers,
    receive,
    release,
    start_count,
)
from .primitives import (
    GROUP_ROWS,
    as_operand,
    pin,
    pin_pairs,
    product_layout,
    reinterpret,
    sync_warps,
    tma_add,
    tma_store,
)
from .signals import open_signals, signal, wait_for_signal
from .work import STOP, next_item, open_work

HALVES_READY = gl.constexpr(2)  # a signal for each buffer of score gradients


@gluon.jit
def start_query_gradient(shared: Shared, steps: gl.tensor, GROUP: gl.constexpr, shape: Shape) -> gl.tensor:
    """This warp group's share of dQ of the step before: half of the columns, or at head dim 64 half of the rows."""
    before = steps - 1
    wait_for_signal(HALVES_READY + (before & 1).to(gl.int32), (before >> 1 & 1).to(gl.int32))
    d_scores = shared.d_scores.index((before & 1).to(gl.int32))
    return warpgroup_mma(
        d_scores.slice(GROUP * GROUP_ROWS if shape.width == 64 else 0, GROUP_ROWS, dim=1).permute((1, 0)),
        sole_buffer(shared.k, steps).slice(0 if shape.width == 64 else GROUP * GROUP_ROWS, GROUP_ROWS, dim=1),
        gl.zeros([GROUP_ROWS, GROUP_ROWS], gl.float32, product_layout(GROUP_ROWS)),
        use_acc=False,
        is_async=True,
    )


@gluon.jit
def stage_query_gradient(context: Context, d_q: gl.tensor, GROUP: gl.constexpr) -> None:
    tma.store_wait(0)
    sync_warps()
    matrix(staging_buffer(context.shared, context.tensors.d_q_sum, GROUP, 0)).store(d_q)


@gluon.jit
def add_query_gradient(context: Context, tile: gl.tensor, head: gl.tensor, GROUP: gl.constexpr, shape: Shape) -> None:
    d_q_sum, sequence = context.tensors.d_q_sum, context.sequence
    ROW: gl.constexpr = GROUP * GROUP_ROWS if shape.width == 64 else 0
    fence_async_shared()
    span = Span(sequence.q_batch, sequence.q_start, sequence.queries, head)
    at = corner(d_q_sum, span, tile * shape.block_q + ROW, GROUP * GROUP_ROWS - ROW)
    tma_add(d_q_sum.descriptor, at, staging_buffer(context.shared, d_q_sum, GROUP, 0))


@gluon.jit
def step(
    context: Context,
    d_k: gl.tensor,
    d_v: gl.tensor,
    steps: gl.tensor,
    tile: gl.tensor,
    head: gl.tensor,
    last_tile: gl.tensor,
    last_head: gl.tensor,
    GROUP: gl.constexpr,
    shape: Shape,
) -> tuple[gl.tensor, gl.tensor]:
    """Four products on one tile of queries of one head, and dQ of the tile before."""
    shared, scoring = context.shared, context.scoring
    LAYOUT: gl.constexpr = product_layout(shape.block_q)
    k = sole_buffer(shared.k, steps).slice(GROUP * GROUP_ROWS, GROUP_ROWS)
    v = sole_buffer(shared.v, steps).slice(GROUP * GROUP_ROWS, GROUP_ROWS)
    unused = gl.zeros([GROUP_ROWS, shape.block_q], gl.float32, LAYOUT)

    q = matrix(receive(shared.q, steps))
    dots = warpgroup_mma(k, q.permute((1, 0)), unused, use_acc=False, is_async=True)
    d_q = start_query_gradient(shared, steps, GROUP, shape)
    shifted = is_shifted(shared, steps)
    squashed = squash(scoring, warpgroup_mma_wait(1, deps=[dots]))
    scores = to_scores(context, squashed, shifted, steps, tile, head)
    if scoring.capped is not None:  # the tanh stays in registers, which leaves no room for dQ
        stage_query_gradient(context, warpgroup_mma_wait(0, deps=[d_q]), GROUP)
    weights = signed_weights(context, scores, steps, tile, head)
    slope = weights * (1.0 - squashed * squashed) if scoring.capped is not None else weights
    slope = pin(slope)
    d_out = matrix(receive(shared.d_out, steps))
    if scoring.capped is not None:
        operand = pin_pairs(kept_weights(context, weights, shape))
    else:
        stage_query_gradient(context, warpgroup_mma_wait(0, deps=[d_q]), GROUP)

    d_weights = warpgroup_mma(v, d_out.permute((1, 0)), unused, use_acc=False, is_async=True)
    if scoring.capped is None:
        operand = kept_weights(context, slope, shape)
    d_v = warpgroup_mma(operand, d_out, d_v, is_async=True)
    add_query_gradient(context, last_tile, last_head, GROUP, shape)
    d_scores = score_gradients(context, slope, warpgroup_mma_wait(1, deps=[d_weights]), steps)

    shared.d_scores.index((steps & 1).to(gl.int32)).slice(GROUP * GROUP_ROWS, GROUP_ROWS).store(d_scores)
    d_scores = as_operand(d_scores, shape.width)
    d_k = warpgroup_mma(d_scores, q, d_k, is_async=True)
    fence_async_shared()
    signal(HALVES_READY + (steps & 1).to(gl.int32))
    d_v, operand = warpgroup_mma_wait(1, deps=[d_v, operand])
    release(shared.d_out, steps)
    d_k, d_scores = warpgroup_mma_wait(0, deps=[d_k, d_scores])
    release(shared.q, steps)
    return d_k, d_v


@gluon.jit
def staging_buffer(
    shared: Shared, boxes: Boxes, GROUP: gl.constexpr, PLACE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Box `PLACE` of those that fit in this warp group's staging buffer."""
    descriptor = boxes.descriptor
    COUNT: gl.constexpr = shared.staging.numel * 2 // descriptor.block_type.nbytes
    all_boxes = reinterpret(
        shared.staging, descriptor.dtype, [COUNT, 1, 1, 1, GROUP_ROWS, descriptor.block_shape[4]], descriptor.layout
    )
    return all_boxes.index(GROUP * (COUNT // 2) + PLACE)


@gluon.jit
def store_gradient(
    context: Context,
    boxes: Boxes,
    gradient: gl.tensor,
    head: gl.tensor,
    GROUP: gl.constexpr,
    PLACE: gl.constexpr,
) -> None:
    if PLACE == 0:
        tma.store_wait(0)
        sync_warps()
    buffer, sequence = staging_buffer(context.shared, boxes, GROUP, PLACE), context.sequence
    matrix(buffer).store(gradient.to(buffer.dtype))
    fence_async_shared()
    span = Span(sequence.k_batch, sequence.k_start, sequence.key_end, head)
    tma_store(boxes.descriptor, corner(boxes, span, context.first_key), buffer)


@gluon.jit
def compute(arguments: Arguments, GROUP: gl.constexpr, shape: Shape) -> None:
    tensors, shared, batch, scoring, dropout = arguments
    items, keys, steps = start_count(), start_count(), start_count()
    item = next_item(shared.work, items)
    while item.order != STOP:
        first_key = item.start + GROUP * GROUP_ROWS
        sequence, tiles, key_bias = open_tile(arguments, item, first_key, shape)
        context = Context(tensors, shared, batch, scoring, dropout, item.number, sequence, tiles, first_key, key_bias)
        d_k = gl.zeros([GROUP_ROWS, shape.width], gl.float32, product_layout(shape.width))
        d_v = gl.zeros([GROUP_ROWS, shape.width], gl.float32, product_layout(shape.width))
        if tiles.end > tiles.first:
            receive(shared.k, keys)
            receive(shared.v, keys)
        first_head = item.head * tensors.share
        tile, head = first_tile(batch, tiles, shape), first_head
        # Past the end, so TMA adds nothing. If `last_head` began as `head`, Triton would not carry it round the loop.
        last_tile, last_head = gl.cdiv(sequence.queries, shape.block_q), head * 0
        for _ in range((tiles.end - tiles.first) * tensors.share):
            d_k, d_v = step(context, d_k, d_v, steps, tile, head, last_tile, last_head, GROUP, shape)
            steps += 1
            last_tile, last_head = tile, head
            tile, head = following(batch, tiles, tile, head, first_head, tensors.share)
        if tiles.end > tiles.first:
            release(shared.v, keys)
            d_q = warpgroup_mma_wait(0, deps=[start_query_gradient(shared, steps, GROUP, shape)])
            release(shared.k, keys)
            stage_query_gradient(context, d_q, GROUP)
            add_query_gradient(context, last_tile, last_head, GROUP, shape)
            keys += 1

        if dropout is not None:
            d_v *= dropout.rescale
        store_gradient(context, tensors.d_v, d_v, item.head, GROUP, 0)
        store_gradient(context, tensors.d_k, d_k * scoring.scale, item.head, GROUP, 1)
        release(shared.work, items)
        items += 1
        item = next_item(shared.work, items)
    tma.store_wait(0)


@gluon.jit
def backward_kernel(
    tensors: Tensors,
    batch: Batch,
    schedule: Schedule,
    scoring: Scoring,
    dropout: Dropout | None,
    counter: gl.tensor,
    shape: Shape,
) -> None:
    k, v, q, d_out, terms, d_scores = open_inputs(tensors, shape)
    open_signals(HALVES_READY, 2, 8)
    staging = box_buffers(tensors.q, 4, GROUP_ROWS, shape.width)
    shared = Shared(open_work(8), k, v, q, d_out, terms, d_scores, staging)
    fence_async_shared()
    arguments = Arguments(tensors, shared, batch, scoring, dropout)
    gl.warp_specialize(
        [
            (compute, (arguments, 0, shape)),
            (compute, (arguments, 1, shape)),
            (load_tiles, (tensors, shared, batch, schedule, counter, shape)),
        ],
        [4, 1],
        [240, 24],
    )
