"""The forward pass: a program owns a tile of queries, and runs the online softmax over the keys that they name."""

import triton
import triton.language as tl

from ...common.numerics import INF
from ...common.softmax import Softmax, Statistics, exp_below, finish_softmax
from ...common.tensors import Rows, address
from ..row_sums import State, add_row_sums
from .chunks import accumulate, row_products, scaled, store_chunks, zero_chunks
from .partials import Partials, store_partial
from .query_tiles import (
    SCANNED,
    Operands,
    Tiling,
    find_query_tile,
    gather_keys,
    load_queries,
    masked_scores,
    visible_pairs,
)


@triton.jit
def forward_kernel(
    operands: Operands, tiling: Tiling, out: Rows, statistics: Statistics, splits: Partials | None, SWAP: tl.constexpr
) -> None:
    attention, count = operands.attention, 1 if splits is None else splits.count
    rows, split = tl.arange(0, tiling.rows), tl.program_id(0) % count
    tile = find_query_tile(operands, tiling, tl.program_id(0) // count, rows, tl.arange(0, SCANNED))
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
        scores = masked_scores(operands, qk, visible_pairs(tiling, block.viewers, rows))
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
        entry, heads = tile.span.batch * count + split, attention.batch.heads
        store_partial(splits, heads, entry, tile.query, tile.head, valid, row_max, row_sum, total, operands.width)
