"""The MLA decode kernel: a producer warp streams a split of the latent, which three warp groups read as K and as V.

An output of 512 columns fills two groups' registers. So the third computes the scores and P, and hands P to them
through shared memory. It works on one block while they add P V of the block before.

Shared memory holds Q and two blocks, and no more. So that no slot lies idle, a block moves as three *column ranges*:
the 64 that only K has, and V's halves. Q Kᵀ starts on the first to arrive, and each is freed by its last reader.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from flashtune.core.problem import LATENT_DIMS

from ...common import split_kv
from ...common.gluon_base import start_copy, sync_warps
from ...common.kv_layout import descale, descale_scores
from ...common.partials import rows_of
from ...common.pdl import start_beside_last_kernel, wait_for_earlier_kernels
from ...common.sequences import readable_keys
from ...common.split_kv import Segment, Split
from ...common.tensors import address_in
from ..decode.arguments import DecodeArguments
from ..decode.plain_layout import add_values, finish_rows, softmax_step, store_columns
from ..decode.walks import find_item_split, find_own_split, next_checked_segment, next_segment, shared_blocks
from ..parts.fp8_pages import widen_block
from ..parts.kv_loader import load_kv_block
from ..parts.mbarriers import allocate_barriers
from ..parts.online_softmax import Exchange, allocate_exchange, empty_rows, load_p, receive_factors, send
from ..parts.pipeline import Pipeline, open_pipeline, tma_pipeline
from ..parts.tiles import ATOM, matrix
from ..parts.wgmma import MMA_ROWS, accumulator, start_mma

DIM, V_DIM = (gl.constexpr(dim) for dim in LATENT_DIMS)
BLOCK_K, STAGES = gl.constexpr(64), gl.constexpr(2)
HALF = gl.constexpr(V_DIM.value // 2)
CHUNK = gl.constexpr(HALF.value // 2)  # ptxas takes no wider WGMMA where threads start with 128 registers
FIRST_COLUMNS = gl.constexpr((V_DIM.value, 0, HALF.value))  # where the three column ranges begin
_OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.jit
def mla_kernel(tensors: gl.tuple, arguments: DecodeArguments, FP8: gl.constexpr) -> None:
    """`tensors` has a `TmaTensor` for each column range.

    The items of shared prefixes get a launch of their own, since a second walk would make every role spill.
    """
    DTYPE: gl.constexpr = tensors[0].descriptor.dtype
    barriers = allocate_barriers(((STAGES, 4), (STAGES, 4), (STAGES, 4), (1, 4), (1, 8)))
    ranges = [tma_pipeline(tensors[n], BLOCK_K, HALF if n else ATOM, barriers[n]) for n in (0, 1, 2)]
    q = [gl.allocate_shared_memory(DTYPE, [MMA_ROWS, HALF if n else ATOM], _OPERAND) for n in (0, 1, 2)]
    exchange = allocate_exchange(DTYPE, BLOCK_K, barriers[3], barriers[4])
    if arguments.kv.block_table is not None:
        barriers[0].clear_flag()
    if FP8:
        landed = [open_pipeline(ranges[n].buffers, barriers[n]) for n in (0, 1, 2)]
    fence_async_shared()
    if FP8:
        gl.warp_specialize(
            [
                (_score, (arguments, ranges[0], q, ranges, exchange)),
                (_add_half, (arguments, ranges[1], exchange, 0)),
                (_add_half, (arguments, ranges[2], exchange, HALF)),
                (_produce, (arguments, ranges[0], tensors, landed, 0, 3, True)),
                (_widen, (arguments, ranges[0], landed[0])),
                (_widen, (arguments, ranges[1], landed[1])),
                (_widen, (arguments, ranges[2], landed[2])),
            ],
            [4, 4, 1, 1, 1, 1],
            [176, 176, 56, 56, 56, 56],
        )
    elif tensors[0].rows is not None:  # one warp is too slow to gather all the columns
        gl.warp_specialize(
            [
                (_score, (arguments, ranges[0], q, ranges, exchange)),
                (_add_half, (arguments, ranges[1], exchange, 0)),
                (_add_half, (arguments, ranges[2], exchange, HALF)),
                (_produce, (arguments, ranges[0], tensors, ranges, 0, 1, False)),
                (_produce, (arguments, ranges[0], tensors, ranges, 1, 2, False)),
                (_produce, (arguments, ranges[0], tensors, ranges, 2, 3, False)),
            ],
            [4, 4, 1, 1, 1],
            [176, 176, 56, 56, 56],
        )
    else:
        gl.warp_specialize(
            [
                (_score, (arguments, ranges[0], q, ranges, exchange)),
                (_add_half, (arguments, ranges[1], exchange, 0)),
                (_add_half, (arguments, ranges[2], exchange, HALF)),
                (_produce, (arguments, ranges[0], tensors, ranges, 0, 3, False)),
            ],
            [4, 4, 1],
            [176, 176, 56],
        )


@gluon.jit
def _first_split(arguments: DecodeArguments) -> Split:
    """The items run beside the launch before them, which has waited for the search."""
    if arguments.splits.of_items is None:
        wait_for_earlier_kernels()
        split = find_own_split(arguments.splits, arguments.attention.batch)[0]
    else:
        start_beside_last_kernel()
        shared = shared_blocks(arguments)
        split = Split(shared, shared, shared, shared)
        if shared > 0:
            split = find_item_split(arguments, shared, 0)
    return split


@gluon.jit
def _produce(
    arguments: DecodeArguments,
    k: Pipeline,
    tensors: gl.tuple,
    ranges: gl.tuple,
    FIRST: gl.constexpr,
    END: gl.constexpr,
    FP8: gl.constexpr,
) -> None:
    """Loads the column ranges from `FIRST` to before `END`."""
    split, kv_head = _first_split(arguments), split_kv.own_kv_head(arguments.splits)
    while split_kv.has_work(arguments.attention.batch, split):
        segment, split = next_segment(arguments, split)
        keys = readable_keys(segment.sequence)
        for n in range(segment.first, segment.end):
            first_key = segment.sequence.key_begin + n * BLOCK_K
            for index in gl.static_range(FIRST, END):
                pipeline = ranges[index].in_step_with(k)
                load_kv_block(pipeline, tensors[index], arguments.kv, keys, kv_head, first_key, None, FP8, index == 0)
            k = k.advance()
    if arguments.splits.of_items is not None and gl.program_id(0) == gl.num_programs(0) - 1:
        wait_for_earlier_kernels()


@gluon.jit
def _widen(arguments: DecodeArguments, wide: Pipeline, landed: Pipeline) -> None:
    split = _first_split(arguments)
    while split_kv.has_work(arguments.attention.batch, split):
        segment, split = next_segment(arguments, split)
        for _ in range(segment.first, segment.end):
            wide = widen_block(landed, wide)


@gluon.jit
def _score(
    arguments: DecodeArguments,
    k: Pipeline,
    q: gl.tuple,
    ranges: gl.tuple,
    exchange: Exchange,
) -> None:
    split, sent = _first_split(arguments), 0
    while split_kv.has_work(arguments.attention.batch, split):
        segment, split = next_checked_segment(arguments, split)
        _load_queries(arguments, q, segment)
        state = empty_rows(segment.sequence, BLOCK_K)
        for n in range(segment.first, segment.end):
            qk = start_mma(q[0], matrix(k.wait()).permute((1, 0)))
            for index in gl.static_range(1, len(ranges)):
                keys = matrix(ranges[index].in_step_with(k).wait())
                qk = warpgroup_mma(q[index], keys.permute((1, 0)), qk, is_async=True)
            qk = warpgroup_mma_wait(0, deps=[qk])
            k.release()
            qk = descale_scores(arguments.kv, segment.sequence.number, split_kv.own_kv_head(arguments.splits), qk)
            state, rescale, p = softmax_step(arguments, segment, state, qk, n, k)
            send(exchange, sent, rescale, p.to(exchange.p.dtype))
            k, sent = k.advance(), sent + 1
        send(exchange, sent, finish_rows(arguments, segment, state, BLOCK_K), None)
        sent += 1


@gluon.jit
def _add_half(arguments: DecodeArguments, v: Pipeline, exchange: Exchange, FIRST: gl.constexpr) -> None:
    split, received = _first_split(arguments), 0
    while split_kv.has_work(arguments.attention.batch, split):
        segment, split = next_segment(arguments, split)
        out = accumulator(CHUNK), accumulator(CHUNK)
        for _ in range(segment.first, segment.end):
            half = matrix(v.wait())
            values = half.slice(0, CHUNK, dim=1), half.slice(CHUNK, CHUNK, dim=1)
            rescale, p = receive_factors(exchange, received), load_p(exchange)
            exchange.free.arrive()
            out = add_values(out, rescale, p, values)
            v.release()
            v, received = v.advance(), received + 1
        factor = receive_factors(exchange, received)
        exchange.free.arrive()
        received += 1
        number, kv_head = segment.sequence.number, split_kv.own_kv_head(arguments.splits)
        results = [descale(arguments.kv.v_descale, number, kv_head, chunk) for chunk in out]
        store_columns(arguments, segment, results, factor, FIRST)


@gluon.jit
def _load_queries(arguments: DecodeArguments, q: gl.tuple, segment: Segment) -> None:
    """Copies Q into shared memory, in the same three column ranges as K."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    places = gl.arange(0, MMA_ROWS, gl.SliceLayout(1, LAYOUT))
    own = rows_of(arguments.splits, arguments.attention.batch, segment, places)
    at = address_in(arguments.q, own.queries, own.rows, own.heads)[:, None]
    sync_warps()  # all warps must be done with the last segment's Q
    for index in gl.static_range(len(q)):
        columns = FIRST_COLUMNS[index] + gl.arange(0, q[index].shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
        start_copy(q[index], at + columns, (own.rows < own.queries.length)[:, None] & (columns < arguments.q.dim))
    async_copy.commit_group()
    async_copy.wait_group(0)
    fence_async_shared()
    sync_warps()
