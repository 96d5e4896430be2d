"""Hands out tiles to persistent programs.

There is one program on each SM. One of its warps draws a ticket whenever it is running out of work, and tells the
others which tile that is through a channel. So tiles of any mix of lengths even out with no table from the host.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..common.schedule import Schedule, find_tile
from ..common.sequences import Batch, find_sequence
from .channel import Channel, buffer_of, full_barrier, open_channel, receive
from .primitives import sync_warps, uniform
from .signals import NEVER_SIGNALLED, open_signals

# What an item asks for. CAREFUL is a tile whose first try left the safe range.
STOP, IDLE, FIRST_TRY, CAREFUL = (gl.constexpr(order) for order in range(4))


class Item(NamedTuple):
    order: Any
    number: Any  # as in `Tile`
    head: Any
    start: Any


@gluon.jit
def open_work(READERS: gl.constexpr) -> Channel:
    """It takes signals 0 and 1."""
    open_signals(NEVER_SIGNALLED, 1, 1)
    return open_channel(gl.allocate_shared_memory(gl.int32, [2, 4], gl.SwizzledSharedLayout(1, 1, 1, [0])), READERS, 0)


@gluon.jit
def draw_ticket(counter: gl.tensor, schedule: Schedule) -> gl.tensor:
    """A program's first ticket is its number, and it draws one more for each ticket that it uses up.

    So there are exactly `schedule.tickets` draws, and the last one wraps the counter back to 0 for the next launch.
    """
    drawn = gl.inline_asm_elementwise(
        "{ .reg .pred first; .reg .b32 lane; elect.sync lane|first, -1; mov.u32 $0, 0;"
        " @first atom.relaxed.gpu.global.inc.u32 $0, [$1], $2; shfl.sync.idx.b32 $0, $0, lane, 31, -1; }",
        "=&r,l,r",
        [counter, schedule.tickets - 1],
        dtype=gl.int32,
        is_pure=False,
        pack=1,
    )
    return drawn + gl.num_programs(0)


@gluon.jit
def claim(
    ticket: gl.tensor, counter: gl.tensor, schedule: Schedule, batch: Batch, BLOCK: gl.constexpr, OF_KEYS: gl.constexpr
) -> tuple[Item, gl.tensor]:
    """The first tile from `ticket` on that holds any rows, or IDLE; and its ticket."""
    order, number, head, start = ticket * 0 + IDLE, ticket * 0, ticket * 0, ticket * 0
    while (order == IDLE) & (ticket < schedule.tickets):
        tile = find_tile(schedule, batch, ticket, BLOCK, OF_KEYS)
        number, head, start = tile.number, tile.head, tile.start
        sequence = find_sequence(batch, number)
        if OF_KEYS:
            start += sequence.key_begin & -batch.key_alignment
        order = uniform(gl.where(start < (sequence.key_end if OF_KEYS else sequence.queries), FIRST_TRY, IDLE))
        if order == IDLE:
            ticket = draw_ticket(counter, schedule)
    return Item(order, number, head, start), ticket


@gluon.constexpr_function
def in_every_thread(size: int, warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([size], [32], [warps], [0])


@gluon.jit
def publish(work: Channel, n: gl.tensor, item: Item) -> None:
    """The slot must be free."""
    field = gl.arange(0, 4, in_every_thread(4, 1))
    first_half = gl.where(field == 0, item.order, item.number)
    buffer_of(work, n).store(gl.where(field < 2, first_half, gl.where(field == 2, item.head, item.start)))
    sync_warps()
    mbarrier.arrive(full_barrier(work, n))


@gluon.jit
def read_item(buffer: gl.shared_memory_descriptor) -> Item:
    LAYOUT: gl.constexpr = in_every_thread(4, gl.num_warps())
    values, field = buffer.load(LAYOUT), gl.arange(0, 4, LAYOUT)
    return Item(pick(values, field == 0), pick(values, field == 1), pick(values, field == 2), pick(values, field == 3))


@gluon.jit
def pick(values: gl.tensor, chosen: gl.tensor) -> gl.tensor:
    return uniform(gl.sum(gl.where(chosen, values, 0), 0))


@gluon.jit
def next_item(work: Channel, n: gl.tensor) -> Item:
    return read_item(receive(work, n))
