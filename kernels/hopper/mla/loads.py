"""What both MLA kernels load: blocks of the latent, and Q.

Shared memory holds Q and two blocks. So that no slot lies idle, a block moves as three *column ranges*: the 64 that
only K has, and V's halves. Q Kᵀ starts on the first to arrive, and each is freed by its last reader.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from flashtune.core.problem import LATENT_DIMS

from ...common import split_kv
from ...common.gluon_base import start_copy, sync_warps
from ...common.partials import rows_of
from ...common.pdl import start_beside_last_kernel, wait_for_earlier_kernels
from ...common.sequences import readable_keys
from ...common.split_kv import Segment, Split
from ...common.tensors import address_in
from ..decode.arguments import DecodeArguments
from ..decode.walks import find_item_split, find_own_split, next_segment, shared_blocks
from ..parts.kv_loader import load_kv_block
from ..parts.pipeline import Pipeline, tma_pipeline
from ..parts.tiles import ATOM

DIM, V_DIM = (gl.constexpr(dim) for dim in LATENT_DIMS)
BLOCK_K, STAGES = gl.constexpr(64), gl.constexpr(2)
HALF = gl.constexpr(V_DIM.value // 2)
FIRST_COLUMNS = gl.constexpr((V_DIM.value, 0, HALF.value))  # where the three column ranges begin
OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.jit
def allocate_ranges(tensors: gl.tuple, arguments: DecodeArguments, free: gl.tuple) -> gl.tuple:
    """`tensors` has a `TmaTensor` for each column range, and `free` its empty barriers."""
    if arguments.kv.block_table is not None:
        free[0].clear_flag()
    return [tma_pipeline(tensors[n], BLOCK_K, HALF if n else ATOM, free[n]) for n in (0, 1, 2)]


@gluon.jit
def allocate_queries(DTYPE: gl.constexpr, ROWS: gl.constexpr) -> gl.tuple:
    return [gl.allocate_shared_memory(DTYPE, [ROWS, HALF if n else ATOM], OPERAND) for n in (0, 1, 2)]


@gluon.jit
def first_split(arguments: DecodeArguments) -> Split:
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
def produce(
    arguments: DecodeArguments,
    k: Pipeline,
    tensors: gl.tuple,
    ranges: gl.tuple,
    FIRST: gl.constexpr,
    END: gl.constexpr,
    FP8: gl.constexpr,
) -> None:
    """Loads the column ranges from `FIRST` to before `END`."""
    split, kv_head = first_split(arguments), split_kv.own_kv_head(arguments.splits)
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
def load_queries(arguments: DecodeArguments, q: gl.tuple, segment: Segment) -> None:
    """Copies Q into shared memory, in the same three column ranges as K."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    places = gl.arange(0, q[0].shape[0], gl.SliceLayout(1, LAYOUT))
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
