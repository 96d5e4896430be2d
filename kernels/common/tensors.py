"""Strided tensors as kernel arguments, and tile loads and stores for the Triton kernels."""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call, View
from flashtune.core.plan import Constant, Pointer, Stride

from .numerics import round_to


class Rows(NamedTuple):
    """A (batch, positions, heads, dim) tensor: its address, its strides and its dim."""

    base: tl.tensor
    batch: tl.tensor
    row: tl.tensor
    head: tl.tensor
    column: tl.tensor
    dim: tl.constexpr


class Table(NamedTuple):
    """A tensor with two axes, such as (batch, heads). A broadcast axis has stride 0."""

    base: tl.tensor
    row: tl.tensor
    column: tl.tensor


class Vector(NamedTuple):
    base: tl.tensor
    stride: tl.tensor


class Span(NamedTuple):
    """Where one sequence lies in a `Rows`."""

    batch: tl.tensor
    start: tl.tensor
    length: tl.tensor


def rows_argument(view: View, wide_loads: bool = True) -> Rows:
    """With `wide_loads`, the compiler is told if the rows are aligned, so it vectorises. That costs a second binary."""
    strides = [0 if size == 1 else stride for size, stride in zip(view.shape, view.strides, strict=True)]
    aligned = wide_loads and view.rows_aligned
    batch, row, head = (Stride(stride, 16 // view.item_bytes if aligned else 1) for stride in strides[:3])
    column = Constant(1) if aligned else Stride(strides[3])
    return Rows(Pointer(view, aligned), batch, row, head, column, Constant(view.shape[3]))


def rows_arguments(call: Call, *names: str) -> list[Rows]:
    return [rows_argument(call.views[name]) for name in names]


def mask_argument(view: View | None) -> Rows | None:
    """Passes a tensor whose last axis is the keys. Its `dim` is 0, since their number must not be compiled in."""
    return view and rows_argument(view, wide_loads=False)._replace(dim=Constant(0))


def table_argument(view: View | None) -> Table | None:
    return view and Table(Pointer(view), *map(Stride, view.strides))


def vector_argument(view: View | None) -> Vector | None:
    return view and Vector(Pointer(view), Stride(view.strides[0]))


def pointer_argument(view: View | None) -> Pointer | None:
    return view and Pointer(view)


@triton.constexpr_function
def padded(dim: int) -> int:
    """The width of a tile that holds `dim` columns."""
    return max(16, 1 << (dim - 1).bit_length())


@triton.jit
def look_up(table: Table, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    return tl.load(table.base + row * table.row + column * table.column).to(tl.float32)


@triton.jit
def address(tensor: Rows, batch: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Returns the address of each row's first element. Offsets are 64-bit. A mask may have no `row` stride."""
    offset = batch.to(tl.int64) * tensor.batch + head.to(tl.int64) * tensor.head
    return tensor.base + offset if tensor.row is None else tensor.base + offset + row.to(tl.int64) * tensor.row


@triton.jit
def address_in(tensor: Rows, span: Span, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    return address(tensor, span.batch, span.start + row, head)


@triton.jit
def elements(
    tensor: Rows, starts: tl.tensor, valid: tl.tensor, first: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of `COUNT` columns of the rows that begin at `starts`, and which of them exist."""
    columns = first + tl.arange(0, COUNT)[None, :]
    return starts[:, None] + columns.to(tl.int64) * tensor.column, valid[:, None] & (columns < tensor.dim)


@triton.jit
def load_columns(tensor: Rows, starts: tl.tensor, valid: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    at, exists = elements(tensor, starts, valid, first, COUNT)
    return tl.load(at, exists, 0.0)


@triton.jit
def store_columns(tensor: Rows, starts: tl.tensor, valid: tl.tensor, first: tl.tensor, tile: tl.tensor) -> None:
    at, exists = elements(tensor, starts, valid, first, tile.shape[1])
    tl.store(at, round_to(tile, tensor.base.dtype.element_ty), exists)


@triton.jit
def load_tile(tensor: Rows, starts: tl.tensor, valid: tl.tensor | None) -> tl.tensor:
    """The rows that begin at `starts`, with zeros in the padding and in rows that are not `valid`."""
    if valid is None:
        columns = tl.arange(0, padded(tensor.dim))[None, :]
        at = starts[:, None] + columns.to(tl.int64) * tensor.column
        tile = tl.load(at) if padded(tensor.dim) == tensor.dim else tl.load(at, columns < tensor.dim, 0.0)
    else:
        tile = load_columns(tensor, starts, valid, 0, padded(tensor.dim))
    return tile


@triton.jit
def store_tile(tensor: Rows, starts: tl.tensor, tile: tl.tensor, valid: tl.tensor) -> None:
    store_columns(tensor, starts, valid, 0, tile)


@triton.jit
def load_rows(tensor: Rows, span: Span, rows: tl.tensor, head: tl.tensor) -> tl.tensor:
    return load_tile(tensor, address_in(tensor, span, rows, head), rows < span.length)


@triton.jit
def store_rows(tensor: Rows, span: Span, rows: tl.tensor, head: tl.tensor, tile: tl.tensor) -> None:
    store_tile(tensor, address_in(tensor, span, rows, head), tile, rows < span.length)


@triton.jit
def zero_tile(tensor: Rows, ROWS: tl.constexpr) -> tl.tensor:
    """An fp32 accumulator for rows of `tensor`."""
    return tl.zeros([ROWS, padded(tensor.dim)], tl.float32)
