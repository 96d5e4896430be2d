"""The Hopper backward kernel for head dims over 128, in one pass: a program owns 64 keys.

One gradient of that width fills a warp group's registers. So the first group recomputes the weights and keeps dV, and
the second turns them into the scores' gradients and keeps dK. Each adds half of the columns of dQ to an fp32 sum, one
step behind. Shared memory is full, so gradients leave straight from registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ..common.dropout import Dropout
from ..common.row_terms import first_block
from ..common.schedule import Schedule
from ..common.scores import Scoring, squash
from ..common.sequences import Batch
from ..common.tensors import Rows, address
from .backward_loader import Shape, Shared, Tensors, first_tile, following, load_tiles, open_inputs
from .backward_rows import WIDE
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
from .boxes import PANEL, matrix
from .channel import receive, release, start_count
from .primitives import GROUP_ROWS, as_operand, product_layout
from .signals import open_signals, signal, wait_for_signal
from .work import STOP, next_item, open_work

# The groups give these in turn, which also tells each that the other is done with the buffer before.
WEIGHTS_READY, GRADIENTS_READY = gl.constexpr(2), gl.constexpr(3)


@gluon.jit
def start_square(left: gl.shared_memory_descriptor, right: gl.shared_memory_descriptor) -> gl.tensor:
    unused = gl.zeros([GROUP_ROWS, GROUP_ROWS], gl.float32, product_layout(GROUP_ROWS))
    return warpgroup_mma(left, right, unused, use_acc=False, is_async=True)


@gluon.jit
def start_query_gradient(shared: Shared, steps: gl.tensor, NUMBER: gl.constexpr) -> gl.tensor:
    """Panel `NUMBER` of dQ of the step before."""
    before = ((steps - 1) & 1).to(gl.int32)
    if NUMBER % 2 == 0:
        wait_for_signal(GRADIENTS_READY, before)
    k = sole_buffer(shared.k, steps).slice(NUMBER * PANEL, PANEL, dim=1)
    return start_square(shared.d_scores.index(before).permute((1, 0)), k)


@gluon.jit
def add_query_gradient(
    context: Context, d_q: gl.tensor, tile: gl.tensor, head: gl.tensor, NUMBER: gl.constexpr
) -> None:
    """In the order that `finish_blocks_kernel` reads, which is that of the registers. Tile -1 adds nothing."""
    tensors, sequence = context.tensors, context.sequence
    rows = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, d_q.type.layout))[:, None]
    columns = gl.arange(0, PANEL, gl.SliceLayout(0, d_q.type.layout))[None, :]
    block = first_block(context.batch, sequence, context.number, head, tensors.term_slots, GROUP_ROWS) + tile
    start = tensors.d_q_sum + block.to(gl.int64) * (GROUP_ROWS * WIDE) + (rows & 48) * WIDE + (rows & 7) * 16
    at = start + (columns & 6) * 2 + (NUMBER * PANEL + (columns & -8)) * 16
    if tile >= 0:
        TEXT: gl.constexpr = "red.global.add.v4.f32 [$4], {$8, $9, $10, $11};"
        gl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r,l,l,l,l,f,f,f,f", [at.to(gl.int64), d_q], gl.int32, False, 4)


@gluon.jit
def value_step(
    context: Context,
    d_v: gl.tensor,
    steps: gl.tensor,
    tile: gl.tensor,
    head: gl.tensor,
    last_tile: gl.tensor,
    last_head: gl.tensor,
    shape: Shape,
) -> gl.tensor:
    shared, scoring = context.shared, context.scoring
    dots = start_square(sole_buffer(shared.k, steps), matrix(receive(shared.q, steps)).permute((1, 0)))
    d_q = start_query_gradient(shared, steps, 0)
    shifted = is_shifted(shared, steps)
    squashed = squash(scoring, warpgroup_mma_wait(1, deps=[dots]))
    scores = to_scores(context, squashed, shifted, steps, tile, head)
    weights = signed_weights(context, scores, steps, tile, head)
    shared.staging.store(weights * (1.0 - squashed * squashed) if scoring.capped is not None else weights)
    signal(WEIGHTS_READY)
    release(shared.q, steps)

    operand = kept_weights(context, weights, shape)
    d_out = matrix(receive(shared.d_out, steps))
    d_q = warpgroup_mma_wait(0, deps=[d_q])
    d_v = warpgroup_mma(operand, d_out, d_v, is_async=True)
    next_d_q = start_query_gradient(shared, steps, 1)
    add_query_gradient(context, d_q, last_tile, last_head, 0)
    d_v, operand = warpgroup_mma_wait(1, deps=[d_v, operand])
    release(shared.d_out, steps)
    add_query_gradient(context, warpgroup_mma_wait(0, deps=[next_d_q]), last_tile, last_head, 1)
    return d_v


@gluon.jit
def key_step(
    context: Context, d_k: gl.tensor, steps: gl.tensor, last_tile: gl.tensor, last_head: gl.tensor, shape: Shape
) -> gl.tensor:
    shared, phase = context.shared, (steps & 1).to(gl.int32)
    d_q = start_query_gradient(shared, steps, 2)
    d_weights = start_square(sole_buffer(shared.v, steps), matrix(receive(shared.d_out, steps)).permute((1, 0)))
    add_query_gradient(context, warpgroup_mma_wait(1, deps=[d_q]), last_tile, last_head, 2)
    d_weights = warpgroup_mma_wait(0, deps=[d_weights])
    release(shared.d_out, steps)

    q = matrix(receive(shared.q, steps))
    wait_for_signal(WEIGHTS_READY, phase)
    d_scores = score_gradients(context, shared.staging.load(d_weights.type.layout), d_weights, steps)
    shared.d_scores.index(phase).store(d_scores)
    d_scores = as_operand(d_scores, shape.width)
    d_k = warpgroup_mma(d_scores, q, d_k, is_async=True)
    d_q = start_query_gradient(shared, steps, 3)
    fence_async_shared()
    signal(GRADIENTS_READY)
    d_k, d_scores = warpgroup_mma_wait(1, deps=[d_k, d_scores])
    release(shared.q, steps)
    add_query_gradient(context, warpgroup_mma_wait(0, deps=[d_q]), last_tile, last_head, 3)
    return d_k


@gluon.jit
def store_gradient(context: Context, target: Rows, gradient: gl.tensor, head: gl.tensor, DIM: gl.constexpr) -> None:
    sequence = context.sequence
    keys = context.first_key + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, gradient.type.layout))
    columns = gl.arange(0, gradient.shape[1], gl.SliceLayout(0, gradient.type.layout))[None, :]
    at = address(target, sequence.k_batch, sequence.k_start + keys, head)[:, None] + columns
    gl.store(at, gradient.to(at.dtype.element_ty), (keys < sequence.key_end)[:, None] & (columns < DIM))


@gluon.jit
def compute(arguments: Arguments, GROUP: gl.constexpr, shape: Shape) -> None:
    tensors, shared, batch, scoring, dropout = arguments
    items, keys, steps = start_count(), start_count(), start_count()
    item = next_item(shared.work, items)
    while item.order != STOP:
        sequence, tiles, key_bias = open_tile(arguments, item, item.start, shape)
        context = Context(tensors, shared, batch, scoring, dropout, item.number, sequence, tiles, item.start, key_bias)
        total = gl.zeros([GROUP_ROWS, shape.width], gl.float32, product_layout(shape.width))
        if tiles.end > tiles.first:
            receive(shared.k, keys)
            receive(shared.v, keys)
        first_head = item.head * tensors.share
        tile, head = first_tile(batch, tiles, shape), first_head
        last_tile, last_head = tile * 0 - 1, head * 0
        for _ in range((tiles.end - tiles.first) * tensors.share):
            if GROUP == 0:
                total = value_step(context, total, steps, tile, head, last_tile, last_head, shape)
            else:
                total = key_step(context, total, steps, last_tile, last_head, shape)
            steps += 1
            last_tile, last_head = tile, head
            tile, head = following(batch, tiles, tile, head, first_head, tensors.share)
        if tiles.end > tiles.first:
            release(shared.v, keys)
            d_q = start_query_gradient(shared, steps, 2 * GROUP)
            d_q, next_d_q = warpgroup_mma_wait(0, deps=[d_q, start_query_gradient(shared, steps, 2 * GROUP + 1)])
            release(shared.k, keys)
            add_query_gradient(context, d_q, last_tile, last_head, 2 * GROUP)
            add_query_gradient(context, next_d_q, last_tile, last_head, 2 * GROUP + 1)
            keys += 1

        if GROUP == 1:
            store_gradient(context, tensors.d_k, total * scoring.scale, item.head, shape.dim)
        else:
            if dropout is not None:
                total *= dropout.rescale
            store_gradient(context, tensors.d_v, total, item.head, shape.v_dim)
        release(shared.work, items)
        items += 1
        item = next_item(shared.work, items)


@gluon.jit
def wide_backward_kernel(
    tensors: Tensors,
    batch: Batch,
    schedule: Schedule,
    scoring: Scoring,
    dropout: Dropout | None,
    counter: gl.tensor,
    shape: Shape,
) -> None:
    k, v, q, d_out, terms, d_scores = open_inputs(tensors, shape)
    open_signals(WEIGHTS_READY, 2, 4)
    weights = gl.allocate_shared_memory(gl.float32, [GROUP_ROWS, GROUP_ROWS], gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))
    shared = Shared(open_work(8), k, v, q, d_out, terms, d_scores, weights)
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
