"""The backward kernel's loading warp: it picks tiles of keys, and streams the queries that see them."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.overlap import wait_for_earlier_kernels
from ..common.ranges import QueryTiles, query_tiles
from ..common.row_terms import first_block
from ..common.schedule import Schedule
from ..common.sequences import Batch, find_sequence
from .backward_rows import TERMS
from .boxes import Span
from .channel import Channel, box_buffers, full_barrier, open_channel, send, slot_of, start_count, wait_until_free
from .primitives import tma_load
from .work import IDLE, STOP, Item, claim, draw_ticket, publish


class Shape(NamedTuple):
    """All that the kernel knows at compile time."""

    width: Any
    block_k: Any
    block_q: Any
    stages: Any
    dim: Any  # the width, unless the kernel is the wide one; as is the next
    v_dim: Any


class Tensors(NamedTuple):
    q: Any  # `Boxes`, as are the next three
    k: Any
    v: Any
    d_out: Any
    d_q_sum: Any  # `Boxes` too, as are the next two. The wide kernel has a pointer and two `Rows`.
    d_k: Any
    d_v: Any
    terms: Any  # a descriptor of the blocks of row terms
    term_slots: Any
    share: Any  # query heads that a program sums over


class Shared(NamedTuple):
    """The program's shared memory."""

    work: Any  # a `Channel`, as are the next four
    k: Any
    v: Any
    q: Any
    d_out: Any
    terms: Any  # arrives and leaves with q
    d_scores: Any  # two buffers, from which both warp groups compute dQ
    staging: Any  # gradients on their way out; in the wide kernel, weights on their way to the second group


@gluon.jit
def open_inputs(tensors: Tensors, shape: Shape) -> tuple[Channel | gl.shared_memory_descriptor, ...]:
    """The members of `Shared` from `k` to `d_scores`. They take the signals from 4 on."""
    k = open_channel(box_buffers(tensors.k, 1, shape.block_k, shape.width), 8, 4)
    v = open_channel(box_buffers(tensors.v, 1, shape.block_k, shape.width), 8, 5)
    q = open_channel(box_buffers(tensors.q, shape.stages, shape.block_q, shape.width), 8, 6)
    d_out = open_channel(box_buffers(tensors.d_out, shape.stages, shape.block_q, shape.width), 8, 6 + shape.stages)
    terms = gl.allocate_shared_memory(gl.float32, [shape.stages, TERMS, shape.block_q], tensors.terms.layout)
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    d_scores = gl.allocate_shared_memory(q.buffers.dtype, [2, shape.block_k, shape.block_q], SWIZZLED)
    return k, v, q, d_out, terms, d_scores


@gluon.jit
def first_tile(batch: Batch, tiles: QueryTiles, shape: Shape) -> gl.tensor:
    """Queries go from last to first, so programs that start together meet the same tiles while those are in L2.

    Under a window each program has another last tile. So they start on multiples of the window's length, and wrap.
    """
    tile = tiles.end - 1
    if batch.left is not None and batch.right is not None:
        aligned = tile - tiles.end % ((batch.left + shape.block_k) // shape.block_q + batch.right // shape.block_q + 1)
        tile = gl.where(aligned >= tiles.first, aligned, tile)
    return tile


@gluon.jit
def following(
    batch: Batch, tiles: QueryTiles, tile: gl.tensor, head: gl.tensor, first_head: gl.tensor, heads: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """The tile and the head of the next step."""
    wraps = head + 1 == first_head + heads
    tile -= wraps
    if batch.left is not None and batch.right is not None:
        tile = gl.where(tile < tiles.first, tiles.end - 1, tile)
    return tile, gl.where(wraps, first_head, head + 1)


@gluon.jit
def load_tiles(
    tensors: Tensors, shared: Shared, batch: Batch, schedule: Schedule, counter: gl.tensor, shape: Shape
) -> None:
    items, keys, steps = start_count(), start_count(), start_count()
    ticket, order = gl.program_id(0), gl.program_id(0) * 0 + IDLE
    wait_for_earlier_kernels(True)  # no other warp touches memory until it is given a tile
    while order != STOP:
        item, ticket = claim(ticket, counter, schedule, batch, shape.block_k, True)
        order = gl.where(item.order == IDLE, STOP, item.order)
        wait_until_free(shared.work, items)
        publish(shared.work, items, Item(order, item.number, item.head, item.start))
        items += 1
        sequence = find_sequence(batch, item.number)
        tiles = query_tiles(batch, sequence, item.start, shape.block_k, shape.block_q)
        first_head = item.head * tensors.share
        tile, head = first_tile(batch, tiles, shape), first_head
        for n in range(gl.where(order == STOP, 0, (tiles.end - tiles.first) * tensors.share)):
            span = Span(sequence.q_batch, sequence.q_start, sequence.queries, head)
            send(shared.q, steps, tensors.q, span, tile * shape.block_q, tensors.terms.block_type.nbytes)
            block = first_block(batch, sequence, item.number, head, tensors.term_slots, shape.block_q) + tile
            terms = shared.terms.index(slot_of(shared.q, steps))
            tma_load(tensors.terms, [block * TERMS, 0], full_barrier(shared.q, steps), terms)
            send(shared.d_out, steps, tensors.d_out, span, tile * shape.block_q)
            steps += 1
            if n == 0:  # K and V have one buffer each, which comes free last
                key_span = Span(sequence.k_batch, sequence.k_start, sequence.key_end, first_head // batch.group)
                send(shared.k, keys, tensors.k, key_span, item.start)
                send(shared.v, keys, tensors.v, key_span, item.start)
                keys += 1
            tile, head = following(batch, tiles, tile, head, first_head, tensors.share)
        if order != STOP:
            ticket = draw_ticket(counter, schedule)
