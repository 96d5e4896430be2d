"""Strided tensors as kernel arguments, and tile loads and stores for the Triton kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call, View
from flashtune.core.plan import Constant, Pointer, Stride

from .numerics import round_to


class Rows(NamedTuple):
    """A (batch, positions, heads, dim) tensor: its address and its strides."""

    base: Any
    batch: Any
    row: Any
    head: Any
    column: Any


class PerHead(NamedTuple):
    """A (batch, heads) tensor. A broadcast axis has stride 0."""

    base: Any
    batch: Any
    head: Any


def rows_argument(view: View | None, wide_loads: bool = True) -> Rows | None:
    """With `wide_loads`, the compiler is told of aligned rows, which makes a second variant of the kernel."""
    if view is None:
        return None
    strides = [0 if size == 1 else stride for size, stride in zip(view.shape, view.strides, strict=True)]
    if wide_loads and view.rows_aligned:
        batch, row, head = (Stride(stride, 16 // view.item_bytes) for stride in strides[:3])
        return Rows(Pointer(view, aligned=True), batch, row, head, Constant(1))
    return Rows(Pointer(view), *map(Stride, strides))


def rows_arguments(call: Call, *names: str) -> list[Rows | None]:
    return [rows_argument(call.views.get(name)) for name in names]


def per_head_argument(view: View | None) -> PerHead | None:
    return None if view is None else PerHead(Pointer(view), *map(Stride, view.strides))


def pointer_argument(view: View | None) -> Pointer | None:
    return None if view is None else Pointer(view)


@triton.jit
def address(tensor: Rows, batch: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Where rows begin. Offsets are 64-bit."""
    offset = batch.to(tl.int64) * tensor.batch + head.to(tl.int64) * tensor.head
    return tensor.base + offset + row.to(tl.int64) * tensor.row


@triton.jit
def load_per_head(tensor: PerHead, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return tl.load(tensor.base + batch * tensor.batch + head * tensor.head).to(tl.float32)


@triton.constexpr_function
def padded(dim: int) -> int:
    """The width of a tile that holds `dim` columns."""
    return max(16, 1 << (dim - 1).bit_length())


@triton.jit
def load_tile(tensor: Rows, starts: tl.tensor, valid: tl.tensor | None, DIM: tl.constexpr) -> tl.tensor:
    """The rows that begin at `starts`, with zeros in the padding and in rows that are not `valid`."""
    columns = tl.arange(0, padded(DIM))[None, :]
    at = starts[:, None] + columns.to(tl.int64) * tensor.column
    if valid is None:
        tile = tl.load(at) if padded(DIM) == DIM else tl.load(at, columns < DIM, 0.0)
    else:
        tile = tl.load(at, valid[:, None] & (columns < DIM), 0.0)
    return tile


@triton.jit
def store_tile(tensor: Rows, starts: tl.tensor, tile: tl.tensor, valid: tl.tensor, DIM: tl.constexpr) -> None:
    columns = tl.arange(0, padded(DIM))[None, :]
    at = starts[:, None] + columns.to(tl.int64) * tensor.column
    tl.store(at, round_to(tile, tensor.base.dtype.element_ty), valid[:, None] & (columns < DIM))
