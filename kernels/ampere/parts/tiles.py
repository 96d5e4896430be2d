"""Tiles in shared memory, and their way from and to global memory.

Gluon's shapes are powers of two, so a tile is a tuple of one or two *column chunks*: a head dim of 96 is 64 and 32.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from flashtune.core.call import Call

from ...common.gluon_base import Smem, reinterpret, rows_refusal, start_copy, sync_warps
from ...common.kv_layout import KVLayout, locate
from ...common.numerics import round_to
from ...common.sequences import Sequence, key_exists
from ...common.tensors import Rows, Span, address, address_in

COVERED_DIMS = (32, 64, 80, 96, 128, 160, 192, 256)


def covered_dim(dim: int) -> int:
    """Rounds a head dim up to the columns that the MMAs cover."""
    return next(covered for covered in COVERED_DIMS if covered >= dim)


def copy_refusal(call: Call, *names: str) -> str | None:
    """A row's stride in bytes must fit 32 bits: see `_rows_on`."""
    return rows_refusal(call, names, "cp.async", lambda view: view.shape[1] == 1 or view.strides[1] < 2**31)


@triton.constexpr_function
def chunk_count(dim: int) -> int:
    return dim.bit_count()


@triton.constexpr_function
def chunk_width(dim: int, chunk: int) -> int:
    widest = 1 << (dim.bit_length() - 1)
    return dim - widest if chunk else widest


@gluon.constexpr_function
def _swizzled(columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(2 * columns, 128), 16)


@gluon.constexpr_function
def _rows_per_warp(columns: int) -> int:
    return 32 // min(columns // 8, 8)


@gluon.constexpr_function
def _copy_layout(columns: int, warps: int) -> gl.BlockedLayout:
    """Each thread moves 16 bytes, so eight threads move a whole 128-byte line."""
    return gl.BlockedLayout([1, 8], [_rows_per_warp(columns), 32 // _rows_per_warp(columns)], [warps, 1], [1, 0])


@gluon.jit
def allocate(DTYPE: gl.constexpr, SHAPE: gl.constexpr) -> Smem:
    return gl.allocate_shared_memory(DTYPE, SHAPE, _swizzled(SHAPE[-1]))


@gluon.jit
def reuse(buffer: Smem, SHAPE: gl.constexpr) -> Smem:
    """Returns the memory of `buffer` as a tile of another shape, which has as many elements."""
    return reinterpret(buffer, buffer.dtype, SHAPE, _swizzled(SHAPE[-1]))


@gluon.jit
def allocate_tiles(tensor: Rows, STAGES: gl.constexpr, ROWS: gl.constexpr, DIM: gl.constexpr) -> gl.tuple:
    found = ()
    for n in gl.static_range(chunk_count(DIM)):
        found += (allocate(tensor.base.dtype.element_ty, [STAGES, ROWS, chunk_width(DIM, n)]),)  # type: ignore[assignment]
    return found


@gluon.jit
def stage(buffers: gl.tuple, n: gl.tensor) -> gl.tuple:
    """Returns the pipeline stage of `buffers` that step `n` uses."""
    STAGES: gl.constexpr = buffers[0].shape[0]
    return [chunk.index(0 if STAGES == 1 else n % STAGES) for chunk in buffers]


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
    """Returns a tile's addresses. Only the low bits of each index depend on the thread; the rest are constants."""
    OWN: gl.constexpr = _rows_per_warp(columns.shape[1]) * gl.num_warps() - 1
    own = first_row + ((rows & OWN).to(gl.int64) * tensor.row + (columns & 63))
    at = _rows_on(own, rows & (-1 - OWN), tensor.row) + (columns & -64)
    return gl.max_contiguous(gl.multiple_of(at, [16, 16]), [1, 8])


@gluon.jit
def _copy(
    tile: gl.tuple, CHUNK: gl.constexpr, tensor: Rows, at: gl.tensor, valid: gl.tensor, columns: gl.tensor
) -> None:
    """Starts copying a chunk. Rows that are not `valid` become zeros, as do the columns past the tensor's last."""
    if tensor.dim < CHUNK * tile[0].shape[1] + tile[CHUNK].shape[1]:
        valid &= columns < tensor.dim - CHUNK * tile[0].shape[1]
    start_copy(tile[CHUNK], at, valid)


@gluon.jit
def fetch_queries(
    tile: gl.tuple, tensor: Rows, queries: Span, head: gl.tensor, first: gl.tensor, wanted: gl.tensor
) -> None:
    """Start copying the rows from `first` on, or zeros if they are not `wanted`. A branch would cost more."""
    first_row, end = address_in(tensor, queries, first, head), gl.where(wanted, queries.length - first, 0)
    for n in gl.static_range(len(tile)):
        rows, columns = _copy_indices(tile[n].shape[0], tile[n].shape[1])
        at = _pointers(tensor, first_row + n * tile[0].shape[1], rows, columns)
        _copy(tile, n, tensor, at, rows < end, columns)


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
    """Does what `fetch_queries` does for `tensor`, which is the K or the V of `kv`, and may be paged."""
    for n in gl.static_range(len(tile)):
        rows, columns = _copy_indices(tile[n].shape[0], tile[n].shape[1])
        valid = wanted & (key_exists(sequence, first + rows) if PARTIAL else rows >= 0)
        if kv.block_table is None:
            at = _pointers(tensor, address_in(tensor, sequence.k, first, head) + n * tile[0].shape[1], rows, columns)
        else:
            entry, row, valid = locate(kv, sequence.k, first + rows, valid)
            at = address(tensor, entry, row, head) + (n * tile[0].shape[1] + columns)
        _copy(tile, n, tensor, at, valid, columns)


@gluon.jit
def commit_copies() -> None:
    """Commits the copies that were started since the last commit as one group, which may be empty."""
    async_copy.commit_group()


@gluon.jit
def wait_for_copies(LATER: gl.constexpr) -> None:
    """Waits for all but the last `LATER` groups of copies. Its barrier also ends all warps' earlier reads."""
    async_copy.wait_group(LATER)
    sync_warps()


@gluon.jit
def store_chunks(tensor: Rows, span: Span, head: gl.tensor, first: gl.tensor, chunks: gl.tuple) -> None:
    """Rounds accumulators, and changes their layout so that a warp stores whole 128-byte lines."""
    for n in gl.static_range(len(chunks)):
        rows, columns = _copy_indices(chunks[n].shape[0], chunks[n].shape[1])
        columns += n * chunks[0].shape[1]
        rounded = round_to(chunks[n], tensor.base.dtype.element_ty)
        tile = gl.convert_layout(rounded, _copy_layout(rounded.shape[1], gl.num_warps()))
        at = address_in(tensor, span, first + rows, head) + columns
        gl.store(at, tile, (first + rows < span.length) & (columns < tensor.dim))
