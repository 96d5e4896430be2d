"""Block sparsity: makes each work tile's list of blocks from the mask's map, and sorts the tiles by their work.

The lists are in the shape of the main kernel's own tiles, whatever the size of the mask's cells.
"""

from typing import Literal

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant, Plan, Pointer, ceil_div
from flashtune.core.problem import Problem

from .attention import Attention
from .block_map import CHUNK, MASKED, SHOWS, BlockMap, Grid, cell_address, plan_block_map, unravel
from .blocks import EDGE, HEADER, BlockLists, block_count, is_partial, key_blocks, query_blocks
from .scheduler import Schedule
from .sequences import Batch, find_sequence
from .tensors import Table

# "by kind" puts the partial blocks first. "by edge" counts only those at an edge as partial, for a loop that reads a
# dense mask everywhere. "backwards" goes from the last block to the first.
Order = Literal["by kind", "by edge", "backwards"]
RANKED = tl.constexpr(32)  # tiles that one program of `rank_kernel` ranks


def list_order(problem: Problem) -> Order:
    """Returns the order in which the portable kernels want their blocks listed."""
    return "by edge" if problem.mask == "dense" else "by kind"


def plan_block_lists(
    plan: Plan, call: Call, attention: Attention, schedule: Schedule, block: int, order: Order
) -> tuple[Attention, Schedule]:
    """Lists the blocks, of `block` rows each, that a launch's tiles visit, unless a closed form gives them."""
    problem, tile, of_keys = call.problem, schedule.block.value, schedule.of_keys is not None
    if not problem.has_block_lists:
        return attention, schedule
    block_q, block_k = (block, tile) if of_keys else (tile, block)
    block_map, grid = plan_block_map(plan, call, attention.variant, block_q, block_k)
    grid = grid._replace(rows=schedule.slots)
    room = ceil_div(problem.queries if of_keys else problem.keys, block)
    entries = plan.scratch("int32", *grid[:3], HEADER.value + room + 1)
    steps = grid.heads * grid.rows * (grid.batch > 1), grid.rows * (grid.heads > 1)
    straddles = block_map.cell_q.value % block_q or block_map.cell_k.value % block_k
    lists = BlockLists(Pointer(entries), *steps, entries.shape[3], Constant(tile), block_map if straddles else None)

    constants = map(Constant, (block, of_keys, order != "backwards", EDGE.value + MASKED.value * (order != "by edge")))
    plan.add(list_kernel, grid.batch * grid.heads * grid.rows, lists, block_map, grid, attention.batch, *constants)
    ranking = plan.scratch("int32", *grid[:3])
    programs = grid.batch * grid.heads * ceil_div(grid.rows, RANKED.value)
    plan.add(rank_kernel, programs, Pointer(ranking), lists, grid.rows)
    ranked = Table(Pointer(ranking), steps[0], steps[1] * (problem.heads // schedule.heads))
    return attention._replace(lists=lists), schedule._replace(ranking=ranked)


@triton.jit
def _cells(first: tl.tensor, SIZE: tl.constexpr, length: tl.tensor, CELL: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first and the last cell of the map that `SIZE` rows from `first` on touch."""
    return first // CELL, (tl.minimum(first + SIZE, length) - 1) // CELL


@triton.jit
def _states(
    block_map: BlockMap,
    grid: Grid,
    blocks: tl.tensor,
    wanted: tl.tensor,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    OF_KEYS: tl.constexpr,
) -> tl.tensor:
    """Returns, for each of `blocks` of this program's tile, the OR of the states of the cells that it touches."""
    OWN_CELL: tl.constexpr = block_map.cell_k if OF_KEYS else block_map.cell_q
    CELL: tl.constexpr = block_map.cell_q if OF_KEYS else block_map.cell_k
    number, head, tile = unravel(grid, tl.program_id(0))
    own_first, own_last = _cells(tile * TILE, TILE, grid.keys if OF_KEYS else grid.queries, OWN_CELL)
    first, last = _cells(blocks * BLOCK, BLOCK, grid.queries if OF_KEYS else grid.keys, CELL)
    states = blocks * 0
    for own in range(own_first, own_last + 1):
        for n in range(1 if CELL % BLOCK == 0 else (BLOCK - 1) // CELL + 2):
            mine, other = own + tile * 0, tl.minimum(first + n, last)
            at = cell_address(block_map, number, head, other if OF_KEYS else mine, mine if OF_KEYS else other)
            states |= tl.load(at, wanted, 0).to(tl.int32)
    return states


@triton.jit
def list_kernel(
    lists: BlockLists,
    block_map: BlockMap,
    grid: Grid,
    batch: Batch,
    BLOCK: tl.constexpr,
    OF_KEYS: tl.constexpr,
    BY_KIND: tl.constexpr,
    PARTIAL_FLAGS: tl.constexpr,
) -> None:
    """A program writes one tile's list: those blocks of the closed form in which the mask shows anything."""
    number, _, tile = unravel(grid, tl.program_id(0))
    sequence, row = find_sequence(batch, number), lists.rows + tl.program_id(0).to(tl.int64) * lists.length
    if OF_KEYS:
        closed = query_blocks(batch, sequence, tile * lists.tile, lists.tile, BLOCK)
    else:
        closed = key_blocks(batch, sequence, tile * lists.tile, lists.tile, BLOCK)
    count = number * 0
    for SECOND in tl.static_range(1 + BY_KIND):
        for first in range(0, block_count(closed), CHUNK):
            n = first + tl.arange(0, CHUNK)
            blocks = closed.first + n if BY_KIND else closed.end - 1 - n
            states = _states(block_map, grid, blocks, n < block_count(closed), lists.tile, BLOCK, OF_KEYS)
            flags, listed = (states & MASKED) + is_partial(closed, blocks).to(tl.int32) * EDGE, (states & SHOWS) != 0
            if BY_KIND:
                listed &= (flags & PARTIAL_FLAGS) == 0 if SECOND else (flags & PARTIAL_FLAGS) != 0
            tl.store(row + (HEADER - 1) + count + tl.cumsum(listed.to(tl.int32), 0), 4 * blocks + flags, listed)
            count += tl.sum(listed.to(tl.int32))
        if not SECOND:
            tl.store(row + 1, count)
    tl.store(row, count)
    tl.store(row + HEADER + count, (count * 0 if OF_KEYS else 4 * tl.cdiv(sequence.key_end, BLOCK)) + EDGE)


@triton.jit
def rank_kernel(ranking: tl.tensor, lists: BlockLists, tiles: tl.tensor) -> None:
    """Sorts each head's tiles by the length of their lists, the shortest first."""
    first = (tl.program_id(0) // tl.cdiv(tiles, RANKED)).to(tl.int64) * tiles
    own = tl.program_id(0) % tl.cdiv(tiles, RANKED) * RANKED + tl.arange(0, RANKED)
    own_count, ranks = tl.load(lists.rows + (first + own) * lists.length, own < tiles, 0)[:, None], own * 0
    for start in range(0, tiles, CHUNK):
        other = start + tl.arange(0, CHUNK)
        count = tl.load(lists.rows + (first + other) * lists.length, other < tiles, 2**30)[None, :]
        is_before = (count < own_count) | ((count == own_count) & (other[None, :] < own[:, None]))
        ranks += tl.sum(is_before.to(tl.int32), 1)
    tl.store(ranking + first + ranks, own, own < tiles)
