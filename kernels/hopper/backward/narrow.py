"""The backward kernel for head dims up to 192 and 128: a program owns 128 keys, and sweeps the queries that see them.

Each of two consumer warp groups keeps dK and dV of 64 keys in registers. dQ needs all the keys, so the groups exchange
dS through shared memory, and each computes every other part of dQ. Where `tiling.lags`, they do that a step late, so
that neither waits for the other's dS.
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
from ..parts.mbarriers import Barriers, allocate_barriers
from ..parts.pipeline import Pipeline
from ..parts.scheduler import STOP, WORK_SLOTS, read_work
from ..parts.tiles import (
    accumulators,
    columns_of,
    in_panels,
    rows_of,
    run_count,
    runs_of,
    start_adding,
    start_dot_rows,
    wait_for_sums,
)
from ..parts.wgmma import MMA_ROWS, pack, pin, start_mma, unpack, widen
from .arguments import BackwardArguments, BackwardTensors, BackwardTiling, Loads
from .outbox import NOTHING, Outbox, allocate_outbox, fate_of, fill_dq, post_panels, write
from .producer import allocate_loads, produce
from .scores import (
    KeyTile,
    describe_tile,
    for_columns,
    is_shifted,
    kept_p,
    masked_scores,
    score_gradients,
    signed_p,
    slot_in_loop,
)
from .sums import part_column, part_count, part_row, part_width


class Exchange(NamedTuple):
    """dS, on its way from each warp group to both. It moves in step with Q."""

    buffers: Smem
    full: Barriers
    empty: Barriers


class Step(NamedTuple):
    """What it takes to compute a step's dQ."""

    count: gl.tensor  # of Q's pipeline
    k_count: gl.tensor
    fate: gl.tensor
    ends_tile: gl.tensor


@gluon.jit
def narrow_kernel(
    tensors: BackwardTensors, attention: Attention, schedule: Schedule, counter: gl.tensor, tiling: BackwardTiling
) -> None:
    HELD: gl.constexpr = 2 if tiling.lags else 1  # tiles of K, and of dS
    LOADS: gl.constexpr = (WORK_SLOTS, 10), (HELD, 8), (1, 8), (tiling.stages, 8), (tiling.stages, 8)
    EXCHANGE: gl.constexpr = (HELD, 8), (HELD, 8)
    FIRST: gl.constexpr = (tiling.first_parcels, 4), (tiling.first_parcels, 1)
    SECOND: gl.constexpr = (tiling.second_parcels, 4), (tiling.second_parcels, 1)
    barriers = allocate_barriers(LOADS + EXCHANGE + FIRST + SECOND)
    arguments = BackwardArguments(tensors, allocate_loads(tensors, barriers, tiling), attention)
    SHAPE: gl.constexpr = [HELD, tiling.block_k, tiling.block_q]
    d_s = gl.allocate_shared_memory(tensors.q.descriptor.dtype, SHAPE, gl.NVMMASharedLayout(128, 16))
    exchange = Exchange(d_s, barriers[5], barriers[6])
    first = allocate_outbox(tensors.d_k, barriers[7], barriers[8])
    second = allocate_outbox(tensors.d_k, barriers[9], barriers[10])
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (arguments, exchange, first, 0, tiling)),
            (_consume, (arguments, exchange, second, 1, tiling)),
            (produce, (arguments, schedule, counter, tiling)),
            (write, (arguments, first, 0, tiling)),
            (write, (arguments, second, 1, tiling)),
        ],
        [4, 1, 1, 1],
        [240, 24, 24, 24],
    )


@gluon.jit
def _consume(
    arguments: BackwardArguments, exchange: Exchange, outbox: Outbox, GROUP: gl.constexpr, tiling: BackwardTiling
) -> None:
    tensors, loads, attention = arguments
    batch, works, q = attention.batch, loads.work, loads.q
    work = read_work(works.wait())
    before = Step(q.count - 1, q.count + 0, work.kind * 0 + NOTHING, work.kind < 0)
    while work.kind != STOP:
        works.release()
        tile = KeyTile(tensors, loads, attention, *describe_tile(arguments, work, GROUP * MMA_ROWS, tiling))
        d_k, d_v, first_head = accumulators(tiling.dim), accumulators(tiling.v_dim), work.head * tensors.heads
        now = first_query_step(batch, tile.blocks, first_head, tiling.block_k, tiling.block_q)
        loads.v.in_step_with(works).wait()
        loads.k.in_step_with(works).wait()
        for left in range(block_count(tile.blocks) * tensors.heads, 0, -1):
            this = Step(q.count, works.count, fate_of(tile.neighbours, now.block, tiling), left == 1)
            p, d_s, d_v, outbox = _score_gradients(tile, d_v, works, q, outbox, now, this, GROUP, tiling)
            owed = before if tiling.lags else this
            d_k, d_v, outbox = _add_gradients(tile, d_k, d_v, p, d_s, q, exchange, outbox, owed, GROUP, tiling)
            q, now = q.advance(), next_query_step(batch, tile.blocks, now, first_head, tensors.heads)
            if tiling.lags:
                before = Step(q.count - 1, this.k_count, this.fate, this.ends_tile)
        if tiling.posts_late:
            outbox = outbox.post()
        d_k, d_v = [run * attention.variant.scale for run in d_k], [with_gain(attention.dropout, run) for run in d_v]
        outbox = post_panels(outbox, in_panels(d_v) + in_panels(d_k))
        works = works.advance()
        work = read_work(works.wait())
    if tiling.lags:
        d_q = warpgroup_mma_wait(0, deps=[_start_dq(loads, exchange, before, GROUP, tiling)])
        _finish_dq(loads, attention, exchange, outbox, d_q, before, GROUP, tiling).post()


@gluon.jit
def _own_rows(pipeline: Pipeline, q: Pipeline, GROUP: gl.constexpr, DIM: gl.constexpr) -> gl.tuple:
    return rows_of(runs_of(pipeline.buffers, slot_in_loop(pipeline, q), DIM), GROUP * MMA_ROWS, MMA_ROWS)


@gluon.jit
def _score_gradients(
    tile: KeyTile,
    d_v: gl.tuple,
    works: Pipeline,
    q: Pipeline,
    outbox: Outbox,
    now: QueryStep,
    this: Step,
    GROUP: gl.constexpr,
    tiling: BackwardTiling,
) -> gl.tuple:
    """P and dS. With `tiling.frugal`, P goes into dV here, and waits for dP in 16 bits."""
    DTYPE: gl.constexpr = q.buffers.dtype
    loads, attention, d_outs = tile.loads, tile.attention, tile.loads.d_out.in_step_with(q)
    keys = _own_rows(loads.k.in_step_with(works), q, GROUP, tiling.dim)
    values = _own_rows(loads.v.in_step_with(works), q, GROUP, tiling.v_dim)
    kq = start_dot_rows(keys, q.wait_for_runs(tiling.dim))
    if not tiling.frugal:
        d_p = start_dot_rows(values, d_outs.wait_for_runs(tiling.v_dim))
    if tiling.posts_late:
        outbox = outbox.post()
    shifted = is_shifted(loads, q)
    if tiling.prefetches:
        lse = for_columns(loads, q, LSE)
    kq = warpgroup_mma_wait(0 if tiling.frugal else run_count(tiling.v_dim), deps=[kq])
    scores, derivative = masked_scores(tile, kq, shifted, q, now, GROUP)
    if not tiling.prefetches:
        lse = for_columns(loads, q, LSE)
    p = signed_p(tile, scores, lse, now)
    slope = pin(p * derivative)
    if tiling.frugal:
        packed = pack(slope, DTYPE)
        SAME: gl.constexpr = attention.dropout is None and attention.variant.nonlinear is None
        p = unpack(packed, DTYPE) if SAME else kept_p(tile, p)
        d_out = d_outs.wait_for_runs(tiling.v_dim)
        d_p = start_dot_rows(values, d_out)
        running = start_adding(d_v, p, d_out)
        d_p, d_v = warpgroup_mma_wait(0, deps=[d_p]), wait_for_sums(0, running)
        d_outs.release()
        slope = widen(packed, DTYPE)
    else:
        if tiling.prefetches:
            delta = for_columns(loads, q, DELTA)
        p = kept_p(tile, slope if attention.variant.nonlinear is None else p)
        d_outs.wait()  # long over, but it keeps ptxas from waiting for dP before the exponentials
        d_p = warpgroup_mma_wait(0, deps=[d_p])
    loads.v.empty.arrive_if(this.ends_tile)
    if not tiling.prefetches:
        delta = for_columns(loads, q, DELTA)
    return p, score_gradients(tile, slope, d_p, delta), d_v, outbox


@gluon.jit
def _add_gradients(
    tile: KeyTile,
    d_k: gl.tuple,
    d_v: gl.tuple,
    p: gl.tensor,
    d_s: gl.tensor,
    q: Pipeline,
    exchange: Exchange,
    outbox: Outbox,
    owed: Step,
    GROUP: gl.constexpr,
    tiling: BackwardTiling,
) -> gl.tuple:
    """dV and dK of this step, and dQ of step `owed`. dQ goes into its parcel while dK is under way."""
    K_RUNS: gl.constexpr = run_count(tiling.dim)
    loads, d_outs = tile.loads, tile.loads.d_out.in_step_with(q)
    slot, phase = _place(exchange, q.count)
    exchange.empty.wait(phase ^ 1, slot)
    exchange.buffers.index(slot).slice(GROUP * MMA_ROWS, MMA_ROWS).store(d_s)
    if tiling.lags:
        d_q = _start_dq(loads, exchange, owed, GROUP, tiling)
        dv_running = start_adding(d_v, p, d_outs.runs(tiling.v_dim))
        dk_running = start_adding(d_k, d_s, q.runs(tiling.dim))
        fence_async_shared()
        exchange.full.arrive(slot)
        d_q = warpgroup_mma_wait(K_RUNS + run_count(tiling.v_dim), deps=[d_q])
        outbox = _finish_dq(loads, tile.attention, exchange, outbox, d_q, owed, GROUP, tiling)
        d_v = wait_for_sums(K_RUNS, dv_running)
        d_outs.release()
    else:
        if not tiling.frugal:
            dv_running = start_adding(d_v, p, d_outs.runs(tiling.v_dim))
        fence_async_shared()
        exchange.full.arrive(slot)
        d_q = _start_dq(loads, exchange, owed, GROUP, tiling)
        dk_running = start_adding(d_k, d_s, q.runs(tiling.dim))
        if not tiling.frugal:
            d_v = wait_for_sums(K_RUNS + 1, dv_running)
            d_outs.release()
        d_q = warpgroup_mma_wait(K_RUNS, deps=[d_q])
        outbox = _finish_dq(loads, tile.attention, exchange, outbox, d_q, owed, GROUP, tiling)
    d_k = wait_for_sums(0, dk_running)
    q.release()
    if GROUP + 2 < part_count(tiling.block_q, tiling.dim):
        d_q = _start_dq(loads, exchange, owed, GROUP + 2, tiling)
        if tiling.posts_late:
            outbox = outbox.post()
        d_q = warpgroup_mma_wait(0, deps=[d_q])
        outbox = _finish_dq(loads, tile.attention, exchange, outbox, d_q, owed, GROUP + 2, tiling)
    return d_k, d_v, outbox


@gluon.jit
def _place(exchange: Exchange, count: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The slot and the phase of a step's dS."""
    return (count % exchange.full.count).to(gl.int32), (count // exchange.full.count & 1).to(gl.int32)


@gluon.jit
def _start_dq(loads: Loads, exchange: Exchange, owed: Step, PART: gl.constexpr, tiling: BackwardTiling) -> gl.tensor:
    WIDTH: gl.constexpr = part_width(tiling.block_q, tiling.dim, PART)
    slot, phase = _place(exchange, owed.count)
    if PART < 2:
        exchange.full.wait(phase, slot)
    d_s = exchange.buffers.index(slot).slice(part_row(tiling.block_q, PART), MMA_ROWS, dim=1)
    k_slot = (owed.k_count % loads.k.empty.count + ((owed.count + 1) >> 31)).to(gl.int32)  # as in `slot_in_loop`
    keys = columns_of(loads.k.buffers, k_slot, tiling.dim, part_column(tiling.block_q, PART), WIDTH)
    return start_mma(d_s.permute((1, 0)), keys)


@gluon.jit
def _finish_dq(
    loads: Loads,
    attention: Attention,
    exchange: Exchange,
    outbox: Outbox,
    d_q: gl.tensor,
    owed: Step,
    PART: gl.constexpr,
    tiling: BackwardTiling,
) -> Outbox:
    if not tiling.lags or owed.fate != NOTHING:
        if PART + 2 >= part_count(tiling.block_q, tiling.dim):
            exchange.empty.arrive(_place(exchange, owed.count)[0])
            loads.k.empty.arrive_if(owed.ends_tile, (owed.k_count % loads.k.empty.count).to(gl.int32))
        outbox = fill_dq(outbox, d_q, owed.fate, attention.variant.scale, PART % 2)
        if not tiling.posts_late:
            outbox = outbox.post()
    return outbox
