"""The fp32 sums of dQ, to which every tile of keys adds its share.

They lie in *lane order*: the 32 values that a warp adds with one instruction fill one 128-byte line.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.gluon_base import indices
from ...common.prepare import Scratch
from ...common.scheduler import Schedule, find_tile, first_slot
from ...common.sequences import Batch
from ...common.tensors import Rows, padded, store_rows


@gluon.jit
def _in_lane_order(rows: gl.tensor, columns: gl.tensor, DIM: gl.constexpr) -> gl.tensor:
    return (rows >> 3) * (8 * DIM) + (columns >> 3) * 64 + (columns & 1) * 32 + (rows & 7) * 4 + (columns >> 1 & 3)


@gluon.jit
def add_to_sums(sums: gl.tensor, share: gl.tensor, ROW_WARPS: gl.constexpr, DIM: gl.constexpr) -> None:
    """Adds a tile's share of dQ. Index bits that depend on the thread are kept apart, so the rest are immediates."""
    OWN_ROWS: gl.constexpr = 16 * ROW_WARPS - 9
    OWN_COLUMNS: gl.constexpr = 8 * (gl.num_warps() // ROW_WARPS) - 2
    rows, columns = indices(share)
    rows, columns = rows[:, None], columns[None, :]
    at = sums + _in_lane_order(rows & OWN_ROWS, columns & OWN_COLUMNS, DIM)
    at += _in_lane_order(rows & (-1 - OWN_ROWS), columns & (-1 - OWN_COLUMNS), DIM)
    TEXT: gl.constexpr = "red.relaxed.gpu.global.add.f32 [$1], $2;"  # `atomic_add` would wait for the old value
    gl.inline_asm_elementwise(TEXT, "=r,l,f", [at.to(gl.int64), share], gl.int32, False, 1)


@triton.jit
def finish_kernel(scratch: Scratch, d_q: Rows, scale: tl.tensor, batch: Batch, schedule: Schedule) -> None:
    """Rounds the sums to dQ. It goes backwards, since the heads that were summed last are still in L2."""
    BLOCK: tl.constexpr = schedule.block
    WIDTH: tl.constexpr = padded(d_q.dim)
    work, sequence = find_tile(schedule, batch, tl.num_programs(0) - 1 - tl.program_id(0))
    if work.start >= sequence.q.length:
        return
    slot = (first_slot(schedule, batch, sequence, work.number, work.head) + work.start // BLOCK).to(tl.int64)
    bands, place = tl.arange(0, BLOCK // 8)[:, None], tl.arange(0, 8 * WIDTH)[None, :]
    at = scratch.dq_sums + slot * (BLOCK * scratch.dim) + (bands * (8 * scratch.dim) + place)
    total = tl.load(at, place < 8 * scratch.dim, 0.0).reshape(BLOCK // 8, WIDTH // 8, 2, 8, 4)
    total = total.permute(0, 3, 1, 4, 2).reshape(BLOCK, WIDTH)
    store_rows(d_q, sequence.q, work.start + tl.arange(0, BLOCK), work.head, total * scale)
