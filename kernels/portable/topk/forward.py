"""The forward pass: a program owns a tile of queries, and runs the online softmax over the keys that they name."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.attention import Attention
from ...common.numerics import INF
from ...common.sequences import lse_index
from ...common.softmax import Softmax, Statistics, exp_below, finish_softmax
from ...common.tensors import Rows, Span, address, load_tile, store_rows, zero_tile
from ..places import own_place
from ..row_sums import State, add_row_sums
from .chunks import accumulate, row_products, scaled, store_chunks, zero_chunks
from .query_tiles import Operands, Tiling, find_query_tile, gather_keys, load_queries, masked_scores, visible_pairs


class Splits(NamedTuple):
    """The partial results of split-KV. Each tensor has a batch entry for each sequence and split."""

    out: Rows
    row_max: tl.tensor
    row_sum: tl.tensor
    count: tl.tensor


@triton.jit
def forward_kernel(
    operands: Operands, tiling: Tiling, out: Rows, statistics: Statistics, splits: Splits | None, SWAP: tl.constexpr
) -> None:
    attention, count = operands.attention, 1 if splits is None else splits.count
    tile, split = find_query_tile(operands, tiling, tl.program_id(0) // count), tl.program_id(0) % count
    share = tl.cdiv(tl.cdiv(tile.slots, tiling.block_k), count) * tiling.block_k
    q, total = load_queries(operands.q, tile, operands.width), zero_chunks(out, tiling.rows, operands.width)
    row_max, row_sum = tl.full([tiling.rows], -INF, tl.float32), tl.zeros([tiling.rows], tl.float32)
    carry = tl.zeros([tiling.rows], tl.float32)

    for first_slot in range(split * share, tl.minimum((split + 1) * share, tile.slots), tiling.block_k):
        block = gather_keys(operands, tiling, tile, first_slot)
        if SWAP:
            qk = tl.trans(row_products(attention.mma, block.k, q, len(q), True))
        else:
            qk = row_products(attention.mma, q, block.k, len(q), False)
        scores = masked_scores(operands, qk, visible_pairs(tiling, block))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale = exp_below(attention.variant, row_max, new_max)
        p = exp_below(attention.variant, scores, new_max[:, None])
        row_sum, carry = add_row_sums(State(Softmax(row_max, row_sum, p), carry), rescale, p, q[0].dtype)
        total = accumulate(attention.mma, p, block.v, scaled(total, rescale[:, None]), SWAP, NEAREST=True)
        row_max = new_max

    valid = tile.query < tile.span.length
    if splits is None:
        state = Softmax(row_max, row_sum, total[0])
        factor = finish_softmax(statistics, attention, state, tile.span, tile.query, tile.head)
        starts = address(out, tile.span.batch, tile.query, tile.head)
        store_chunks(out, starts, valid, scaled(total, factor[:, None]), operands.width)
    else:
        entry = Span(tile.span.batch * count + split, tile.span.start, tile.span.length)
        store_chunks(splits.out, address(splits.out, entry.batch, tile.query, tile.head), valid, total, operands.width)
        index = lse_index(attention.batch, entry, tile.query, tile.head)
        tl.store(splits.row_max + index, row_max, valid)
        tl.store(splits.row_sum + index, row_sum, valid)


@triton.jit
def combine_kernel(out: Rows, statistics: Statistics, attention: Attention, splits: Splits, ROWS: tl.constexpr) -> None:
    """Joins the splits' partial softmaxes."""
    batch, variant = attention.batch, attention.variant
    place = own_place(batch.queries, batch.heads, ROWS)
    state = Softmax(tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32), zero_tile(out, ROWS))
    for split in range(splits.count):
        entry = Span(place.batch * splits.count + split, place.batch * 0, batch.queries)
        index = lse_index(batch, entry, place.position, place.head)
        own_max, own_sum = tl.load(splits.row_max + index, place.valid), tl.load(splits.row_sum + index, place.valid)
        own = load_tile(splits.out, address(splits.out, entry.batch, place.position, place.head), place.valid)
        row_max = tl.maximum(state.row_max, own_max)
        rescale, weight = exp_below(variant, state.row_max, row_max), exp_below(variant, own_max, row_max)
        total = state.out * rescale[:, None] + own * weight[:, None]
        state = Softmax(row_max, state.row_sum * rescale + own_sum * weight, total)
    queries, head = Span(place.batch, place.batch * 0, batch.queries), place.head
    factor = finish_softmax(statistics, attention, state, queries, place.position, head)
    store_rows(out, queries, place.position, head, state.out * factor[:, None])
