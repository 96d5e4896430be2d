"""Splits the keys of a decoding batch evenly over programs.

The query heads of a group form the rows of one tile, so K and V are read once for all of them. The key tiles of the
whole batch are laid end to end and cut into equal shares, one for each program of a KV head. Shares are cut on the
device from the real lengths, so an uneven or mostly empty cache keeps every SM busy, under a CUDA graph too.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Plan, Pointer, ceil_div, padded_dim

from .sequences import Batch, Sequence, find_sequence

SEQUENCES = tl.constexpr(128)  # lengths read in one step
SHORT = 512  # keys. Up to here, splitting saves less than the launch of the merge costs.


class Parts(NamedTuple):
    """A split leaves at most two parts: the end of a sequence that it took over, and the start of one it left."""

    splits: Any
    unsplit: Any  # 1 if each split is one whole sequence, which leaves no parts
    lanes: Any  # programs of one split: one for each tile of rows of each KV head
    row_tiles: Any
    queries: Any
    statistics: Any  # (splits, 2, queries, heads, 2): maximum and sum
    outs: Any  # (splits, 2, queries, heads, padded dim), not normalised


class Share(NamedTuple):
    """Tiles [begin, end) of the batch. It starts in sequence `number`, which has `before` tiles before it."""

    split: Any
    begin: Any
    end: Any
    number: Any
    before: Any


def plan_parts(plan: Plan, call: Call, rows: int, block: int, programs: int) -> Parts:
    """For tiles of `rows` by `block`, and at most `programs` unless the caller asked for a number of splits."""
    problem = call.problem
    row_tiles = ceil_div(problem.queries * problem.group, rows)
    lanes = problem.kv_heads * row_tiles
    if call.splits == 1 or (call.splits == 0 and problem.keys <= SHORT):
        unused = call.views["out"]._replace(dtype="float32")
        return Parts(
            problem.batch, 1, lanes, row_tiles, problem.queries, Pointer(unused), Pointer(unused, aligned=True)
        )
    wanted = call.splits * problem.batch or programs // lanes
    splits = max(1, min(wanted, problem.batch * ceil_div(problem.keys, block)))
    part_rows = splits, 2, problem.queries, problem.heads
    statistics = plan.scratch("float32", *part_rows, 2)
    outs = Pointer(plan.scratch("float32", *part_rows, padded_dim(problem.v_dim)), aligned=True)
    return Parts(splits, 0, lanes, row_tiles, problem.queries, Pointer(statistics), outs)


@triton.jit
def tile_count(sequence: Sequence, KEYS: tl.constexpr) -> tl.tensor:
    """An empty sequence counts one tile, so that some program writes its zeros."""
    return tl.maximum((sequence.key_end - sequence.key_begin + KEYS - 1) // KEYS, 1)


@triton.jit
def tile_counts(batch: Batch, numbers: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    counts = tile_count(find_sequence(batch, tl.minimum(numbers, batch.count - 1)), KEYS)
    return tl.where(numbers < batch.count, counts, 0)


@triton.jit
def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def _total(x: tl.tensor) -> tl.tensor:
    """`tl.sum`, in a form that Gluon can call too."""
    return tl.reduce(x, 0, _add)


@triton.jit
def find_share(batch: Batch, parts: Parts, split: tl.tensor, numbers: tl.tensor, KEYS: tl.constexpr) -> Share:
    """`numbers` counts from 0 to SEQUENCES."""
    total, number, before, passed = split * 0, split * 0, split * 0, split * 0
    if (parts.unsplit != 0) | (batch.count == 1):
        number = split * parts.unsplit
        total = tile_count(find_sequence(batch, number), KEYS)
        size = total if parts.unsplit != 0 else (total + parts.splits - 1) // parts.splits
        begin = (split - number) * size
        number += (begin >= total).to(tl.int32)
    else:
        for first in range(0, batch.count, SEQUENCES):
            total += _total(tile_counts(batch, first + numbers, KEYS))
        size = (total + parts.splits - 1) // parts.splits
        begin = split * size
        for first in range(0, batch.count, SEQUENCES):
            counts = tile_counts(batch, first + numbers, KEYS)
            done = passed + tl.associative_scan(counts, 0, _add) <= begin
            number += _total(done.to(tl.int32))
            before += _total(tl.where(done, counts, 0))
            passed += _total(counts)
    return Share(split, begin, begin + size, number, before)


@triton.jit
def tiles_before(batch: Batch, number: tl.tensor, numbers: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    before = number * 0
    for first in range(0, number, SEQUENCES):
        before += _total(tl.where(first + numbers < number, tile_counts(batch, first + numbers, KEYS), 0))
    return before


@triton.jit
def holds(share: Share, before: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Whether a share that touches a sequence of `count` tiles holds the first of them, and whether it holds all."""
    return before >= share.begin, (before >= share.begin) & (before + count <= share.end)


@triton.jit
def part_index(
    parts: Parts, batch: Batch, split: tl.tensor, starts: tl.tensor, row: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """`starts` says whether the part holds the sequence's first keys."""
    return ((2 * split.to(tl.int64) + starts.to(tl.int64)) * parts.queries + row) * batch.heads + head


@triton.jit
def store_part_statistics(
    parts: Parts, index: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, valid: tl.tensor
) -> None:
    tl.store(parts.statistics + 2 * index, row_max, valid)
    tl.store(parts.statistics + 2 * index + 1, row_sum, valid)
