"""The indexer's selection: a program finds the k-th highest rank of one row, and lists what reaches it in order.

It counts and never sorts, and uses no atomic operation, so the result is the same on every run.
"""

import triton
import triton.language as tl

from ...common.tensors import Rows, address
from .index_scores import ABSENT, Band, Candidates, candidate_keys, find_tile


@triton.jit
def _load_ranks(row: tl.tensor, start: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    places = start + tl.arange(0, BLOCK)
    return tl.load(row + places, places < end, ABSENT)


@triton.jit
def _count_reaching(
    row: tl.tensor, begin: tl.tensor, end: tl.tensor, floor: tl.tensor, step: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """How many ranks are at least one, two and three steps above `floor`."""
    low, middle, high = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    for start in range(begin, end, BLOCK):
        ranks = _load_ranks(row, start, end, BLOCK)
        low += (ranks >= (floor + step).to(tl.int32)).to(tl.int32)
        middle += (ranks >= (floor + 2 * step).to(tl.int32)).to(tl.int32)
        high += (ranks >= (floor + 3 * step).to(tl.int32)).to(tl.int32)
    return tl.sum(low), tl.sum(middle), tl.sum(high)


@triton.jit
def _threshold(
    row: tl.tensor, begin: tl.tensor, end: tl.tensor, count: tl.tensor, topk: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A rank, and how many of its ties to take beside all that is higher. Each pass over the row settles two bits."""
    floor, step = tl.full([], ABSENT, tl.int64), tl.full([], 2**30, tl.int64)
    reaching, above = count, count * 0  # the ranks from `floor` up, and from four steps above it
    while (reaching > topk) & (step > 0):
        low, middle, high = _count_reaching(row, begin, end, floor, step, BLOCK)
        steps = (low >= topk).to(tl.int32) + (middle >= topk).to(tl.int32) + (high >= topk).to(tl.int32)
        reaching = tl.where(steps == 0, reaching, tl.where(steps == 1, low, tl.where(steps == 2, middle, high)))
        above = tl.where(steps == 0, low, tl.where(steps == 1, middle, tl.where(steps == 2, high, above)))
        floor, step = floor + steps * step, step // 4
    return floor.to(tl.int32), tl.where(floor == ABSENT, 0, topk - above)


@triton.jit
def select_kernel(
    result: Rows,
    band: Band,
    candidates: Candidates,
    heads: tl.tensor,
    topk: tl.tensor,
    block_size: tl.tensor,
    ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Around a row's candidates, its ranks are `ABSENT` up to a multiple of `ALIGNMENT`, which allows wide loads."""
    number = tl.num_programs(0) - 1 - tl.program_id(0)
    sequence, query = find_tile(band, candidates, number // heads // band.queries)
    query += number // heads % band.queries
    if query >= candidates.queries:
        return
    first, end = candidate_keys(candidates, sequence, query)
    first, end = first // block_size, tl.cdiv(end, block_size)
    row, count = band.ranks + number.to(tl.int64) * band.pitch, end - first
    begin, end = first // ALIGNMENT * ALIGNMENT, tl.cdiv(end, ALIGNMENT) * ALIGNMENT
    threshold, ties_left = _threshold(row, begin, end, count, topk, BLOCK)

    target, taken = address(result, sequence, query, number % heads), count * 0
    for start in range(begin, end, BLOCK):
        ranks = _load_ranks(row, start, end, BLOCK)
        # One scan counts both: the higher ranks in the low 16 bits, and the ties in the high ones.
        flags = (ranks > threshold).to(tl.int32) + ((ranks == threshold).to(tl.int32) << 16)
        so_far, total = tl.cumsum(flags), tl.sum(flags)
        is_taken = (ranks > threshold) | ((ranks == threshold) & (so_far >> 16 <= ties_left))
        places = taken + (so_far & 0xFFFF) + tl.minimum(so_far >> 16, ties_left) - 1
        tl.store(target + places, start + tl.arange(0, BLOCK), is_taken)
        ties = tl.minimum(total >> 16, ties_left)
        taken, ties_left = taken + (total & 0xFFFF) + ties, ties_left - ties
    for start in range(taken, topk, BLOCK):
        places = start + tl.arange(0, BLOCK)
        tl.store(target + places, -1, places < topk)
