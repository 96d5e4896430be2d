"""What the two sweeps of the backward pass share: P and dS of a block, and the small kernels before and after."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.delta import Delta
from ...common.numerics import INF
from ...common.sequences import Batch, lse_index
from ...common.tensors import Rows, Span, address
from ...common.variant import modify_scores
from ..gradients import RowStatistics
from ..places import address_of, own_place
from .chunks import load_chunks, row_products, store_chunks
from .query_tiles import Operands


class Saved(NamedTuple):
    d_out: Rows
    row_max: tl.tensor
    log_sum: tl.tensor
    delta: tl.tensor


class QueryBlock(NamedTuple):
    q: tl.tuple
    d_out: tl.tuple
    statistics: RowStatistics


@triton.jit
def load_query_block(operands: Operands, saved: Saved, span: Span, query: tl.tensor, head: tl.tensor) -> QueryBlock:
    valid = query < span.length
    q = load_chunks(operands.q, address(operands.q, span.batch, query, head), valid, operands.width)
    d_out = load_chunks(saved.d_out, address(saved.d_out, span.batch, query, head), valid, operands.width)
    return QueryBlock(q, d_out, _load_statistics(saved, operands.attention.batch, span, query, head))


@triton.jit
def _load_statistics(saved: Saved, batch: Batch, span: Span, query: tl.tensor, head: tl.tensor) -> RowStatistics:
    """Loads all three as one tile. A vector would be loaded by every thread that has one of its row's scores."""
    columns, valid = tl.arange(0, 4)[None, :], query < span.length
    starts = tl.where(columns == 0, saved.row_max, tl.where(columns == 1, saved.log_sum, saved.delta))
    tile = tl.load(starts + lse_index(batch, span, query, head)[:, None], valid[:, None] & (columns < 3), 0.0)
    even, odd = tile.reshape(query.shape[0], 2, 2).split()
    row_max, delta = even.split()
    return RowStatistics(row_max, odd.split()[0], delta)


@triton.jit
def score_gradients(
    operands: Operands, rows: QueryBlock, k: tl.tuple, v: tl.tuple, visible: tl.tensor, TRANSPOSED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """P, and dS without the softmax scale. Like `visible` they are (queries, keys), or if `TRANSPOSED` the reverse."""
    mma = operands.attention.mma
    if TRANSPOSED:
        qk, d_p = row_products(mma, k, rows.q, len(k), True), row_products(mma, v, rows.d_out, len(rows.d_out), True)
    else:
        qk, d_p = row_products(mma, rows.q, k, len(k), False), row_products(mma, rows.d_out, v, len(rows.d_out), False)
    return gradients_of_scores(operands, rows.statistics, qk, d_p, visible, 0 if TRANSPOSED else 1)


@triton.jit
def gradients_of_scores(
    operands: Operands,
    statistics: RowStatistics,
    qk: tl.tensor,
    d_p: tl.tensor,
    visible: tl.tensor,
    KEY_AXIS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    variant = operands.attention.variant
    below = modify_scores(variant, qk, None)[0] - tl.expand_dims(statistics.row_max, KEY_AXIS)
    logits = below * variant.to_log2 - tl.expand_dims(statistics.log_sum, KEY_AXIS)
    # P is at most 1, even if a huge score is rounded otherwise than before.
    p = tl.exp2(tl.where(visible, tl.minimum(logits, 0.0), -INF))
    return p, p * tl.where(visible, d_p - tl.expand_dims(statistics.delta, KEY_AXIS), 0.0)


@triton.jit
def delta_kernel(tensors: Delta, batch: Batch, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Stores O · dO - dLSE. It is summed in the same chunks as dP, so that the two cancel exactly on a one-hot row."""
    place, rows = own_place(batch.queries, batch.heads, ROWS), tl.arange(0, ROWS)
    out = load_chunks(tensors.out, address_of(tensors.out, place), place.valid, WIDTH)
    d_out = load_chunks(tensors.d_out, address_of(tensors.d_out, place), place.valid, WIDTH)
    square = row_products(tensors.mma, d_out, out, len(out), False)
    delta = tl.sum(tl.where(rows[:, None] == rows[None, :], square, 0.0), 1)
    index = lse_index(batch, Span(place.batch, place.batch * 0, batch.queries), place.position, place.head)
    if tensors.d_lse is not None:
        delta -= tl.load(tensors.d_lse + index, place.valid, 0.0)
    tl.store(tensors.delta + index, delta, place.valid)


@triton.jit
def round_kernel(
    target: Rows, sums: Rows, positions: tl.tensor, heads: tl.tensor, ROWS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> None:
    """In `INTERLEAVED` sums, every 16 columns are in the order of an accumulator's lanes: 0, 1, 8, 9, 2, 3, 10, 11…"""
    place = own_place(positions, heads, ROWS)
    chunks = load_chunks(sums, address_of(sums, place), place.valid, 256)
    if INTERLEAVED:
        chunks = [
            one.reshape([ROWS, one.shape[1] // 16, 4, 2, 2]).permute((0, 1, 3, 2, 4)).reshape(one.shape)
            for one in chunks
        ]
    store_chunks(target, address_of(target, place), place.valid, chunks, 256)
