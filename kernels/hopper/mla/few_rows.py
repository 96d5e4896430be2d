"""The MLA decode kernel for few rows, as under tensor parallelism. Under swap-AB one warp group holds the output.

It is done with a block in about half the time that kernel.py's three groups take, so loads wait less for a free slot.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ...common import split_kv
from ...common.gluon_base import Smem
from ..decode import swap_ab
from ..decode.arguments import DecodeArguments
from ..decode.walks import next_checked_segment
from ..parts.mbarriers import allocate_barriers
from ..parts.pipeline import Pipeline
from ..parts.tiles import matrix
from .loads import BLOCK_K, HALF, OPERAND, STAGES, allocate_queries, allocate_ranges, first_split, load_queries, produce

MOST_ROWS = 16  # with more, the one group is the slower
REGISTERS = gl.constexpr((232, 72))  # of a consumer's thread, and of a producer's


@gluon.jit
def few_rows_kernel(tensors: gl.tuple, arguments: DecodeArguments, ROWS: gl.constexpr) -> None:
    DTYPE: gl.constexpr = tensors[0].descriptor.dtype
    ranges = allocate_ranges(tensors, arguments, allocate_barriers(((STAGES, 4), (STAGES, 4), (STAGES, 4))))
    q, p = allocate_queries(DTYPE, ROWS), gl.allocate_shared_memory(DTYPE, [ROWS, BLOCK_K], OPERAND)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_attend, (arguments, ranges[0], ranges, q, p)),
            (produce, (arguments, ranges[0], tensors, ranges, 0, 1, False)),
            (produce, (arguments, ranges[0], tensors, ranges, 1, 2, False)),
            (produce, (arguments, ranges[0], tensors, ranges, 2, 3, False)),
        ],
        [1, 1, 1],
        [REGISTERS[1], REGISTERS[1], REGISTERS[1]],
    )


@gluon.jit
def _attend(arguments: DecodeArguments, k: Pipeline, ranges: gl.tuple, q: gl.tuple, p: Smem) -> None:
    ROWS: gl.constexpr = p.shape[0]
    split = first_split(arguments)
    while split_kv.has_work(arguments.attention.batch, split):
        segment, split = next_checked_segment(arguments, split)
        load_queries(arguments, q, segment)
        own, state = swap_ab.own_rows(arguments, segment, ROWS), swap_ab.empty_softmax(segment.sequence, BLOCK_K, ROWS)
        left, right = swap_ab.zeros(HALF, ROWS), swap_ab.zeros(HALF, ROWS)
        for n in range(segment.first, segment.end):
            kq = swap_ab.zeros(BLOCK_K, ROWS)
            for index in gl.static_range(len(ranges)):
                keys = matrix(ranges[index].in_step_with(k).wait())
                kq = warpgroup_mma(keys, q[index].permute((1, 0)), kq, use_acc=index > 0, is_async=True)
            kq = warpgroup_mma_wait(0, deps=[kq])
            k.release()
            state, rescale = swap_ab.softmax_step(arguments, segment, own, state, kq, n, k, p)
            left = _add_values(left * rescale, ranges[1].in_step_with(k), p)
            right, k = _add_values(right * rescale, ranges[2].in_step_with(k), p), k.advance()
        swap_ab.store_results(arguments, segment, state, (left, right), False)


@gluon.jit
def _add_values(total: gl.tensor, v: Pipeline, p: Smem) -> gl.tensor:
    running = warpgroup_mma(matrix(v.buffer()).permute((1, 0)), p.permute((1, 0)), total, is_async=True)
    total = warpgroup_mma_wait(0, deps=[running])
    v.release()
    return total
