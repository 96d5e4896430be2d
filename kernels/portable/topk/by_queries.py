"""The backward sweep of a tile of queries over its keys. dQ stays in registers, and dK and dV are added atomically."""

import triton
import triton.language as tl

from ...common.numerics import round_to
from ...common.tensors import Rows, address
from .chunks import accumulate, add_chunk, product, scaled, store_chunks, zero_chunks
from .gradients import QueryBlock, Saved, load_query_block, score_gradients
from .query_tiles import SCANNED, KeyBlock, Operands, QueryTile, Tiling, find_query_tile, gather_keys, visible_pairs


@triton.jit
def by_queries_kernel(
    operands: Operands,
    tiling: Tiling,
    saved: Saved,
    d_q: Rows,
    dk_sums: Rows | None,
    dv_sums: Rows | None,
    SWAP: tl.constexpr,
) -> None:
    """Without `dk_sums` it computes only dQ. With those but no `dv_sums`, V is K, and dV is added to dK."""
    attention, places = operands.attention, tl.arange(0, tiling.rows)
    tile = find_query_tile(operands, tiling, tl.program_id(0), places, tl.arange(0, SCANNED))
    rows = load_query_block(operands, saved, tile.span, tile.query, tile.head)
    total, valid = zero_chunks(d_q, tiling.rows, operands.width), tile.query < tile.span.length
    for first_slot in range(0, tile.slots, tiling.block_k):
        block = gather_keys(operands, tiling, tile, first_slot)
        visible = visible_pairs(tiling, block.viewers, places)
        p, d_scores = score_gradients(operands, rows, block.k, block.v, visible, False)
        total = accumulate(attention.mma, d_scores, block.k, total, False)
        if dk_sums is not None:
            _add_to_keys(operands, tile, rows, block, p, d_scores, dk_sums, dv_sums, SWAP)
    starts = address(d_q, tile.span.batch, tile.query, tile.head)
    store_chunks(d_q, starts, valid, scaled(total, attention.variant.scale), operands.width)


@triton.jit
def _add_to_keys(
    operands: Operands,
    tile: QueryTile,
    rows: QueryBlock,
    block: KeyBlock,
    p: tl.tensor,
    d_scores: tl.tensor,
    dk_sums: Rows,
    dv_sums: Rows | None,
    SWAP: tl.constexpr,
) -> None:
    """One chunk at a time, so that only one is in registers."""
    mma, seen = operands.attention.mma, block.viewers != 0
    p, d_scores = tl.trans(round_to(p, rows.q[0].dtype)), tl.trans(round_to(d_scores, rows.q[0].dtype))
    starts = address(dk_sums, tile.span.batch, block.keys, tile.kv_head)
    for n in tl.static_range(len(rows.q)):
        d_k = product(mma, d_scores, rows.q[n], None, SWAP) * operands.attention.variant.scale
        if dv_sums is None and n < len(rows.d_out):
            d_k = product(mma, p, rows.d_out[n], d_k, SWAP)
        add_chunk(dk_sums, starts, seen, d_k, operands.width, n)
    if dv_sums is not None:
        starts = address(dv_sums, tile.span.batch, block.keys, tile.kv_head)
        for n in tl.static_range(len(rows.d_out)):
            add_chunk(dv_sums, starts, seen, product(mma, p, rows.d_out[n], None, SWAP), operands.width, n)
