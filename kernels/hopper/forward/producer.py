"""The forward kernel's two producer warps: one schedules work tiles and loads their Q, the other streams K and V."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.attention import Attention
from ...common.block_map import MASKED
from ...common.blocks import Blocks, at_least_one, block_count, key_blocks, listed, nth_block, nth_entry
from ...common.gluon_base import Smem
from ...common.pdl import start_beside_last_kernel, wait_for_earlier_kernels
from ...common.scheduler import Schedule
from ...common.sequences import Sequence, find_sequence, queries_to_read, readable_keys
from ..parts import scheduler
from ..parts.fp8_pages import widen_block
from ..parts.kv_loader import load_kv_block
from ..parts.mask_loader import SUBTILES, load_mask
from ..parts.pipeline import Pipeline
from ..parts.scheduler import FALLBACK, FIRST_TRY, IDLE, STOP, WORK_SLOTS, Work, next_work, read_work
from ..parts.wgmma import MMA_ROWS
from .arguments import ForwardArguments, ForwardTiling

# The next work tile is taken this many blocks before the end. Later would stall, and earlier balances the SMs worse.
LEAD = gl.constexpr(4)


@gluon.jit
def first_head(work: Work, tiling: ForwardTiling) -> gl.tensor:
    return work.head * tiling.packed_heads


@gluon.jit
def first_query(work: Work, group: gl.tensor, tiling: ForwardTiling) -> gl.tensor:
    """Returns the first query of warp group `group` in a work tile."""
    return work.start + group * (MMA_ROWS // tiling.packed_heads)


@gluon.jit
def blocks_to_load(attention: Attention, sequence: Sequence, work: Work, tiling: ForwardTiling) -> Blocks:
    """Returns at least one block: queries that see no key visit the one past the end, which TMA fills with zeros."""
    blocks = key_blocks(attention.batch, sequence, work.start, tiling.block_q, tiling.block_k, tiling.first_is_partial)
    return at_least_one(sequence, listed(attention.lists, sequence, work.head, work.start, blocks), tiling.block_k)


@gluon.jit
def _work_to_redo(pipeline: Pipeline, unsafe: Smem, tiling: ForwardTiling) -> Work:
    """Returns the work that last held this slot: as FALLBACK if any of its rows left the safe range, else as IDLE."""
    ROWS: gl.constexpr = gl.BlockedLayout([2], [32], [1], [0])
    work, flags = read_work(pipeline.buffer()), gl.zeros([MMA_ROWS], gl.int32, ROWS)
    for group in gl.static_range(tiling.warp_groups):
        flags |= unsafe.index(pipeline.slot() * tiling.warp_groups + group).load(ROWS)
    again = (pipeline.count >= WORK_SLOTS) & (work.kind == FIRST_TRY) & (gl.max(flags, 0) != 0)
    return Work(gl.where(again, FALLBACK, IDLE), work.number, work.head, work.start)


@gluon.jit
def schedule_work(arguments: ForwardArguments, schedule: Schedule, counter: gl.tensor, tiling: ForwardTiling) -> None:
    """This is the scheduler warp. It stops once no tile is left, and every slot has come back with nothing to redo."""
    smem, batch = arguments.smem, arguments.attention.batch
    works, q = smem.work, smem.q
    index, used_up, idle_slots = gl.program_id(0), 0, 0
    if schedule.listed is None:  # no other warp touches memory until it is given work
        wait_for_earlier_kernels()
    else:
        start_beside_last_kernel()
        used_up = 1
    while idle_slots < WORK_SLOTS:
        smem.near_end.wait((works.count & 1).to(gl.int32) ^ 1)
        if used_up != 0:
            index = scheduler.next_index(counter, schedule)
        works.acquire()
        work = _work_to_redo(works, smem.unsafe, tiling)
        if work.kind == IDLE:
            work, index = scheduler.find_work(index, counter, schedule, batch)
        used_up, idle_slots = (work.kind == FIRST_TRY).to(gl.int32), gl.where(work.kind == IDLE, idle_slots + 1, 0)
        scheduler.publish(works, gl.where(idle_slots == WORK_SLOTS, STOP, work.kind), work)
        works = works.advance()
        if work.kind != IDLE:
            queries = queries_to_read(batch, find_sequence(batch, work.number))
            for group in gl.static_range(tiling.warp_groups):
                q.load(arguments.q, queries, first_head(work, tiling), first_query(work, group, tiling))
                q = q.advance()
    if schedule.listed is not None and gl.program_id(0) == gl.num_programs(0) - 1:
        wait_for_earlier_kernels()


@gluon.jit
def _load_v(
    arguments: ForwardArguments, v: Pipeline, sequence: Sequence, head: gl.tensor, key: gl.tensor, tiling: ForwardTiling
) -> None:
    """Loads V with zeros before the window. The scores of those keys are masked, but 0 × NaN would be NaN."""
    begin = None if arguments.attention.batch.window_left is None else sequence.key_begin
    load_kv_block(v, arguments.kv.v, arguments.kv.layout, readable_keys(sequence), head, key, begin, tiling.widens)


@gluon.jit
def produce_kv(arguments: ForwardArguments, tiling: ForwardTiling) -> None:
    """This warp loads K one block ahead of V, as the consumers need them. It skips V if that has a warp of its own."""
    smem, batch, kv, mask = arguments.smem, arguments.attention.batch, arguments.kv, arguments.mask
    works, k = smem.work, smem.k
    work = read_work(works.wait())
    while work.kind != STOP:
        works.release()
        if work.kind == IDLE:
            smem.near_end.arrive()
        else:
            sequence = find_sequence(batch, work.number)
            blocks, keys = blocks_to_load(arguments.attention, sequence, work, tiling), readable_keys(sequence)
            count, head, previous = block_count(blocks), first_head(work, tiling) // batch.group, work.start
            for n in range(count + 1):
                if n == gl.maximum(count - LEAD, 0):
                    smem.near_end.arrive()
                first_key = nth_block(blocks, n, tiling.block_k)
                if n < count:
                    if mask is not None and (nth_entry(blocks, n) & MASKED) != 0:
                        k.advance(n).load(kv.k, keys, head, first_key, SUBTILES * mask.descriptor.block_type.nbytes)
                        load_mask(mask, smem.mask, k.advance(n), (work.number, work.head, work.start, first_key), False)
                    else:
                        load_kv_block(k.advance(n), kv.k, kv.layout, keys, head, first_key, None, tiling.widens)
                if not tiling.has_v_producer and n > 0:
                    _load_v(arguments, smem.v.in_step_with(k).advance(n - 1), sequence, head, previous, tiling)
                previous = first_key
            k = k.advance(count)
        works, work = next_work(works)


@gluon.jit
def produce_v(arguments: ForwardArguments, tiling: ForwardTiling) -> None:
    batch, works, v = arguments.attention.batch, arguments.smem.work, arguments.smem.v
    work = read_work(works.wait())
    while work.kind != STOP:
        works.release()
        if work.kind != IDLE:
            sequence = find_sequence(batch, work.number)
            blocks = blocks_to_load(arguments.attention, sequence, work, tiling)
            head = first_head(work, tiling) // batch.group
            for n in range(block_count(blocks)):
                _load_v(arguments, v, sequence, head, nth_block(blocks, n, tiling.block_k), tiling)
                v = v.advance()
        works, work = next_work(works)


@gluon.jit
def widen_blocks(arguments: ForwardArguments, landed: Pipeline, wide: Pipeline, tiling: ForwardTiling) -> None:
    """Over FP8 pages, one warp runs this for K, and one for V."""
    attention, works = arguments.attention, arguments.smem.work
    work = read_work(works.wait())
    while work.kind != STOP:
        works.release()
        if work.kind != IDLE:
            sequence = find_sequence(attention.batch, work.number)
            for _ in range(block_count(blocks_to_load(attention, sequence, work, tiling))):
                wide = widen_block(landed, wide)
        works, work = next_work(works)
