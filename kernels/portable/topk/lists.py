"""Turns the indices into the lists that tiles sweep, by way of a matrix with a bit for each query and unit.

A tile's *members* are up to 32 neighbouring rows of that matrix. Its list has each column in which any of them has a
bit, in ascending order, with a mask of those members. So a tile of queries gets the union of their units; and from the
transposed matrix, a tile of units gets the queries that name any of them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.plan import Constant, Plan, Pointer, ceil_div

from ...common.clearing import cleared
from ...common.sequences import Batch
from ...common.tensors import address
from ..places import own_place
from .indices import Indices, load_units

MOST_MEMBERS = 32
ROWS_OF_A_LIST = 4096  # on average, where lists are cut into spans
COLUMNS = tl.constexpr(512)  # of the bit matrix, in one step. A span is a multiple of this.
_MARKED_ROWS, _MARKED_PLACES = tl.constexpr(8), tl.constexpr(128)


class BitMatrix(NamedTuple):
    words: tl.tensor  # int32 (batch, index heads, rows, words of a row)
    rows: tl.tensor
    columns: tl.tensor


class Lists(NamedTuple):
    """There is a list for each sequence, index head, span of columns and tile, in that order."""

    ranges: tl.tensor  # int64 (lists, 2): where each list starts in the next two, and its length
    columns: tl.tensor
    members: tl.tensor
    spans: tl.tensor
    tiles: tl.tensor


def span_for(rows_of_a_query: float, limit: int) -> int:
    """The queries after which a tile's list is cut, so that a key that all queries name holds no SM up for long.

    The span stops doubling when it reaches `limit`. A list gains `rows_of_a_query` rows for each query, on average.
    """
    span = COLUMNS.value
    while span < limit and span * rows_of_a_query < ROWS_OF_A_LIST:
        span *= 2
    return span


def plan_lists(plan: Plan, indices: Indices, batch: Batch, members: int, by_keys: bool, span: int = 0) -> Lists:
    """Lists for tiles of queries, or if `by_keys` for tiles of units. A `span` cuts them every so many columns."""
    rows, columns = (indices.units, batch.queries) if by_keys else (batch.queries, indices.units)
    matrices, tiles = batch.count * indices.heads, ceil_div(rows, members)
    # The first two words count the entries that lists have claimed.
    words = cleared(plan, "int32", 2 + matrices * rows * ceil_div(columns, 32))
    claimed, matrix = Pointer(words._replace(dtype="int64")), BitMatrix(Pointer(words.columns(2, 3)), rows, columns)
    programs = batch.count * ceil_div(batch.queries * indices.heads, _MARKED_ROWS.value)
    plan.add(mark_kernel, programs, matrix, indices, batch, Constant(by_keys))

    span = span or COLUMNS.value * (columns // COLUMNS.value + 1)
    spans, room = max(ceil_div(columns, span), 1), matrices * min(batch.queries * indices.topk, tiles * columns)
    ranges = Pointer(plan.scratch("int64", matrices * spans * tiles, 2))
    lists = Lists(ranges, Pointer(plan.scratch("int32", room)), Pointer(plan.scratch("int32", room)), spans, tiles)
    plan.add(list_kernel, matrices * spans * tiles, lists, matrix, claimed, span, Constant(members))
    return lists


@triton.jit
def find_list(lists: Lists, matrix: tl.tensor, span: tl.tensor, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where a list starts, and its length. `matrix` counts the sequences and their index heads."""
    at = lists.ranges + 2 * ((matrix.to(tl.int64) * lists.spans + span) * lists.tiles + tile)
    return tl.load(at), tl.load(at + 1).to(tl.int32)


@triton.jit
def _row_of(matrix: BitMatrix, number: tl.tensor, row: tl.tensor) -> tl.tensor:
    return matrix.words + (number.to(tl.int64) * matrix.rows + row) * tl.cdiv(matrix.columns, 32)


@triton.jit
def mark_kernel(matrix: BitMatrix, indices: Indices, batch: Batch, BY_KEYS: tl.constexpr) -> None:
    place = own_place(batch.queries, indices.heads, _MARKED_ROWS)
    query, head = place.position.to(tl.int32)[:, None], place.head[:, None]
    given = address(indices.rows, place.batch, query, head)
    for first in range(0, indices.topk, _MARKED_PLACES):
        places = first + tl.arange(0, _MARKED_PLACES)[None, :]
        units = load_units(indices, batch, given, places, place.valid[:, None] & (places < indices.topk), query)
        queries = tl.broadcast_to(query, units.shape)
        row, column = units if BY_KEYS else queries, queries if BY_KEYS else units
        word = _row_of(matrix, place.batch * indices.heads + head, row) + (column >> 5)
        tl.atomic_or(word, 1 << (column & 31), units >= 0, sem="relaxed")


@triton.jit
def _members_with_a_bit(
    matrix: BitMatrix, number: tl.tensor, tile: tl.tensor, columns: tl.tensor, MEMBERS: tl.constexpr
) -> tl.tensor:
    members = tl.zeros_like(columns)
    for member in tl.static_range(MEMBERS):
        row = tile * MEMBERS + member
        exists = (columns < matrix.columns) & (row < matrix.rows)
        words = tl.load(_row_of(matrix, number, row) + (columns >> 5), exists, 0)
        members |= (words >> (columns & 31) & 1) << member
    return members


@triton.jit
def list_kernel(lists: Lists, matrix: BitMatrix, claimed: tl.tensor, span: tl.tensor, MEMBERS: tl.constexpr) -> None:
    """Counts a list, claims room for it, and writes it. Where it lies varies from run to run, but not what it holds."""
    program = tl.program_id(0)
    number, tile = program // lists.tiles // lists.spans, program % lists.tiles
    begin = program // lists.tiles % lists.spans * span
    end = begin + tl.minimum(span, matrix.columns - begin)
    counts = tl.zeros([COLUMNS], tl.int32)
    for first in range(begin, end, COLUMNS):
        counts += (_members_with_a_bit(matrix, number, tile, first + tl.arange(0, COLUMNS), MEMBERS) != 0).to(tl.int32)
    length = tl.sum(counts).to(tl.int64)
    start = tl.atomic_add(claimed, length, sem="relaxed")
    tl.store(lists.ranges + 2 * program.to(tl.int64), start)
    tl.store(lists.ranges + 2 * program.to(tl.int64) + 1, length)
    for first in range(begin, end, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        members = _members_with_a_bit(matrix, number, tile, columns, MEMBERS)
        is_listed = (members != 0).to(tl.int32)
        places = start + tl.cumsum(is_listed) - 1
        tl.store(lists.columns + places, columns, members != 0)
        tl.store(lists.members + places, members, members != 0)
        start += tl.sum(is_listed)
