"""The backward kernel's loading warp: it picks tiles of keys, and streams the queries that see them."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.ranges import query_tiles
from ..common.row_terms import first_block
from ..common.schedule import Schedule
from ..common.sequences import Batch, find_sequence
from .backward_rows import TERMS
from .boxes import Span
from .channel import full_barrier, send, slot_of, start_count, wait_until_free
from .primitives import tma_load
from .work import IDLE, STOP, Item, claim, draw_ticket, publish

KEYS = gl.constexpr(128)  # of one tile: 64 for each warp group


class Shape(NamedTuple):
    """All that the kernel knows at compile time."""

    width: Any
    block_q: Any
    stages: Any


class Tensors(NamedTuple):
    q: Any  # `Boxes`, as are the next six
    k: Any
    v: Any
    d_out: Any
    d_q_sum: Any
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
    d_scores: Any  # two buffers, through which the warp groups swap their halves
    staging: Any  # one for each warp group: gradients on their way out


@gluon.jit
def load_tiles(
    tensors: Tensors, shared: Shared, batch: Batch, schedule: Schedule, counter: gl.tensor, shape: Shape
) -> None:
    """Queries go from last to first, so programs that start together meet the same tiles while those are in L2."""
    items, keys, steps = start_count(), start_count(), start_count()
    ticket, order = gl.program_id(0), gl.program_id(0) * 0 + IDLE
    while order != STOP:
        item, ticket = claim(ticket, counter, schedule, batch, KEYS, True)
        order = gl.where(item.order == IDLE, STOP, item.order)
        wait_until_free(shared.work, items)
        publish(shared.work, items, Item(order, item.number, item.head, item.start))
        items += 1
        sequence = find_sequence(batch, item.number)
        tiles = query_tiles(batch, sequence, item.start, KEYS, shape.block_q)
        first_head = item.head * tensors.share
        tile, head = tiles.end - 1, first_head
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
            wraps = head + 1 == first_head + tensors.share
            tile, head = tile - wraps, gl.where(wraps, first_head, head + 1)
        if order != STOP:
            ticket = draw_ticket(counter, schedule)
