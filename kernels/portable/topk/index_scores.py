"""The indexer's scores, for a band of queries at a time. They are stored as int32 *ranks*, which order as they do."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.matmul import MmaMode, matmul
from ...common.numerics import INF, clamp
from ...common.tensors import Rows, address, load_tile

# The rank of what is no candidate, and of a block that must be taken. Every score ranks between them, NaN highest.
ABSENT, FORCED = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


class Candidates(NamedTuple):
    """Which keys a query may pick."""

    key_range: Rows | None  # (batch, queries, 1, 2)
    compress_ratio: tl.tensor | None  # set under the causal rule
    shift: tl.tensor  # query i stands at position i + shift
    queries: tl.tensor
    keys: tl.tensor


class Band(NamedTuple):
    """The tiles of queries whose ranks are in scratch memory now. Tiles are numbered through the whole batch."""

    ranks: tl.tensor  # int32 (tiles, queries of a tile, result heads, `pitch`)
    pitch: tl.tensor
    first_tile: tl.tensor
    queries: tl.constexpr  # of a tile


@triton.jit
def find_tile(band: Band, candidates: Candidates, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sequence and the first query of one of the band's tiles."""
    tiles = tl.cdiv(candidates.queries, band.queries)
    return (band.first_tile + tile) // tiles, (band.first_tile + tile) % tiles * band.queries


@triton.jit
def candidate_keys(candidates: Candidates, sequence: tl.tensor, query: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A query's first candidate, and the key after its last. Both are 0 if it has none."""
    exists, first, end = query < candidates.queries, query * 0, query * 0 + candidates.keys
    if candidates.key_range is not None:
        at = address(candidates.key_range, sequence, query, sequence * 0)
        first = clamp(tl.load(at, exists, 0), 0, candidates.keys)
        end = clamp(tl.load(at + candidates.key_range.column, exists, 0), 0, candidates.keys)
    elif candidates.compress_ratio is not None:
        count = tl.maximum(query + candidates.shift + 1, 0) // candidates.compress_ratio
        end = tl.minimum(count, candidates.keys).to(tl.int32)
    has_any = exists & (first < end)
    return tl.where(has_any, first, 0), tl.where(has_any, end, 0)


@triton.jit
def _ranks(scores: tl.tensor) -> tl.tensor:
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0 ties with 0
    return tl.where(scores == scores, bits ^ (bits >> 31 & FORCED), FORCED - 1)


@triton.jit
def _own_steps(first: tl.tensor, end: tl.tensor, size: tl.tensor, splits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's share of the steps of `size` keys in which any query of its tile has a candidate."""
    last = tl.cdiv(tl.max(end), size)
    begin = tl.min(tl.where(end > 0, first // size, last))
    share = tl.cdiv(last - begin, splits)
    begin += tl.program_id(0) % splits * share
    return begin, tl.minimum(begin + share, last)


@triton.jit
def weighted_scores_kernel(
    q: Rows,
    k: Rows,
    weights: Rows,
    band: Band,
    candidates: Candidates,
    mma: MmaMode,
    splits: tl.tensor,
    heads: tl.tensor,
    first_head: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CONTINUES: tl.constexpr,
) -> None:
    """Σ weight · relu(q · k), over `HEADS` heads from `first_head`. If it `CONTINUES`, earlier heads' sums are there.

    Keys are the rows of the MMA, so that a thread holds many heads of one score and sums them in its own registers.
    """
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // splits  # the last queries have the most keys
    sequence, first_query = find_tile(band, candidates, tile)
    columns, members = tl.arange(0, band.queries * HEADS), tl.arange(0, band.queries)
    query, head = first_query + columns // HEADS, first_head + columns % HEADS
    valid = (query < candidates.queries) & (head < heads)
    q_tile = load_tile(q, address(q, sequence, query, head), valid)
    weight = tl.load(address(weights, sequence, query, head), valid, 0.0).to(tl.float32)
    first, end = candidate_keys(candidates, sequence, first_query + members)
    rows = band.ranks + (tile * band.queries + members).to(tl.int64) * band.pitch

    begin, last = _own_steps(first, end, BLOCK_K, splits)
    for step in range(begin, last):
        keys = step * BLOCK_K + tl.arange(0, BLOCK_K)
        k_tile = load_tile(k, address(k, sequence, keys, sequence * 0), keys < candidates.keys)
        dots = matmul(mma, k_tile, tl.trans(q_tile), None)
        terms = tl.maximum(dots, 0.0, propagate_nan=tl.PropagateNan.ALL) * weight[None, :]
        scores, at = tl.sum(terms.reshape([BLOCK_K, band.queries, HEADS]), 2), rows[None, :] + keys[:, None]
        if CONTINUES:
            earlier = tl.load(at)
            scores += (earlier ^ (earlier >> 31 & FORCED)).to(tl.float32, bitcast=True)
        is_candidate = (keys[:, None] >= first[None, :]) & (keys[:, None] < end[None, :])
        tl.store(at, tl.where(is_candidate, _ranks(scores), ABSENT))


@triton.jit
def block_scores_kernel(
    q: Rows,
    k: Rows,
    band: Band,
    candidates: Candidates,
    mma: MmaMode,
    splits: tl.tensor,
    heads: tl.tensor,
    first_head: tl.tensor,
    local_blocks: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SLOT: tl.constexpr,
) -> None:
    """Each head's largest q · k in each block. A step has a slot of `SLOT` keys for each of its blocks.

    A block that is longer than its slot takes several steps.
    """
    BLOCKS: tl.constexpr = BLOCK_K // SLOT
    PARTS: tl.constexpr = (BLOCK_SIZE + SLOT - 1) // SLOT
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // splits
    sequence, first_query = find_tile(band, candidates, tile)
    members, head = tl.arange(0, band.queries * HEADS) // HEADS, first_head + tl.arange(0, band.queries * HEADS) % HEADS
    valid = (first_query + members < candidates.queries) & (head < heads)
    q_tile = load_tile(q, address(q, sequence, first_query + members, head), valid)
    first, end = candidate_keys(candidates, sequence, first_query + members)
    rows = band.ranks + ((tile * band.queries + members).to(tl.int64) * heads + head) * band.pitch
    first_local = (tl.cdiv(end, BLOCK_SIZE) - local_blocks)[:, None]

    begin, last = _own_steps(first, end, BLOCKS * BLOCK_SIZE, splits)
    best, columns = tl.full([band.queries * HEADS, BLOCKS], -INF, tl.float32), tl.arange(0, BLOCK_K)
    for step in range(begin * PARTS, last * PARTS):
        first_block, part = step // PARTS * BLOCKS, step - step // PARTS * PARTS
        offsets = part * SLOT + columns % SLOT
        keys = tl.where(offsets < BLOCK_SIZE, (first_block + columns // SLOT) * BLOCK_SIZE + offsets, candidates.keys)
        k_tile = load_tile(k, address(k, sequence, keys, sequence * 0), keys < candidates.keys)
        is_candidate = (keys[None, :] >= first[:, None]) & (keys[None, :] < end[:, None])
        dots = tl.where(is_candidate, matmul(mma, q_tile, tl.trans(k_tile), None), -INF)
        largest = tl.max(dots.reshape([band.queries * HEADS, BLOCKS, SLOT]), 2)
        best = tl.where(part == 0, largest, tl.maximum(best, largest))
        blocks = first_block + tl.arange(0, BLOCKS)[None, :]
        is_due = valid[:, None] & (blocks < band.pitch) & (part == PARTS - 1)
        tl.store(rows[:, None] + blocks, tl.where(blocks >= first_local, FORCED, _ranks(best)), is_due)
