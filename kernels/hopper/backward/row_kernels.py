"""The Triton kernels that run after the Hopper backward kernels."""

import triton
import triton.language as tl

from ...common.blocks import BlockLists, find_list, key_origin
from ...common.pdl import wait_for_earlier_kernels
from ...common.prepare import Scratch
from ...common.scheduler import Schedule, find_tile, first_slot
from ...common.sequences import Batch, is_seen
from ...common.tensors import Rows, address_in, store_tile, zero_tile
from . import dq_sums
from .dq_sums import SUBTILE, from_register_order


@triton.jit
def finish_kernel(scratch: Scratch, d_q: Rows, scale: tl.tensor, batch: Batch, schedule: Schedule) -> None:
    """Rounds one subtile of the sums to dQ. It goes backwards, since the heads summed last are still in L2."""
    BLOCK: tl.constexpr = schedule.block
    SUBTILES: tl.constexpr = dq_sums.subtile_count(BLOCK, scratch.dim)
    WIDTH: tl.constexpr = dq_sums.subtile_width(BLOCK, scratch.dim, 0)
    wait_for_earlier_kernels()
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    work, sequence = find_tile(schedule, batch, program // SUBTILES)
    if work.start >= sequence.q.length:
        return
    slot = (first_slot(schedule, batch, sequence, work.number, work.head) + work.start // BLOCK).to(tl.int64)
    subtile = program % SUBTILES
    place = subtile * dq_sums.subtile_offset(scratch.dim, 1) + tl.arange(0, SUBTILE * WIDTH)
    total = tl.load(scratch.dq_sums + slot * (BLOCK * scratch.dim) + place, place < BLOCK * scratch.dim)
    rows = work.start + subtile * dq_sums.subtile_row(BLOCK, 1) + tl.arange(0, SUBTILE)
    columns = subtile * dq_sums.subtile_column(BLOCK, 1) + tl.arange(0, WIDTH)[None, :]
    at = address_in(d_q, sequence.q, rows, work.head)[:, None] + columns.to(tl.int64) * d_q.column
    tl.store(at, from_register_order(total) * scale, (rows < sequence.q.length)[:, None] & (columns < d_q.dim))


@triton.jit
def clear_hidden_kernel(d_k: Rows, d_v: Rows, batch: Batch, schedule: Schedule, lists: BlockLists | None) -> None:
    """Write zero gradients for the keys that the main kernel never visits."""
    wait_for_earlier_kernels()
    work, sequence = find_tile(schedule, batch, tl.program_id(0))
    keys = work.start + tl.arange(0, schedule.block)
    visited = is_seen(sequence) & (keys >= key_origin(batch, sequence)) & (keys < sequence.key_end)
    if lists is not None:
        visited &= find_list(lists, work.number, work.head * (batch.heads // schedule.heads), work.start).count > 0
    hidden = ~visited & (keys < sequence.k.length)
    store_tile(d_k, address_in(d_k, sequence.k, keys, work.head), zero_tile(d_k, schedule.block), hidden)
    store_tile(d_v, address_in(d_v, sequence.k, keys, work.head), zero_tile(d_v, schedule.block), hidden)
