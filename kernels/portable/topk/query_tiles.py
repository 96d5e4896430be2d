"""A tile of queries, and the keys that it sweeps: those of its one query (*gather*), or of any of them (*union*).

A row of a tile is one head of one query. The sweep counts *slots*: the keys of the listed units, laid end to end.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant, Plan, ceil_div
from flashtune.core.problem import Problem

from ...common.attention import Attention, attention_argument
from ...common.numerics import INF, clamp, largest
from ...common.sequences import Batch
from ...common.tensors import Rows, Span, address, rows_argument
from ...common.variant import modify_scores
from .chunks import chunk_width, load_chunks
from .indices import Indices, indices_argument, load_units, position_of
from .lists import MOST_MEMBERS, Lists, find_list, plan_lists

SCANNED = tl.constexpr(512)  # indices in one step of the search for a row's last


class Operands(NamedTuple):
    """What every top-k kernel reads."""

    q: Rows
    k: Rows
    v: Rows | None  # None if V is K, or its first columns
    attention: Attention
    indices: Indices
    width: tl.constexpr  # of a column chunk


class Tiling(NamedTuple):
    lists: Lists | None  # None if a tile has one query, and so sweeps that query's own indices
    rows: tl.constexpr
    queries: tl.constexpr
    heads: tl.constexpr
    block_k: tl.constexpr


class QueryTile(NamedTuple):
    span: Span  # the sequence's queries
    kv_head: tl.tensor
    first: tl.tensor  # query
    query: tl.tensor  # of each row. That of a row that is only padding is past the end.
    head: tl.tensor
    source: tl.tensor  # the address of its indices, or where its list starts
    slots: tl.tensor


class KeyBlock(NamedTuple):
    k: tl.tuple
    v: tl.tuple
    keys: tl.tensor
    viewers: tl.tensor  # for each key, a bit for each of the tile's queries that sees it


def operands_argument(call: Call, plan: Plan) -> Operands:
    problem, (q, k, v) = call.problem, (rows_argument(call.views[name]) for name in "qkv")
    attention, width = attention_argument(call, plan), Constant(chunk_width(problem))
    return Operands(q, k, None if problem.k_is_v else v, attention, indices_argument(call), width)


def tile_shape(problem: Problem, strategy: str, rows: int) -> tuple[int, int]:
    """The queries and the heads in a tile of `rows` rows."""
    heads = min(problem.group, rows)
    return min(rows // heads, MOST_MEMBERS) if strategy == "union" else 1, heads


def tile_count(problem: Problem, strategy: str, rows: int) -> int:
    queries, heads = tile_shape(problem, strategy, rows)
    return problem.batch * problem.kv_heads * ceil_div(problem.queries, queries) * ceil_div(problem.group, heads)


def plan_tiling(plan: Plan, problem: Problem, operands: Operands, strategy: str, rows: int, block_k: int) -> Tiling:
    queries, heads = tile_shape(problem, strategy, rows)
    lists = plan_lists(plan, operands.indices, operands.attention.batch, queries, False) if queries > 1 else None
    return Tiling(lists, *map(Constant, (rows, queries, heads, block_k)))


@triton.jit
def _used_places(indices: Indices, batch: Batch, row: tl.tensor, query: tl.tensor, scan: tl.tensor) -> tl.tensor:
    """The width of a row of indices, less the invalid ones at its end."""
    ends = scan * 0
    for first in range(0, indices.topk, SCANNED):
        places = first + scan
        ends = tl.where(load_units(indices, batch, row, places, places < indices.topk, query) >= 0, places + 1, ends)
    return largest(ends)


@triton.jit
def find_query_tile(
    operands: Operands, tiling: Tiling, number: tl.tensor, rows: tl.tensor, scan: tl.tensor
) -> QueryTile:
    """Tiles that run together share a KV head, which then stays in L2. The last queries, with most keys, come first.

    `rows` is an `arange` over the tile's rows, and `scan` one of `SCANNED`, since Gluon must choose their layouts.
    """
    batch, indices = operands.attention.batch, operands.indices
    head_tiles, tiles = (batch.group - 1) // tiling.heads + 1, (batch.queries - 1) // tiling.queries + 1
    kv_heads, outer = batch.heads // batch.group, number // head_tiles // tiles
    sequence, kv_head, tile = outer // kv_heads, outer % kv_heads, tiles - 1 - number // head_tiles % tiles
    first = tile * tiling.queries
    member, in_group = rows // tiling.heads, number % head_tiles * tiling.heads + rows % tiling.heads
    query = tl.where((member < tiling.queries) & (in_group < batch.group), first + member, batch.queries)
    head = kv_head * batch.group + tl.minimum(in_group, batch.group - 1)
    if tiling.lists is None:
        source = address(indices.rows, sequence, first, kv_head)
        length = _used_places(indices, batch, source, first, scan)
    else:
        source, length = find_list(tiling.lists, sequence * indices.heads + kv_head % indices.heads, 0, tile)
    span = Span(sequence, sequence * 0, batch.queries)
    return QueryTile(span, kv_head, first, query, head, source, length * indices.block_size)


@triton.jit
def load_queries(tensor: Rows, tile: QueryTile, WIDTH: tl.constexpr) -> tl.tuple:
    starts = address(tensor, tile.span.batch, tile.query, tile.head)
    return load_chunks(tensor, starts, tile.query < tile.span.length, WIDTH)


@triton.jit
def load_keys_and_values(
    operands: Operands, sequence: tl.tensor, keys: tl.tensor, kv_head: tl.tensor, valid: tl.tensor
) -> tuple[tl.tuple, tl.tuple]:
    k = load_chunks(operands.k, address(operands.k, sequence, keys, kv_head), valid, operands.width)
    v = k
    if operands.v is not None:
        v = load_chunks(operands.v, address(operands.v, sequence, keys, kv_head), valid, operands.width)
    return k, v


@triton.jit
def named_keys(
    operands: Operands, tiling: Tiling, tile: QueryTile, first_slot: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A block's keys and their viewers. `columns` is an `arange` over the block."""
    UNIT: tl.constexpr = operands.indices.block_size
    batch, indices = operands.attention.batch, operands.indices
    if UNIT % tiling.block_k == 0:  # The block lies in one unit, so one index serves all its keys.
        slots = tile.first * 0 + first_slot
        places, offsets = slots // UNIT, slots % UNIT + columns
    else:
        slots = first_slot + columns
        places, offsets = slots // UNIT, slots % UNIT
    if tiling.lists is None:
        units = load_units(indices, batch, tile.source, places, slots < tile.slots, tile.first)
        viewers = (units >= 0).to(tl.int32)
    else:
        units = tl.load(tiling.lists.columns + tile.source + places, slots < tile.slots, 0)
        viewers = tl.load(tiling.lists.members + tile.source + places, slots < tile.slots, 0)
    keys = units * UNIT + offsets
    if UNIT > 1:  # A unit's first key exists and is visible, but its others may not be.
        viewers = tl.where(offsets < batch.keys - units * UNIT, viewers, 0)
        if batch.window_right is not None:
            too_early = keys - position_of(batch, tile.first)  # so many of the tile's queries stand before the key
            viewers = tl.where(too_early < 32, viewers & (-1 << clamp(too_early, 0, 31)), 0)
    return keys, viewers


@triton.jit
def gather_keys(operands: Operands, tiling: Tiling, tile: QueryTile, first_slot: tl.tensor) -> KeyBlock:
    """A key that none of the tile's queries sees is not read, so it may hold NaN."""
    keys, viewers = named_keys(operands, tiling, tile, first_slot, tl.arange(0, tiling.block_k))
    k, v = load_keys_and_values(operands, tile.span.batch, keys, tile.kv_head, viewers != 0)
    return KeyBlock(k, v, keys, viewers)


@triton.jit
def visible_pairs(tiling: Tiling, viewers: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """It broadcasts to (rows, keys)."""
    if tiling.lists is None:
        visible = viewers[None, :] != 0
    else:
        members = tl.minimum(rows // tiling.heads, 31)
        visible = viewers[None, :] & (1 << members)[:, None] != 0
    return visible


@triton.jit
def masked_scores(operands: Operands, qk: tl.tensor, visible: tl.tensor) -> tl.tensor:
    return tl.where(visible, modify_scores(operands.attention.variant, qk, None)[0], -INF)
