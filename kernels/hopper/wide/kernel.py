"""The forward kernel for head dims past 256: a program owns 64 queries, and takes 128 keys in a step.

As in the MLA kernel, the output fills the registers of two warp groups, so a third computes the scores and hands them
P. A block of K and V is larger than shared memory, so it streams through one ring, in *pieces*: of K, 128 keys by
64 columns, and of V, 64 keys by 128 columns. They come in the order that keeps the tensor cores busy: K of the next
block, and then V of this one, which the two groups take in turn. So a block's P V runs during the next one's softmax.
"""

from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...common.attention import Attention
from ...common.blocks import Blocks, block_count, nth_block
from ...common.dropout import kept, seed_philox
from ...common.gluon_base import Smem, Tiling, indices
from ...common.pdl import start_beside_last_kernel, wait_for_earlier_kernels
from ...common.scheduler import Schedule
from ...common.scores import ScoreBlock, forward_scores
from ...common.sequences import Sequence, find_sequence, queries_to_read, readable_keys
from ...common.softmax import Statistics, finish_softmax
from ...common.tensors import Rows, address_in
from ...common.variant import ScoreIndex
from ..forward.mainloop import own_rows
from ..forward.producer import blocks_to_load, first_head
from ..parts import online_softmax
from ..parts.compat import aggregate, reinterpret
from ..parts.kv_loader import TmaKV, load_kv_block
from ..parts.mbarriers import allocate_barriers
from ..parts.online_softmax import P_COLUMNS, Exchange, load_p, receive_factors, rescaled, send
from ..parts.pipeline import Pipeline, open_pipeline
from ..parts.scheduler import (
    IDLE,
    STOP,
    WORK_SLOTS,
    Work,
    find_work,
    next_index,
    next_work,
    publish,
    read_work,
    work_pipeline,
)
from ..parts.tiles import ATOM, matrix
from ..parts.tma import TmaTensor, tma_buffers
from ..parts.wgmma import MMA_ROWS, accumulator, as_operand, scale_rows, start_mma

BLOCK_K, SLOTS = gl.constexpr(128), gl.constexpr(8)
CHUNK = gl.constexpr(128)  # columns of a piece of V


@dataclass(frozen=True)
class WideTiling(Tiling):
    packed_heads: int
    block_q: int
    k_pieces: int  # of a block
    v_pieces: int  # a multiple of 4, so that both groups have as many of each half of the keys
    block_k: int = BLOCK_K.value
    first_is_partial: bool = False


class WideArguments(NamedTuple):
    q: TmaTensor
    out: Rows
    kv: TmaKV
    statistics: Statistics
    attention: Attention


class Tile(NamedTuple):
    sequence: Sequence
    head: gl.tensor  # the first, if several are packed
    first_query: gl.tensor
    blocks: Blocks


@aggregate
class Reader:
    """A warp group's view of the ring. It has full barriers of its own, whose phases it keeps as a bit for each slot.

    With shared ones, a group that is a lap ahead of another would take that one's phase for its own.
    """

    ring: Pipeline
    phases: gl.tensor

    @gluon.jit
    def wait(self) -> Smem:
        mbarrier.wait(self.ring.full_barrier(), self.phases >> self.ring.slot() & 1)
        return matrix(self.ring.buffer())

    @gluon.jit
    def took_one(self, STEP: gl.constexpr) -> "Reader":
        return Reader(self.ring.advance(STEP), self.phases ^ gl.to_tensor(1) << self.ring.slot())

    @gluon.jit
    def skip(self, pieces: gl.tensor) -> "Reader":
        return Reader(self.ring.advance(pieces), self.phases)


@gluon.jit
def wide_kernel(arguments: WideArguments, schedule: Schedule, counter: gl.tensor, tiling: WideTiling) -> None:
    work_free, q_free, free, p_ready, p_free = allocate_barriers(((WORK_SLOTS, 12), (1, 4), (SLOTS, 4), (1, 4), (1, 8)))
    works, buffers = work_pipeline(work_free), tma_buffers(arguments.kv.k, SLOTS, BLOCK_K, ATOM)
    q = open_pipeline(tma_buffers(arguments.q, tiling.k_pieces, MMA_ROWS, ATOM), q_free)
    as_values = reinterpret(
        buffers, buffers.dtype, [SLOTS, 1, 1, 1, P_COLUMNS, CHUNK], arguments.kv.v.descriptor.layout
    )
    rings = open_pipeline(buffers, free), open_pipeline(as_values, free), open_pipeline(as_values, free)
    exchange = online_softmax.allocate_exchange(buffers.dtype, BLOCK_K, p_ready, p_free)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_score, (arguments, works, q, rings[0], exchange, tiling)),
            (_add_values, (arguments, works, rings[1], exchange, 0, tiling)),
            (_add_values, (arguments, works, rings[2], exchange, 1, tiling)),
            (_produce, (arguments, works, q, rings, schedule, counter, tiling)),
        ],
        [4, 4, 1],
        [176, 176, 40],
    )


@gluon.jit
def _open_tile(attention: Attention, work: Work, tiling: WideTiling) -> Tile:
    sequence = find_sequence(attention.batch, work.number)
    return Tile(sequence, first_head(work, tiling), work.start, blocks_to_load(attention, sequence, work, tiling))


@gluon.jit
def _produce(
    arguments: WideArguments,
    works: Pipeline,
    q: Pipeline,
    rings: gl.tuple,
    schedule: Schedule,
    counter: gl.tensor,
    tiling: WideTiling,
) -> None:
    """This warp also schedules the tiles. No other touches memory until it is given work."""
    ring, index, kind = rings[0], gl.program_id(0), gl.program_id(0) * 0 + IDLE
    if schedule.listed is None:
        wait_for_earlier_kernels()
    else:
        start_beside_last_kernel()
        index = next_index(counter, schedule)
    while kind != STOP:
        work = find_work(index, counter, schedule, arguments.attention.batch)[0]
        kind = gl.where(work.kind == IDLE, STOP, work.kind)
        works.acquire()
        publish(works, kind, work)
        if kind != STOP:
            tile = _open_tile(arguments.attention, work, tiling)
            queries = queries_to_read(arguments.attention.batch, tile.sequence)
            q.in_step_with(works).load(arguments.q, queries, tile.head, tile.first_query)
            ring, index = _stream_blocks(arguments, tile, ring, rings, tiling), next_index(counter, schedule)
        works = works.advance()
    if schedule.listed is not None and gl.program_id(0) == gl.num_programs(0) - 1:
        wait_for_earlier_kernels()


@gluon.jit
def _stream_blocks(
    arguments: WideArguments, tile: Tile, ring: Pipeline, rings: gl.tuple, tiling: WideTiling
) -> Pipeline:
    PAIRS: gl.constexpr = tiling.v_pieces // 4  # of column chunks
    kv, batch, count, previous = arguments.kv, arguments.attention.batch, block_count(tile.blocks), tile.first_query
    keys, head = readable_keys(tile.sequence), tile.head // batch.group
    begin = None if batch.window_left is None else tile.sequence.key_begin  # V is zeros before the window
    for n in range(count + 1):
        first_key = nth_block(tile.blocks, n, BLOCK_K)
        for atom in range(gl.where(n < count, tiling.k_pieces, 0)):
            load_kv_block(ring, kv.k, kv.layout, keys, head, first_key, column=atom * ATOM)
            ring = ring.advance()
        for pair in range(gl.where(n > 0, PAIRS * 2, 0)):
            key, column = previous + pair // PAIRS * P_COLUMNS, pair % PAIRS * 2 * CHUNK
            for group in gl.static_range(2):
                v = rings[1 + group].in_step_with(ring)
                load_kv_block(v, kv.v, kv.layout, keys, head, key, begin, column=column + group * CHUNK)
                ring = ring.advance()
        previous = first_key
    return ring


@gluon.jit
def _score(
    arguments: WideArguments, works: Pipeline, q: Pipeline, ring: Pipeline, exchange: Exchange, tiling: WideTiling
) -> None:
    attention, k, sent = arguments.attention, Reader(ring, gl.to_tensor(0)), 0
    work = read_work(works.wait())
    while work.kind != STOP:
        works.release()
        tile = _open_tile(attention, work, tiling)
        state, count = online_softmax.empty_rows(tile.sequence, BLOCK_K), block_count(tile.blocks)
        philox = seed_philox(attention.dropout, attention.batch, tile.sequence, tile.head)
        q.in_step_with(works).wait()
        for n in range(count):
            qk, k = _multiply_keys(q.buffers, k, tiling)
            q.empty.arrive_if(n == count - 1)
            first_key, places, columns = nth_block(tile.blocks, n, BLOCK_K), indices(qk)[0], indices(qk)[1]
            queries, heads = own_rows(arguments, tile, places[:, None])
            at = ScoreIndex(tile.sequence, heads, queries, (first_key + columns)[None, :])
            block = ScoreBlock(at, tile.first_query, places % tiling.block_q, first_key, columns)
            scores = forward_scores(attention, arguments.kv.layout, qk, block, tile.blocks, n, True)
            state, rescale, p = online_softmax.fold_scores(attention.variant, state, scores)
            if attention.dropout is not None:
                p = gl.where(kept(philox, tile.first_query, places[:, None], first_key, columns[None, :]), p, 0.0)
            send(exchange, sent, rescale, p.to(exchange.p.dtype))
            k, sent = k.skip(gl.where(n > 0, tiling.v_pieces, 0)), sent + 1
        rows, head = own_rows(arguments, tile, gl.arange(0, MMA_ROWS, state.row_max.type.layout))
        total = online_softmax.with_whole_sums(state)
        send(exchange, sent, finish_softmax(arguments.statistics, attention, total, tile.sequence.q, rows, head), None)
        k, sent = k.skip(tiling.v_pieces), sent + 1
        works, work = next_work(works)


@gluon.jit
def _multiply_keys(q: Smem, k: Reader, tiling: WideTiling) -> tuple[gl.tensor, Reader]:
    """Computes Q Kᵀ. Each piece is freed once the WGMMA after its own has started."""
    qk, k = start_mma(matrix(q.index(0)), k.wait().permute((1, 0))), k.took_one(1)
    for atom in gl.static_range(1, tiling.k_pieces):
        qk = warpgroup_mma(matrix(q.index(atom)), k.wait().permute((1, 0)), qk, is_async=True)
        qk = warpgroup_mma_wait(1, deps=[qk])
        k.ring.advance(-1).release()
        k = k.took_one(1)
    qk = warpgroup_mma_wait(0, deps=[qk])
    k.ring.advance(-1).release()
    return qk, k


@gluon.jit
def _add_values(
    arguments: WideArguments,
    works: Pipeline,
    ring: Pipeline,
    exchange: Exchange,
    GROUP: gl.constexpr,
    tiling: WideTiling,
) -> None:
    """Sums every other chunk of the output's columns."""
    v, received = Reader(ring.advance(GROUP), gl.to_tensor(0)), 0
    work = read_work(works.wait())
    while work.kind != STOP:
        works.release()
        count, out = block_count(_open_tile(arguments.attention, work, tiling).blocks), ()
        for _ in gl.static_range(tiling.v_pieces // 4):
            out += (accumulator(CHUNK),)  # type: ignore[assignment]
        v = v.skip(tiling.k_pieces)
        for left in range(count, 0, -1):
            out = rescaled(out, receive_factors(exchange, received))
            out, v = _multiply_values(out, load_p(exchange), v.skip(gl.where(left > 1, tiling.k_pieces, 0)))
            p = load_p(exchange, P_COLUMNS)
            exchange.free.arrive()
            out, v = _multiply_values(out, p, v)
            received += 1
        factor = receive_factors(exchange, received)
        exchange.free.arrive()
        _store(arguments, _open_tile(arguments.attention, work, tiling), out, factor, GROUP)
        received += 1
        works, work = next_work(works)


@gluon.jit
def _multiply_values(out: gl.tuple, p: gl.tensor, v: Reader) -> tuple[gl.tuple, Reader]:
    p = as_operand(p, CHUNK)
    running, done = warpgroup_mma(p, v.wait(), out[0], is_async=True), ()
    for chunk in gl.static_range(1, len(out)):
        last, v = running, v.took_one(2)
        running = warpgroup_mma(p, v.wait(), out[chunk], is_async=True)
        done += (warpgroup_mma_wait(1, deps=[last]),)  # type: ignore[assignment]
        v.ring.advance(-2).release()
    done += (warpgroup_mma_wait(0, deps=[running, p])[0],)  # type: ignore[assignment]
    v.ring.release()
    return done, v.took_one(2)


@gluon.jit
def _store(arguments: WideArguments, tile: Tile, out: gl.tuple, factor: gl.tensor, GROUP: gl.constexpr) -> None:
    places, columns = indices(out[0])
    rows, heads = own_rows(arguments, tile, places)
    at = address_in(arguments.out, tile.sequence.q, rows, heads)[:, None] + columns[None, :]
    for chunk in gl.static_range(len(out)):
        first = (2 * chunk + GROUP) * CHUNK
        wanted = (rows < tile.sequence.q.length)[:, None] & (columns < arguments.out.dim - first)[None, :]
        gl.store(at + first, scale_rows(out[chunk], factor).to(at.dtype.element_ty), wanted)
