"""TMA descriptors for tiles of one head of one sequence.

TMA reads zeros past a tensor's edge, but what lies past a *sequence's* end is a neighbour or unused cache, and may be
NaN. So a bounded descriptor has a `row` axis of 2^30 rows, and puts each sequence's end at that axis's end: the
hardware's own check then ends the sequence, for loads and stores alike. An `end` axis moves to where the sequence
really ends, and a third axis takes the 2^30 rows off again, by adding 2^64 less that much. (Moving the base back
would be simpler, but TMA touches the base address when it fills.)
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from flashtune.core.call import Call, View
from flashtune.core.plan import TensorMap
from flashtune.core.sizes import gcd

from ...common.gluon_base import Smem, rows_refusal
from ...common.tensors import Rows, Span
from .tiles import box_width, tile_width

FAR = gl.constexpr(2**30)


class TmaTensor(NamedTuple):
    """The steps are along the `end` axis. They are None if the tensor's own edge is every sequence's end."""

    descriptor: tma.tensor_descriptor  # axes (wrap, end, head, row, column); unbounded, (1, batch, head, row, column)
    entry_step: gl.tensor | None
    row_step: gl.tensor | None
    rows: Rows | None = None  # for pages that TMA cannot move: see gather.py


def steps_of(view: View) -> tuple[int, int, int, int]:
    """Returns the strides of batch, row, head and the `end` axis. An axis of size 1 gets a stride that TMA accepts."""
    batch, row, head = view.without_idle_strides().strides[:3]
    unit = gcd(batch, row) or 16
    return batch or unit, row or unit, head or unit, unit


def _ends(view: View) -> int:
    """The size of the `end` axis."""
    batch_step, row_step, _, unit = steps_of(view)
    return ((view.shape[0] - 1) * batch_step + view.shape[1] * row_step) // unit + 1


def tma_argument(view: View, rows: int, columns: int, bounded: bool, packed_heads: int = 1) -> TmaTensor:
    """The `rows` of a tile come from `packed_heads` heads in equal shares."""
    (batch, length, heads, dim), (batch_step, row_step, head_step, unit) = view.shape, steps_of(view)
    swizzle = min(columns * view.item_bytes, 128)
    block = 1, 1, packed_heads, rows // packed_heads, columns
    layout = gl.NVMMASharedLayout(swizzle, 8 * view.item_bytes, rank=5)
    if not bounded:
        view = view._replace(shape=(1, batch, heads, length, dim), strides=(unit, batch_step, head_step, row_step, 1))
        return TmaTensor(TensorMap(view, block, layout), None, None)
    shape, wrap = (FAR.value + 1, _ends(view), heads, FAR.value, dim), 2**64 // FAR.value // view.item_bytes - row_step
    view = view._replace(shape=shape, strides=(wrap, unit, head_step, row_step, 1))
    return TmaTensor(TensorMap(view, block, layout), batch_step // unit if batch > 1 else 0, row_step // unit)


def key_tma_argument(call: Call, view: View, rows: int, columns: int) -> TmaTensor:
    """Returns the descriptor of K, V or one of their gradients, which end at each sequence's `key_end`."""
    problem, (batch, keys, *rest) = call.problem, view.shape
    if not problem.varlen and not problem.page_size:
        keys = problem.keys  # a cache may have room for more
    if call.top_left and problem.window_size[1] >= 0:
        keys = min(keys, problem.queries + problem.window_size[1])
    uneven = problem.varlen or bool(call.views.keys() & {"mask", "cache_seqlens", "cache_batch_idx", "block_table"})
    return tma_argument(view._replace(shape=(batch, keys, *rest)), rows, columns, uneven)


def _has_tma_strides(view: View) -> bool:
    steps_fit = all(size == 1 or 0 < step < 2**32 for size, step in zip(view.shape, view.strides, strict=True))
    return steps_fit and _ends(view) < FAR.value


def tma_refusal(call: Call, *names: str) -> str | None:
    return rows_refusal(call, names, "TMA", _has_tma_strides)


@gluon.jit
def coordinates(tensor: TmaTensor, span: Span, head: gl.tensor, row: gl.tensor, column: gl.tensor = 0) -> gl.tuple:
    """Returns the TMA coordinates of the tile that begins at `row` of `span`."""
    if tensor.row_step is None:
        found = [0, span.batch, head, row, column]
    else:
        end = span.batch * tensor.entry_step + (span.start + span.length) * tensor.row_step
        found = [FAR, end, head, FAR - span.length + row, column]
    return found


@gluon.jit
def coordinates_from(
    tensor: TmaTensor, entry: gl.tensor, start: gl.tensor, head: gl.tensor, row: gl.tensor, column: gl.tensor
) -> gl.tuple:
    """Returns coordinates whose bound is at the front instead: the rows of `entry` before `start` read as zeros."""
    return [0, entry * tensor.entry_step + start * tensor.row_step, head, row - start, column]


@gluon.jit
def tma_buffers(tensor: TmaTensor, COUNT: gl.constexpr, ROWS: gl.constexpr, DIM: gl.constexpr) -> Smem:
    """Allocates shared memory for `COUNT` tiles of [ROWS, DIM], as one buffer for each TMA box."""
    HEADS: gl.constexpr = tensor.descriptor.block_shape[2]
    SHAPE: gl.constexpr = [COUNT * tile_width(DIM) // box_width(DIM), 1, 1, HEADS, ROWS // HEADS, box_width(DIM)]
    return gl.allocate_shared_memory(tensor.descriptor.dtype, SHAPE, tensor.descriptor.layout)


@gluon.jit
def wait_until_stored() -> None:
    """Waits until this thread's TMA stores have reached memory. `tma.store_wait` waits only for their buffers."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; mov.u32 $0, 0;", "=r", [], gl.int32, is_pure=False, pack=1)
