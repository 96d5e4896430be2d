"""Fetches a decoding program's first keys into L2 while the kernel before it finishes.

That kernel may still write the cache or the lengths, but L2 stays coherent, so a wrong guess only wastes the fetch.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.kv_layout import KVLayout, locate
from ...common.numerics import clamp
from ...common.sequences import Batch, find_sequence
from ...common.split_kv import Split, SplitKV, own_kv_head
from ...common.tensors import Rows, address

KEYS = gl.constexpr(128)  # keys that are prefetched; more were measured to be slower


def early_batch(batch: Batch) -> Batch:
    """Returns `batch` for reads before the PDL wait. Those must bypass L1, which would keep a stale length."""
    return batch._replace(bypass_l1=1, key_spans=None, own_begins=None)


@gluon.jit
def prefetch_rows(tensor: Rows, starts: gl.tensor, wanted: gl.tensor) -> None:
    """Prefetches rows into L2, one 128-byte line at a time. A bulk prefetch would delay real loads in TMA's queue."""
    TEXT: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }"
    for offset in gl.static_range(0, tensor.dim * starts.dtype.element_ty.primitive_bitwidth // 8, 128):
        operands = [starts.to(gl.int64) + offset, wanted.to(gl.int32)]
        gl.inline_asm_elementwise(TEXT, "=r,l,r", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def prefetch_split(kv: KVLayout, splits: SplitKV, batch: Batch, split: Split) -> None:
    sequence, kv_head = find_sequence(batch, clamp(split.number, 0, batch.count - 1)), own_kv_head(splits)
    first = sequence.key_begin + (split.begin - split.before) * splits.block
    end = gl.minimum(sequence.key_begin + (split.end - split.before) * splits.block, sequence.key_end)
    keys = first + gl.arange(0, KEYS, gl.BlockedLayout([1], [32], [1], [0]))
    wanted = (keys >= 0) & (keys < end) & (split.number < batch.count)
    entry, rows, _ = locate(kv, sequence.k, keys, wanted, BYPASS_L1=True)
    prefetch_rows(kv.k, address(kv.k, entry, rows, kv_head), wanted)
    prefetch_rows(kv.v, address(kv.v, entry, rows, kv_head), wanted)
