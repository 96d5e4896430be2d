"""The tile scheduler: turns an index (a program's own, or one from a counter) into a work tile.

Heads are taken in bands whose data fits L2 together. Within a band the longest tiles go first, so the launch ends on
short ones. The last band is wide enough for its short tiles to fill the card while its longest one runs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.errors import FlashtuneError
from flashtune.core.plan import Constant, ceil_div

from .sequences import Batch, Sequence, boundary, find_sequence
from .tensors import Span, Table, Vector


class Schedule(NamedTuple):
    tiles: tl.tensor
    heads: tl.tensor
    slots: tl.tensor  # tiles of one head; in a packed batch, of all sequences together
    band: tl.tensor  # heads in a band
    last_band: tl.tensor  # the first head of the last band
    block: tl.constexpr  # rows of a tile
    of_keys: tl.tensor | None  # set if the tiles are of keys, and None if they are of queries
    ranking: Table | None = None  # under block lists: each head's tiles, sorted from the shortest to the longest
    listed: tl.tensor | None = None  # from survey.py: the number of tiles, then each slot's sequence and place


class WorkTile(NamedTuple):
    """Some rows of one head of one sequence."""

    number: tl.tensor  # the sequence; -1 and `count` stand for the rows of a packed batch that no sequence owns
    head: tl.tensor
    start: tl.tensor  # its first row, which may lie past the sequence's end


def schedule_argument(call: Call, device: Device, tensor: str, block: int, heads: int, head_bytes: int = 0) -> Schedule:
    """Schedules tiles of `block` rows of `tensor`, for `heads` heads that each sweep `head_bytes` of data."""
    problem, (batch, rows, *_) = call.problem, call.views[tensor].shape
    # A packed batch gets one spare slot for each sequence, so that slots can be found without a prefix sum.
    slots, all_heads = rows // block + problem.batch + 2 if problem.varlen else ceil_div(rows, block), batch * heads
    if all_heads * slots >= 2**31 - 2**16:
        raise FlashtuneError(f"{problem} has more than 2^31 tiles; split the batch")
    band, last, is_uneven = 1, 0, problem.window_size[1] >= 0 or problem.has_block_lists
    if head_bytes and problem.deterministic:  # a tile waits for the one before it, so wide bands start that early
        band = max(1, 2 * device.l2_bytes // 3 // head_bytes)
    elif head_bytes and is_uneven:
        band = max(1, device.l2_bytes // 3 // head_bytes)
    if head_bytes and is_uneven:
        last = max(band, ceil_div(2 * device.sms, max(slots, 1)))
    bands = min(band, all_heads), max(all_heads - last, 0)
    return Schedule(all_heads * slots, heads, slots, *bands, Constant(block), 1 if tensor == "k" else None)


@triton.jit
def tile_count(schedule: Schedule) -> tl.tensor:
    return schedule.tiles if schedule.listed is None else tl.load(schedule.listed)


@triton.jit
def find_tile(schedule: Schedule, batch: Batch, index: tl.tensor) -> tuple[WorkTile, Sequence]:
    if schedule.listed is None:
        work = _tile_in_bands(schedule, batch, index)
    else:
        at, exists = schedule.listed + 1 + 2 * (index // schedule.heads), index < tile_count(schedule)
        slot = tl.load(at + 1, exists, batch.queries // schedule.block + 1)
        work = WorkTile(tl.load(at, exists, 0), index % schedule.heads, slot * schedule.block)
    return work, find_sequence(batch, work.number)


@triton.jit
def _tile_in_bands(schedule: Schedule, batch: Batch, index: tl.tensor) -> WorkTile:
    """Under a causal mask the last tile of queries and the first tile of keys are the longest, so those come first."""
    head = index // schedule.slots
    in_last = head >= schedule.last_band
    band_start = tl.where(in_last, schedule.last_band, head - head % schedule.band)
    band_end = tl.minimum(band_start + schedule.band, schedule.last_band)
    width = tl.where(in_last, schedule.tiles // schedule.slots, band_end) - band_start
    place = index - band_start * schedule.slots
    head, slot = band_start + place % width, place // width
    if schedule.of_keys is None or schedule.ranking is not None:
        slot = schedule.slots - 1 - slot
    if batch.cu_queries is None:
        number, head = head // schedule.heads, head % schedule.heads
        if schedule.ranking is not None:
            ranking = schedule.ranking
            slot = tl.load(ranking.base + (number * ranking.row + head * ranking.column + slot))
    elif schedule.of_keys is None:
        number, slot = _search(batch, batch.cu_queries, batch.queries, slot, schedule.block)
    else:
        number, slot = _search(batch, batch.cu_keys, batch.keys, slot, schedule.block)
    return WorkTile(number, head, slot * schedule.block)


@triton.jit
def _search(
    batch: Batch, offsets: Vector, rows: tl.tensor, slot: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The packed sequence that owns `slot`, and the slot's place in it. The offsets come in order from survey.py."""
    low, low_slot, high = slot * 0 - 1, slot * 0, batch.count + 1
    while high - low > 1:
        middle = (low + high) >> 1
        middle_slot = boundary(batch, offsets, middle, rows) // BLOCK + middle + 1
        reached = middle_slot <= slot
        low, low_slot = tl.where(reached, middle, low), tl.where(reached, middle_slot, low_slot)
        high = tl.where(reached, high, middle)
    return low, slot - low_slot


@triton.jit
def first_slot(by_queries: Schedule, batch: Batch, sequence: Sequence, number: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Returns the slot of a sequence's first tile, in scratch memory that has one slot for each tile of queries."""
    slot = (sequence.q.batch * batch.heads + head) * by_queries.slots
    return slot + slot_in_head(batch, sequence.q, number, by_queries.block)


@triton.jit
def slot_in_head(batch: Batch, span: Span, number: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns the slot of the first tile of a sequence's queries or keys, among the slots of one head."""
    return 0 if batch.cu_queries is None else span.start // BLOCK + number + 1
