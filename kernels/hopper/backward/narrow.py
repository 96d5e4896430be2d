"""The backward kernel for head dims of up to 320 in sum: a program owns 128 keys, and sweeps the queries that see them.

Each of two consumer warp groups keeps dK and dV of 64 keys in registers. dQ needs all the keys, so the groups exchange
dS through shared memory, and each computes every other subtile of dQ. With `tiling.defers_dq` they do that a step late,
so that neither waits for the other's dS.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from ...common.attention import Attention
from ...common.blocks import QueryStep, block_count, first_query_step, next_query_step
from ...common.dropout import with_gain
from ...common.gluon_base import Smem
from ...common.prepare import DELTA, LSE
from ...common.scheduler import Schedule
from ..parts import tiles
from ..parts.mbarriers import Barriers, allocate_barriers
from ..parts.pipeline import Pipeline
from ..parts.scheduler import STOP, WORK_SLOTS, next_work, read_work
from ..parts.wgmma import MMA_ROWS, pack, pin, start_mma, unpack, widen
from . import softmax
from .arguments import BackwardArguments, BackwardTensors, BackwardTiling, Loads
from .dq_sums import subtile_column, subtile_count, subtile_row, subtile_width
from .producer import allocate_loads, produce
from .softmax import KeyTile
from .staging import NOTHING, Staging, allocate_staging, reduction_of, stage_dk_dv, stage_dq, store_gradients


class Exchange(NamedTuple):
    """The buffers through which each warp group passes its dS to both. Their slot follows that of Q's pipeline."""

    buffers: Smem
    full: Barriers
    empty: Barriers


class Step(NamedTuple):
    """What must be remembered of a step in order to compute its dQ, which may happen a step later."""

    count: gl.tensor  # the count of Q's pipeline
    k_count: gl.tensor
    reduction: gl.tensor
    ends_tile: gl.tensor


@gluon.jit
def narrow_kernel(
    tensors: BackwardTensors, attention: Attention, schedule: Schedule, counter: gl.tensor, tiling: BackwardTiling
) -> None:
    HELD: gl.constexpr = 2 if tiling.defers_dq else 1  # buffers of K, and of dS
    D_OUTS: gl.constexpr = 1 if tiling.one_d_out else tiling.stages
    LOADS: gl.constexpr = (WORK_SLOTS, 10), (HELD, 8), (1, 8), (tiling.stages, 8), (D_OUTS, 8)
    EXCHANGE: gl.constexpr = (HELD, 8), (HELD, 8)
    FIRST: gl.constexpr = (tiling.first_slots, 4), (tiling.first_slots, 1)
    SECOND: gl.constexpr = (tiling.second_slots, 4), (tiling.second_slots, 1)
    barriers = allocate_barriers(LOADS + EXCHANGE + FIRST + SECOND)
    arguments = BackwardArguments(tensors, allocate_loads(tensors, barriers, tiling), attention)
    SHAPE: gl.constexpr = [HELD, tiling.block_k, tiling.block_q]
    d_s = gl.allocate_shared_memory(tensors.q.descriptor.dtype, SHAPE, gl.NVMMASharedLayout(128, 16))
    exchange = Exchange(d_s, barriers[5], barriers[6])
    first = allocate_staging(tensors.d_k, barriers[7], barriers[8])
    second = allocate_staging(tensors.d_k, barriers[9], barriers[10])
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (arguments, exchange, first, 0, tiling)),
            (_consume, (arguments, exchange, second, 1, tiling)),
            (produce, (arguments, schedule, counter, tiling)),
            (store_gradients, (arguments, first, 0, tiling)),
            (store_gradients, (arguments, second, 1, tiling)),
        ],
        [4, 1, 1, 1],
        [240, 24, 24, 24],
    )


@gluon.jit
def _consume(
    arguments: BackwardArguments, exchange: Exchange, staging: Staging, GROUP: gl.constexpr, tiling: BackwardTiling
) -> None:
    tensors, loads, attention = arguments
    batch, works, q = attention.batch, loads.work, loads.q
    work = read_work(works.wait())
    before = Step(q.count - 1, q.count + 0, work.kind * 0 + NOTHING, work.kind < 0)
    while work.kind != STOP:
        works.release()
        tile = KeyTile(tensors, loads, attention, *softmax.describe_tile(arguments, work, GROUP * MMA_ROWS, tiling))
        d_k, d_v = tiles.accumulators(tiling.dim), tiles.accumulators(tiling.v_dim)
        first_head = work.head * tensors.heads
        now = first_query_step(batch, tile.blocks, first_head, tensors.heads, tiling.block_k, tiling.block_q)
        loads.v.in_step_with(works).wait()
        loads.k.in_step_with(works).wait()
        for left in range(block_count(tile.blocks) * tensors.heads, 0, -1):
            this = Step(q.count, works.count, reduction_of(tile.neighbours, now.block, tiling), left == 1)
            p, d_s, d_v, staging = _score_gradients(tile, d_v, works, q, staging, now, this, GROUP, tiling)
            pending = before if tiling.defers_dq else this
            d_k, d_v, staging = _add_gradients(tile, d_k, d_v, p, d_s, q, exchange, staging, pending, GROUP, tiling)
            q, now = q.advance(), next_query_step(batch, tile.blocks, now, first_head, tensors.heads)
            if tiling.defers_dq:
                before = Step(q.count - 1, this.k_count, this.reduction, this.ends_tile)
        if tiling.defers_store:
            staging = staging.commit()
        d_k = [chunk * attention.variant.scale for chunk in d_k]
        d_v = [with_gain(attention.dropout, chunk) for chunk in d_v]
        staging = stage_dk_dv(staging, tiles.in_atoms(d_v) + tiles.in_atoms(d_k))
        works, work = next_work(works)
    if tiling.defers_dq:
        d_q = warpgroup_mma_wait(0, deps=[_start_dq(loads, exchange, before, GROUP, tiling)])
        _finish_dq(loads, attention, exchange, staging, d_q, before, GROUP, tiling).commit()


@gluon.jit
def _own_rows(pipeline: Pipeline, q: Pipeline, GROUP: gl.constexpr, DIM: gl.constexpr) -> gl.tuple:
    chunks = tiles.chunks_of(pipeline.buffers, softmax.slot_in_loop(pipeline, q), DIM)
    return [chunk.slice(GROUP * MMA_ROWS, MMA_ROWS) for chunk in chunks]


@gluon.jit
def _score_gradients(
    tile: KeyTile,
    d_v: gl.tuple,
    works: Pipeline,
    q: Pipeline,
    staging: Staging,
    now: QueryStep,
    this: Step,
    GROUP: gl.constexpr,
    tiling: BackwardTiling,
) -> gl.tuple:
    """Computes P and dS. With `tiling.low_registers` it also accumulates dV, and holds P in 16 bits meanwhile."""
    DTYPE: gl.constexpr = q.buffers.dtype
    loads, attention, d_outs = tile.loads, tile.attention, tile.loads.d_out.in_step_with(q)
    keys = _own_rows(loads.k.in_step_with(works), q, GROUP, tiling.dim)
    values = _own_rows(loads.v.in_step_with(works), q, GROUP, tiling.v_dim)
    kq = tiles.start_mma_nt(keys, q.wait_for_chunks(tiling.dim))
    if not tiling.low_registers:
        d_p = tiles.start_mma_nt(values, d_outs.wait_for_chunks(tiling.v_dim))
    if tiling.defers_store:
        staging = staging.commit()
    shifted = softmax.is_shifted(loads, q)
    if tiling.prefetches:
        lse = softmax.for_columns(loads, q, LSE)
    kq = warpgroup_mma_wait(0 if tiling.low_registers else tiles.chunk_count(tiling.v_dim), deps=[kq])
    scores, derivative = softmax.masked_scores(tile, kq, shifted, q, now, GROUP)
    if not tiling.prefetches:
        lse = softmax.for_columns(loads, q, LSE)
    p = softmax.signed_p(tile, scores, lse, now)
    slope = pin(p * derivative)
    if tiling.low_registers:
        packed = pack(slope, DTYPE)
        SAME: gl.constexpr = attention.dropout is None and attention.variant.nonlinear is None
        p = unpack(packed, DTYPE) if SAME else softmax.kept_p(tile, p)
        d_outs.wait()
        slot = softmax.slot_in_loop(d_outs, q) if tiling.one_d_out else d_outs.slot()
        d_out = tiles.chunks_of(d_outs.buffers, slot, tiling.v_dim)
        d_p = tiles.start_mma_nt(values, d_out)
        running = tiles.start_accumulate(d_v, p, d_out)
        d_p, d_v = warpgroup_mma_wait(0, deps=[d_p]), tiles.wait_accumulate(0, running)
        d_outs.release()
        slope = widen(packed, DTYPE)
    else:
        if tiling.prefetches:
            delta = softmax.for_columns(loads, q, DELTA)
        p = softmax.kept_p(tile, slope if attention.variant.nonlinear is None else p)
        d_outs.wait()  # dO has long arrived, but this keeps ptxas from waiting for dP before the exponentials
        d_p = warpgroup_mma_wait(0, deps=[d_p])
    loads.v.empty.arrive_if(this.ends_tile)
    if not tiling.prefetches:
        delta = softmax.for_columns(loads, q, DELTA)
    return p, softmax.score_gradients(tile, slope, d_p, delta), d_v, staging


@gluon.jit
def _add_gradients(
    tile: KeyTile,
    d_k: gl.tuple,
    d_v: gl.tuple,
    p: gl.tensor,
    d_s: gl.tensor,
    q: Pipeline,
    exchange: Exchange,
    staging: Staging,
    pending: Step,
    GROUP: gl.constexpr,
    tiling: BackwardTiling,
) -> gl.tuple:
    """Accumulates this step's dV and dK, and the `pending` step's dQ, which is staged while dK's WGMMA runs."""
    K_CHUNKS: gl.constexpr = tiles.chunk_count(tiling.dim)
    loads, d_outs = tile.loads, tile.loads.d_out.in_step_with(q)
    slot, phase = _place(exchange, q.count)
    exchange.empty.wait(phase ^ 1, slot)
    exchange.buffers.index(slot).slice(GROUP * MMA_ROWS, MMA_ROWS).store(d_s)
    if tiling.defers_dq:
        d_q = _start_dq(loads, exchange, pending, GROUP, tiling)
        dv_running = tiles.start_accumulate(d_v, p, d_outs.chunks(tiling.v_dim))
        dk_running = tiles.start_accumulate(d_k, d_s, q.chunks(tiling.dim))
        fence_async_shared()
        exchange.full.arrive(slot)
        d_q = warpgroup_mma_wait(K_CHUNKS + tiles.chunk_count(tiling.v_dim), deps=[d_q])
        staging = _finish_dq(loads, tile.attention, exchange, staging, d_q, pending, GROUP, tiling)
        d_v = tiles.wait_accumulate(K_CHUNKS, dv_running)
        d_outs.release()
    else:
        if not tiling.low_registers:
            dv_running = tiles.start_accumulate(d_v, p, d_outs.chunks(tiling.v_dim))
        fence_async_shared()
        exchange.full.arrive(slot)
        d_q = _start_dq(loads, exchange, pending, GROUP, tiling)
        dk_running = tiles.start_accumulate(d_k, d_s, q.chunks(tiling.dim))
        if not tiling.low_registers:
            d_v = tiles.wait_accumulate(K_CHUNKS + 1, dv_running)
            d_outs.release()
        d_q = warpgroup_mma_wait(K_CHUNKS, deps=[d_q])
        staging = _finish_dq(loads, tile.attention, exchange, staging, d_q, pending, GROUP, tiling)
    d_k = tiles.wait_accumulate(0, dk_running)
    q.release()
    if GROUP + 2 < subtile_count(tiling.block_q, tiling.dim):
        d_q = _start_dq(loads, exchange, pending, GROUP + 2, tiling)
        if tiling.defers_store:
            staging = staging.commit()
        d_q = warpgroup_mma_wait(0, deps=[d_q])
        staging = _finish_dq(loads, tile.attention, exchange, staging, d_q, pending, GROUP + 2, tiling)
    return d_k, d_v, staging


@gluon.jit
def _place(exchange: Exchange, count: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Returns the slot and the barrier phase of a step's dS."""
    return (count % exchange.full.count).to(gl.int32), (count // exchange.full.count & 1).to(gl.int32)


@gluon.jit
def _start_dq(
    loads: Loads, exchange: Exchange, pending: Step, SUBTILE: gl.constexpr, tiling: BackwardTiling
) -> gl.tensor:
    WIDTH: gl.constexpr = subtile_width(tiling.block_q, tiling.dim, SUBTILE)
    slot, phase = _place(exchange, pending.count)
    if SUBTILE < 2:
        exchange.full.wait(phase, slot)
    d_s = exchange.buffers.index(slot).slice(subtile_row(tiling.block_q, SUBTILE), MMA_ROWS, dim=1)
    k_slot = (pending.k_count % loads.k.empty.count + ((pending.count + 1) >> 31)).to(gl.int32)  # as in `slot_in_loop`
    keys = tiles.columns_of(loads.k.buffers, k_slot, tiling.dim, subtile_column(tiling.block_q, SUBTILE), WIDTH)
    return start_mma(d_s.permute((1, 0)), keys)


@gluon.jit
def _finish_dq(
    loads: Loads,
    attention: Attention,
    exchange: Exchange,
    staging: Staging,
    d_q: gl.tensor,
    pending: Step,
    SUBTILE: gl.constexpr,
    tiling: BackwardTiling,
) -> Staging:
    if not tiling.defers_dq or pending.reduction != NOTHING:
        if SUBTILE + 2 >= subtile_count(tiling.block_q, tiling.dim):
            exchange.empty.arrive(_place(exchange, pending.count)[0])
            loads.k.empty.arrive_if(pending.ends_tile, (pending.k_count % loads.k.empty.count).to(gl.int32))
        staging = stage_dq(staging, d_q, pending.reduction, attention.variant.scale, SUBTILE % 2)
        if not tiling.defers_store:
            staging = staging.commit()
    return staging
