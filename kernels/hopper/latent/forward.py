"""The forward pass. Shared memory holds Q and two blocks of keys, so the next is gathered while this one is used."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...common.gluon_base import indices
from ...common.numerics import INF
from ...common.softmax import Softmax, Statistics, exp_below, finish_softmax
from ...common.tensors import Rows
from ...portable.topk.query_tiles import Operands, Tiling, masked_scores, named_keys, visible_pairs
from ..parts.wgmma import MMA_ROWS, conditional_rescale, scale_rows
from . import tiles
from .tiles import BLOCK_K, V_DIM


@gluon.jit
def forward_kernel(operands: Operands, tiling: Tiling, out: Rows, statistics: Statistics) -> None:
    LAYOUT: gl.constexpr = tiles.shared_layout(BLOCK_K)
    q, stages = tiles.start_queries(operands, tiling, operands.q), tiles.allocate(operands.k, 2)
    tile, variant = tiles.own_tile(operands, tiling, LAYOUT), operands.attention.variant
    tiles.start_keys(operands, tile, tiles.keys_to_copy(operands, tiling, tile, 0), tiles.stage_of(stages, 0))
    next_keys, p_buffer = tiles.keys_to_copy(operands, tiling, tile, BLOCK_K), tiles.allocate_scores(q[0])
    row_max = gl.full([MMA_ROWS], -INF, gl.float32, gl.SliceLayout(1, LAYOUT))
    sums, total = tiles.zeros(BLOCK_K), tiles.zeros(V_DIM)  # The sums are reduced only at the end.
    rows, columns = indices(sums)

    for n in range(gl.cdiv(tile.slots, BLOCK_K)):
        k, viewers = tiles.stage_of(stages, n % 2), named_keys(operands, tiling, tile, n * BLOCK_K, columns)[1]
        tiles.wait_for_copies()
        qk = tiles.start_products(tiles.unhoisted(q), k)
        tiles.start_keys(operands, tile, next_keys, tiles.stage_of(stages, 1 - n % 2))
        next_keys = tiles.keys_to_copy(operands, tiling, tile, (n + 2) * BLOCK_K)
        scores = masked_scores(operands, warpgroup_mma_wait(0, deps=[qk]), visible_pairs(tiling, viewers, rows))
        new_max = gl.maximum(row_max, gl.max(scores, 1))
        rescale, p = exp_below(variant, row_max, new_max), exp_below(variant, scores, new_max[:, None])
        p_buffer.store(p.to(p_buffer.dtype))
        row_max, sums, total = new_max, sums * rescale[:, None] + p, conditional_rescale(total, rescale)
        tiles.publish()
        total = warpgroup_mma_wait(0, deps=[warpgroup_mma(p_buffer, k[0], total, is_async=True)])

    tiles.wait_for_copies()
    state = Softmax(row_max, gl.sum(sums, 1), total)
    factor = finish_softmax(statistics, operands.attention, state, tile.span, tile.query, tile.head)
    tiles.store_chunk(out, operands, tiling, scale_rows(total, factor), 0)
