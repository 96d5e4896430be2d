"""Turns a ticket (a program's number, or one drawn from a counter) into a tile of one head of one sequence.

Heads are taken in bands whose data fits L2 together. Within a band the longest tiles go first, so the launch ends on
short ones. The last band is wide enough for its short tiles to fill the card while its longest one runs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.errors import FlashtuneError
from flashtune.core.plan import ceil_div

from .sequences import Batch, Vector, boundary


class Schedule(NamedTuple):
    tickets: Any
    heads: Any
    slots: Any  # tiles of one head; in a packed batch, of all sequences together
    band: Any  # heads in a band
    last_band: Any  # the first head of the last band


class Tile(NamedTuple):
    number: Any  # of the sequence
    head: Any
    start: Any  # its first row, which may lie past the sequence's end


def tile_slots(call: Call, rows: int, block: int) -> int:
    """A packed batch gets one spare slot for each sequence, so that slots can be found without a prefix sum."""
    return rows // block + call.problem.batch + 2 if call.problem.varlen else ceil_div(rows, block)


def schedule_argument(call: Call, device: Device, tensor: str, block: int, heads: int, head_bytes: int = 0) -> Schedule:
    """Tiles of `block` rows of `tensor`, for `heads` heads that each sweep `head_bytes` of data."""
    problem = call.problem
    batch, rows = call.views[tensor].shape[:2]
    slots, all_heads = tile_slots(call, rows, block), batch * heads
    if all_heads * slots >= 2**31 - 2**16:
        raise FlashtuneError(f"{problem} has more than 2^31 tiles; split the batch")
    band, last = 1, 0
    if head_bytes and problem.reach[1] >= 0:
        band = max(1, device.l2_bytes // 3 // head_bytes)
        last = max(band, ceil_div(2 * device.sms, max(slots, 1)))
    return Schedule(all_heads * slots, heads, slots, min(band, all_heads), max(all_heads - last, 0))


@triton.jit
def first_slot(batch: Batch, offsets: Vector, number: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return boundary(batch, offsets, number, rows) // BLOCK + number + 1


@triton.jit
def find_tile(
    schedule: Schedule, batch: Batch, ticket: tl.tensor, BLOCK: tl.constexpr, OF_KEYS: tl.constexpr = False
) -> Tile:
    """Under a causal mask the last query tile and the first key tile are the longest, so those come first."""
    head = ticket // schedule.slots
    in_last = head >= schedule.last_band
    band_start = tl.where(in_last, schedule.last_band, head - head % schedule.band)
    band_end = tl.minimum(band_start + schedule.band, schedule.last_band)
    width = tl.where(in_last, schedule.tickets // schedule.slots, band_end) - band_start
    place = ticket - band_start * schedule.slots
    head, slot = band_start + place % width, place // width
    if not OF_KEYS:
        slot = schedule.slots - 1 - slot
    if batch.cu_queries is None:
        number, head = head // schedule.heads, head % schedule.heads
    elif OF_KEYS:
        number, slot = _search(batch, batch.cu_keys, batch.keys, slot, BLOCK)
    else:
        number, slot = _search(batch, batch.cu_queries, batch.queries, slot, BLOCK)
    return Tile(number, head, slot * BLOCK)


@triton.jit
def _search(
    batch: Batch, offsets: Vector, rows: tl.tensor, slot: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The packed sequence that owns `slot`, and the slot's place in it."""
    low, low_slot, high = slot * 0 - 1, slot * 0, batch.count + 1
    while high - low > 1:
        middle = (low + high) >> 1
        middle_slot = first_slot(batch, offsets, middle, rows, BLOCK)
        reached = middle_slot <= slot
        low, low_slot = tl.where(reached, middle, low), tl.where(reached, middle_slot, low_slot)
        high = tl.where(reached, high, middle)
    return low, slot - low_slot
