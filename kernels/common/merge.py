"""Merges the partial softmaxes of a sequence whose keys were split over several programs."""

from math import prod

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant, Plan, Pointer, ceil_div

from .numerics import INF
from .overlap import let_next_kernel_start, wait_for_earlier_kernels
from .scores import Scoring, scoring_argument
from .sequences import Batch, find_sequence, statistic_index
from .shares import SEQUENCES, Parts, find_share, part_index, tile_count, tiles_before
from .softmax import Statistics, finish_rows, shrink_factor, statistics_argument
from .tensors import Rows, address, padded, rows_argument, store_tile

SPLITS = tl.constexpr(32)  # parts merged in one step
FILL = tl.constexpr(2048)


def plan_merge(plan: Plan, call: Call, batch: Batch, parts: Parts, block: int, overlaps: bool) -> None:
    """There are programs for each sequence or for each border between two shares, whichever are fewer."""
    problem = call.problem
    programs = 0 if parts.unsplit else min(problem.batch, parts.splits - 1) * problem.queries * problem.heads
    arguments = rows_argument(call.views["out"]), statistics_argument(call), batch, scoring_argument(call), parts
    plan.add(merge_kernel, programs, *arguments, *map(Constant, (problem.v_dim, block, overlaps)), overlaps=overlaps)


@triton.jit
def merge_kernel(
    out: Rows,
    statistics: Statistics,
    batch: Batch,
    scoring: Scoring,
    parts: Parts,
    V_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A program merges one row of one head.

    It finds out which while the decode kernel still runs. The lengths are final by then, since that kernel lets this
    one start only after its own wait.
    """
    let_next_kernel_start(OVERLAPS)
    head, query = tl.program_id(0) % batch.heads, tl.program_id(0) // batch.heads
    slot, row = query // parts.queries, query % parts.queries
    share = find_share(batch, parts, slot + 1, tl.arange(0, SEQUENCES), KEYS)
    by_sequence, size = batch.count < parts.splits, share.end - share.begin
    number, before = tl.minimum(share.number, batch.count - 1), share.before
    if by_sequence:
        number, before = slot, tiles_before(batch, slot, tl.arange(0, SEQUENCES), KEYS)
    sequence = find_sequence(batch, number)
    first, last = before // size, (before + tile_count(sequence, KEYS) - 1) // size
    mine = by_sequence | ((first == slot) & (share.number < batch.count))
    needed = mine & (first < last) & (row < sequence.queries)
    if needed | (tl.program_id(0) == 0):  # this kernel must not end before the decode kernel
        wait_for_earlier_kernels(OVERLAPS)
    if not needed:
        return

    WIDTH: tl.constexpr = padded(V_DIM)
    row_max, row_sum = tl.full([1], -INF, tl.float32), tl.zeros([1], tl.float32)
    total = tl.zeros([1, WIDTH], tl.float32)
    for start in range(first, last + 1, SPLITS):
        split = start + tl.arange(0, SPLITS)
        index, present = part_index(parts, batch, split, split == first, row, head), split <= last
        part_max = tl.load(parts.statistics + 2 * index, present, -INF)
        part_sum = tl.load(parts.statistics + 2 * index + 1, present, 0.0)
        part_out = tl.load(parts.outs + index[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], present[:, None], 0.0)
        new_max = tl.maximum(row_max, tl.max(part_max))
        shrink, weights = shrink_factor(scoring, row_max, new_max), shrink_factor(scoring, part_max, new_max)
        row_max, row_sum = new_max, row_sum * shrink + tl.sum(part_sum * weights)
        total = total * shrink[:, None] + tl.sum(part_out * weights[:, None], 0, keep_dims=True)

    rows = row + tl.arange(0, 1)
    index = statistic_index(batch, sequence, head, rows)
    total *= finish_rows(statistics, scoring, head, row_max, row_sum, index, rows >= 0)[:, None]
    store_tile(out, address(out, sequence.q_batch, sequence.q_start + rows, head), total, rows >= 0, V_DIM)


def plan_blank_rows(plan: Plan, call: Call) -> None:
    """Decoding visits only real sequences, so the rows of a packed batch that none owns are filled beforehand."""
    for name, value in (("out", 0.0), ("lse", float("-inf"))):
        if call.problem.varlen and name in call.views:
            size = prod(call.views[name].shape)
            plan.add(fill_kernel, ceil_div(size, FILL.value), Pointer(call.views[name]), size, value)


@triton.jit
def fill_kernel(target: tl.tensor, size: tl.tensor, value: tl.tensor) -> None:
    index = tl.program_id(0) * FILL + tl.arange(0, FILL)
    tl.store(target + index, tl.full([FILL], value, tl.float32), index < size)
