"""The forward kernel's two single warps: one picks tiles and loads their Q, and the other streams K and V."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.overlap import wait_for_earlier_kernels
from ..common.ranges import KeyTiles, key_tiles, nth_key_tile
from ..common.schedule import Schedule
from ..common.sequences import Batch, Sequence, find_sequence
from .boxes import Span
from .channel import buffer_of, release, send, slot_of, start_count, wait_until_free
from .pages import send_keys
from .primitives import GROUP_ROWS
from .signals import signal, wait_for_signal
from .work import CAREFUL, FIRST_TRY, IDLE, STOP, Item, claim, draw_ticket, next_item, publish, read_item

NEAR_END = gl.constexpr(2)  # the signal that the loader is about to need the next tile
# In steps. Picking later than this would stall, and picking earlier evens the SMs out less well.
LEAD = gl.constexpr(4)


class Shape(NamedTuple):
    """All that the kernel knows at compile time. The first members are the config's."""

    groups: Any
    block_k: Any
    stages: Any
    fixed_max: Any
    sums_by_product: Any
    take_turns: Any
    q_in_registers: Any
    polynomial_every: Any
    width: Any
    page_size: Any
    tail: Any  # the columns past the first half that Q Kᵀ must take, if not all
    skips: Any  # a warp group passes over the key tiles that only later groups see
    seed_with_first: Any  # treat the first key tile as an edge, so that it has a say in the maximum
    out_through_q: Any  # there is room for only one Q, and the output leaves through its buffer


class Tensors(NamedTuple):
    q: Any  # `Boxes`, as are the next three
    k: Any
    v: Any
    out: Any
    block_table: Any  # `PerHead` strides of (batch, pages), or None


class Shared(NamedTuple):
    """The program's shared memory."""

    work: Any  # a `Channel`, as are the next three
    q: Any  # the warp groups take slots in turn
    k: Any
    v: Any
    out: Any
    ones: Any
    verdicts: Any  # for each slot of `work` and each row: whether the first try left the safe range


@gluon.jit
def tiles_to_visit(batch: Batch, sequence: Sequence, first_query: gl.tensor, shape: Shape) -> KeyTiles:
    """Never none: queries that see no key visit the tile past the last key, which TMA fills with zeros."""
    tiles = key_tiles(batch, sequence, first_query, shape.groups * GROUP_ROWS, shape.block_k, shape.seed_with_first)
    none = tiles.count == 0
    first = gl.where(none, gl.cdiv(sequence.key_end - tiles.origin, shape.block_k), tiles.first)
    inner_first, inner_end = gl.where(none, first, tiles.inner_first), gl.where(none, first, tiles.inner_end)
    end = gl.where(none, first + 1, tiles.end)
    return KeyTiles(tiles.origin, first, inner_first, inner_end, end, tiles.edges + none, tiles.count + none)


@gluon.jit
def failed_item(shared: Shared, n: gl.tensor) -> Item:
    """The item that last held the slot of item `n`, as CAREFUL if any of its rows asks for that, or else as IDLE."""
    item = read_item(buffer_of(shared.work, n))
    GROUPS: gl.constexpr = shared.verdicts.shape[0] // 2
    ROWS: gl.constexpr = gl.BlockedLayout([2], [32], [1], [0])
    failed = gl.zeros([GROUP_ROWS], gl.int32, ROWS)
    for group in gl.static_range(GROUPS):
        failed |= shared.verdicts.index(slot_of(shared.work, n) * GROUPS + group).load(ROWS)
    again = (n >= 2) & (item.order == FIRST_TRY) & (gl.max(failed, 0) != 0)
    return Item(gl.where(again, CAREFUL, IDLE), item.number, item.head, item.start)


@gluon.jit
def pick_tiles(
    tensors: Tensors, shared: Shared, batch: Batch, schedule: Schedule, counter: gl.tensor, shape: Shape
) -> None:
    """It stops once both slots of work come back clean."""
    ticket, used_up, idle_slots = gl.program_id(0), 0, 0
    items, queries = start_count(), start_count()
    wait_for_earlier_kernels(True)  # no other warp touches memory until it is given a tile
    while idle_slots < 2:
        wait_for_signal(NEAR_END, (items & 1).to(gl.int32) ^ 1)
        if used_up != 0:
            ticket = draw_ticket(counter, schedule)
        wait_until_free(shared.work, items)
        item = failed_item(shared, items)
        if item.order == IDLE:
            item, ticket = claim(ticket, counter, schedule, batch, shape.groups * GROUP_ROWS, False)
        used_up, idle_slots = (item.order == FIRST_TRY).to(gl.int32), gl.where(item.order == IDLE, idle_slots + 1, 0)
        publish(
            shared.work, items, Item(gl.where(idle_slots == 2, STOP, item.order), item.number, item.head, item.start)
        )
        items += 1
        if item.order != IDLE:
            sequence = find_sequence(batch, item.number)
            span = Span(sequence.q_batch, sequence.q_start, sequence.queries, item.head)
            for group in gl.static_range(shape.groups):
                send(shared.q, queries + group, tensors.q, span, item.start + group * GROUP_ROWS)
            queries += shape.groups


@gluon.jit
def load_tiles(tensors: Tensors, shared: Shared, batch: Batch, shape: Shape) -> None:
    """K runs one tile ahead of V, as the warp groups need them."""
    items, keys = start_count(), start_count()
    item = next_item(shared.work, items)
    while item.order != STOP:
        release(shared.work, items)
        if item.order == IDLE:
            signal(NEAR_END)
        else:
            sequence = find_sequence(batch, item.number)
            tiles = tiles_to_visit(batch, sequence, item.start, shape)
            span = Span(sequence.k_batch, sequence.k_start, sequence.key_end, item.head // batch.group)
            last_key = tiles.origin
            for n in range(tiles.count + 1):
                if n == gl.maximum(tiles.count - LEAD, 0):
                    signal(NEAR_END)
                first_key = nth_key_tile(tiles, n, shape.block_k)
                if n < tiles.count:
                    send_keys(
                        shared.k,
                        keys + n,
                        tensors.k,
                        tensors.block_table,
                        span,
                        first_key,
                        shape.page_size,
                    )
                if n > 0:
                    send_keys(
                        shared.v,
                        keys + n - 1,
                        tensors.v,
                        tensors.block_table,
                        span,
                        last_key,
                        shape.page_size,
                    )
                last_key = first_key
            keys += tiles.count.to(gl.uint32)
        items += 1
        item = next_item(shared.work, items)
