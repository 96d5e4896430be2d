"""The MLA decode kernel: a producer warp streams a split of the latent, which three warp groups read as K and as V.

An output of 512 columns fills two groups' registers. So the third computes the scores and P, and hands P to them
through shared memory. It works on one block while they add P V of the block before. Shared memory holds Q and two
blocks, and no more.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from flashtune.core.problem import LATENT_DIMS

from ...common import split_kv
from ...common.gluon_base import Smem, start_copy, sync_warps
from ...common.pdl import wait_for_earlier_kernels
from ...common.sequences import Batch, readable_keys
from ...common.split_kv import Segment, SplitKV
from ...common.tensors import address_in
from ..decode.arguments import DecodeArguments
from ..decode.kernel import find_own_split
from ..decode.upright import add_values, empty_rows, finish_rows, softmax_step, store_columns
from ..parts.kv_loader import TmaKV, load_kv_block
from ..parts.mbarriers import Barriers, allocate_barriers
from ..parts.pipeline import Pipeline, tma_pipeline
from ..parts.tiles import PANEL, start_dot_rows
from ..parts.wgmma import MMA_ROWS, accumulator, mma_layout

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
    k_free, ready, free = allocate_barriers(((STAGES, 8), (1, 4), (1, 8)))
    k = tma_pipeline(arguments.kv.k, BLOCK_K, DIM, k_free)
    q = gl.allocate_shared_memory(DTYPE, [DIM // PANEL, MMA_ROWS, PANEL], gl.NVMMASharedLayout(128, 16))
    p = gl.allocate_shared_memory(DTYPE, [MMA_ROWS, BLOCK_K], gl.NVMMASharedLayout(128, 16))
    factors = gl.allocate_shared_memory(gl.float32, [MMA_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    exchange = Exchange(p, factors, ready, free)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_score, (arguments, q, k, exchange)),
            (_add_half, (arguments, k, exchange, 0)),
            (_add_half, (arguments, k, exchange, 1)),
            (_produce, (arguments.kv, arguments.splits, arguments.attention.batch, k)),
        ],
        [4, 4, 1],
        [176, 176, 56],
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
            load_kv_block(k, kv.k, kv.layout, keys, kv_head, segment.sequence.key_begin + n * BLOCK_K)
            k = k.advance()


@gluon.jit
def _score(arguments: DecodeArguments, q: Smem, k: Pipeline, exchange: Exchange) -> None:
    splits, batch = arguments.splits, arguments.attention.batch
    wait_for_earlier_kernels()
    split, sent = find_own_split(splits, batch), 0
    while split_kv.has_work(batch, split):
        segment, split = split_kv.next_segment(splits, batch, split)
        queries, state = _load_queries(arguments, q, segment), empty_rows(BLOCK_K)
        for n in range(segment.first, segment.end):
            qk = warpgroup_mma_wait(0, deps=[start_dot_rows(queries, k.wait_for_runs(DIM))])
            state, rescale, p = softmax_step(arguments, segment, state, qk, n)
            _send(exchange, sent, rescale, p.to(q.dtype))
            k, sent = k.advance(), sent + 1
        _send(exchange, sent, finish_rows(arguments, segment, state, BLOCK_K), None)
        sent += 1


@gluon.jit
def _add_half(arguments: DecodeArguments, k: Pipeline, exchange: Exchange, HALF: gl.constexpr) -> None:
    splits, batch = arguments.splits, arguments.attention.batch
    wait_for_earlier_kernels()
    split, received = find_own_split(splits, batch), 0
    while split_kv.has_work(batch, split):
        segment, split = split_kv.next_segment(splits, batch, split)
        out = accumulator(PANEL), accumulator(PANEL), accumulator(PANEL), accumulator(PANEL)
        for _ in range(segment.first, segment.end):
            values = k.wait_for_runs(DIM)[HALF * RUNS : (HALF + 1) * RUNS]
            exchange.ready.wait(received & 1)
            rescale, p = exchange.factors.load(_ROWS), exchange.p.load(_SCORES)
            exchange.free.arrive()
            out = add_values(out, rescale, p, values)
            k.release()
            k, received = k.advance(), received + 1
        exchange.ready.wait(received & 1)
        factor = exchange.factors.load(_ROWS)
        exchange.free.arrive()
        received += 1
        store_columns(arguments, segment, out, factor, HALF * RUNS * PANEL)


@gluon.jit
def _send(exchange: Exchange, sent: gl.tensor, factors: gl.tensor, p: gl.tensor | None) -> None:
    exchange.free.wait(sent & 1 ^ 1)
    exchange.factors.store(factors)
    if p is not None:
        exchange.p.store(p)
    exchange.ready.arrive()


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
