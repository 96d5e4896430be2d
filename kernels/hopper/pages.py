"""Loads a tile of keys or values by TMA, from a contiguous tensor or from pages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from flashtune.core.call import Call

from ..common.sequences import clamp
from ..common.tensors import PerHead
from .boxes import PANEL, Boxes, Span, corner
from .channel import Channel, full_barrier, send, slot_of, wait_until_free
from .primitives import reinterpret, tma_load


def page_obstacle(call: Call) -> str | None:
    size = call.problem.page_size
    if size % 128 and size not in (16, 32, 64):
        return "it needs pages of 16, 32, 64 or a multiple of 128 tokens"
    if size and (call.problem.window[0] >= 0 or "cache_leftpad" in call.views):
        return "its key tiles must start on a page, which a window or a left pad prevents"
    return None


def key_box(page_size: int, rows: int, columns: int) -> tuple[int, int]:
    """The box that one TMA load takes of a tile."""
    return (min(page_size, rows), PANEL.value) if page_size else (rows, columns)


@gluon.jit
def send_keys(
    channel: Channel,
    n: gl.tensor,
    boxes: Boxes,
    block_table: PerHead | None,
    span: Span,
    first_key: gl.tensor,
    PAGE_SIZE: gl.constexpr,
) -> None:
    if block_table is None:
        send(channel, n, boxes, span, first_key)
    else:
        ROWS: gl.constexpr = boxes.descriptor.block_shape[3]
        PAGES: gl.constexpr = channel.buffers.shape[4] // ROWS
        PANELS: gl.constexpr = channel.buffers.shape[5] // PANEL
        SHAPE: gl.constexpr = [channel.buffers.shape[0] * PANELS * PAGES, 1, 1, 1, ROWS, PANEL]
        pieces = reinterpret(channel.buffers, boxes.descriptor.dtype, SHAPE, boxes.descriptor.layout)
        # Each lane looks up one page, before the wait, so the table's latency is paid once and early.
        keys = first_key + gl.arange(0, PAGES, gl.BlockedLayout([1], [32], [1], [0])) * ROWS
        entries = block_table.base + span.batch * block_table.batch + keys // PAGE_SIZE * block_table.head
        pages = clamp(gl.load(entries, keys < span.length, 0), 0, boxes.entries - 1)
        wait_until_free(channel, n)
        mbarrier.expect(full_barrier(channel, n), boxes.descriptor.block_type.nbytes * PAGES * PANELS)
        for piece in range(PAGES):
            key = first_key + piece * ROWS
            page, row = gl.sum(gl.where(keys == key, pages, 0), 0), key % PAGE_SIZE
            filled = Span(page, 0, clamp(span.length - (key - row), 0, PAGE_SIZE), span.head)
            for panel in gl.static_range(PANELS):
                target = pieces.index((slot_of(channel, n) * PANELS + panel) * PAGES + piece)
                tma_load(boxes.descriptor, corner(boxes, filled, row, panel * PANEL), full_barrier(channel, n), target)
