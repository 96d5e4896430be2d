"""A ring of shared-memory buffers between the warp that loads and the warp groups that compute.

Both sides count the items that have passed, as an unsigned `n`, which gives the slot and the barriers' phase.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .boxes import Boxes, Span, corner
from .primitives import tma_load
from .signals import open_signals, signal, wait_for_signal


class Channel(NamedTuple):
    buffers: Any
    full: Any
    empty: Any  # the number of the first slot's signal


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    allocated = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(allocated.index(i), count=ARRIVALS)
    return allocated


@gluon.jit
def box_buffers(
    boxes: Boxes, COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(boxes.descriptor.dtype, [COUNT, 1, 1, 1, ROWS, WIDTH], boxes.descriptor.layout)


@gluon.jit
def open_channel(buffers: gl.shared_memory_descriptor, READERS: gl.constexpr, FIRST_SIGNAL: gl.constexpr) -> Channel:
    """It takes one signal for each slot. `READERS` counts warps."""
    open_signals(FIRST_SIGNAL, buffers.shape[0], READERS)
    return Channel(buffers, barriers(buffers.shape[0], 1), gl.to_tensor(FIRST_SIGNAL))


@gluon.jit
def start_count() -> gl.tensor:
    return gl.to_tensor(0).to(gl.uint32)


@gluon.jit
def slot_of(channel: Channel, n: gl.tensor) -> gl.tensor:
    return (n % channel.full.shape[0]).to(gl.int32)


@gluon.jit
def phase_of(channel: Channel, n: gl.tensor) -> gl.tensor:
    return (n // channel.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def buffer_of(channel: Channel, n: gl.tensor) -> gl.shared_memory_descriptor:
    return channel.buffers.index(slot_of(channel, n))


@gluon.jit
def full_barrier(channel: Channel, n: gl.tensor) -> gl.shared_memory_descriptor:
    return channel.full.index(slot_of(channel, n))


@gluon.jit
def wait_until_free(channel: Channel, n: gl.tensor) -> None:
    wait_for_signal(channel.empty + slot_of(channel, n), phase_of(channel, n) ^ 1)


@gluon.jit
def send(
    channel: Channel, n: gl.tensor, boxes: Boxes, span: Span, row: gl.tensor, MORE_BYTES: gl.constexpr = 0
) -> None:
    """Load one box as item `n`. The caller adds `MORE_BYTES` to the same barrier."""
    wait_until_free(channel, n)
    mbarrier.expect(full_barrier(channel, n), boxes.descriptor.block_type.nbytes + MORE_BYTES)
    tma_load(boxes.descriptor, corner(boxes, span, row), full_barrier(channel, n), buffer_of(channel, n))


@gluon.jit
def receive(channel: Channel, n: gl.tensor) -> gl.shared_memory_descriptor:
    mbarrier.wait(full_barrier(channel, n), phase_of(channel, n))
    return buffer_of(channel, n)


@gluon.jit
def release(channel: Channel, n: gl.tensor) -> None:
    signal(channel.empty + slot_of(channel, n))
