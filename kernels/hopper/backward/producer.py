"""The backward kernels' producer warp: it schedules tiles of keys, and streams the queries that see them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.block_map import MASKED
from ...common.blocks import Blocks, block_count, first_query_step, listed, next_query_step, query_blocks
from ...common.pdl import wait_for_earlier_kernels
from ...common.prepare import STATISTICS
from ...common.scheduler import Schedule, first_slot
from ...common.sequences import Sequence, find_sequence, readable_keys
from ..parts.compat import tma_load
from ..parts.mask_loader import SUBTILES, load_mask, mask_buffers
from ..parts.pipeline import tma_pipeline
from ..parts.scheduler import IDLE, STOP, Work, find_work, next_index, publish, work_pipeline
from .arguments import BackwardArguments, BackwardTensors, BackwardTiling, Loads


@gluon.jit
def allocate_loads(tensors: BackwardTensors, free: gl.tuple, tiling: BackwardTiling) -> Loads:
    """Allocates the five pipelines that the producer fills. `free` holds their empty barriers."""
    k = tma_pipeline(tensors.k, tiling.block_k, tiling.dim, free[1])
    v = tma_pipeline(tensors.v, tiling.block_k, tiling.v_dim, free[2])
    q = tma_pipeline(tensors.q, tiling.block_q, tiling.dim, free[3])
    d_out = tma_pipeline(tensors.d_out, tiling.block_q, tiling.v_dim, free[4])
    SLOTS: gl.constexpr = [tiling.stages, STATISTICS, tiling.block_q]
    statistics = gl.allocate_shared_memory(gl.float32, SLOTS, tensors.statistics.layout)
    work = work_pipeline(free[0])
    return Loads(work, k, v, q, d_out, statistics, mask_buffers(tensors.mask, tiling.stages, statistics))


@gluon.jit
def blocks_to_sweep(arguments: BackwardArguments, sequence: Sequence, work: Work, tiling: BackwardTiling) -> Blocks:
    """Returns a tile's query blocks. There is at least one, since the scheduler skips a tile that no query sees."""
    blocks = query_blocks(arguments.attention.batch, sequence, work.start, tiling.block_k, tiling.block_q)
    return listed(arguments.attention.lists, sequence, work.head * arguments.tensors.heads, work.start, blocks)


@gluon.jit
def produce(arguments: BackwardArguments, schedule: Schedule, counter: gl.tensor, tiling: BackwardTiling) -> None:
    tensors, loads, batch = arguments.tensors, arguments.loads, arguments.attention.batch
    MORE: gl.constexpr = tensors.statistics.block_type.nbytes
    works, q, mask, kind = loads.work, loads.q, tensors.mask, gl.program_id(0) * 0 + IDLE
    wait_for_earlier_kernels()  # no other warp touches memory until it is given work
    while kind != STOP:
        work = find_work(next_index(counter, schedule), counter, schedule, batch, arguments.attention.lists)[0]
        kind = gl.where(work.kind == IDLE, STOP, work.kind)
        works.acquire()
        publish(works, kind, work)
        sequence, first_head = find_sequence(batch, work.number), work.head * tensors.heads
        blocks = blocks_to_sweep(arguments, sequence, work, tiling)
        now = first_query_step(batch, blocks, first_head, tensors.heads, tiling.block_k, tiling.block_q)
        for n in range(gl.where(kind == STOP, 0, block_count(blocks) * tensors.heads)):
            first_query = now.block * tiling.block_q
            if mask is not None and (now.entry & MASKED) != 0:
                MASK_BYTES: gl.constexpr = SUBTILES * mask.descriptor.block_type.nbytes
                q.load(tensors.q, sequence.q, now.head, first_query, MORE + MASK_BYTES)
                load_mask(mask, loads.mask, q, (work.number, now.head, first_query, work.start), True)
            else:
                q.load(tensors.q, sequence.q, now.head, first_query, MORE)
            slot = first_slot(tensors.by_queries, batch, sequence, work.number, now.head) + now.block
            tma_load(tensors.statistics, [slot * STATISTICS, 0], q.full_barrier(), loads.statistics.index(q.slot()))
            loads.d_out.in_step_with(q).load(tensors.d_out, sequence.q, now.head, first_query)
            q = q.advance()
            if n == 0:  # K and V come free later than Q and dO, and are loaded in the order that they do
                keys, kv_head = readable_keys(sequence), first_head // batch.group
                if tiling.defers_dq:
                    loads.k.in_step_with(works).load(tensors.k, keys, kv_head, work.start)
                loads.v.in_step_with(works).load(tensors.v, keys, kv_head, work.start)
                if not tiling.defers_dq:
                    loads.k.in_step_with(works).load(tensors.k, keys, kv_head, work.start)
            now = next_query_step(batch, blocks, now, first_head, tensors.heads)
        works = works.advance()
