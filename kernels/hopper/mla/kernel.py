"""The MLA decode kernel: a producer warp streams a split of the latent, which three warp groups read as K and as V.

An output of 512 columns fills two groups' registers. So the third computes the scores and P, and hands P to them
through shared memory. It works on one block while they add P V of the block before.

Shared memory holds Q and two blocks, and no more. So that no slot lies idle, a block moves as five *column ranges*:
the 64 that only K has, and V's quarters. Q Kᵀ starts on the first to arrive, and each is freed by its last reader.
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
from ...common.pdl import wait_for_earlier_kernels
from ...common.sequences import readable_keys
from ...common.split_kv import Segment, Split
from ...common.tensors import address_in
from ..decode.arguments import DecodeArguments
from ..decode.plain_layout import finish_rows, softmax_step, store_columns
from ..decode.walks import find_item_split, find_own_split, next_checked_segment, next_segment, shared_blocks
from ..parts.fp8_pages import widen_block
from ..parts.kv_loader import load_kv_block
from ..parts.mbarriers import allocate_barriers
from ..parts.online_softmax import Exchange, allocate_exchange, empty_rows, load_p, receive_factors, rescaled, send
from ..parts.pipeline import Pipeline, open_pipeline, tma_pipeline
from ..parts.tiles import ATOM, matrix, start_accumulate, wait_accumulate
from ..parts.wgmma import MMA_ROWS, accumulator, start_mma

DIM, V_DIM = (gl.constexpr(dim) for dim in LATENT_DIMS)
BLOCK_K, STAGES = gl.constexpr(64), gl.constexpr(2)
HALF = gl.constexpr(V_DIM.value // 2)
CHUNK = gl.constexpr(HALF.value // 2)  # ptxas takes no wider WGMMA where threads start with 128 registers
# Where the ranges begin, in the order in which they come free. The halves of the output take turns.
FIRST_COLUMNS = gl.constexpr((V_DIM.value, 0, HALF.value, CHUNK.value, HALF.value + CHUNK.value))
OF_K, LEFT, RIGHT, ALL = map(
    gl.constexpr, range(4)
)  # Sets of ranges. A half has the range of that number, and one more.
_OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.jit
def mla_kernel(tensors: gl.tuple, own: DecodeArguments, items: DecodeArguments | None, FP8: gl.constexpr) -> None:
    """`tensors` has a `TmaTensor` for each column range."""
    DTYPE: gl.constexpr = tensors[0].descriptor.dtype
    barriers = allocate_barriers(((STAGES, 4), (STAGES, 4), (STAGES, 4), (STAGES, 4), (STAGES, 4), (1, 4), (1, 8)))
    ranges = [tma_pipeline(tensors[n], BLOCK_K, CHUNK if n else ATOM, barriers[n]) for n in (0, 1, 2, 3, 4)]
    q = [gl.allocate_shared_memory(DTYPE, [MMA_ROWS, CHUNK if n else ATOM], _OPERAND) for n in (0, 1, 2, 3, 4)]
    exchange = allocate_exchange(DTYPE, BLOCK_K, barriers[5], barriers[6])
    if own.kv.block_table is not None:
        barriers[0].clear_flag()
    if FP8:
        landed = [open_pipeline(ranges[n].buffers, barriers[n]) for n in (0, 1, 2, 3, 4)]
    fence_async_shared()
    if FP8:
        gl.warp_specialize(
            [
                (_run_role, (gl.constexpr(_score), own, items, ranges, (q, exchange))),
                (_run_role, (gl.constexpr(_add_half), own, items, ranges, (exchange, LEFT))),
                (_run_role, (gl.constexpr(_add_half), own, items, ranges, (exchange, RIGHT))),
                (_run_role, (gl.constexpr(_produce), own, items, landed, (tensors, ALL, True))),
                (_run_role, (gl.constexpr(_widen), own, items, ranges, (landed, OF_K))),
                (_run_role, (gl.constexpr(_widen), own, items, ranges, (landed, LEFT))),
                (_run_role, (gl.constexpr(_widen), own, items, ranges, (landed, RIGHT))),
            ],
            [4, 4, 1, 1, 1, 1],
            [176, 176, 56, 56, 56, 56],
        )
    elif tensors[0].rows is not None:  # one warp is too slow to gather all the columns
        gl.warp_specialize(
            [
                (_run_role, (gl.constexpr(_score), own, items, ranges, (q, exchange))),
                (_run_role, (gl.constexpr(_add_half), own, items, ranges, (exchange, LEFT))),
                (_run_role, (gl.constexpr(_add_half), own, items, ranges, (exchange, RIGHT))),
                (_run_role, (gl.constexpr(_produce), own, items, ranges, (tensors, OF_K, False))),
                (_run_role, (gl.constexpr(_produce), own, items, ranges, (tensors, LEFT, False))),
                (_run_role, (gl.constexpr(_produce), own, items, ranges, (tensors, RIGHT, False))),
            ],
            [4, 4, 1, 1, 1],
            [176, 176, 56, 56, 56],
        )
    else:
        gl.warp_specialize(
            [
                (_run_role, (gl.constexpr(_score), own, items, ranges, (q, exchange))),
                (_run_role, (gl.constexpr(_add_half), own, items, ranges, (exchange, LEFT))),
                (_run_role, (gl.constexpr(_add_half), own, items, ranges, (exchange, RIGHT))),
                (_run_role, (gl.constexpr(_produce), own, items, ranges, (tensors, ALL, False))),
            ],
            [4, 4, 1],
            [176, 176, 56],
        )


@gluon.constexpr_function
def _is_among(index: int, ranges: int) -> bool:
    return index in ((0,), (1, 3), (2, 4), range(5))[ranges]


@gluon.jit
def _run_role(
    ROLE: gl.constexpr, own: DecodeArguments, items: DecodeArguments | None, ranges: gl.tuple, rest: gl.tuple
) -> None:
    """A role takes and returns a pipeline that all ranges keep step with, and the number of exchanges so far."""
    wait_for_earlier_kernels()
    shared = shared_blocks(own)
    k, count = ROLE(own, find_own_split(own.splits, own.attention.batch), ranges[0], gl.to_tensor(0), ranges, *rest)
    if items is not None and shared > 0:
        ROLE(items, find_item_split(own, items, shared), k, count, ranges, *rest)


@gluon.jit
def _produce(
    arguments: DecodeArguments,
    split: Split,
    k: Pipeline,
    count: gl.tensor,
    ranges: gl.tuple,
    tensors: gl.tuple,
    OWN: gl.constexpr,
    FP8: gl.constexpr,
) -> tuple[Pipeline, gl.tensor]:
    """`OWN` picks the role's column ranges, here and below."""
    kv_head = split_kv.own_kv_head(arguments.splits)
    while split_kv.has_work(arguments.attention.batch, split):
        segment, split = next_segment(arguments, split)
        keys = readable_keys(segment.sequence)
        for n in range(segment.first, segment.end):
            first_key = segment.sequence.key_begin + n * BLOCK_K
            for index in gl.static_range(len(ranges)):
                if _is_among(index, OWN):
                    slot = ranges[index].in_step_with(k)
                    load_kv_block(slot, tensors[index], arguments.kv, keys, kv_head, first_key, None, FP8, index == 0)
            k = k.advance()
    return k, count


@gluon.jit
def _widen(
    arguments: DecodeArguments,
    split: Split,
    k: Pipeline,
    count: gl.tensor,
    ranges: gl.tuple,
    landed: gl.tuple,
    OWN: gl.constexpr,
) -> tuple[Pipeline, gl.tensor]:
    while split_kv.has_work(arguments.attention.batch, split):
        segment, split = next_segment(arguments, split)
        for _ in range(segment.first, segment.end):
            for index in gl.static_range(len(ranges)):
                if _is_among(index, OWN):
                    widen_block(landed[index], ranges[index].in_step_with(k))
            k = k.advance()
    return k, count


@gluon.jit
def _score(
    arguments: DecodeArguments,
    split: Split,
    k: Pipeline,
    sent: gl.tensor,
    ranges: gl.tuple,
    q: gl.tuple,
    exchange: Exchange,
) -> tuple[Pipeline, gl.tensor]:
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
    return k, sent


@gluon.jit
def _add_half(
    arguments: DecodeArguments,
    split: Split,
    k: Pipeline,
    received: gl.tensor,
    ranges: gl.tuple,
    exchange: Exchange,
    OWN: gl.constexpr,
) -> tuple[Pipeline, gl.tensor]:
    while split_kv.has_work(arguments.attention.batch, split):
        segment, split = next_segment(arguments, split)
        out = accumulator(CHUNK), accumulator(CHUNK)
        for _ in range(segment.first, segment.end):
            first, second = ranges[OWN].in_step_with(k), ranges[OWN + 2].in_step_with(k)
            values = matrix(first.wait()), matrix(second.wait())
            rescale, p = receive_factors(exchange, received), load_p(exchange)
            exchange.free.arrive()
            running = start_accumulate(rescaled(out, rescale), p, values)
            done = warpgroup_mma_wait(1, deps=[running[0]])
            first.release()
            out = done, wait_accumulate(0, running[1:])[0]
            second.release()
            k, received = k.advance(), received + 1
        factor = receive_factors(exchange, received)
        exchange.free.arrive()
        received += 1
        number, kv_head = segment.sequence.number, split_kv.own_kv_head(arguments.splits)
        results = [descale(arguments.kv.v_descale, number, kv_head, chunk) for chunk in out]
        store_columns(arguments, segment, results, factor, FIRST_COLUMNS[OWN])
    return k, received


@gluon.jit
def _load_queries(arguments: DecodeArguments, q: gl.tuple, segment: Segment) -> None:
    """Copies Q into shared memory, in the same column ranges as K."""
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
