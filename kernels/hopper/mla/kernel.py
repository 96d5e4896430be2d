"""The MLA decode kernel: a producer warp streams a split of the latent, which three warp groups read as K and as V.

An output of 512 columns fills two groups' registers. So the third computes the scores and P, and hands P to them
through shared memory. It works on one block while they add P V of the block before.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ...common import split_kv
from ...common.kv_layout import descale, descale_scores
from ..decode.arguments import DecodeArguments
from ..decode.plain_layout import add_values, finish_rows, softmax_step, store_columns
from ..decode.walks import next_checked_segment, next_segment
from ..parts.fp8_pages import widen_block
from ..parts.mbarriers import allocate_barriers
from ..parts.online_softmax import Exchange, allocate_exchange, empty_rows, load_p, receive_factors, send
from ..parts.pipeline import Pipeline, open_pipeline
from ..parts.tiles import matrix
from ..parts.wgmma import MMA_ROWS, accumulator, start_mma
from .loads import BLOCK_K, HALF, STAGES, allocate_queries, allocate_ranges, first_split, load_queries, produce

CHUNK = gl.constexpr(HALF.value // 2)  # ptxas takes no wider WGMMA where threads start with 128 registers


@gluon.jit
def mla_kernel(tensors: gl.tuple, arguments: DecodeArguments, FP8: gl.constexpr) -> None:
    """The items of shared prefixes get a launch of their own, since a second walk would make every role spill."""
    DTYPE: gl.constexpr = tensors[0].descriptor.dtype
    barriers = allocate_barriers(((STAGES, 4), (STAGES, 4), (STAGES, 4), (1, 4), (1, 8)))
    ranges, q = allocate_ranges(tensors, arguments, barriers), allocate_queries(DTYPE, MMA_ROWS)
    exchange = allocate_exchange(DTYPE, BLOCK_K, barriers[3], barriers[4])
    if FP8:
        landed = [open_pipeline(ranges[n].buffers, barriers[n]) for n in (0, 1, 2)]
    fence_async_shared()
    if FP8:
        gl.warp_specialize(
            [
                (_score, (arguments, ranges[0], q, ranges, exchange)),
                (_add_half, (arguments, ranges[1], exchange, 0)),
                (_add_half, (arguments, ranges[2], exchange, HALF)),
                (produce, (arguments, ranges[0], tensors, landed, 0, 3, True)),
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
                (produce, (arguments, ranges[0], tensors, ranges, 0, 1, False)),
                (produce, (arguments, ranges[0], tensors, ranges, 1, 2, False)),
                (produce, (arguments, ranges[0], tensors, ranges, 2, 3, False)),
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
                (produce, (arguments, ranges[0], tensors, ranges, 0, 3, False)),
            ],
            [4, 4, 1],
            [176, 176, 56],
        )


@gluon.jit
def _widen(arguments: DecodeArguments, wide: Pipeline, landed: Pipeline) -> None:
    split = first_split(arguments)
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
    split, sent = first_split(arguments), 0
    while split_kv.has_work(arguments.attention.batch, split):
        segment, split = next_checked_segment(arguments, split)
        load_queries(arguments, q, segment)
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
    split, received = first_split(arguments), 0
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
