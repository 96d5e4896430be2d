"""How the tiles of keys sum dQ of a block of queries.

The sums are fp32, in *subtiles* of 64 queries and up to 64 columns. A subtile lies in memory as it does in a warp
group's registers, so it is moved without a swizzle.

In a *counted* sum each tile adds its keys to a counter once its share has landed. So the first tile can store its
share, with nothing cleared beforehand, and the last can round the total. Those between wait for the first alone; or,
for the same bits on every run, each for all before it.

No wait can deadlock, however few SMs there are. A tile waits only for earlier ones, and tiles are handed out in order
and only to programs that are running. So the earliest unfinished tile is always under way, and waits for none.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.blocks import block_count, query_blocks
from ...common.sequences import Batch, Sequence

SUBTILE = tl.constexpr(64)
COUNTERS = tl.constexpr(8)  # for each block of queries: one for each warp that adds to it


class Neighbours(NamedTuple):
    """The blocks of queries that a tile of keys shares with the tiles beside it."""

    earlier_end: tl.tensor  # the previous tile of keys adds to the blocks before this one
    later_first: tl.tensor  # the next tile of keys adds to the blocks from this one on


@triton.jit
def find_neighbours(
    batch: Batch, sequence: Sequence, first_key: tl.tensor, BLOCK_K: tl.constexpr, BLOCK_Q: tl.constexpr
) -> Neighbours:
    earlier = query_blocks(batch, sequence, first_key - BLOCK_K, BLOCK_K, BLOCK_Q)
    later = query_blocks(batch, sequence, first_key + BLOCK_K, BLOCK_K, BLOCK_Q)
    earlier_end = tl.where(block_count(earlier) > 0, earlier.end, 0)
    return Neighbours(earlier_end, tl.where(block_count(later) > 0, later.first, 2**30))


@triton.constexpr_function
def subtile_count(block_q: int, dim: int) -> int:
    return block_q // SUBTILE.value * -(-dim // SUBTILE.value)


@triton.constexpr_function
def subtile_row(block_q: int, subtile: int) -> int:
    """Returns a subtile's first query. A block of 128 queries is cut by rows, and one of 64 queries by columns."""
    return subtile * (block_q - SUBTILE.value)


@triton.constexpr_function
def subtile_column(block_q: int, subtile: int) -> int:
    return subtile * (2 * SUBTILE.value - block_q)


@triton.constexpr_function
def subtile_width(block_q: int, dim: int, subtile: int) -> int:
    return min(dim - subtile_column(block_q, subtile), SUBTILE.value)


@triton.constexpr_function
def subtile_offset(dim: int, subtile: int) -> int:
    """Returns where a subtile begins, in elements from the start of its block's sums."""
    return subtile * SUBTILE.value * min(dim, SUBTILE.value)


@triton.jit
def in_register_order(subtile: tl.tensor) -> tl.tensor:
    """Flattens an accumulator so that the four values that a thread holds of each 8 columns are one 16-byte store."""
    WIDTH: tl.constexpr = subtile.shape[1]
    return subtile.reshape(4, 2, 8, WIDTH // 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(SUBTILE * WIDTH)


@triton.jit
def from_register_order(flat: tl.tensor) -> tl.tensor:
    WIDTH: tl.constexpr = flat.shape[0] // SUBTILE
    return flat.reshape(WIDTH // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(SUBTILE, WIDTH)


@triton.jit
def wait_for_keys(counter: tl.tensor, keys: tl.tensor) -> None:
    """Spins until the shares of `keys` keys have been added. Later reads see their sum, those by TMA included."""
    TEXT: tl.constexpr = (
        "{ .reg .pred p; again: ld.acquire.gpu.global.u32 $0, [$1]; setp.lo.u32 p, $0, $2; @p bra again;"
        " fence.proxy.async.global; }"
    )
    tl.inline_asm_elementwise(TEXT, "=&r,l,r,~{memory}", [counter, keys], tl.int32, is_pure=False, pack=1)


@triton.jit
def count_keys(counter: tl.tensor, first_key: tl.tensor, has_earlier: tl.tensor, BLOCK_K: tl.constexpr) -> None:
    """Adds this tile's keys to the counter once its stores have landed. The first tile adds the keys before it too."""
    TEXT: tl.constexpr = (
        "{ .reg .pred p; cp.async.bulk.wait_group 0; bar.warp.sync -1; elect.sync $0|p, -1;"
        " @p red.release.gpu.global.add.u32 [$1], $2; }"
    )
    keys = tl.where(has_earlier, 0, first_key) + BLOCK_K
    tl.inline_asm_elementwise(TEXT, "=&r,l,r,~{memory}", [counter, keys], tl.int32, is_pure=False, pack=1)
