"""The backward pass. dQ stays in registers, and each block's gradient of the latent is added atomically.

Q and dO leave shared memory room for one block of keys. That gradient needs no keys, so the next block is gathered
meanwhile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...common.gluon_base import Smem, indices, sync_warps
from ...common.tensors import Rows, address
from ...portable.gradients import load_statistics
from ...portable.topk.gradients import Saved, gradients_of_scores
from ...portable.topk.query_tiles import Operands, QueryTile, Tiling, named_keys, visible_pairs
from ..parts.wgmma import MMA_ROWS
from . import tiles
from .tiles import BLOCK_K, V_DIM

CHUNK = gl.constexpr(128)  # columns of the latent's gradient that fit in registers beside dQ


@gluon.jit
def backward_kernel(
    operands: Operands, tiling: Tiling, saved: Saved, d_q: Rows, dk_sums: Rows, dv_sums: Rows | None
) -> None:
    """Without `dv_sums`, dV is added to dK."""
    q_stages, d_out_stages = (
        tiles.start_queries(operands, tiling, operands.q),
        tiles.start_queries(operands, tiling, saved.d_out),
    )
    tile, scale = tiles.own_tile(operands, tiling, tiles.shared_layout(BLOCK_K)), operands.attention.variant.scale
    k_stages = tiles.allocate(operands.k, 1)
    tiles.start_keys(operands, tile, tiles.keys_to_copy(operands, tiling, tile, 0), tiles.stage_of(k_stages, 0))
    statistics = load_statistics(saved, operands.attention.batch, tile.span, tile.query, tile.head)
    p_buffer, ds_buffer = tiles.allocate_scores(k_stages[0]), tiles.allocate_scores(k_stages[0])
    totals = [tiles.zeros(chunk.shape[2]) for chunk in q_stages]
    rows, columns = indices(tiles.zeros(BLOCK_K))

    for first_slot in range(0, tile.slots, BLOCK_K):
        q, d_out, k = tiles.unhoisted(q_stages), tiles.unhoisted(d_out_stages), tiles.unhoisted(k_stages)
        viewers = named_keys(operands, tiling, tile, first_slot, columns)[1]
        tiles.wait_for_copies()
        qk, d_p = tiles.start_products(q, k), tiles.start_products(d_out, k)
        next_keys = tiles.keys_to_copy(operands, tiling, tile, first_slot + BLOCK_K)
        keys, is_seen = named_keys(operands, tiling, tile, first_slot, rows)
        qk, d_p = warpgroup_mma_wait(0, deps=[qk, d_p])
        p, d_scores = gradients_of_scores(operands, statistics, qk, d_p, visible_pairs(tiling, viewers, rows), 1)
        p_buffer.store(p.to(p_buffer.dtype))
        ds_buffer.store(d_scores.to(ds_buffer.dtype))
        tiles.publish()
        totals = _with_products(totals, ds_buffer, k)
        sync_warps()
        tiles.start_keys(operands, tile, next_keys, k)
        keys = gl.where(is_seen != 0, keys, -1)
        for first in gl.static_range(0, V_DIM, CHUNK):  # The groups never meet here: one multiplies while one adds.
            d_k = _transposed_product(ds_buffer, q[0].slice(first, CHUNK, dim=1), None) * scale
            if dv_sums is None:
                d_k = _transposed_product(p_buffer, d_out[0].slice(first, CHUNK, dim=1), d_k)
            _add(dk_sums, tile, keys, d_k, first)
            if dv_sums is not None:
                _add(
                    dv_sums, tile, keys, _transposed_product(p_buffer, d_out[0].slice(first, CHUNK, dim=1), None), first
                )
        if len(q) > 1:
            _add(dk_sums, tile, keys, _transposed_product(ds_buffer, q[1], None) * scale, V_DIM)

    tiles.wait_for_copies()
    for n in gl.static_range(len(totals)):
        tiles.store_chunk(d_q, operands, tiling, totals[n] * scale, n * V_DIM)


@gluon.jit
def _with_products(totals: gl.tuple, d_scores: Smem, k: gl.tuple) -> gl.tuple:
    running = ()
    for n in gl.static_range(len(totals)):
        running += (warpgroup_mma(d_scores, k[n], totals[n], is_async=True),)  # type: ignore[assignment]
    return [warpgroup_mma_wait(0, deps=[total]) for total in running]  # type: ignore[var-annotated]


@gluon.jit
def _transposed_product(scores: Smem, rows: Smem, total: gl.tensor | None) -> gl.tensor:
    start = tiles.zeros(rows.shape[1]) if total is None else total
    running = warpgroup_mma(scores.permute((1, 0)), rows, start, use_acc=total is not None, is_async=True)
    return warpgroup_mma_wait(0, deps=[running])


@gluon.jit
def _add(sums: Rows, tile: QueryTile, keys: gl.tensor, chunk: gl.tensor, FIRST_COLUMN: gl.constexpr) -> None:
    """An addition takes its time by the line. So the sums are *interleaved*: see `round_kernel`."""
    COLUMNS: gl.constexpr = chunk.shape[1]
    interleaved = chunk.reshape([MMA_ROWS, COLUMNS // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4)).reshape(chunk.shape)
    chunk = gl.convert_layout(interleaved, _in_lines(COLUMNS))
    keys, columns = gl.convert_layout(keys, gl.SliceLayout(1, chunk.type.layout)), FIRST_COLUMN + indices(chunk)[1]
    at = address(sums, tile.span.batch, keys, tile.kv_head)[:, None] + columns[None, :]
    gl.atomic_add(at, chunk, (keys >= 0)[:, None], sem="relaxed")


@gluon.constexpr_function
def _in_lines(columns: int) -> gl.DistributedLinearLayout:
    """Each lane has four neighbouring columns, and eight lanes a whole line of 128 bytes. It takes one shuffle."""
    further = [[0, 2**bit] for bit in range(5, columns.bit_length() - 2)]
    lanes, warps = [[0, 4], [0, 8], [1, 0], [2, 0], [0, 16]], [[16, 0], [32, 0], [0, columns // 2]]
    registers = [[0, 1], [0, 2], [4, 0], [8, 0], *further]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [MMA_ROWS.value, columns])
