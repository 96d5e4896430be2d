"""TMA descriptors for tiles of one head of one sequence.

TMA reads zeros past a tensor's edge, but what lies past a *sequence's* end is a neighbour or unused cache, and may be
NaN. So a bounded descriptor has two axes with the row stride: `end`, and `row` of size `limit`, over a base that is
moved back by `limit` rows. Row r of a sequence [start, start + length) is then (end = start + length,
row = limit - length + r), and the hardware's own check on `row` ends the sequence, for loads and stores alike.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flashtune.core.call import Call, View
from flashtune.core.plan import TensorMap, padded_dim

PANEL = gl.constexpr(64)  # columns of a 16-bit tile that share a 128-byte swizzle


class Boxes(NamedTuple):
    descriptor: Any  # of (batch, end, head, row, column)
    limit: Any  # None if the tensor's own edge is every sequence's end


def tile_width(dim: int) -> int:
    return padded_dim(dim, least=PANEL.value)


def boxes_argument(view: View, rows: int, columns: int, bounded: bool) -> Boxes:
    batch, limit, heads, dim = view.shape
    # The stride of an axis of size 1 is arbitrary, and TMA would refuse some.
    batch_step, row_step, head_step = (s if n > 1 else 16 for n, s in zip(view.shape[:3], view.strides, strict=False))
    view = view._replace(
        shape=(batch, limit + 1 if bounded else 1, heads, limit, dim),
        strides=(batch_step, row_step, head_step, row_step, 1),
        offset=view.offset - bounded * limit * row_step * view.item_bytes,
    )
    layout = gl.NVMMASharedLayout(128, 8 * view.item_bytes, rank=5)
    return Boxes(TensorMap(view, (1, 1, 1, rows, columns), layout), limit if bounded else None)


def key_boxes_argument(call: Call, view: View, rows: int, columns: int) -> Boxes:
    """Boxes of K, V or their gradients, which end at each sequence's `key_end`."""
    problem = call.problem
    batch, keys, *rest = view.shape
    if not problem.varlen and not problem.page_size:
        keys = problem.keys  # a cache may have room for more
    if call.top_left and problem.reach[1] >= 0:
        keys = min(keys, problem.queries + problem.reach[1])
    view = view._replace(shape=(batch, keys, *rest))
    bounded = problem.varlen or any(
        n in call.views for n in ("mask", "cache_seqlens", "cache_batch_idx", "block_table")
    )
    return boxes_argument(view, rows, columns, bounded)


def tma_obstacle(call: Call, *names: str) -> str | None:
    """Why TMA cannot move these tensors, if so."""
    for name in names:
        view = call.views[name]
        if 0 in view.shape or not call.problem.keys:
            return "there is nothing to read"
        if not view.rows_aligned or view.shape[-1] * view.item_bytes % 16:
            return f"TMA needs the rows of {name} to be contiguous, and to start and end on 16-byte boundaries"
        if any(size > 1 and not 0 < stride < 2**38 for size, stride in zip(view.shape, view.strides, strict=True)):
            return f"TMA cannot follow the strides of {name}, {view.strides}"
    return None


class Span(NamedTuple):
    """The rows of one head of one sequence."""

    batch: Any
    start: Any
    length: Any
    head: Any


@gluon.jit
def corner(boxes: Boxes, span: Span, row: gl.tensor, column: gl.tensor = 0) -> list[gl.tensor]:
    """The coordinates of the box that begins at `row` of `span`."""
    if boxes.limit is None:
        coordinates = [span.batch, 0, span.head, row, column]
    else:
        coordinates = [span.batch, span.start + span.length, span.head, boxes.limit - span.length + row, column]
    return coordinates


@gluon.jit
def matrix(buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """A box in shared memory as [rows, columns]."""
    return buffer.reshape([buffer.shape[3], buffer.shape[4]])
