"""The block iterator: which blocks of the score matrix a work tile visits, and in what order.

Every query of a *full* block sees every key of it. A *partial* block needs a mask. All other blocks are skipped.
Causal masks, windows, padding and sequence ends all have a closed form here. Under any other mask each tile has a list
of blocks (block_lists.py). Main loops know neither.
"""

from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl

from .block_map import BlockMap
from .drafts import depth_of
from .numerics import INF, clamp
from .sequences import Batch, Sequence, key_exists

# A list's entry is 4 * block + flags: MASKED if the caller's mask touches the block, EDGE if the closed form does.
EDGE = tl.constexpr(1)
HEADER = tl.constexpr(2)  # the counts of all blocks and of partial ones. A spare entry follows the list's last.
SHORT_SWEEP = tl.constexpr(4)  # steps


class BlockRange(NamedTuple):
    """Blocks [first, end) are visited, and of those [full_first, full_end) are full."""

    origin: tl.tensor  # the first row of block 0
    first: tl.tensor
    full_first: tl.tensor
    full_end: tl.tensor
    end: tl.tensor


class BlockList(NamedTuple):
    entries: tl.tensor
    count: tl.tensor
    partial: tl.tensor  # how many are partial; they come first, except in a list for `next_query_step`


class BlockLists(NamedTuple):
    """The lists of all tiles, as rows. A broadcast axis has a step of 0."""

    rows: tl.tensor
    batch: tl.tensor  # rows from one sequence to the next
    head: tl.tensor
    length: tl.tensor  # the length of a row
    tile: tl.constexpr
    cells: BlockMap | None  # the mask's map, if one block can span cells of different states


class QueryStep(NamedTuple):
    """One step of a sweep over the query blocks of several heads."""

    block: tl.tensor
    head: tl.tensor


class ListStep(NamedTuple):
    """A `QueryStep` of a tile that has a block list, with the list's entry and that entry's index."""

    block: tl.tensor
    head: tl.tensor
    entry: tl.tensor
    place: tl.tensor


Blocks: TypeAlias = tl.tuple  # a BlockRange or a BlockList. Triton refuses a union in an annotation.


def _is_list(blocks: Any) -> tl.constexpr:
    """Runs at compile time. In jitted code a tuple has lost its class, but it keeps the names of its fields."""
    return tl.constexpr("entries" in (blocks.type.fields if isinstance(blocks, tl.tuple) else blocks._fields))


_is_list.__triton_builtin__ = True  # type: ignore[attr-defined]


@triton.jit
def find_list(lists: BlockLists, number: tl.tensor, head: tl.tensor, start: tl.tensor) -> BlockList:
    row = lists.rows + (number * lists.batch + head * lists.head + start // lists.tile).to(tl.int64) * lists.length
    return BlockList(row + HEADER, tl.load(row), tl.load(row + 1))


@triton.jit
def listed(
    lists: BlockLists | None, sequence: Sequence, head: tl.tensor, start: tl.tensor, closed_form: BlockRange
) -> Blocks:
    """Returns the block list of the tile that begins at `start`, or `closed_form` if the launch has no lists."""
    return closed_form if lists is None else find_list(lists, sequence.number, head, start)


@triton.jit
def block_count(blocks: Blocks) -> tl.tensor:
    return blocks.count if _is_list(blocks) else blocks.end - blocks.first


@triton.jit
def partial_count(blocks: Blocks) -> tl.tensor:
    return blocks.partial if _is_list(blocks) else block_count(blocks) - (blocks.full_end - blocks.full_first)


@triton.jit
def leading_count(blocks: Blocks) -> tl.tensor:
    """After this many blocks, every query that sees any key has met one. It may exceed `block_count` by one."""
    return blocks.partial + 1 if _is_list(blocks) else tl.maximum(partial_count(blocks), 1)


@triton.jit
def is_partial(blocks: BlockRange, block: tl.tensor) -> tl.tensor:
    return (block < blocks.full_first) | (block >= blocks.full_end)


@triton.jit
def nth_entry(blocks: Blocks, n: tl.tensor) -> tl.tensor:
    """Returns the `n`th entry of a block list. A closed form has no entries, so it gives a placeholder."""
    return tl.load(blocks.entries + tl.minimum(n, blocks.count)) if _is_list(blocks) else n


@triton.jit
def nth_block(blocks: Blocks, n: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns the first row of the `n`th block. Partial blocks come first: those on the right edge, then the left."""
    if _is_list(blocks):
        row = (nth_entry(blocks, n) >> 2) * BLOCK
    else:
        right, partial = blocks.end - blocks.full_end, partial_count(blocks)
        edge = tl.where(n < right, blocks.end - 1 - n, blocks.first + n - right)
        row = blocks.origin + tl.where(n < partial, edge, blocks.full_end - 1 - (n - partial)) * BLOCK
    return row


@triton.jit
def nth_full_block(blocks: Blocks, n: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Does what `nth_block` does in fewer instructions, for an `n` that is past the partial blocks."""
    if _is_list(blocks):
        row = nth_block(blocks, n, BLOCK)
    else:
        row = blocks.origin + (blocks.full_end - 1 + partial_count(blocks) - n) * BLOCK
    return row


@triton.jit
def count_of_kind(blocks: Blocks, PARTIAL: tl.constexpr) -> tl.tensor:
    """Counts the partial or the full blocks, for a main loop that is compiled once for each kind."""
    if PARTIAL:
        count = partial_count(blocks)
    else:
        count = blocks.count - blocks.partial if _is_list(blocks) else blocks.full_end - blocks.full_first
    return count


@triton.jit
def nth_of_kind(blocks: Blocks, n: tl.tensor, BLOCK: tl.constexpr, PARTIAL: tl.constexpr) -> tl.tensor:
    if PARTIAL:
        row = nth_block(blocks, n, BLOCK)
    elif _is_list(blocks):
        row = nth_block(blocks, blocks.partial + n, BLOCK)
    else:
        row = blocks.origin + (blocks.full_first + n) * BLOCK
    return row


@triton.jit
def visible_keys(batch: Batch, sequence: Sequence, query: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range of keys that `query` sees. It is empty if its end is not past its begin."""
    begin, end = sequence.key_begin + query * 0, sequence.key_end + query * 0
    if batch.window_left is not None and batch.depths is not None:  # `read_draft` applies it within the tree
        depth = depth_of(batch.depths, sequence.number, query, sequence.q.length)
        begin = tl.maximum(begin, sequence.shift + tl.minimum(depth - batch.window_left, 0))
    elif batch.window_left is not None:
        begin = tl.maximum(begin, query + (sequence.shift - batch.window_left))
    if batch.window_right is not None:
        end = tl.minimum(end, query + (sequence.shift + batch.window_right + 1))
    return begin, end


@triton.jit
def _seeing_queries(batch: Batch, sequence: Sequence, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range of queries whose window holds `key`."""
    begin, end = key * 0, sequence.q.length + key * 0
    if batch.window_right is not None:
        begin = tl.maximum(begin, key - (sequence.shift + batch.window_right))
    if batch.window_left is not None:
        end = tl.minimum(end, key - (sequence.shift - batch.window_left - 1))
    return begin, end


@triton.jit
def _before(columns: tl.tensor, bounds: tl.tensor) -> tl.tensor:
    """`columns < bounds`, with a bound for each row.

    In an MMA accumulator, bits 1 and 2 of a column's index depend on the lane and the rest are constants. Moving those
    to the other side leaves a comparison with an immediate, and saves a register for each column.
    """
    return (columns & -7)[None, :] < bounds[:, None] - (columns & 6)[None, :]


@triton.jit
def mask_block(
    batch: Batch, sequence: Sequence, scores: tl.tensor, queries: tl.tensor, first_key: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """Mask the [queries, keys] scores of a partial block, whose keys are `first_key + columns`."""
    begin, end = visible_keys(batch, sequence, queries)
    visible = _before(columns, end - first_key)
    if batch.window_left is not None or batch.key_spans is not None:
        visible &= ~_before(columns, begin - first_key)
    return tl.where(visible, scores, -INF)


@triton.jit
def mask_transposed_block(
    batch: Batch, sequence: Sequence, scores: tl.tensor, keys: tl.tensor, first_query: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """Masks a [keys, queries] block. Queries past the sequence's end need no mask: an LSE of +inf makes P 0."""
    begin, end = _seeing_queries(batch, sequence, keys)
    visible = ~_before(columns, tl.where(key_exists(sequence, keys), begin - first_query, 1 << 30))
    if batch.window_left is not None:
        visible &= _before(columns, end - first_query)
    return tl.where(visible, scores, -INF)


@triton.jit
def key_origin(batch: Batch, sequence: Sequence) -> tl.tensor:
    """Blocks start at the first key that exists, so that whatever lies before it is never loaded."""
    return sequence.key_begin & -batch.key_alignment


@triton.jit
def key_blocks(
    batch: Batch,
    sequence: Sequence,
    first_query: tl.tensor,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    FIRST_IS_PARTIAL: tl.constexpr = False,
) -> BlockRange:
    """The key blocks of a tile of queries. Each of its queries that sees a key finds one in a partial block."""
    origin = key_origin(batch, sequence)
    low, full_high = visible_keys(batch, sequence, first_query)
    full_low, high = visible_keys(batch, sequence, tl.minimum(first_query + BLOCK_Q, sequence.q.length) - 1)
    if batch.window_right is not None:
        full_high -= 1
    elif batch.window_left is not None:
        full_low += 1
    first = (low - origin) // BLOCK_K
    end = tl.where(high > low, (high - origin + BLOCK_K - 1) // BLOCK_K, first)
    full_first = clamp((full_low - origin + BLOCK_K - 1) // BLOCK_K, first + FIRST_IS_PARTIAL, end)
    return BlockRange(origin, first, full_first, clamp((full_high - origin) // BLOCK_K, full_first, end), end)


@triton.jit
def at_least_one(sequence: Sequence, blocks: Blocks, BLOCK_K: tl.constexpr) -> Blocks:
    """Returns `blocks`, or if there are none, the partial block past the last key, which is a list's spare entry."""
    if _is_list(blocks):
        found = BlockList(blocks.entries, tl.maximum(blocks.count, 1), tl.where(blocks.count == 0, 1, blocks.partial))
    else:
        none, past = blocks.end == blocks.first, (sequence.key_end - blocks.origin + BLOCK_K - 1) // BLOCK_K
        full_first, full_end = tl.where(none, past, blocks.full_first), tl.where(none, past, blocks.full_end)
        first, end = tl.where(none, past, blocks.first), tl.where(none, past + 1, blocks.end)
        found = BlockRange(blocks.origin, first, full_first, full_end, end)  # type: ignore[assignment]
    return found


@triton.jit
def narrow_to(
    batch: Batch, sequence: Sequence, blocks: BlockRange, first: tl.tensor, last: tl.tensor, BLOCK_K: tl.constexpr
) -> BlockRange:
    """Drops the leading blocks of a tile that none of its queries from `first` to `last` sees.

    The order of the rest stays as it is, and one partial block always remains.
    """
    full_high, high = visible_keys(batch, sequence, first)[1], visible_keys(batch, sequence, last)[1]
    end = clamp((high - blocks.origin + BLOCK_K - 1) // BLOCK_K, blocks.full_end + 1, blocks.end)
    full_end = tl.maximum(tl.minimum((full_high - 1 - blocks.origin) // BLOCK_K, end - 1), blocks.full_end)
    full_end = tl.where(blocks.full_first == blocks.first, full_end, blocks.full_end)  # the window cuts no block
    return BlockRange(blocks.origin, blocks.first, blocks.full_first, full_end, end)


@triton.jit
def query_blocks(
    batch: Batch, sequence: Sequence, first_key: tl.tensor, BLOCK_K: tl.constexpr, BLOCK_Q: tl.constexpr
) -> BlockRange:
    """The query blocks that see a tile of keys."""
    low_key, high_key = tl.maximum(first_key, sequence.key_begin), tl.minimum(first_key + BLOCK_K, sequence.key_end)
    low, full_high = _seeing_queries(batch, sequence, low_key)
    full_low, high = _seeing_queries(batch, sequence, high_key - 1)
    first = low // BLOCK_Q
    end = tl.where((high > low) & (high_key > low_key), (high + BLOCK_Q - 1) // BLOCK_Q, first)
    full_first = clamp((full_low + BLOCK_Q - 1) // BLOCK_Q, first, end)
    full_end = tl.where(high_key - low_key == BLOCK_K, clamp(full_high // BLOCK_Q, full_first, end), full_first)
    return BlockRange(first * 0, first, full_first, full_end, end)


@triton.jit
def _list_step(blocks: BlockList, place: tl.tensor, head: tl.tensor) -> ListStep:
    entry = tl.load(blocks.entries + place)
    return ListStep(entry >> 2, head, entry, place)


@triton.jit
def first_query_step(
    batch: Batch, blocks: Blocks, first_head: tl.tensor, heads: tl.tensor, BLOCK_K: tl.constexpr, BLOCK_Q: tl.constexpr
) -> QueryStep:
    """A sweep runs from its last block to its first, so programs that start together share their queries in L2.

    Under a window each program has another last block. So they start on multiples of the window's length, and wrap.
    A short sweep does not: its queries stay in L2 anyway, and a step apart, tiles never wait for each other's dQ.
    """
    if _is_list(blocks):
        step = _list_step(blocks, first_head * 0, first_head)
    else:
        block = blocks.end - 1
        if batch.window_left is not None and batch.window_right is not None:
            # With a period shorter than the sweep, each tile would wait for the last step of the one before.
            period = (batch.window_left + BLOCK_K - 1) // BLOCK_Q + (batch.window_right + BLOCK_Q - 1) // BLOCK_Q + 1
            period = tl.maximum(period, blocks.end - blocks.first)
            aligned = block - blocks.end % period
            block = tl.where((aligned >= blocks.first) & (period * heads > SHORT_SWEEP), aligned, block)
        step = QueryStep(block, first_head)
    return step


@triton.jit
def next_query_step(
    batch: Batch, blocks: Blocks, step: QueryStep, first_head: tl.tensor, heads: tl.tensor
) -> QueryStep:
    """Moves on to the next head, and after the last head to the next block."""
    wraps = step.head + 1 == first_head + heads
    if _is_list(blocks):
        following = _list_step(blocks, step.place + wraps, tl.where(wraps, first_head, step.head + 1))  # type: ignore[attr-defined]
    else:
        block = step.block - wraps
        if batch.window_left is not None and batch.window_right is not None:
            block = tl.where(block < blocks.first, blocks.end - 1, block)
        following = QueryStep(block, tl.where(wraps, first_head, step.head + 1))
    return following
