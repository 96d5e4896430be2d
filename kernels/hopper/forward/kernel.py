"""The Hopper forward kernel: two producer warps, and two or four consumer warp groups of 64 queries each.

A work tile that leaves the fixed maximum's safe range is handed back to the scheduler warp, which hands it out again.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from ...common.attention import Attention
from ...common.blocks import block_count, leading_count, narrow_to
from ...common.dropout import seed_philox
from ...common.fixed_max import in_safe_range
from ...common.gluon_base import Smem, sync_warps
from ...common.kv_layout import KVLayout, descale, descale_scores
from ...common.numerics import INF
from ...common.scheduler import Schedule
from ...common.sequences import find_sequence
from ...common.softmax import Softmax, Statistics, finish_softmax
from ..parts.compat import tma_store
from ..parts.kv_loader import TmaKV
from ..parts.mask_loader import TmaMask, mask_buffers
from ..parts.mbarriers import allocate_barriers
from ..parts.pipeline import Pipeline, open_pipeline, tma_pipeline
from ..parts.scheduler import FALLBACK, IDLE, STOP, WORK_SLOTS, Work, next_work, read_work, work_pipeline
from ..parts.tiles import ATOM, columns_of, in_atoms, in_registers, start_mma_nt, tile_width
from ..parts.tma import TmaTensor, coordinates, tma_buffers, wait_until_stored
from ..parts.warps import own_warp_group
from ..parts.wgmma import MMA_ROWS, scale_rows
from .arguments import ForwardArguments, ForwardSmem, ForwardTiling
from .mainloop import QueryTile, finish_pv, first_step, own_rows, start_pv, step
from .producer import blocks_to_load, first_head, first_query, produce_kv, produce_v, schedule_work, widen_blocks

# Triton is told these registers for a thread, on average and in a producer. `ReplicateConsumer` sets the real ones.
COMPILED_REGISTERS, COMPILED_PRODUCER_REGISTERS = 168, gl.constexpr(88)


@gluon.jit
def forward_kernel(
    q: TmaTensor,
    out: TmaTensor,
    kv: TmaKV,
    mask: TmaMask | None,
    statistics: Statistics,
    attention: Attention,
    schedule: Schedule,
    counter: gl.tensor,
    tiling: ForwardTiling,
) -> None:
    GROUPS: gl.constexpr = tiling.warp_groups
    Q_SLOTS: gl.constexpr = tiling.q_stages * GROUPS
    WARPS: gl.constexpr = 4 * GROUPS
    READERS: gl.constexpr = WARPS + 1 + tiling.has_v_producer + 2 * tiling.widens
    work_free, q_free, k_free, v_free, near_end, idle = allocate_barriers(
        ((WORK_SLOTS, READERS), (Q_SLOTS, 4), (tiling.stages, WARPS), (tiling.stages, WARPS), (1, 1), (1, 1))
    )
    queries = tma_pipeline(q, MMA_ROWS, tiling.dim, q_free)
    k = tma_pipeline(kv.k, tiling.block_k, tiling.dim, k_free)
    v = tma_pipeline(kv.v, tiling.block_k, tiling.v_dim, v_free)
    outs = queries.buffers if tiling.out_through_q else tma_buffers(out, GROUPS, MMA_ROWS, tiling.v_dim)
    unsafe = gl.allocate_shared_memory(gl.int32, [WORK_SLOTS * GROUPS, MMA_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ones = outs
    if tiling.row_sum_mma:
        ones = gl.allocate_shared_memory(outs.dtype, [8, tiling.block_k], gl.NVMMASharedLayout(128, 16))
        ones.store(gl.full(ones.shape, 1, ones.dtype, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])))
    masks = mask_buffers(mask, tiling.stages, outs)
    smem = ForwardSmem(work_pipeline(work_free), queries, k, v, masks, outs, ones, unsafe, near_end, idle)
    if tiling.widens:
        landed_k, landed_v = open_pipeline(k.buffers, k_free), open_pipeline(v.buffers, v_free)
    fence_async_shared()

    arguments = ForwardArguments(q, out, kv, mask, statistics, attention, smem)
    if tiling.widens:
        landed = ForwardSmem(smem.work, queries, landed_k, landed_v, masks, outs, ones, unsafe, near_end, idle)
        gl.warp_specialize(
            [
                (_consume, (arguments, tiling)),
                (produce_kv, (ForwardArguments(q, out, kv, mask, statistics, attention, landed), tiling)),
                (schedule_work, (arguments, schedule, counter, tiling)),
                (widen_blocks, (arguments, landed_k, k, tiling)),
                (widen_blocks, (arguments, landed_v, v, tiling)),
            ],
            [1, 1, 1, 1],
            [COMPILED_PRODUCER_REGISTERS for _ in (0, 1, 2, 3)],
        )
    elif tiling.has_v_producer:
        gl.warp_specialize(
            [
                (_consume, (arguments, tiling)),
                (produce_kv, (arguments, tiling)),
                (schedule_work, (arguments, schedule, counter, tiling)),
                (produce_v, (arguments, tiling)),
            ],
            [1, 1, 1],
            [COMPILED_PRODUCER_REGISTERS, COMPILED_PRODUCER_REGISTERS, COMPILED_PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (arguments, tiling)),
                (produce_kv, (arguments, tiling)),
                (schedule_work, (arguments, schedule, counter, tiling)),
            ],
            [1, 1],
            [COMPILED_PRODUCER_REGISTERS, COMPILED_PRODUCER_REGISTERS],
        )


@gluon.jit
def _consume(arguments: ForwardArguments, tiling: ForwardTiling) -> None:
    smem, group = arguments.smem, own_warp_group()
    works, q, v = smem.work, smem.q.advance(group), smem.v
    work = read_work(works.wait())
    while work.kind != STOP:
        if work.kind != IDLE:
            q, v = q.advance(tiling.warp_groups), _attend(arguments, work, group, works, q, v, tiling)
        works.release()
        works, work = next_work(works)
    tma.store_wait(0)


@gluon.jit
def _attend(
    arguments: ForwardArguments,
    work: Work,
    group: gl.tensor,
    works: Pipeline,
    queries: Pipeline,
    v: Pipeline,
    tiling: ForwardTiling,
) -> Pipeline:
    """Computes one warp group's rows of one work tile. Returns `v`, advanced past the tile's blocks."""
    smem = arguments.smem
    if tiling.skips_blocks:
        tile, skipped = _open_tile(arguments.attention, arguments.kv.layout, work, group, tiling)
        for _ in range(skipped):
            smem.k.in_step_with(v).wait()
            smem.k.in_step_with(v).release()
            v.wait()
            v.release()
            v = v.advance()
    q, k = queries.wait_for_chunks(tiling.dim), smem.k.in_step_with(v)
    if tiling.q_in_registers:
        q = in_registers(q, tiling.block_k)
    qk = start_mma_nt(q, k.wait_for_chunks(tiling.dim))
    if not tiling.skips_blocks:  # done after the first WGMMA has started, so that the two overlap
        tile = _open_tile(arguments.attention, arguments.kv.layout, work, group, tiling)[0]
    state, count = first_step(arguments, tile, warpgroup_mma_wait(0, deps=[qk]), k, tiling), block_count(tile.blocks)
    for n in range(1, tile.online_steps):
        state, v = step(arguments, tile, state, q, v, n, tiling, True), v.advance()
    for n in range(tile.online_steps, count):
        state, v = step(arguments, tile, state, q, v, n, tiling, False), v.advance()
    if not tiling.out_through_q:
        queries.release()

    row_sum, out = finish_pv(start_pv(arguments, tile, state, v, count - 1, tiling), v, tiling)
    row_sum = gl.max(row_sum, 1) if tiling.row_sum_mma else gl.sum(row_sum, 1)
    total = Softmax(state.row_max, gl.convert_layout(row_sum, state.row_max.type.layout), out)
    unsafe = smem.unsafe.index(works.slot() * tiling.warp_groups + group)
    _store_results(arguments, tile, total, group, unsafe, tiling)
    if tiling.out_through_q:
        tma.store_wait(0)
        queries.release()
    return v.advance()


@gluon.jit
def _open_tile(
    attention: Attention, kv: KVLayout, work: Work, group: gl.tensor, tiling: ForwardTiling
) -> tuple[QueryTile, gl.tensor]:
    """Returns a warp group's view of a work tile, and how many of the loaded key blocks it skips."""
    batch, head, first = attention.batch, first_head(work, tiling), first_query(work, group, tiling)
    sequence = find_sequence(batch, work.number)
    blocks = blocks_to_load(attention, sequence, work, tiling)
    loaded = block_count(blocks)
    if tiling.skips_blocks:
        blocks = narrow_to(batch, sequence, blocks, first, first + MMA_ROWS // tiling.packed_heads - 1, tiling.block_k)
    fallback = (work.kind == FALLBACK) | (sequence.holes != 0)
    if tiling.always_fallback:
        fallback = gl.to_tensor(True)
    online_steps = gl.where(fallback, block_count(blocks), leading_count(blocks))
    if attention.lists is not None:
        online_steps = gl.minimum(online_steps, block_count(blocks))
    philox = seed_philox(attention.dropout, batch, sequence, head)
    if work.kind == FALLBACK:  # the first try's output must not land after this one's
        wait_until_stored()
    factor = descale_scores(kv, sequence.number, head // batch.group, gl.to_tensor(1.0))
    tile = QueryTile(sequence, head, group, first, blocks, online_steps, fallback, philox, factor)
    return tile, loaded - block_count(blocks)


@gluon.jit
def _store_results(
    arguments: ForwardArguments, tile: QueryTile, state: Softmax, group: gl.tensor, unsafe: Smem, tiling: ForwardTiling
) -> None:
    """Store the output and the statistics, and flag the rows that must be redone."""
    ROWS: gl.constexpr = state.row_max.type.layout
    ROOM: gl.constexpr = tiling.dim if tiling.out_through_q else tiling.v_dim
    BOX_WIDTH: gl.constexpr = arguments.smem.out.shape[5]
    buffers, queries = arguments.smem.out, tile.sequence.q
    rows, heads = own_rows(arguments, tile, gl.arange(0, MMA_ROWS, ROWS))
    safe = in_safe_range(arguments.attention.variant, state.row_max, state.row_sum)
    if tiling.fixed_max and buffers.dtype == gl.bfloat16:  # products of finite fp16 values cannot overflow
        for chunk in gl.static_range(len(state.out)):
            safe &= gl.abs(gl.convert_layout(gl.sum(state.out[chunk], 1), ROWS)) < INF
    safe &= (state.row_max != -INF) | (tile.online_steps >= block_count(tile.blocks))  # fixed steps need a maximum
    failed = (rows < queries.length) & ~safe & ~tile.fallback

    factor = finish_softmax(arguments.statistics, arguments.attention, state, queries, rows, heads)
    kv_head = tile.head // arguments.attention.batch.group
    factor = descale(arguments.kv.layout.v_descale, tile.sequence.number, kv_head, factor)
    tma.store_wait(0)
    sync_warps()  # the last output has left its buffer, and all four warps are done with Q
    unsafe.store(failed.to(gl.int32))
    chunks = in_atoms(state.out) if BOX_WIDTH == ATOM else state.out
    for chunk in gl.static_range(len(chunks)):
        target = columns_of(buffers, group, ROOM, chunk * ATOM, chunks[chunk].shape[1])
        target.store(scale_rows(chunks[chunk], factor).to(buffers.dtype))
    fence_async_shared()
    sync_warps()
    for column in gl.static_range(0, tiling.v_dim, BOX_WIDTH):
        at = coordinates(arguments.out, queries, tile.head, tile.first_query, column)
        box = buffers.index(group * (tile_width(ROOM) // BOX_WIDTH) + column // BOX_WIDTH)
        tma_store(arguments.out.descriptor, at, box)
