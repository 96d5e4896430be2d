"""What a decoding program asks of L2: to fetch its first keys early, and to keep none.

The early fetch runs while the kernel before finishes. That kernel may still write the cache or the lengths, but L2
stays coherent, so a wrong guess only wastes the fetch.
"""

import re

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..common.sequences import Batch, clamp, find_sequence
from ..common.shares import Share
from ..common.tensors import PerHead, Rows, address

KEYS = gl.constexpr(128)  # more measure slower
_EVICT_FIRST = "0x12F0000000000000"  # what `createpolicy.fractional.L2::evict_first` gives


def early_batch(batch: Batch) -> Batch:
    """The lengths as they may be read before the wait: past L1, which would keep a stale value."""
    return batch._replace(early=1, key_spans=None)


def evict_first(ptx: str) -> str:
    """Have L2 drop the keys and values first. They are read once, and would push out the lengths and the queries."""
    load = r"(@%p\d+ cp\.async\.bulk\.tensor\S+complete_tx::bytes)( [^;]+);"
    return re.sub(load, rf"{{ .reg .b64 policy; mov.b64 policy, {_EVICT_FIRST}; \1.L2::cache_hint\2, policy; }}", ptx)


@gluon.jit
def _prefetch_rows(starts: gl.tensor, wanted: gl.tensor, BYTES: gl.constexpr) -> None:
    """Line by line. A bulk prefetch would hold up the real loads in TMA's queue."""
    TEXT: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }"
    for offset in gl.static_range(0, BYTES, 128):
        operands = [starts.to(gl.int64) + offset, wanted.to(gl.int32)]
        gl.inline_asm_elementwise(TEXT, "=r,l,r", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def prefetch_share(
    k: Rows, v: Rows, block_table: PerHead | None, batch: Batch, share: Share, kv_head: gl.tensor, shape: gl.constexpr
) -> None:
    """`shape` is the decode kernel's."""
    sequence = find_sequence(batch, clamp(share.number, 0, batch.count - 1))
    first = sequence.key_begin + (share.begin - share.before) * shape.block_k
    end = gl.minimum(sequence.key_begin + (share.end - share.before) * shape.block_k, sequence.key_end)
    keys = first + gl.arange(0, KEYS, gl.BlockedLayout([1], [32], [1], [0]))
    wanted = (keys >= 0) & (keys < end) & (share.number < batch.count)
    if block_table is None:
        entry, rows = sequence.k_batch, sequence.k_start + keys
    else:
        at = block_table.base + sequence.k_batch * block_table.batch + keys // shape.page_size * block_table.head
        entry = clamp(gl.load(at, wanted, 0, cache_modifier=".cg"), 0, batch.cache_size - 1)
        rows = keys % shape.page_size
    ITEM_BYTES: gl.constexpr = 1 if shape.fp8 else 2
    _prefetch_rows(address(k, entry, rows, kv_head), wanted, shape.dim * ITEM_BYTES)
    _prefetch_rows(address(v, entry, rows, kv_head), wanted, shape.v_dim * ITEM_BYTES)
