"""The narrow kernel's epilogue stores, which go through staging buffers in shared memory.

A consumer warp group fills a buffer with a subtile of dQ, or with two 64-column chunks of dK and dV. Its writer warp
stores that by TMA, and does all the waiting for other programs. For the last tile of a counted sum, the writer first
loads the sum so far into the buffer, and then stores the rounded dQ.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ...common.blocks import QueryStep, block_count, first_query_step, next_query_step
from ...common.gluon_base import Smem
from ...common.scheduler import first_slot
from ...common.sequences import Sequence, find_sequence, readable_keys
from ..parts.compat import aggregate, reinterpret, tma_add, tma_load, tma_store
from ..parts.mbarriers import Barriers
from ..parts.pipeline import Pipeline, open_pipeline
from ..parts.scheduler import STOP, Work, next_work, read_work
from ..parts.tiles import ATOM, matrix, tile_width
from ..parts.tma import TmaTensor, coordinates
from ..parts.warps import sync_warp_group
from ..parts.wgmma import MMA_ROWS
from . import dq_sums
from .arguments import BackwardArguments, BackwardTensors, BackwardTiling
from .dq_sums import COUNTERS, SUBTILE, Neighbours, subtile_column, subtile_count, subtile_row, subtile_width
from .producer import blocks_to_sweep

SUM_ROW = gl.constexpr(256)  # TMA sees the sums as rows of this many values, the most that a box may have
# How a subtile of dQ is reduced: whether earlier and later tiles of keys add to it too, or NOTHING if there is no dQ.
HAS_EARLIER, HAS_LATER, NOTHING = gl.constexpr(1), gl.constexpr(2), gl.constexpr(4)


@aggregate
class Staging:
    """A ring of staging buffers. A slot is *full* once any sum so far has arrived, and *empty* once it is committed."""

    slots: Pipeline
    stored: Barriers
    uncommitted: gl.tensor  # whether the slot before this one is filled, but not yet committed

    @gluon.jit
    def acquire(self) -> None:
        self.stored.wait(self.slots.phase() ^ 1, self.slots.slot())

    @gluon.jit
    def filled(self) -> "Staging":
        return Staging(self.slots.advance(), self.stored, gl.to_tensor(True))

    @gluon.jit
    def commit(self) -> "Staging":
        """Hands a filled buffer to the writer. The fence waits for the stores, so call it after starting a WGMMA."""
        fence_async_shared()
        self.slots.empty.arrive_if(self.uncommitted, self.slots.advance(-1).slot())
        return Staging(self.slots, self.stored, gl.to_tensor(False))

    @gluon.jit
    def wait_for_commit(self) -> None:
        self.slots.empty.wait(self.slots.phase(), self.slots.slot())

    @gluon.jit
    def release(self) -> "Staging":
        tma.store_wait(0)
        self.stored.arrive(self.slots.slot())
        return Staging(self.slots.advance(), self.stored, self.uncommitted)

    @gluon.jit
    def atom(self, PLACE: gl.constexpr) -> Smem:
        return self.slots.buffers.index(2 * self.slots.slot() + PLACE)


@gluon.jit
def allocate_staging(like: TmaTensor, committed: Barriers, stored: Barriers) -> Staging:
    SHAPE: gl.constexpr = [2 * committed.count, 1, 1, 1, MMA_ROWS, ATOM]
    atoms = gl.allocate_shared_memory(like.descriptor.dtype, SHAPE, like.descriptor.layout)
    return Staging(open_pipeline(atoms, committed), stored, gl.to_tensor(False))


@gluon.jit
def reduction_of(neighbours: Neighbours, block: gl.tensor, tiling: BackwardTiling) -> gl.tensor:
    reduction = block * 0 + (HAS_EARLIER + HAS_LATER)
    if tiling.counted:
        reduction = (block < neighbours.earlier_end) * HAS_EARLIER + (block >= neighbours.later_first) * HAS_LATER
    return reduction


@gluon.jit
def stage_dq(staging: Staging, d_q: gl.tensor, reduction: gl.tensor, scale: gl.tensor, GROUP: gl.constexpr) -> Staging:
    SHAPE: gl.constexpr = [staging.stored.count, SUBTILE * SUBTILE]
    slots = reinterpret(staging.slots.buffers, gl.float32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0]))
    flat = dq_sums.in_register_order(d_q)
    buffer = slots.index(staging.slots.slot()).slice(0, flat.shape[0])
    staging.acquire()
    if reduction >= HAS_LATER:
        buffer.store(flat)
    else:
        if reduction == HAS_EARLIER:
            staging.slots.wait()
            so_far = dq_sums.from_register_order(buffer.load(flat.type.layout))
            d_q += gl.convert_layout(so_far, d_q.type.layout, assert_trivial=True)
            sync_warp_group(GROUP)
        _stage_rounded(staging, 0, d_q * scale)
    return staging.filled()


@gluon.jit
def _stage_rounded(staging: Staging, PLACE: gl.constexpr, x: gl.tensor) -> None:
    matrix(staging.atom(PLACE)).slice(0, x.shape[1], dim=1).store(x.to(staging.slots.buffers.dtype))


@gluon.jit
def stage_dk_dv(staging: Staging, atoms: gl.tuple) -> Staging:
    """Stages the 64-column accumulators in `atoms`, two to a buffer: first those of dV, then those of dK."""
    for n in gl.static_range(len(atoms)):
        if n % 2 == 0:
            staging.acquire()
        _stage_rounded(staging, n % 2, atoms[n])
        if n % 2 == 1 or n == len(atoms) - 1:
            staging = staging.filled().commit()
    return staging


@gluon.jit
def store_gradients(
    arguments: BackwardArguments, staging: Staging, GROUP: gl.constexpr, tiling: BackwardTiling
) -> None:
    """This is the writer warp of warp group `GROUP`. It walks the same sweep, so it knows what each buffer holds."""
    tensors, batch, works = arguments.tensors, arguments.attention.batch, arguments.loads.work
    work = read_work(works.wait())
    while work.kind != STOP:
        works.release()
        sequence, first_head = find_sequence(batch, work.number), work.head * tensors.heads
        blocks = blocks_to_sweep(arguments, sequence, work, tiling)
        neighbours = dq_sums.find_neighbours(batch, sequence, work.start, tiling.block_k, tiling.block_q)
        now = first_query_step(batch, blocks, first_head, tensors.heads, tiling.block_k, tiling.block_q)
        for left in range(block_count(blocks) * tensors.heads, 0, -1):
            if tiling.defers_dq:
                if left == 1:
                    staging = _store_dk_dv(tensors, staging, sequence, work, GROUP, tiling)
            slot = first_slot(tensors.by_queries, batch, sequence, work.number, now.head) + now.block
            reduction = reduction_of(neighbours, now.block, tiling)
            for subtile in gl.static_range(GROUP, subtile_count(tiling.block_q, tiling.dim), 2):
                staging = _store_dq(tensors, staging, sequence, work.start, now, slot, reduction, subtile, tiling)
            now = next_query_step(batch, blocks, now, first_head, tensors.heads)
        if not tiling.defers_dq:
            staging = _store_dk_dv(tensors, staging, sequence, work, GROUP, tiling)
        works, work = next_work(works)


@gluon.jit
def _store_dq(
    tensors: BackwardTensors,
    staging: Staging,
    sequence: Sequence,
    first_key: gl.tensor,
    now: QueryStep,
    slot: gl.tensor,
    reduction: gl.tensor,
    NUMBER: gl.constexpr,
    tiling: BackwardTiling,
) -> Staging:
    sums, arrived = tensors.dq_sums, staging.slots.full_barrier()
    BOX: gl.constexpr = sums.block_shape[0]
    BOXES: gl.constexpr = SUBTILE * subtile_width(tiling.block_q, tiling.dim, NUMBER) // (BOX * SUM_ROW)
    BOXES_PER_SLOT: gl.constexpr = SUBTILE * SUBTILE // (BOX * SUM_ROW)
    SHAPE: gl.constexpr = [staging.stored.count * BOXES_PER_SLOT, BOX, SUM_ROW]
    boxes = reinterpret(staging.slots.buffers, gl.float32, SHAPE, sums.layout)
    first_box = staging.slots.slot() * BOXES_PER_SLOT
    row = slot * (tiling.block_q * tiling.dim // SUM_ROW) + dq_sums.subtile_offset(tiling.dim, NUMBER) // SUM_ROW
    if not tiling.counted:
        staging.wait_for_commit()
        for box in gl.static_range(BOXES):
            tma_add(sums, [row + box * BOX, 0], boxes.index(first_box + box))
        staging = staging.release()
    else:
        counter = tensors.counters + slot.to(gl.int64) * COUNTERS + NUMBER
        if reduction & HAS_EARLIER:
            dq_sums.wait_for_keys(
                counter, gl.where((reduction == HAS_EARLIER) | (tensors.deterministic != 0), first_key, 1)
            )
        if reduction == HAS_EARLIER:
            mbarrier.expect(arrived, BOXES * sums.block_type.nbytes)
            for box in gl.static_range(BOXES):
                tma_load(sums, [row + box * BOX, 0], arrived, boxes.index(first_box + box))
        else:
            mbarrier.arrive(arrived)
        staging.wait_for_commit()
        if reduction < HAS_LATER:
            query = now.block * tiling.block_q + subtile_row(tiling.block_q, NUMBER)
            at = coordinates(tensors.d_q, sequence.q, now.head, query, subtile_column(tiling.block_q, NUMBER))
            tma_store(tensors.d_q.descriptor, at, staging.atom(0))  # type: ignore[union-attr]
        elif reduction == HAS_LATER:
            for box in gl.static_range(BOXES):
                tma_store(sums, [row + box * BOX, 0], boxes.index(first_box + box))
        else:
            for box in gl.static_range(BOXES):
                tma_add(sums, [row + box * BOX, 0], boxes.index(first_box + box))
        staging = staging.release()
        if reduction >= HAS_LATER:
            dq_sums.count_keys(counter, first_key, reduction > HAS_LATER, tiling.block_k)
    return staging


@gluon.jit
def _store_dk_dv(
    tensors: BackwardTensors,
    staging: Staging,
    sequence: Sequence,
    work: Work,
    GROUP: gl.constexpr,
    tiling: BackwardTiling,
) -> Staging:
    OF_V: gl.constexpr = tile_width(tiling.v_dim) // ATOM
    ATOMS: gl.constexpr = OF_V + tile_width(tiling.dim) // ATOM
    for n in gl.static_range(ATOMS):
        if n % 2 == 0:
            mbarrier.arrive(staging.slots.full_barrier())
            staging.wait_for_commit()
        target, column = tensors.d_v if n < OF_V else tensors.d_k, (n if n < OF_V else n - OF_V) * ATOM
        at = coordinates(target, readable_keys(sequence), work.head, work.start + GROUP * MMA_ROWS, column)
        tma_store(target.descriptor, at, staging.atom(n % 2))  # type: ignore[union-attr]
        if n % 2 == 1 or n == ATOMS - 1:
            staging = staging.release()
    return staging
