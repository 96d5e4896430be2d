"""Loads a block of a paged cache row by row with `cp.async`, where its pages are too small or too odd for TMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from flashtune.core.call import View
from flashtune.core.plan import Stride

from ...common.gluon_base import start_copy, sync_warps
from ...common.kv_layout import KVLayout, locate
from ...common.tensors import Rows, Span, rows_argument
from .compat import reinterpret
from .pipeline import Pipeline
from .tiles import ATOM
from .tma import TmaTensor, steps_of

ROWS = gl.constexpr(32)  # rows that are gathered together: each lane looks up the page of one
_BY_LANE = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
_BY_LINE = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [1, 1], [1, 0]))


def gathered_argument(view: View) -> Rows:
    """Describes a paged cache. Its `row` is the stride of TMA's `end` axis, so every row of it has a 32-bit index."""
    return rows_argument(view)._replace(row=Stride(steps_of(view)[3], 8))


@gluon.jit
def _places(tensor: TmaTensor, layout: KVLayout, span: Span, first_key: gl.tensor) -> gl.tensor:
    """Returns that index for `ROWS` keys, or -1 past the sequence's end and in a page that does not exist."""
    keys = first_key + gl.arange(0, ROWS, _BY_LANE)
    page, row, is_stored = locate(layout, span, keys, keys < span.length)
    return gl.where(is_stored, page * tensor.entry_step + row * tensor.row_step, -1)


@gluon.jit
def gather_block(
    pipeline: Pipeline,
    tensor: TmaTensor,
    source: Rows,
    layout: KVLayout,
    span: Span,
    head: gl.tensor,
    first_key: gl.tensor,
    column: gl.tensor,
    NARROW: gl.constexpr,
    FLAGS: gl.constexpr,
) -> None:
    """One warp loads the block. Rows past the sequence's end and columns past the head dim are zeros, as with TMA."""
    ROW_GROUPS: gl.constexpr = pipeline.buffers.shape[4] // ROWS
    ATOMS: gl.constexpr = pipeline.buffers.shape[0] // pipeline.empty.count * pipeline.buffers.shape[5] // ATOM
    SHAPE: gl.constexpr = [pipeline.empty.count * ATOMS * ROW_GROUPS, ROWS, ATOM]
    row_groups = reinterpret(pipeline.buffers, tensor.descriptor.dtype, SHAPE, gl.NVMMASharedLayout(128, 16))
    places = ()
    for row_group in gl.static_range(ROW_GROUPS):  # before the wait, so the table's latency is paid once and early
        places += (_places(tensor, layout, span, first_key + row_group * ROWS),)  # type: ignore[assignment]
    columns = gl.arange(0, ATOM, gl.SliceLayout(0, _BY_LINE))[None, :] + column
    first_row = source.base + head.to(gl.int64) * source.head + columns
    pipeline.acquire()
    for row_group in gl.static_range(ROW_GROUPS):
        rows = gl.convert_layout(places[row_group], gl.SliceLayout(1, _BY_LINE))[:, None]
        at = first_row + rows.to(gl.uint32).to(gl.int64) * source.row.to(gl.uint32).to(gl.int64)
        for atom in gl.static_range((ATOMS + 1) // 2 if NARROW else ATOMS):
            wanted = (rows >= 0) & (columns < source.dim - atom * ATOM)
            target = row_groups.index((pipeline.slot() * ATOMS + atom) * ROW_GROUPS + row_group)
            start_copy(target, gl.max_contiguous(gl.multiple_of(at + atom * ATOM, [16, 16]), [1, 8]), wanted)
    if FLAGS:
        keys = first_key + gl.arange(0, ROWS, _BY_LANE)
        is_absent = keys != keys
        for row_group in gl.static_range(ROW_GROUPS):
            is_absent |= (places[row_group] < 0) & (keys < span.length - row_group * ROWS)
        pipeline.empty.set_flag_if(is_absent)
    async_copy.mbarrier_arrive(pipeline.full_barrier())  # each lane holds the phase open until its copies have landed
    sync_warps()
    mbarrier.arrive(pipeline.full_barrier())
