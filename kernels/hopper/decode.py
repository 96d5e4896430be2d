"""The Hopper decode kernel: one warp streams a share of the cache (common/shares.py), and one warp group attends.

A tensor-core product has 64 rows, and decoding has only a few. So both products are transposed: the scores are
K Qᵀ, [keys, rows], and the output is Vᵀ P, [dim, rows]. The loading warp runs ahead across sequences, so memory
stays busy while the warp group finishes one and starts the next. A third warp only prefetches.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..common.numerics import INF
from ..common.overlap import wait_for_earlier_kernels
from ..common.ranges import visible_keys
from ..common.scores import Scoring, add_biases, squash
from ..common.sequences import Batch, Sequence, find_sequence, statistic_index
from ..common.shares import (
    SEQUENCES,
    Parts,
    Share,
    find_share,
    holds,
    part_index,
    store_part_statistics,
    tile_count,
)
from ..common.softmax import Statistics, finish_rows, finite_max, shrink_factor
from ..common.tensors import address, load_per_head, padded
from .boxes import Span, matrix
from .channel import Channel, box_buffers, open_channel, receive, release, start_count
from .fp8 import fit_to_fp16, widen_pairs, widened_columns
from .pages import send_keys
from .prefetch import prefetch_share
from .primitives import product_layout, sync_warps
from .work import in_every_thread


class Shape(NamedTuple):
    """All that the kernel knows at compile time."""

    rows: Any
    block_k: Any
    stages: Any
    width: Any
    dim: Any
    v_dim: Any
    page_size: Any
    fp8: Any


class Tensors(NamedTuple):
    q: Any  # `Rows`, as are the next three
    out: Any
    k_rows: Any
    v_rows: Any
    k: Any  # `Boxes`, as is the next
    v: Any
    block_table: Any  # `PerHead` or None, as are the next two
    k_descale: Any
    v_descale: Any


class Shared(NamedTuple):
    k: Any  # a `Channel`, as is the next
    v: Any
    q: Any
    weights: Any


class Arguments(NamedTuple):
    tensors: Any
    shared: Any
    statistics: Any
    batch: Any
    early_batch: Any
    scoring: Any
    parts: Any
    split: Any
    kv_head: Any


class TileRows(NamedTuple):
    """For each row of this program's tile."""

    query: Any
    head: Any
    valid: Any


class State(NamedTuple):
    row_max: Any
    sums: Any  # [keys, rows]: they are added up only at the end, which spares an exchange between warps
    out: Any


@gluon.jit
def tile_rows(arguments: Arguments, sequence: Sequence, ROWS: gl.constexpr, LAYOUT: gl.constexpr) -> TileRows:
    group, parts = arguments.batch.group, arguments.parts
    packed = gl.program_id(0) % parts.row_tiles * ROWS + gl.arange(0, ROWS, LAYOUT)
    query = packed // group
    return TileRows(
        query, arguments.kv_head * group + packed % group, query < gl.minimum(sequence.queries, parts.queries)
    )


@gluon.jit
def columns_of(shape: Shape, LAYOUT: gl.constexpr) -> gl.tensor:
    places = gl.arange(0, shape.width, LAYOUT)
    return widened_columns(places) if shape.fp8 else places


@gluon.jit
def load_queries(arguments: Arguments, sequence: Sequence, shape: Shape) -> gl.tensor:
    """Put Q into shared memory. Returns what each row's products with an FP8 cache must be multiplied by."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    ROWS: gl.constexpr = gl.SliceLayout(0, product_layout(shape.rows))
    q, rows = arguments.tensors.q, tile_rows(arguments, sequence, shape.rows, gl.SliceLayout(1, LAYOUT))
    columns = columns_of(shape, gl.SliceLayout(0, LAYOUT))[None, :]
    at = (
        address(q, sequence.q_batch, sequence.q_start + rows.query, rows.head)[:, None]
        + columns.to(gl.int64) * q.column
    )
    tile, factor = (
        gl.load(at, rows.valid[:, None] & (columns < shape.dim), 0.0),
        gl.zeros([shape.rows], gl.float32, ROWS),
    )
    if shape.fp8:
        tile, unscale = fit_to_fp16(tile)
        factor = gl.convert_layout(unscale, ROWS)
        if arguments.tensors.k_descale is not None:
            factor *= load_per_head(arguments.tensors.k_descale, sequence.number, arguments.kv_head)
    arguments.shared.q.store(tile)
    fence_async_shared()
    sync_warps()
    return factor


@gluon.jit
def multiply(
    channel: Channel,
    n: gl.tensor,
    right: gl.shared_memory_descriptor,
    total: gl.tensor,
    IS_V: gl.constexpr,
    shape: Shape,
) -> gl.tensor:
    """K Qᵀ, or `total` + Vᵀ P, with item `n` of the channel, which is then released."""
    left = matrix(receive(channel, n))
    if IS_V:
        left = left.permute((1, 0))
    if shape.fp8:
        left = widen_pairs(left, 0 if IS_V else 1, gl.DotOperandLayout(0, product_layout(shape.rows), 2))
    total = warpgroup_mma(left, right.permute((1, 0)), total, use_acc=IS_V, is_async=True)
    if shape.fp8:
        total, left = warpgroup_mma_wait(0, deps=[total, left])
    else:
        total = warpgroup_mma_wait(0, deps=[total])
    release(channel, n)
    return total


@gluon.jit
def attend(
    arguments: Arguments,
    state: State,
    sequence: Sequence,
    rows: TileRows,
    factor: gl.tensor,
    first_key: gl.tensor,
    n: gl.tensor,
    shape: Shape,
) -> State:
    shared, scoring = arguments.shared, arguments.scoring
    LAYOUT: gl.constexpr = product_layout(shape.rows)
    dots = multiply(shared.k, n, shared.q, gl.zeros([shape.block_k, shape.rows], gl.float32, LAYOUT), False, shape)
    if shape.fp8:  # an FMA, so that it is not fused with the subtraction of the maximum
        dots = gl.fma(dots, factor[None, :], gl.zeros_like(dots))
    keys = first_key + gl.arange(0, shape.block_k, gl.SliceLayout(1, LAYOUT))[:, None]
    scores = add_biases(scoring, sequence, rows.head[None, :], squash(scoring, dots), rows.query[None, :], keys, True)
    begin, end = visible_keys(arguments.batch, sequence, rows.query)
    scores = gl.where((keys >= begin[None, :]) & (keys < end[None, :]), scores, -INF)

    row_max = gl.maximum(state.row_max, gl.max(scores, 0))
    shrink = shrink_factor(scoring, state.row_max, row_max)[None, :]
    weights = gl.exp2((scores - finite_max(row_max)[None, :]) * scoring.to_log2)
    shared.weights.permute((1, 0)).store(weights.to(shared.weights.dtype))
    fence_async_shared()
    sync_warps()
    out = multiply(shared.v, n, shared.weights, state.out * shrink, True, shape)
    return State(row_max, state.sums * shrink + weights, out)


@gluon.jit
def store_results(
    arguments: Arguments,
    state: State,
    sequence: Sequence,
    rows: TileRows,
    starts: gl.tensor,
    whole: gl.tensor,
    shape: Shape,
) -> None:
    """The output if this share held the whole sequence, and else a part for the merge."""
    tensors, batch, parts = arguments.tensors, arguments.batch, arguments.parts
    row_sum, out = gl.sum(state.sums, 0), state.out
    if tensors.v_descale is not None:
        out *= load_per_head(tensors.v_descale, sequence.number, arguments.kv_head)
    columns = columns_of(shape, gl.SliceLayout(1, product_layout(shape.rows)))[:, None]
    if whole:
        index = statistic_index(batch, sequence, rows.head, rows.query)
        factor = finish_rows(
            arguments.statistics, arguments.scoring, rows.head, state.row_max, row_sum, index, rows.valid
        )
        at = address(tensors.out, sequence.q_batch, sequence.q_start + rows.query, rows.head)[None, :] + columns
        gl.store(at, (out * factor[None, :]).to(at.dtype.element_ty), rows.valid[None, :] & (columns < shape.v_dim))
    else:
        part = part_index(parts, batch, arguments.split, starts, rows.query, rows.head)
        store_part_statistics(parts, part, state.row_max, row_sum, rows.valid)
        WIDTH: gl.constexpr = padded(shape.v_dim)
        gl.store(parts.outs + part[None, :] * WIDTH + columns, out, rows.valid[None, :] & (columns < WIDTH))


@gluon.jit
def own_share(arguments: Arguments, batch: Batch, shape: Shape) -> Share:
    numbers = gl.arange(0, SEQUENCES, in_every_thread(SEQUENCES // 32, gl.num_warps()))
    return find_share(batch, arguments.parts, arguments.split, numbers, shape.block_k)


@gluon.jit
def compute(arguments: Arguments, shape: Shape) -> None:
    LAYOUT: gl.constexpr = product_layout(shape.rows)
    batch = arguments.batch
    wait_for_earlier_kernels(True)
    share = own_share(arguments, batch, shape)
    number, before, steps = share.number, share.before, start_count()
    while (number < batch.count) & (before < share.end):
        sequence = find_sequence(batch, number)
        count = tile_count(sequence, shape.block_k)
        factor = load_queries(arguments, sequence, shape)
        rows = tile_rows(arguments, sequence, shape.rows, gl.SliceLayout(0, LAYOUT))
        state = State(
            gl.full([shape.rows], -INF, gl.float32, gl.SliceLayout(0, LAYOUT)),
            gl.zeros([shape.block_k, shape.rows], gl.float32, LAYOUT),
            gl.zeros([shape.width, shape.rows], gl.float32, LAYOUT),
        )
        for n in range(gl.maximum(share.begin - before, 0), gl.minimum(share.end - before, count)):
            state = attend(
                arguments, state, sequence, rows, factor, sequence.key_begin + n * shape.block_k, steps, shape
            )
            steps += 1
        starts, whole = holds(share, before, count)
        store_results(arguments, state, sequence, rows, starts, whole, shape)
        number += 1
        before += count


@gluon.jit
def load_tiles(arguments: Arguments, shape: Shape) -> None:
    tensors, shared, batch, kv_head = arguments.tensors, arguments.shared, arguments.batch, arguments.kv_head
    wait_for_earlier_kernels(True)
    share = own_share(arguments, batch, shape)
    number, before, steps = share.number, share.before, start_count()
    while (number < batch.count) & (before < share.end):
        sequence = find_sequence(batch, number)
        count = tile_count(sequence, shape.block_k)
        span = Span(sequence.k_batch, sequence.k_start, sequence.key_end, kv_head)
        for n in range(gl.maximum(share.begin - before, 0), gl.minimum(share.end - before, count)):
            first_key = sequence.key_begin + n * shape.block_k
            send_keys(shared.k, steps, tensors.k, tensors.block_table, span, first_key, shape.page_size)
            send_keys(shared.v, steps, tensors.v, tensors.block_table, span, first_key, shape.page_size)
            steps += 1
        number += 1
        before += count


@gluon.jit
def prefetch(arguments: Arguments, shape: Shape) -> None:
    tensors, batch = arguments.tensors, arguments.early_batch
    guess = own_share(arguments, batch, shape)
    prefetch_share(tensors.k_rows, tensors.v_rows, tensors.block_table, batch, guess, arguments.kv_head, shape)


@gluon.jit
def decode_kernel(
    tensors: Tensors,
    statistics: Statistics,
    batch: Batch,
    early_batch: Batch,
    scoring: Scoring,
    parts: Parts,
    shape: Shape,
) -> None:
    COLUMNS: gl.constexpr = shape.width // 2 if shape.fp8 else shape.width
    DTYPE: gl.constexpr = tensors.k.descriptor.dtype
    shared = Shared(
        open_channel(box_buffers(tensors.k, shape.stages, shape.block_k, COLUMNS), 4, 0),
        open_channel(box_buffers(tensors.v, shape.stages, shape.block_k, COLUMNS), 4, shape.stages),
        gl.allocate_shared_memory(DTYPE, [shape.rows, shape.width], gl.NVMMASharedLayout(128, 16)),
        gl.allocate_shared_memory(DTYPE, [shape.rows, shape.block_k], gl.NVMMASharedLayout(128, 16)),
    )
    fence_async_shared()
    split, kv_head = gl.program_id(0) // parts.lanes, gl.program_id(0) % parts.lanes // parts.row_tiles
    arguments = Arguments(tensors, shared, statistics, batch, early_batch, scoring, parts, split, kv_head)
    gl.warp_specialize(
        [(compute, (arguments, shape)), (load_tiles, (arguments, shape)), (prefetch, (arguments, shape))],
        [1, 1],
        [40, 40],
    )
