"""Which keys a query sees, which queries see a key, and so which tiles can be skipped or need no mask."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .sequences import Batch, Sequence, clamp


class KeyTiles(NamedTuple):
    """The key tiles of one query tile, in the order they are visited: the `edges`, which need a mask, come first."""

    origin: Any  # the first key of tile 0
    first: Any
    inner_first: Any
    inner_end: Any
    end: Any
    edges: Any
    count: Any


class QueryTiles(NamedTuple):
    """The query tiles that see one key tile. Those in [inner_first, inner_end) see all of it."""

    first: Any
    inner_first: Any
    inner_end: Any
    end: Any


@triton.jit
def visible_keys(batch: Batch, sequence: Sequence, query: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range of keys that `query` sees. It is empty if its end is not past its begin."""
    begin, end = sequence.key_begin + query * 0, sequence.key_end + query * 0
    if batch.left is not None:
        begin = tl.maximum(begin, query + (sequence.shift - batch.left))
    if batch.right is not None:
        end = tl.minimum(end, query + (sequence.shift + batch.right + 1))
    return begin, end


@triton.jit
def seeing_queries(batch: Batch, sequence: Sequence, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range of queries whose window holds `key`."""
    begin, end = key * 0, sequence.queries + key * 0
    if batch.right is not None:
        begin = tl.maximum(begin, key - (sequence.shift + batch.right))
    if batch.left is not None:
        end = tl.minimum(end, key - (sequence.shift - batch.left - 1))
    return begin, end


@triton.jit
def before(columns: tl.tensor, bounds: tl.tensor) -> tl.tensor:
    """`columns < bounds`, with a bound for each row.

    In a tensor-core layout, bits 1 and 2 of a column come from the lane and the rest are constants. Moving those bits
    to the other side leaves a comparison with an immediate, and saves a register for each column.
    """
    return (columns & -7)[None, :] < bounds[:, None] - (columns & 6)[None, :]


@triton.jit
def sees_keys(
    batch: Batch, sequence: Sequence, queries: tl.tensor, first_key: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """The [queries, keys] mask of the tile whose keys are `first_key + columns`."""
    begin, end = visible_keys(batch, sequence, queries)
    visible = before(columns, end - first_key)
    if batch.left is not None or batch.key_spans is not None:
        visible &= ~before(columns, begin - first_key)
    return visible


@triton.jit
def seen_by_queries(
    batch: Batch, sequence: Sequence, keys: tl.tensor, first_query: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """The [keys, queries] mask of the tile whose queries are `first_query + columns`.

    Queries past the sequence's end may pass: the backward kernels give those no weight by other means.
    """
    begin, end = seeing_queries(batch, sequence, keys)
    begin = tl.where((keys >= sequence.key_begin) & (keys < sequence.key_end), begin - first_query, 1 << 30)
    visible = ~before(columns, begin)
    if batch.left is not None:
        visible &= before(columns, end - first_query)
    return visible


@triton.jit
def key_origin(batch: Batch, sequence: Sequence) -> tl.tensor:
    """Tiles start at the first key that exists, so that whatever lies before it is never loaded."""
    return sequence.key_begin & -batch.key_alignment


@triton.jit
def key_tiles(
    batch: Batch,
    sequence: Sequence,
    first_query: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    FIRST_IS_EDGE: tl.constexpr = False,
) -> KeyTiles:
    origin = key_origin(batch, sequence)
    low, inner_high = visible_keys(batch, sequence, first_query)
    inner_low, high = visible_keys(batch, sequence, tl.minimum(first_query + QUERIES, sequence.queries) - 1)
    # Widen one edge by a key, so that every query finds a key among the edge tiles.
    if batch.right is not None:
        inner_high -= 1
    elif batch.left is not None:
        inner_low += 1
    first = (low - origin) // KEYS
    end = tl.where(high > low, (high - origin + KEYS - 1) // KEYS, first)
    inner_first = clamp((inner_low - origin + KEYS - 1) // KEYS, first + FIRST_IS_EDGE, end)
    inner_end = clamp((inner_high - origin) // KEYS, inner_first, end)
    return KeyTiles(origin, first, inner_first, inner_end, end, end - first - (inner_end - inner_first), end - first)


@triton.jit
def nth_key_tile(tiles: KeyTiles, n: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """The first key of the tile that is visited `n`th: right edge, left edge, then the inside from right to left."""
    right_edges = tiles.end - tiles.inner_end
    edge = tl.where(n < right_edges, tiles.end - 1 - n, tiles.first + n - right_edges)
    return tiles.origin + tl.where(n < tiles.edges, edge, tiles.inner_end - 1 - (n - tiles.edges)) * KEYS


@triton.jit
def query_tiles(
    batch: Batch, sequence: Sequence, first_key: tl.tensor, KEYS: tl.constexpr, QUERIES: tl.constexpr
) -> QueryTiles:
    low_key = tl.maximum(first_key, sequence.key_begin)
    high_key = tl.minimum(first_key + KEYS, sequence.key_end)
    low, inner_high = seeing_queries(batch, sequence, low_key)
    inner_low, high = seeing_queries(batch, sequence, high_key - 1)
    first = low // QUERIES
    end = tl.where((high > low) & (high_key > low_key), (high + QUERIES - 1) // QUERIES, first)
    inner_first = clamp((inner_low + QUERIES - 1) // QUERIES, first, end)
    inner_end = tl.where(high_key - low_key == KEYS, clamp(inner_high // QUERIES, inner_first, end), inner_first)
    return QueryTiles(first, inner_first, inner_end, end)
