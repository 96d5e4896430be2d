"""Moves the blocks of a dense mask into shared memory by TMA, a subtile for each consumer warp group.

They have no pipeline of their own: a block arrives and leaves with its keys in the forward pass, and with its queries
in the backward pass. A mask that TMA cannot move is read from global memory by the consumers instead.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from flashtune.core.call import Call
from flashtune.core.plan import TensorMap

from ...common.gluon_base import Smem
from .compat import tma_load
from .pipeline import Pipeline
from .tiles import matrix
from .wgmma import MMA_ROWS

SUBTILES = gl.constexpr(2)


class TmaMask(NamedTuple):
    descriptor: tma.tensor_descriptor  # of (1, batch, head, query, key)
    by_batch: gl.tensor  # 0 if it is broadcast, and else 1
    by_head: gl.tensor


def staged_bytes(call: Call) -> int:
    """Returns the size of an element of the call's dense mask, or 0 if the mask does not go through shared memory."""
    if call.problem.mask != "dense" or call.problem.page_size:
        return 0
    view = call.views["mask"]
    is_movable = view.rows_aligned and view.strides[1] > 0 and max(view.strides) < 2**39
    return view.item_bytes if is_movable and view.item_bytes <= 2 else 0


def tma_mask_argument(call: Call, queries: int, keys: int) -> TmaMask:
    """Returns the descriptor of the call's mask, for subtiles of `queries` by `keys`."""
    view = call.views["mask"]
    (batch, rows, heads, columns), (batch_step, row_step, head_step, _) = view.shape, view.strides
    shape = 1, batch if batch_step else 1, heads if head_step else 1, rows, columns
    strides = row_step, batch_step or row_step, head_step or row_step, row_step, 1
    layout = gl.NVMMASharedLayout(min(128, keys * view.item_bytes), 8 * view.item_bytes, rank=5)
    tensor_map = TensorMap(view._replace(shape=shape, strides=strides), (1, 1, 1, queries, keys), layout)
    return TmaMask(tensor_map, int(batch_step > 0), int(head_step > 0))


@gluon.jit
def mask_buffers(mask: TmaMask | None, STAGES: gl.constexpr, otherwise: Smem) -> Smem:
    if mask is None:
        buffers = otherwise
    else:
        SHAPE: gl.constexpr = mask.descriptor.block_shape
        BUFFERS: gl.constexpr = [STAGES * SUBTILES, 1, 1, 1, SHAPE[3], SHAPE[4]]
        buffers = gl.allocate_shared_memory(mask.descriptor.dtype, BUFFERS, mask.descriptor.layout)
    return buffers


@gluon.jit
def load_mask(mask: TmaMask, buffers: Smem, pipeline: Pipeline, at: gl.tuple, OF_KEYS: gl.constexpr) -> None:
    """Loads the block `at` (sequence, head, query, key). The slot's barrier must expect the bytes of all `SUBTILES`."""
    number, head, query, key = at
    for subtile in gl.static_range(SUBTILES):
        rows, columns = query + subtile * MMA_ROWS * (1 - OF_KEYS), key + subtile * MMA_ROWS * OF_KEYS
        corner = [0, number * mask.by_batch, head * mask.by_head, rows, columns]
        tma_load(mask.descriptor, corner, pipeline.full_barrier(), buffers.index(pipeline.slot() * SUBTILES + subtile))


@gluon.jit
def mask_subtile(buffers: Smem, pipeline: Pipeline, group: gl.tensor) -> Smem:
    """Returns a warp group's subtile of the mask, as [queries, keys]."""
    return matrix(buffers.index(pipeline.slot() * SUBTILES + group))
