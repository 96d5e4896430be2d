"""The Hopper decode kernel: a producer warp streams a split of the cache, and one consumer warp group attends.

The producer runs ahead across sequences, so memory stays busy while the consumer finishes one and starts the next.
Another warp prefetches. The consumer's tiles lie as in swap_ab.py, or with many rows as in plain_layout.py.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ...common import split_kv
from ...common.gluon_base import Smem, sync_warps
from ...common.kv_layout import descale_scores
from ...common.partials import rows_of
from ...common.pdl import wait_for_earlier_kernels
from ...common.sequences import Batch, readable_keys
from ...common.split_kv import Segment, Split
from ...common.tensors import address_in
from ..parts.kv_loader import load_kv_block
from ..parts.mbarriers import allocate_barriers
from ..parts.pipeline import Pipeline, tma_pipeline
from ..parts.tiles import matrix
from ..parts.wgmma import mma_layout
from . import swap_ab
from .arguments import DecodeArguments, DecodeSmem, DecodeTiling
from .fp8 import fit_to_fp16, widen_pairs, widened_columns
from .plain_layout import attend_plain_layout
from .prefetch import prefetch_split
from .walks import find_item_split, find_own_split, next_checked_segment, next_segment


@gluon.jit
def decode_kernel(
    tensors: gl.tuple,
    own: DecodeArguments,
    items: DecodeArguments | None,
    early_batch: Batch,
    tiling: DecodeTiling,
    item_tiling: DecodeTiling,
) -> None:
    """`tensors` has the `TmaTensor` of K and that of V."""
    IN_A_COLUMN: gl.constexpr = 2 if tiling.fp8 else 1
    k_free, v_free = allocate_barriers(((tiling.stages, 4), (tiling.stages, 4)))
    k = tma_pipeline(tensors[0], tiling.block_k, tiling.width // IN_A_COLUMN, k_free)
    v = tma_pipeline(tensors[1], tiling.block_k, tiling.v_width // IN_A_COLUMN, v_free)
    smem = _with_queries(k, v, tiling)
    item_smem = smem if items is None else _with_queries(k, v, item_tiling)
    if own.kv.block_table is not None:
        k_free.clear_flag()
    fence_async_shared()
    if own.kv.block_table is None:
        gl.warp_specialize(
            [
                (_consume, (own, items, smem, item_smem, tiling, item_tiling)),
                (_produce, (tensors, own, items, smem, True, True)),
                (_prefetch, (own, early_batch)),
            ],
            [1, 1],
            [tiling.producer_registers, tiling.producer_registers],
        )
    else:  # One warp is too slow for the small pages of both K and V.
        gl.warp_specialize(
            [
                (_consume, (own, items, smem, item_smem, tiling, item_tiling)),
                (_produce, (tensors, own, items, smem, True, False)),
                (_produce, (tensors, own, items, smem, False, True)),
                (_prefetch, (own, early_batch)),
            ],
            [1, 1, 1],
            [tiling.producer_registers, tiling.producer_registers, tiling.producer_registers],
        )


@gluon.jit
def _with_queries(k: Pipeline, v: Pipeline, tiling: DecodeTiling) -> DecodeSmem:
    q = gl.allocate_shared_memory(k.buffers.dtype, [tiling.rows, tiling.width], gl.NVMMASharedLayout(128, 16))
    p = q
    if tiling.swap_ab:
        p = gl.allocate_shared_memory(k.buffers.dtype, [tiling.rows, tiling.block_k], gl.NVMMASharedLayout(128, 16))
    return DecodeSmem(k, v, q, p)


@gluon.jit
def _prefetch(own: DecodeArguments, early_batch: Batch) -> None:
    if own.splits.prefill_cost is None:  # It would keep an idle program's SM from the forward pass.
        prefetch_split(own.kv, own.splits, early_batch, find_own_split(own.splits, early_batch)[0])


@gluon.jit
def _produce(
    tensors: gl.tuple,
    own: DecodeArguments,
    items: DecodeArguments | None,
    smem: DecodeSmem,
    K: gl.constexpr,
    V: gl.constexpr,
) -> None:
    wait_for_earlier_kernels()
    split, work = find_own_split(own.splits, own.attention.batch)
    k = smem.k
    if items is not None and work.shared > 0:
        k = _load_split(tensors, items, find_item_split(items, work.shared, work.beside_items), k, smem.v, K, V)
    _load_split(tensors, own, split, k, smem.v, K, V)


@gluon.jit
def _load_split(
    tensors: gl.tuple,
    arguments: DecodeArguments,
    split: Split,
    k: Pipeline,
    v: Pipeline,
    K: gl.constexpr,
    V: gl.constexpr,
) -> Pipeline:
    kv_head = split_kv.own_kv_head(arguments.splits)
    while split_kv.has_work(arguments.attention.batch, split):
        segment, split = next_segment(arguments, split)
        keys = readable_keys(segment.sequence)
        for n in range(segment.first, segment.end):
            first_key = segment.sequence.key_begin + n * arguments.splits.block
            if K:
                load_kv_block(k, tensors[0], arguments.kv, keys, kv_head, first_key, FLAGS=True)
            if V:
                load_kv_block(v.in_step_with(k), tensors[1], arguments.kv, keys, kv_head, first_key)
            k = k.advance()
    return k


@gluon.jit
def _consume(
    own: DecodeArguments,
    items: DecodeArguments | None,
    smem: DecodeSmem,
    item_smem: DecodeSmem,
    tiling: DecodeTiling,
    item_tiling: DecodeTiling,
) -> None:
    wait_for_earlier_kernels()
    split, work = find_own_split(own.splits, own.attention.batch)
    k = smem.k
    if items is not None and work.shared > 0:
        k = _attend_to_split(items, find_item_split(items, work.shared, work.beside_items), item_smem, k, item_tiling)
    _attend_to_split(own, split, smem, k, tiling)


@gluon.jit
def _attend_to_split(
    arguments: DecodeArguments, split: Split, smem: DecodeSmem, k: Pipeline, tiling: DecodeTiling
) -> Pipeline:
    while split_kv.has_work(arguments.attention.batch, split):
        segment, split = next_checked_segment(arguments, split)
        if tiling.swap_ab:
            factor = _load_queries(arguments, smem.q, segment, tiling)
            k = _attend_under_swap_ab(arguments, smem, k, segment, factor, tiling)
        else:
            sync_warps()  # all warps must be done with the last segment's Q
            _load_queries(arguments, smem.q, segment, tiling)
            k = attend_plain_layout(arguments, smem, k, segment, tiling)
    return k


@gluon.jit
def _load_queries(arguments: DecodeArguments, buffer: Smem, segment: Segment, tiling: DecodeTiling) -> gl.tensor:
    """Put Q into shared memory. Returns what each row of K Qᵀ must be multiplied by, if the cache is FP8."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    ROWS: gl.constexpr = gl.SliceLayout(0, mma_layout(tiling.rows))
    q, splits = arguments.q, arguments.splits
    columns = gl.arange(0, tiling.width, gl.SliceLayout(0, LAYOUT))
    columns = (widened_columns(columns) if tiling.fp8 else columns)[None, :]
    places = gl.arange(0, tiling.rows, gl.SliceLayout(1, LAYOUT))
    own = rows_of(splits, arguments.attention.batch, segment, places)
    at = address_in(q, own.queries, own.rows, own.heads)[:, None] + columns.to(gl.int64) * q.column
    tile = gl.load(at, (own.rows < own.queries.length)[:, None] & (columns < q.dim), 0.0)
    factor = gl.zeros([tiling.rows], gl.float32, ROWS)
    if tiling.fp8:
        tile, unscale = fit_to_fp16(tile)
        factor, kv_head = gl.convert_layout(unscale, ROWS), split_kv.own_kv_head(splits)
        factor = descale_scores(arguments.kv, segment.sequence.number, kv_head, factor)
    buffer.store(tile)
    fence_async_shared()
    sync_warps()
    return factor


@gluon.jit
def _multiply(pipeline: Pipeline, b: Smem, total: gl.tensor, IS_V: gl.constexpr, tiling: DecodeTiling) -> gl.tensor:
    """Computes K Qᵀ, or `total` + Vᵀ P, with the block in the pipeline's slot, and then releases the slot."""
    a = matrix(pipeline.wait())
    if IS_V:
        a = a.permute((1, 0))
    if tiling.fp8:
        a = widen_pairs(a, 0 if IS_V else 1, gl.DotOperandLayout(0, mma_layout(tiling.rows), 2))
    total = warpgroup_mma(a, b.permute((1, 0)), total, use_acc=IS_V, is_async=True)
    total = warpgroup_mma_wait(0, deps=[total, a])[0] if tiling.fp8 else warpgroup_mma_wait(0, deps=[total])
    pipeline.release()
    return total


@gluon.jit
def _attend_under_swap_ab(
    arguments: DecodeArguments, smem: DecodeSmem, k: Pipeline, segment: Segment, factor: gl.tensor, tiling: DecodeTiling
) -> Pipeline:
    """Attends to a whole segment, whose Q is in shared memory. Returns `k`, advanced past the segment's blocks."""
    own, out = swap_ab.own_rows(arguments, segment, tiling.rows), swap_ab.zeros(tiling.v_width, tiling.rows)
    state = swap_ab.empty_softmax(segment.sequence, tiling.block_k, tiling.rows)
    for n in range(segment.first, segment.end):
        kq = _multiply(k, smem.q, gl.zeros_like(state.row_sum), False, tiling)
        if tiling.fp8:  # an FMA, so that it is not fused with the subtraction of the maximum
            kq = gl.fma(kq, factor[None, :], gl.zeros_like(kq))
        state, rescale = swap_ab.softmax_step(arguments, segment, own, state, kq, n, k, smem.p)
        out, k = _multiply(smem.v.in_step_with(k), smem.p, out * rescale, True, tiling), k.advance()
    swap_ab.store_results(arguments, segment, state, (out,), tiling.fp8)
    return k
