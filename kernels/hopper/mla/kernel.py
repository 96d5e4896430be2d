"""The MLA decode kernel: a producer warp streams a split of the latent, which two warp groups read as K and as V.

An output of 512 columns fills two groups' registers. So the *leader* computes the scores and P, and hands P to the
*follower* through shared memory. Each then adds its half of P V. Shared memory holds Q and two blocks, and no more.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from flashtune.core.problem import LATENT_DIMS

from ...common import split_kv
from ...common.attention import Attention
from ...common.blocks import mask_block
from ...common.gluon_base import Smem, indices, start_copy, sync_warps
from ...common.kv_layout import KVLayout, locate
from ...common.numerics import INF
from ...common.pdl import wait_for_earlier_kernels
from ...common.sequences import Batch, readable_keys
from ...common.softmax import Softmax, exp_below, finish_softmax
from ...common.split_kv import Segment, SplitKV
from ...common.tensors import Span, address, address_in
from ...common.variant import ScoreIndex, modify_scores, read_draft
from ..decode.kernel import DecodeArguments, find_own_split
from ..decode.prefetch import prefetch_rows
from ..parts.kv_loader import TmaKV, load_kv_block
from ..parts.mbarriers import Barriers, allocate_barriers
from ..parts.pipeline import Pipeline, tma_pipeline
from ..parts.tiles import PANEL, start_adding, start_dot_rows, wait_for_sums
from ..parts.wgmma import MMA_ROWS, accumulator, mma_layout, scale_rows, seldom_scale_rows

DIM, V_DIM = (gl.constexpr(dim) for dim in LATENT_DIMS)
BLOCK_K, STAGES = gl.constexpr(64), gl.constexpr(2)
RUNS = gl.constexpr(V_DIM.value // 2 // PANEL.value)  # of one group's half of the output
_SCORES = gl.constexpr(mma_layout(BLOCK_K.value))
_ROWS = gl.constexpr(gl.SliceLayout(1, _SCORES.value))


class Exchange(NamedTuple):
    """It carries P and the rescale factors of each block, and after a segment's last block its final factors."""

    p: Smem
    factors: Smem
    ready: Barriers
    free: Barriers


@gluon.jit
def mla_kernel(arguments: DecodeArguments) -> None:
    DTYPE: gl.constexpr = arguments.kv.k.descriptor.dtype
    k_free, ready, free = allocate_barriers(((STAGES, 8), (1, 4), (1, 4)))
    k = tma_pipeline(arguments.kv.k, BLOCK_K, DIM, k_free)
    q = gl.allocate_shared_memory(DTYPE, [DIM // PANEL, MMA_ROWS, PANEL], gl.NVMMASharedLayout(128, 16))
    p = gl.allocate_shared_memory(DTYPE, [MMA_ROWS, BLOCK_K], gl.NVMMASharedLayout(128, 16))
    factors = gl.allocate_shared_memory(gl.float32, [MMA_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    exchange = Exchange(p, factors, ready, free)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_lead, (arguments, q, k, exchange)),
            (_follow, (arguments, k, exchange)),
            (_produce, (arguments.kv, arguments.splits, arguments.attention.batch, k)),
        ],
        [4, 1],
        [200, 56],
    )


@gluon.jit
def _produce(kv: TmaKV, splits: SplitKV, batch: Batch, k: Pipeline) -> None:
    kv_head = split_kv.own_kv_head(splits)
    wait_for_earlier_kernels()
    split = find_own_split(splits, batch)
    while split_kv.has_work(batch, split):
        segment, split = split_kv.next_segment(splits, batch, split)
        keys = readable_keys(segment.sequence)
        for n in range(segment.first, segment.end):
            first_key = segment.sequence.key_begin + n * BLOCK_K
            _prefetch(kv.layout, keys, kv_head, first_key)
            load_kv_block(k, kv.k, kv.layout, keys, kv_head, first_key)
            k = k.advance()


@gluon.jit
def _prefetch(kv: KVLayout, span: Span, kv_head: gl.tensor, first_key: gl.tensor) -> None:
    """A block goes to L2 while its slot is still in use. Two slots are too few to hide the latency of memory."""
    keys = first_key + gl.arange(0, BLOCK_K, gl.BlockedLayout([1], [32], [1], [0]))
    entry, rows = locate(kv, span, keys, keys < span.length)
    prefetch_rows(kv.k, address(kv.k, entry, rows, kv_head), keys < span.length)


@gluon.jit
def _lead(arguments: DecodeArguments, q: Smem, k: Pipeline, exchange: Exchange) -> None:
    splits, attention = arguments.splits, arguments.attention
    rows, heads = split_kv.own_rows(splits, attention.batch, gl.arange(0, MMA_ROWS, _ROWS))
    wait_for_earlier_kernels()
    split, sent = find_own_split(splits, attention.batch), 0
    while split_kv.has_work(attention.batch, split):
        segment, split = split_kv.next_segment(splits, attention.batch, split)
        queries = _load_queries(arguments, q, segment)
        row_sum, out = gl.zeros([MMA_ROWS], gl.float32, _ROWS), _zeros()
        row_max = gl.full([MMA_ROWS], -INF, gl.float32, _ROWS)
        for n in range(segment.first, segment.end):
            qk = warpgroup_mma_wait(0, deps=[start_dot_rows(queries, k.wait_for_runs(DIM))])
            scores = _scores(attention, segment, qk, rows, heads, segment.sequence.key_begin + n * BLOCK_K)
            highest = gl.maximum(row_max, gl.max(scores, 1))
            rescale = exp_below(attention.variant, row_max, highest)
            p = exp_below(attention.variant, scores, highest[:, None])
            _send(exchange, sent, rescale, p.to(q.dtype))
            out = _add_values(out, rescale, p.to(q.dtype), k, 0)
            row_max, row_sum, k, sent = highest, row_sum * rescale + gl.sum(p, 1), k.advance(), sent + 1

        state, factor = Softmax(row_max, row_sum, row_sum), gl.full([MMA_ROWS], 1.0, gl.float32, _ROWS)
        if segment.whole:
            factor = finish_softmax(arguments.statistics, attention, state, segment.queries, rows, heads)
        else:
            split_kv.store_partial_statistics(splits, attention.batch, segment, state, rows, heads)
        _send(exchange, sent, factor, None)
        sent += 1
        _store_half(arguments, segment, out, factor, 0)


@gluon.jit
def _follow(arguments: DecodeArguments, k: Pipeline, exchange: Exchange) -> None:
    splits, batch = arguments.splits, arguments.attention.batch
    wait_for_earlier_kernels()
    split, received = find_own_split(splits, batch), 0
    while split_kv.has_work(batch, split):
        segment, split = split_kv.next_segment(splits, batch, split)
        out = _zeros()
        for _ in range(segment.first, segment.end):
            exchange.ready.wait(received & 1)
            rescale, p = exchange.factors.load(_ROWS), exchange.p.load(_SCORES)
            exchange.free.arrive()
            k.wait()
            out = _add_values(out, rescale, p, k, 1)
            k, received = k.advance(), received + 1
        exchange.ready.wait(received & 1)
        factor = exchange.factors.load(_ROWS)
        exchange.free.arrive()
        received += 1
        _store_half(arguments, segment, out, factor, 1)


@gluon.jit
def _send(exchange: Exchange, sent: gl.tensor, factors: gl.tensor, p: gl.tensor | None) -> None:
    exchange.free.wait(sent & 1 ^ 1)
    exchange.factors.store(factors)
    if p is not None:
        exchange.p.store(p)
    exchange.ready.arrive()


@gluon.jit
def _zeros() -> gl.tuple:
    return accumulator(PANEL), accumulator(PANEL), accumulator(PANEL), accumulator(PANEL)


@gluon.jit
def _load_queries(arguments: DecodeArguments, buffers: Smem, segment: Segment) -> gl.tuple:
    """Put Q into shared memory. Returns its runs."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    places = gl.arange(0, MMA_ROWS, gl.SliceLayout(1, LAYOUT))
    rows, heads = split_kv.own_rows(arguments.splits, arguments.attention.batch, places)
    at = address_in(arguments.q, segment.queries, rows, heads)[:, None]
    at += gl.arange(0, PANEL, gl.SliceLayout(0, LAYOUT))[None, :]
    sync_warps()  # all are done with the last segment's
    runs = ()
    for run in gl.static_range(DIM // PANEL):
        runs += (buffers.index(run),)  # type: ignore[assignment]
        start_copy(runs[run], at + run * PANEL, (rows < segment.queries.length)[:, None])
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    sync_warps()
    return runs


@gluon.jit
def _scores(
    attention: Attention, segment: Segment, qk: gl.tensor, rows: gl.tensor, heads: gl.tensor, first_key: gl.tensor
) -> gl.tensor:
    """With no window, every query sees all of a block that ends before the first query's place."""
    sequence, columns = segment.sequence, indices(qk)[1]
    at = ScoreIndex(sequence, heads[:, None], rows[:, None], (first_key + columns)[None, :])
    scores, is_partial = (
        modify_scores(attention.variant, qk, at)[0],
        first_key + BLOCK_K > gl.minimum(sequence.shift, sequence.key_end),
    )
    if attention.batch.window_left is not None:
        is_partial = gl.to_tensor(True)
    if is_partial:
        if attention.variant.draft is not None:
            scores = read_draft(attention.variant.draft, scores, at)
        scores = mask_block(attention.batch, sequence, scores, rows, first_key, columns)
    return scores


@gluon.jit
def _add_values(out: gl.tuple, rescale: gl.tensor, p: gl.tensor, k: Pipeline, HALF: gl.constexpr) -> gl.tuple:
    """Of the block in the pipeline's slot, which it releases."""
    values = k.runs(DIM)[HALF * RUNS : (HALF + 1) * RUNS]
    out = wait_for_sums(0, start_adding([seldom_scale_rows(run, rescale) for run in out], p, values))
    k.release()
    return out


@gluon.jit
def _store_half(
    arguments: DecodeArguments, segment: Segment, out: gl.tuple, factor: gl.tensor, HALF: gl.constexpr
) -> None:
    """The output if the segment is a whole sequence, and else a partial result for the combine kernel."""
    splits, batch = arguments.splits, arguments.attention.batch
    rows, heads = split_kv.own_rows(splits, batch, gl.arange(0, MMA_ROWS, _ROWS))
    valid, columns = (rows < segment.queries.length)[:, None], HALF * RUNS * PANEL + indices(out[0])[1][None, :]
    if segment.whole:
        at = address_in(arguments.out, segment.queries, rows, heads)[:, None] + columns
        for run in gl.static_range(RUNS):
            gl.store(at + run * PANEL, scale_rows(out[run], factor).to(at.dtype.element_ty), valid)
    else:
        partial = (
            splits.outs + split_kv.own_partial_index(splits, batch, segment, rows, heads)[:, None] * V_DIM + columns
        )
        for run in gl.static_range(RUNS):
            gl.store(partial + run * PANEL, out[run], valid)
