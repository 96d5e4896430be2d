"""Tiles in shared memory, and their way from and to global memory.

Gluon's shapes are powers of two, so a tile is a tuple of one or two *runs* of columns: a head dim of 96 is 64 and 32.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from flashtune.core.call import Call

from ...common.gluon_base import Smem, start_copy, sync_warps
from ...common.kv_layout import KVLayout, locate
from ...common.numerics import round_to
from ...common.sequences import Sequence, key_exists
from ...common.tensors import Rows, Span, address, address_in

COVERED_DIMS = (32, 64, 80, 96, 128, 160, 192, 256)


def covered_dim(dim: int) -> int:
    """The columns that are multiplied for a head dim."""
    return next(covered for covered in COVERED_DIMS if covered >= dim)


def copy_refusal(call: Call, *names: str) -> str | None:
    """Why `cp.async` cannot move these tensors, if so."""
    for name in names:
        view = call.views[name]
        if 0 in view.shape or not call.problem.keys:
            return "there is nothing to read"
        if not view.rows_aligned or view.shape[-1] * view.item_bytes % 16:
            return f"it needs the rows of {name} to be contiguous, and to start and end on 16-byte boundaries"
        if view.shape[1] > 1 and view.strides[1] * view.item_bytes >= 2**32:
            return f"the rows of {name} lie 4 GiB apart or more"
    return None


@triton.constexpr_function
def run_count(dim: int) -> int:
    return dim.bit_count()


@triton.constexpr_function
def run_width(dim: int, run: int) -> int:
    widest = 1 << (dim.bit_length() - 1)
    return dim - widest if run else widest


@gluon.constexpr_function
def _swizzled(columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(2 * columns, 128), 16)


@gluon.constexpr_function
def _rows_of_a_warp(columns: int) -> int:
    return 32 // min(columns // 8, 8)


@gluon.constexpr_function
def _copy_layout(columns: int, warps: int) -> gl.BlockedLayout:
    """A thread moves 16 bytes, and eight threads a whole line."""
    return gl.BlockedLayout([1, 8], [_rows_of_a_warp(columns), 32 // _rows_of_a_warp(columns)], [warps, 1], [1, 0])


@gluon.jit
def allocate(DTYPE: gl.constexpr, SHAPE: gl.constexpr) -> Smem:
    return gl.allocate_shared_memory(DTYPE, SHAPE, _swizzled(SHAPE[-1]))


@gluon.jit
def allocate_tiles(tensor: Rows, STAGES: gl.constexpr, ROWS: gl.constexpr, DIM: gl.constexpr) -> gl.tuple:
    found = ()
    for run in gl.static_range(run_count(DIM)):
        found += (allocate(tensor.base.dtype.element_ty, [STAGES, ROWS, run_width(DIM, run)]),)  # type: ignore[assignment]
    return found


@gluon.jit
def stage(buffers: gl.tuple, n: gl.tensor) -> gl.tuple:
    """The tile that step `n` uses."""
    STAGES: gl.constexpr = buffers[0].shape[0]
    return [runs.index(0 if STAGES == 1 else n % STAGES) for runs in buffers]


@gluon.jit
def _copy_indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    LAYOUT: gl.constexpr = _copy_layout(COLUMNS, gl.num_warps())
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _rows_on(first: gl.tensor, rows: gl.tensor, stride: gl.tensor) -> gl.tensor:
    """`first + rows * stride`, in one instruction. Otherwise the compiler keeps every product in two registers."""
    operands = [rows, (2 * stride).to(gl.uint32), first.to(gl.int64)]
    at = gl.inline_asm_elementwise("mad.wide.u32 $0, $1, $2, $3;", "=l,r,r,l", operands, gl.int64, True, 1)
    return at.to(first.dtype)


@gluon.jit
def _pointers(tensor: Rows, first_row: gl.tensor, rows: gl.tensor, columns: gl.tensor) -> gl.tensor:
    """The low bits of a row come from the thread, and the rest are constants. So do those of a column."""
    OWN: gl.constexpr = _rows_of_a_warp(columns.shape[1]) * gl.num_warps() - 1
    own = first_row + ((rows & OWN).to(gl.int64) * tensor.row + (columns & 63))
    at = _rows_on(own, rows & (-1 - OWN), tensor.row) + (columns & -64)
    return gl.max_contiguous(gl.multiple_of(at, [16, 16]), [1, 8])


@gluon.jit
def _copy(tile: gl.tuple, RUN: gl.constexpr, tensor: Rows, at: gl.tensor, valid: gl.tensor, columns: gl.tensor) -> None:
    """Rows that are not `valid` become zeros, as do the columns past the tensor's last."""
    if tensor.dim < RUN * tile[0].shape[1] + tile[RUN].shape[1]:
        valid &= columns < tensor.dim - RUN * tile[0].shape[1]
    start_copy(tile[RUN], at, valid)


@gluon.jit
def fetch_queries(
    tile: gl.tuple, tensor: Rows, queries: Span, head: gl.tensor, first: gl.tensor, wanted: gl.tensor
) -> None:
    """Start copying the rows from `first` on, or zeros if they are not `wanted`. A branch would cost more."""
    first_row, end = address_in(tensor, queries, first, head), gl.where(wanted, queries.length - first, 0)
    for run in gl.static_range(len(tile)):
        rows, columns = _copy_indices(tile[run].shape[0], tile[run].shape[1])
        _copy(
            tile, run, tensor, _pointers(tensor, first_row + run * tile[0].shape[1], rows, columns), rows < end, columns
        )


@gluon.jit
def fetch_keys(
    tile: gl.tuple,
    kv: KVLayout,
    tensor: Rows,
    sequence: Sequence,
    head: gl.tensor,
    first: gl.tensor,
    wanted: gl.tensor,
    PARTIAL: gl.constexpr,
) -> None:
    """Likewise, of the K or the V of `kv`."""
    for run in gl.static_range(len(tile)):
        rows, columns = _copy_indices(tile[run].shape[0], tile[run].shape[1])
        valid = wanted & (key_exists(sequence, first + rows) if PARTIAL else rows >= 0)
        if kv.block_table is None:
            at = _pointers(tensor, address_in(tensor, sequence.k, first, head) + run * tile[0].shape[1], rows, columns)
        else:
            entry, row, valid = locate(kv, sequence.k, first + rows, valid)
            at = address(tensor, entry, row, head) + (run * tile[0].shape[1] + columns)
        _copy(tile, run, tensor, at, valid, columns)


@gluon.jit
def end_copies() -> None:
    """Make one group of the copies that were started since the last. It may be empty."""
    async_copy.commit_group()


@gluon.jit
def wait_for_copies(LATER: gl.constexpr) -> None:
    """Of all warps, but for the `LATER` last groups. All warps are then also done with what they read before."""
    async_copy.wait_group(LATER)
    sync_warps()


@gluon.jit
def store_runs(tensor: Rows, span: Span, head: gl.tensor, first: gl.tensor, runs: gl.tuple) -> None:
    """Round accumulators, and store them in whole lines."""
    for run in gl.static_range(len(runs)):
        rows, columns = _copy_indices(runs[run].shape[0], runs[run].shape[1])
        columns += run * runs[0].shape[1]
        tile = gl.convert_layout(
            round_to(runs[run], tensor.base.dtype.element_ty), _copy_layout(runs[run].shape[1], gl.num_warps())
        )
        at = address_in(tensor, span, first + rows, head) + columns
        gl.store(at, tile, (first + rows < span.length) & (columns < tensor.dim))
