"""The persistent tile scheduler.

There is one program on each SM. One of its warps takes the next work tile from a global counter whenever the program
is running out of work, and tells the others through a pipeline. So tiles of any mix of lengths even out, with no table
from the host.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...common.blocks import BlockLists, find_list, key_origin
from ...common.gluon_base import Smem, sync_warps
from ...common.scheduler import Schedule, find_tile, tile_count
from ...common.sequences import Batch, is_seen
from .mbarriers import Barriers
from .pipeline import Pipeline, open_pipeline
from .warps import in_every_thread, uniform

WORK_SLOTS = gl.constexpr(2)
# The kinds of work. FALLBACK is a forward tile whose first try, with a fixed maximum, left the safe range.
STOP, IDLE, FIRST_TRY, FALLBACK = (gl.constexpr(kind) for kind in range(4))


class Work(NamedTuple):
    """A `WorkTile`, and what to do with it."""

    kind: gl.tensor
    number: gl.tensor
    head: gl.tensor
    start: gl.tensor


@gluon.jit
def work_pipeline(empty: Barriers) -> Pipeline:
    slots = gl.allocate_shared_memory(gl.int32, [WORK_SLOTS, 4], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return open_pipeline(slots, empty)


@gluon.jit
def next_index(counter: gl.tensor, schedule: Schedule) -> gl.tensor:
    """Takes the next tile's index from the global counter. The last index that is taken wraps the counter back to 0.

    A program's first tile of queries is its own number. Its first tile of keys comes from the counter, because those
    wait for earlier tiles, which must therefore belong to programs that are running. So does its first tile in a
    serving step, where the program may start late.
    """
    TEXT: gl.constexpr = (
        "{ .reg .pred first; .reg .b32 lane; elect.sync lane|first, -1; mov.u32 $0, 0;"
        " @first atom.relaxed.gpu.global.inc.u32 $0, [$1], $2; shfl.sync.idx.b32 $0, $0, lane, 31, -1; }"
    )
    given = gl.num_programs(0) if schedule.of_keys is None and schedule.listed is None else 0
    last = tile_count(schedule) + gl.num_programs(0) - given - 1
    return given + gl.inline_asm_elementwise(TEXT, "=&r,l,r", [counter, last], gl.int32, is_pure=False, pack=1)


@gluon.jit
def find_work(
    index: gl.tensor, counter: gl.tensor, schedule: Schedule, batch: Batch, lists: BlockLists | None = None
) -> tuple[Work, gl.tensor]:
    """Returns the first tile from `index` on that has queries, or keys that are seen, and its index; or else IDLE."""
    work = Work(index * 0 + IDLE, index * 0, index * 0, index * 0)
    while (work.kind == IDLE) & (index < tile_count(schedule)):
        tile, sequence = find_tile(schedule, batch, index)
        if schedule.of_keys is None:
            start, end = tile.start, sequence.q.length
        else:
            start, end = tile.start + key_origin(batch, sequence), gl.where(is_seen(sequence), sequence.key_end, 0)
            if lists is not None:
                head = tile.head * (batch.heads // schedule.heads)
                end = gl.where(find_list(lists, tile.number, head, start).count > 0, end, 0)
        work = Work(uniform(gl.where(start < end, FIRST_TRY, IDLE)), tile.number, tile.head, start)
        if work.kind == IDLE:
            index = next_index(counter, schedule)
    return work, index


@gluon.jit
def publish(pipeline: Pipeline, kind: gl.tensor, work: Work) -> None:
    """Writes a work item for the other roles. The caller must have acquired the pipeline's slot."""
    field = gl.arange(0, 4, in_every_thread(4, 1))
    first_half, second_half = gl.where(field == 0, kind, work.number), gl.where(field == 2, work.head, work.start)
    pipeline.buffer().store(gl.where(field < 2, first_half, second_half))
    sync_warps()
    mbarrier.arrive(pipeline.full_barrier())


@gluon.jit
def read_work(buffer: Smem) -> Work:
    fields = buffer.load(in_every_thread(4, gl.num_warps()))
    return Work(_pick(fields, 0), _pick(fields, 1), _pick(fields, 2), _pick(fields, 3))


@gluon.jit
def next_work(pipeline: Pipeline) -> tuple[Pipeline, Work]:
    pipeline = pipeline.advance()
    return pipeline, read_work(pipeline.wait())


@gluon.jit
def _pick(fields: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    return uniform(gl.sum(gl.where(gl.arange(0, 4, fields.type.layout) == WHICH, fields, 0), 0))
