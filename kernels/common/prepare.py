"""The kernel that runs before a one-sweep backward kernel: it lays out the rows' statistics, and clears dQ's sums."""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant, Plan, Pointer

from .attention import Attention
from .blocks import block_count, key_blocks
from .delta import Delta, delta_argument, store_delta
from .numerics import INF
from .pdl import wait_for_earlier_kernels
from .scheduler import Schedule, find_tile, first_slot
from .sequences import Batch, lse_index
from .tensors import Rows, rows_argument, store_rows, zero_tile

# A slot of statistics holds these for each query of a block, so that P = 2^((score - SHIFT) * to_log2 - LSE).
# SHIFT is 0, and the row's maximum is part of LSE, unless that would round too much. SHIFTED says so for the block.
LSE, DELTA, SHIFT, SHIFTED, STATISTICS = (tl.constexpr(n) for n in range(5))
LARGEST_PLAIN_LOGIT = tl.constexpr(2048.0)  # above the forward's limit, so a shift is always a true maximum


class ForwardStatistics(NamedTuple):
    row_max: tl.tensor
    log_sum: tl.tensor
    to_log2: tl.tensor


class Scratch(NamedTuple):
    """The backward pass's scratch tensors. Each has one slot for each block of queries."""

    statistics: tl.tensor
    counters: tl.tensor | None
    dq_sums: tl.tensor | None  # if they are to be cleared
    dim: tl.constexpr  # the columns of dQ's sums
    counters_each: tl.constexpr
    interleaved: tl.constexpr  # of every 16 queries, the four that one thread holds are adjacent, for one load


def plan_prepare(plan: Plan, call: Call, attention: Attention, scratch: Scratch, slots: Schedule, pdl: bool) -> None:
    views = call.views
    saved = ForwardStatistics(Pointer(views["row_max"]), Pointer(views["log_sum"]), attention.variant.to_log2)
    arguments = delta_argument(call), saved, scratch, rows_argument(views["d_q"]), attention.batch, slots, Constant(pdl)
    plan.add(prepare_kernel, slots.tiles, *arguments, warps=slots.block.value // 16, pdl=pdl)


@triton.jit
def prepare_kernel(
    delta: Delta,
    saved: ForwardStatistics,
    scratch: Scratch,
    d_q: Rows,
    batch: Batch,
    schedule: Schedule,
    PDL: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = schedule.block
    wait_for_earlier_kernels(PDL)
    work, sequence = find_tile(schedule, batch, tl.program_id(0))
    if work.start >= sequence.q.length:
        return
    place = tl.arange(0, BLOCK)
    rows = work.start + place
    valid, index = rows < sequence.q.length, lse_index(batch, sequence.q, rows, work.head)
    row_max, log_sum = tl.load(saved.row_max + index, valid, 0.0), tl.load(saved.log_sum + index, valid, INF)
    slot = (first_slot(schedule, batch, sequence, work.number, work.head) + work.start // BLOCK).to(tl.int64)
    if scratch.counters is not None:
        tl.store(scratch.counters + slot * scratch.counters_each + tl.arange(0, scratch.counters_each), 0)
    if scratch.dq_sums is not None:
        for column in tl.static_range(0, scratch.dim, 16):
            tl.store(scratch.dq_sums + (slot * scratch.dim + column) * BLOCK + tl.arange(0, 16 * BLOCK), 0.0)
    elif block_count(key_blocks(batch, sequence, work.start, BLOCK, BLOCK)) == 0:  # no tile of keys will write this dQ
        store_rows(d_q, sequence.q, rows, work.head, zero_tile(d_q, BLOCK))
    deltas = store_delta(delta, batch, sequence.q, rows, work.head)

    huge = tl.abs(row_max * saved.to_log2) > LARGEST_PLAIN_LOGIT
    if scratch.interleaved:
        place = (place & -15) + (place & 6) * 2 + (place & 8) // 4
    at = scratch.statistics + slot * (STATISTICS * BLOCK) + place
    tl.store(at + LSE * BLOCK, tl.where(huge, log_sum, row_max * saved.to_log2 + log_sum))
    tl.store(at + DELTA * BLOCK, deltas)
    tl.store(at + SHIFT * BLOCK, tl.where(huge, row_max, 0.0))
    tl.store(at + SHIFTED * BLOCK, tl.max(huge.to(tl.float32)))
