"""How gradients leave the narrow kernel. A consumer warp group fills parcels in shared memory, and its writer warp
sends them by TMA and does all the waiting for other programs.

A parcel holds a part of dQ, or two panels of dK and dV. The last tile of a counted sum gets the sum so far in its
parcel, and sends the rounded dQ.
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
from ..parts.scheduler import STOP, Work, read_work
from ..parts.tiles import PANEL, matrix, tile_width
from ..parts.tma import TmaTensor, coordinates
from ..parts.warps import sync_warp_group
from ..parts.wgmma import MMA_ROWS
from .arguments import BackwardArguments, BackwardTensors, BackwardTiling
from .producer import blocks_to_sweep
from .sums import (
    COUNTERS,
    PART,
    Neighbours,
    count_keys,
    find_neighbours,
    from_register_order,
    in_register_order,
    part_column,
    part_count,
    part_offset,
    part_row,
    part_width,
    wait_for_keys,
)

SUM_ROW = gl.constexpr(256)  # TMA sees the sums as rows of so many values, its longest
# What becomes of a part of dQ: these bits, or NOTHING.
HAS_EARLIER, HAS_LATER, NOTHING = gl.constexpr(1), gl.constexpr(2), gl.constexpr(4)


@aggregate
class Outbox:
    """In `parcels` a slot is *full* once any sum so far has arrived, and the consumers *release* it when filled."""

    parcels: Pipeline
    sent: Barriers
    unposted: gl.tensor  # whether the parcel before the slot is filled, but not yet released

    @gluon.jit
    def advance(self) -> "Outbox":
        return Outbox(self.parcels.advance(), self.sent, self.unposted)

    @gluon.jit
    def acquire(self) -> None:
        self.sent.wait(self.parcels.phase() ^ 1, self.parcels.slot())

    @gluon.jit
    def filled(self) -> "Outbox":
        return Outbox(self.parcels.advance(), self.sent, gl.to_tensor(True))

    @gluon.jit
    def post(self) -> "Outbox":
        """The fence waits for the stores, so it is best left until a WGMMA has been started."""
        fence_async_shared()
        self.parcels.empty.arrive_if(self.unposted, self.parcels.advance(-1).slot())
        return Outbox(self.parcels, self.sent, gl.to_tensor(False))

    @gluon.jit
    def wait_until_posted(self) -> None:
        self.parcels.empty.wait(self.parcels.phase(), self.parcels.slot())

    @gluon.jit
    def hand_back(self) -> "Outbox":
        tma.store_wait(0)
        self.sent.arrive(self.parcels.slot())
        return self.advance()

    @gluon.jit
    def panel(self, PLACE: gl.constexpr) -> Smem:
        return self.parcels.buffers.index(2 * self.parcels.slot() + PLACE)


@gluon.jit
def allocate_outbox(like: TmaTensor, posted: Barriers, sent: Barriers) -> Outbox:
    SHAPE: gl.constexpr = [2 * posted.count, 1, 1, 1, MMA_ROWS, PANEL]
    panels = gl.allocate_shared_memory(like.descriptor.dtype, SHAPE, like.descriptor.layout)
    return Outbox(open_pipeline(panels, posted), sent, gl.to_tensor(False))


@gluon.jit
def fate_of(neighbours: Neighbours, block: gl.tensor, tiling: BackwardTiling) -> gl.tensor:
    fate = block * 0 + (HAS_EARLIER + HAS_LATER)
    if tiling.counted:
        fate = (block < neighbours.earlier_end) * HAS_EARLIER + (block >= neighbours.later_first) * HAS_LATER
    return fate


@gluon.jit
def fill_dq(outbox: Outbox, d_q: gl.tensor, fate: gl.tensor, scale: gl.tensor, GROUP: gl.constexpr) -> Outbox:
    SHAPE: gl.constexpr = [outbox.sent.count, PART * PART]
    parcels = reinterpret(outbox.parcels.buffers, gl.float32, SHAPE, gl.SwizzledSharedLayout(1, 1, 1, [0]))
    flat = in_register_order(d_q)
    parcel = parcels.index(outbox.parcels.slot()).slice(0, flat.shape[0])
    outbox.acquire()
    if fate >= HAS_LATER:
        parcel.store(flat)
    else:
        if fate == HAS_EARLIER:
            outbox.parcels.wait()
            so_far = from_register_order(parcel.load(flat.type.layout))
            d_q += gl.convert_layout(so_far, d_q.type.layout, assert_trivial=True)
            sync_warp_group(GROUP)
        _fill_panel(outbox, 0, d_q * scale)
    return outbox.filled()


@gluon.jit
def _fill_panel(outbox: Outbox, PLACE: gl.constexpr, x: gl.tensor) -> None:
    matrix(outbox.panel(PLACE)).slice(0, x.shape[1], dim=1).store(x.to(outbox.parcels.buffers.dtype))


@gluon.jit
def post_panels(outbox: Outbox, panels: gl.tuple) -> Outbox:
    """Those of dV, then those of dK."""
    for n in gl.static_range(len(panels)):
        if n % 2 == 0:
            outbox.acquire()
        _fill_panel(outbox, n % 2, panels[n])
        if n % 2 == 1 or n == len(panels) - 1:
            outbox = outbox.filled().post()
    return outbox


@gluon.jit
def write(arguments: BackwardArguments, outbox: Outbox, GROUP: gl.constexpr, tiling: BackwardTiling) -> None:
    """The writer warp of warp group `GROUP`. It follows the same sweep."""
    tensors, batch, works = arguments.tensors, arguments.attention.batch, arguments.loads.work
    work = read_work(works.wait())
    while work.kind != STOP:
        works.release()
        sequence, first_head = find_sequence(batch, work.number), work.head * tensors.heads
        blocks = blocks_to_sweep(arguments, sequence, work, tiling)
        neighbours = find_neighbours(batch, sequence, work.start, tiling.block_k, tiling.block_q)
        now = first_query_step(batch, blocks, first_head, tiling.block_k, tiling.block_q)
        for left in range(block_count(blocks) * tensors.heads, 0, -1):
            if tiling.lags:
                if left == 1:
                    outbox = _send_panels(tensors, outbox, sequence, work, GROUP, tiling)
            slot = first_slot(tensors.by_queries, batch, sequence, work.number, now.head) + now.block
            fate = fate_of(neighbours, now.block, tiling)
            for part in gl.static_range(GROUP, part_count(tiling.block_q, tiling.dim), 2):
                outbox = _send_dq(tensors, outbox, sequence, work.start, now, slot, fate, part, tiling)
            now = next_query_step(batch, blocks, now, first_head, tensors.heads)
        if not tiling.lags:
            outbox = _send_panels(tensors, outbox, sequence, work, GROUP, tiling)
        works = works.advance()
        work = read_work(works.wait())


@gluon.jit
def _send_dq(
    tensors: BackwardTensors,
    outbox: Outbox,
    sequence: Sequence,
    first_key: gl.tensor,
    now: QueryStep,
    slot: gl.tensor,
    fate: gl.tensor,
    NUMBER: gl.constexpr,
    tiling: BackwardTiling,
) -> Outbox:
    sums, arrived = tensors.dq_sums, outbox.parcels.full_barrier()
    BOX: gl.constexpr = sums.block_shape[0]
    BOXES: gl.constexpr = PART * part_width(tiling.block_q, tiling.dim, NUMBER) // (BOX * SUM_ROW)
    IN_A_PARCEL: gl.constexpr = PART * PART // (BOX * SUM_ROW)
    boxes = reinterpret(
        outbox.parcels.buffers, gl.float32, [outbox.sent.count * IN_A_PARCEL, BOX, SUM_ROW], sums.layout
    )
    first_box = outbox.parcels.slot() * IN_A_PARCEL
    row = slot * (tiling.block_q * tiling.dim // SUM_ROW) + part_offset(tiling.dim, NUMBER) // SUM_ROW
    if not tiling.counted:
        outbox.wait_until_posted()
        for box in gl.static_range(BOXES):
            tma_add(sums, [row + box * BOX, 0], boxes.index(first_box + box))
        outbox = outbox.hand_back()
    else:
        counter = tensors.counters + slot.to(gl.int64) * COUNTERS + NUMBER
        if fate & HAS_EARLIER:
            wait_for_keys(counter, gl.where((fate == HAS_EARLIER) | (tensors.in_turn != 0), first_key, 1))
        if fate == HAS_EARLIER:
            mbarrier.expect(arrived, BOXES * sums.block_type.nbytes)
            for box in gl.static_range(BOXES):
                tma_load(sums, [row + box * BOX, 0], arrived, boxes.index(first_box + box))
        else:
            mbarrier.arrive(arrived)
        outbox.wait_until_posted()
        if fate < HAS_LATER:
            query = now.block * tiling.block_q + part_row(tiling.block_q, NUMBER)
            at = coordinates(tensors.d_q, sequence.q, now.head, query, part_column(tiling.block_q, NUMBER))
            tma_store(tensors.d_q.descriptor, at, outbox.panel(0))  # type: ignore[union-attr]
        elif fate == HAS_LATER:
            for box in gl.static_range(BOXES):
                tma_store(sums, [row + box * BOX, 0], boxes.index(first_box + box))
        else:
            for box in gl.static_range(BOXES):
                tma_add(sums, [row + box * BOX, 0], boxes.index(first_box + box))
        outbox = outbox.hand_back()
        if fate >= HAS_LATER:
            count_keys(counter, first_key, fate > HAS_LATER, tiling.block_k)
    return outbox


@gluon.jit
def _send_panels(
    tensors: BackwardTensors,
    outbox: Outbox,
    sequence: Sequence,
    work: Work,
    GROUP: gl.constexpr,
    tiling: BackwardTiling,
) -> Outbox:
    OF_V: gl.constexpr = tile_width(tiling.v_dim) // PANEL
    PANELS: gl.constexpr = OF_V + tile_width(tiling.dim) // PANEL
    for n in gl.static_range(PANELS):
        if n % 2 == 0:
            mbarrier.arrive(outbox.parcels.full_barrier())
            outbox.wait_until_posted()
        target, column = tensors.d_v if n < OF_V else tensors.d_k, (n if n < OF_V else n - OF_V) * PANEL
        at = coordinates(target, readable_keys(sequence), work.head, work.start + GROUP * MMA_ROWS, column)
        tma_store(target.descriptor, at, outbox.panel(n % 2))  # type: ignore[union-attr]
        if n % 2 == 1 or n == PANELS - 1:
            outbox = outbox.hand_back()
    return outbox
