"""The KV layout on the producer's side: loads a block of keys or values, contiguous or from pages."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from flashtune.core.call import Call, View
from flashtune.core.device import Device
from flashtune.core.plan import Constant

from ...common.attention import Attention
from ...common.kv_layout import KVLayout, kv_argument, locate
from ...common.tensors import Span
from .compat import reinterpret, tma_load
from .gather import gather_block, gathered_argument
from .pipeline import Pipeline
from .tiles import ATOM
from .tma import TmaTensor, coordinates, coordinates_from, key_tma_argument

LONGEST_BOX = 128  # the rows of the longest block


class TmaKV(NamedTuple):
    k: TmaTensor
    v: TmaTensor
    layout: KVLayout


def tma_moves_pages(size: int) -> bool:
    return size % LONGEST_BOX == 0 or size in (16, 32, 64)


def is_gathered(call: Call) -> bool:
    """Whether pages go row by row. TMA takes only blocks that start on a page, in boxes of 16 rows or more.

    Under a window the forward pass starts on a box. TMA can cut a box at one end only, so the window must be longer.
    """
    size, left = call.problem.page_size, call.problem.window[0]
    is_aligned = left < 0 or (call.problem.pass_ == "forward" and left >= min(size, LONGEST_BOX))
    starts_anywhere = not is_aligned or "cache_leftpad" in call.views
    return size > 0 and (starts_anywhere or not tma_moves_pages(size))


def aligned_to_pages(attention: Attention, call: Call, block: int) -> Attention:
    if call.problem.page_size and call.problem.window[0] >= 0 and not is_gathered(call):
        batch = attention.batch._replace(key_alignment=Constant(min(call.problem.page_size, block)))
        return attention._replace(batch=batch)
    return attention


def as_16_bits(view: View, dtype: str = "float16") -> View:
    """An FP8 cache is moved in pairs, since neither TMA's swizzle nor ldmatrix can transpose single bytes."""
    strides = (*(stride // 2 for stride in view.strides[:-1]), 1)
    return view._replace(dtype=dtype, shape=(*view.shape[:-1], view.shape[-1] // 2), strides=strides)


def block_tma_argument(call: Call, view: View, block: int, width: int) -> TmaTensor:
    """Returns the descriptor with which `load_kv_block` fills buffers of `width` columns."""
    if is_gathered(call):
        return key_tma_argument(call, view, block, ATOM.value)._replace(rows=gathered_argument(view))
    page = call.problem.page_size
    box = (min(page, block), ATOM.value) if page else (block, width * call.problem.kv_item_bytes // 2)
    return key_tma_argument(call, view, *box)


def tma_kv_argument(call: Call, device: Device, block: int, widths: tuple[int, int], pointers: bool = False) -> TmaKV:
    """`widths` are the columns of a buffer of K and of V. With `pointers`, the layout keeps their addresses."""
    layout = kv_argument(call, device)
    views = (as_16_bits(call.views[name]) if call.problem.fp8_cache else call.views[name] for name in "kv")
    k, v = (block_tma_argument(call, view, block, width) for view, width in zip(views, widths, strict=True))
    return TmaKV(k, v, layout if pointers else layout._replace(k=None, v=None))  # type: ignore[arg-type]


@gluon.jit
def load_kv_block(
    pipeline: Pipeline,
    tensor: TmaTensor,
    layout: KVLayout,
    span: Span,
    head: gl.tensor,
    first_key: gl.tensor,
    key_begin: gl.tensor | None = None,
    NARROW: gl.constexpr = False,
    FLAGS: gl.constexpr = False,
    column: gl.tensor = 0,
) -> None:
    """Loads a block, with zeros past the span's end, in pages that do not exist, and in a page before `key_begin`.

    `NARROW` pages are FP8, and fill only the first half of the slot's columns. With `FLAGS`, a page that does not
    exist sets the program's flag. The slot takes the columns from `column` on.
    """
    if layout.block_table is None:
        pipeline.load(tensor, span, head, first_key, 0, column)
    elif tensor.rows is not None:
        gather_block(pipeline, tensor, tensor.rows, layout, span, head, first_key, column, NARROW, FLAGS)
    else:
        ROWS: gl.constexpr = tensor.descriptor.block_shape[3]
        PAGES: gl.constexpr = pipeline.buffers.shape[4] // ROWS
        ATOMS: gl.constexpr = pipeline.buffers.shape[0] // pipeline.empty.count * pipeline.buffers.shape[5] // ATOM
        FILLED: gl.constexpr = (ATOMS + 1) // 2 if NARROW else ATOMS
        SHAPE: gl.constexpr = [pipeline.empty.count * ATOMS * PAGES, 1, 1, 1, ROWS, ATOM]
        row_groups = reinterpret(pipeline.buffers, tensor.descriptor.dtype, SHAPE, tensor.descriptor.layout)
        # Each lane looks up one page, before the wait, so the table's latency is paid once and early.
        # All 32 lanes take part, since a reduction over a whole warp is one instruction.
        lanes = gl.arange(0, 32 if PAGES > 1 else 1, gl.BlockedLayout([1], [32], [1], [0]))
        keys = first_key + lanes % PAGES * ROWS
        pages, _, is_stored = locate(layout, span, keys, keys < span.length)
        pages = gl.where(is_stored, pages, -1)
        pipeline.acquire()
        if FLAGS:
            pipeline.empty.set_flag_if((pages < 0) & (keys < span.length))
        mbarrier.expect(pipeline.full_barrier(), tensor.descriptor.block_type.nbytes * PAGES * FILLED)
        for row_group in range(PAGES):
            key = first_key + row_group * ROWS
            page, row = gl.max(gl.where(keys == key, pages, -1), 0), key % layout.page_size
            length = gl.where(page < 0, 0, gl.minimum(span.length - (key - row), layout.page_size))
            filled = Span(gl.maximum(page, 0), 0, length)
            for atom in gl.static_range(FILLED):
                at = coordinates(tensor, filled, head, row, column + atom * ATOM)
                if key_begin is not None:
                    cut = coordinates_from(tensor, page, row + key_begin - key, head, row, column + atom * ATOM)
                    at = [gl.where((key < key_begin) & (page >= 0), cut[axis], at[axis]) for axis in (0, 1, 2, 3, 4)]
                target = row_groups.index((pipeline.slot() * ATOMS + atom) * PAGES + row_group)
                tma_load(tensor.descriptor, at, pipeline.full_barrier(), target)


@gluon.jit
def absent_pages(layout: KVLayout, pipeline: Pipeline) -> gl.tensor:
    """Whether a load with `FLAGS` has met a page that does not exist, up to the block that was last waited for."""
    return gl.to_tensor(0) if layout.block_table is None else pipeline.empty.flag()
