"""The backward kernel for wider head dims: a program owns 64 keys, and sweeps the queries that see them.

One gradient of that width fills a warp group's registers. So the first group recomputes P and keeps dV, and the second
turns P into dS and keeps dK. Each computes two subtiles of dQ, a step late, so that it has a WGMMA under way whenever
it does arithmetic. Shared memory is full, so gradients leave straight from registers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from ...common.attention import Attention
from ...common.blocks import QueryStep, block_count, first_query_step, next_query_step
from ...common.dropout import with_gain
from ...common.gluon_base import Smem, indices
from ...common.prepare import DELTA, LSE
from ...common.scheduler import Schedule, first_slot
from ...common.tensors import Rows, address_in
from ..parts import tiles
from ..parts.mbarriers import Barriers, allocate_barriers
from ..parts.pipeline import Pipeline
from ..parts.scheduler import STOP, WORK_SLOTS, next_work, read_work
from ..parts.tiles import ATOM
from ..parts.warps import own_warp
from ..parts.wgmma import MMA_ROWS, start_mma
from . import softmax
from .arguments import BackwardArguments, BackwardTensors, BackwardTiling
from .dq_sums import COUNTERS, count_keys, subtile_count, subtile_offset, subtile_width, wait_for_keys
from .producer import allocate_loads, produce
from .softmax import KeyTile

P_READY, DS_READY = (gl.constexpr(index) for index in range(2))


class Exchange(NamedTuple):
    p: Smem
    d_s: Smem  # two buffers
    ready: Barriers  # the groups arrive in turn, which also tells each that the other is done with a buffer


@gluon.jit
def wide_kernel(
    tensors: BackwardTensors, attention: Attention, schedule: Schedule, counter: gl.tensor, tiling: BackwardTiling
) -> None:
    barriers = allocate_barriers(((WORK_SLOTS, 8), (1, 8), (1, 4), (tiling.stages, 8), (tiling.stages, 8), (2, 4)))
    arguments = BackwardArguments(tensors, allocate_loads(tensors, barriers, tiling), attention)
    p = gl.allocate_shared_memory(gl.float32, [MMA_ROWS, MMA_ROWS], gl.SwizzledSharedLayout(8, 1, 4, [1, 0]))
    d_s = gl.allocate_shared_memory(tensors.q.descriptor.dtype, [2, MMA_ROWS, MMA_ROWS], gl.NVMMASharedLayout(128, 16))
    exchange = Exchange(p, d_s, barriers[5])
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (arguments, exchange, 0, tiling)),
            (_consume, (arguments, exchange, 1, tiling)),
            (produce, (arguments, schedule, counter, tiling)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def _consume(arguments: BackwardArguments, exchange: Exchange, GROUP: gl.constexpr, tiling: BackwardTiling) -> None:
    tensors, loads, attention = arguments
    batch, works, q = attention.batch, loads.work, loads.q
    work = read_work(works.wait())
    while work.kind != STOP:
        works.release()
        tile = KeyTile(tensors, loads, attention, *softmax.describe_tile(arguments, work, 0, tiling))
        total, first_head = tiles.accumulators(tiling.dim if GROUP else tiling.v_dim), work.head * tensors.heads
        now = first_query_step(batch, tile.blocks, first_head, tensors.heads, MMA_ROWS, MMA_ROWS)
        # Its head must not be an alias of `first_head`, or Triton would not carry it round the loop.
        before = QueryStep(now.block * 0 - 1, first_head * 0)
        loads.k.in_step_with(works).wait()
        if GROUP == 1:
            loads.v.in_step_with(works).wait()
        for _ in range(block_count(tile.blocks) * tensors.heads):
            if GROUP == 0:
                total = _dv_step(tile, exchange, total, q, now, before, tiling)
            else:
                total = _dk_step(tile, exchange, total, q, before, tiling)
            before = QueryStep(now.block, now.head)
            q, now = q.advance(), next_query_step(batch, tile.blocks, now, first_head, tensors.heads)
        if GROUP == 1:
            loads.v.release()
        first = _start_dq(tile, exchange, q, 2 * GROUP, tiling)
        first, second = warpgroup_mma_wait(0, deps=[first, _start_dq(tile, exchange, q, 2 * GROUP + 1, tiling)])
        loads.k.release()
        _add_dq(tile, first, before, 2 * GROUP, tiling)
        _add_dq(tile, second, before, 2 * GROUP + 1, tiling)
        if GROUP == 0:
            _store(tile, tensors.d_v, [with_gain(attention.dropout, chunk) for chunk in total])
        else:
            _store(tile, tensors.d_k, [chunk * attention.variant.scale for chunk in total])
        works, work = next_work(works)


@gluon.jit
def _start_dq(
    tile: KeyTile, exchange: Exchange, q: Pipeline, NUMBER: gl.constexpr, tiling: BackwardTiling
) -> gl.tensor:
    """Starts subtile `NUMBER` of the last step's dQ. Past the head dim it starts a dummy, so that wait counts hold."""
    REAL: gl.constexpr = NUMBER < subtile_count(MMA_ROWS, tiling.dim)
    WIDTH: gl.constexpr = subtile_width(MMA_ROWS, tiling.dim, NUMBER) if REAL else 16
    before, k = ((q.count - 1) & 1).to(gl.int32), tile.loads.k
    if NUMBER % 2 == 0:
        exchange.ready.wait(before, DS_READY)
    keys = tiles.columns_of(k.buffers, softmax.slot_in_loop(k, q), tiling.dim, NUMBER * ATOM if REAL else 0, WIDTH)
    return start_mma(exchange.d_s.index(before).permute((1, 0)), keys)


@gluon.jit
def _add_dq(tile: KeyTile, d_q: gl.tensor, step: QueryStep, NUMBER: gl.constexpr, tiling: BackwardTiling) -> None:
    """Adds a subtile to dQ's sums. Counters serve only to fix the order here, and a warp has one for both subtiles."""
    SUBTILES: gl.constexpr = subtile_count(MMA_ROWS, tiling.dim)
    TEXT: gl.constexpr = "red.global.add.v4.f32 [$4], {$8, $9, $10, $11};"
    tensors, first_key = tile.tensors, tile.work.start
    rows, columns = indices(d_q)
    first = first_slot(tensors.by_queries, tile.attention.batch, tile.sequence, tile.work.number, step.head)
    slot = (first + step.block).to(gl.int64)
    start = tensors.dq_sums + slot * (MMA_ROWS * tiling.dim) + ((rows & 48) * 8 + (rows & 7) * 16)
    at = start[:, None] + ((columns & 6) * 2)[None, :]
    at += (subtile_offset(tiling.dim, NUMBER) + (columns & -8) * 64)[None, :]
    if NUMBER < SUBTILES and step.block >= 0:
        if tiling.counted:
            counter = tensors.counters + slot * COUNTERS + own_warp() % COUNTERS
            has_earlier = step.block < tile.neighbours.earlier_end
            if NUMBER % 2 == 0 and has_earlier:
                wait_for_keys(counter, first_key)
        gl.inline_asm_elementwise(TEXT, "=r,=r,=r,=r,l,l,l,l,f,f,f,f", [at.to(gl.int64), d_q], gl.int32, False, 4)
        if tiling.counted and (NUMBER % 2 == 1 or NUMBER == SUBTILES - 1):
            count_keys(counter, first_key, has_earlier, MMA_ROWS)


@gluon.jit
def _dv_step(
    tile: KeyTile,
    exchange: Exchange,
    d_v: gl.tuple,
    q: Pipeline,
    now: QueryStep,
    before: QueryStep,
    tiling: BackwardTiling,
) -> gl.tuple:
    k, d_outs = tile.loads.k, tile.loads.d_out.in_step_with(q)
    keys = tiles.chunks_of(k.buffers, softmax.slot_in_loop(k, q), tiling.dim)
    kq = tiles.start_mma_nt(keys, q.wait_for_chunks(tiling.dim))
    d_q = _start_dq(tile, exchange, q, 0, tiling)
    shifted = softmax.is_shifted(tile.loads, q)
    scores, derivative = softmax.masked_scores(tile, warpgroup_mma_wait(1, deps=[kq]), shifted, q, now, 0)
    p = softmax.signed_p(tile, scores, softmax.for_columns(tile.loads, q, LSE), now)
    exchange.p.store(p * derivative)
    exchange.ready.arrive(P_READY)
    q.release()

    p, d_out = softmax.kept_p(tile, p), d_outs.wait_for_chunks(tiling.v_dim)
    d_q = warpgroup_mma_wait(0, deps=[d_q])
    running = tiles.start_accumulate(d_v, p, d_out)
    next_d_q = _start_dq(tile, exchange, q, 1, tiling)
    _add_dq(tile, d_q, before, 0, tiling)
    d_v = tiles.wait_accumulate(1, running)
    d_outs.release()
    _add_dq(tile, warpgroup_mma_wait(0, deps=[next_d_q]), before, 1, tiling)
    return d_v


@gluon.jit
def _dk_step(
    tile: KeyTile, exchange: Exchange, d_k: gl.tuple, q: Pipeline, before: QueryStep, tiling: BackwardTiling
) -> gl.tuple:
    v, d_outs, parity = tile.loads.v, tile.loads.d_out.in_step_with(q), (q.count & 1).to(gl.int32)
    d_q = _start_dq(tile, exchange, q, 2, tiling)
    values = tiles.chunks_of(v.buffers, softmax.slot_in_loop(v, q), tiling.v_dim)
    d_p = tiles.start_mma_nt(values, d_outs.wait_for_chunks(tiling.v_dim))
    _add_dq(tile, warpgroup_mma_wait(tiles.chunk_count(tiling.v_dim), deps=[d_q]), before, 2, tiling)
    d_p = warpgroup_mma_wait(0, deps=[d_p])
    d_outs.release()

    queries = q.wait_for_chunks(tiling.dim)
    exchange.ready.wait(parity, P_READY)
    slope = exchange.p.load(d_p.type.layout)
    d_s = softmax.score_gradients(tile, slope, d_p, softmax.for_columns(tile.loads, q, DELTA))
    exchange.d_s.index(parity).store(d_s)
    running = tiles.start_accumulate(d_k, d_s, queries)
    d_q = _start_dq(tile, exchange, q, 3, tiling)
    fence_async_shared()
    exchange.ready.arrive(DS_READY)
    d_k = tiles.wait_accumulate(1, running)
    q.release()
    _add_dq(tile, warpgroup_mma_wait(0, deps=[d_q]), before, 3, tiling)
    return d_k


@gluon.jit
def _store(tile: KeyTile, target: Rows, chunks: gl.tuple) -> None:
    for chunk in gl.static_range(len(chunks)):
        rows, columns = indices(chunks[chunk])
        keys, columns = tile.first_key + rows, chunk * ATOM + columns
        at = address_in(target, tile.sequence.k, keys, tile.work.head)[:, None] + columns[None, :]
        valid = (keys < tile.sequence.key_end)[:, None] & (columns < target.dim)[None, :]
        gl.store(at, chunks[chunk].to(at.dtype.element_ty), valid)
