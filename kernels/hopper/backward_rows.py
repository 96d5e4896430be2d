"""The Triton kernels that run before and after the Hopper backward kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common.numerics import INF
from ..common.overlap import wait_for_earlier_kernels
from ..common.ranges import key_origin
from ..common.row_terms import first_block, store_delta
from ..common.schedule import Schedule, find_tile
from ..common.sequences import Batch, find_sequence, statistic_index
from ..common.tensors import Rows, address, load_tile, padded, store_tile

# A block of row terms holds these, one for each query of a tile: weight = 2^((score - SHIFT) * to_log2 - LOG_SUM).
# SHIFT is 0, and the row's maximum is part of LOG_SUM, unless that would round too much. SHIFTED says so for the tile.
LOG_SUM, DELTA, SHIFT, SHIFTED, TERMS = (tl.constexpr(n) for n in range(5))
LARGEST_PLAIN_LOGIT = tl.constexpr(2048.0)  # above the forward's limit, so a shift is always a true maximum
WIDE = tl.constexpr(256)  # columns of a tile of the wide kernel


class RowTerms(NamedTuple):
    row_max: Any
    log_sum: Any
    d_lse: Any
    delta: Any
    blocks: Any
    d_q_blocks: Any  # the wide kernel's sum of dQ: a tile for each block of terms


@triton.jit
def prepare_kernel(
    out: Rows,
    d_out: Rows,
    d_q_sum: Rows | None,
    terms: RowTerms,
    batch: Batch,
    schedule: Schedule,
    to_log2: tl.tensor,
    DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Write the blocks of row terms, and clear the sum of dQ."""
    wait_for_earlier_kernels(True)
    tile = find_tile(schedule, batch, tl.program_id(0), QUERIES)
    sequence = find_sequence(batch, tile.number)
    if tile.start >= sequence.queries:
        return
    rows = tile.start + tl.arange(0, QUERIES)
    valid, index = rows < sequence.queries, statistic_index(batch, sequence, tile.head, rows)
    row_max, log_sum = tl.load(terms.row_max + index, valid, 0.0), tl.load(terms.log_sum + index, valid, INF)
    block = first_block(batch, sequence, tile.number, tile.head, schedule.slots, QUERIES) + tile.start // QUERIES
    if d_q_sum is None:
        tl.store(terms.d_q_blocks + block.to(tl.int64) * (QUERIES * WIDE) + tl.arange(0, QUERIES * WIDE), 0.0)
    else:
        starts = address(d_q_sum, sequence.q_batch, sequence.q_start + rows, tile.head)
        store_tile(d_q_sum, starts, tl.zeros([QUERIES, padded(DIM)], tl.float32), valid, DIM)
    delta = store_delta(out, d_out, terms.d_lse, terms.delta, sequence, tile.head, rows, index, V_DIM)

    huge = tl.abs(row_max * to_log2) > LARGEST_PLAIN_LOGIT
    at = terms.blocks + block.to(tl.int64) * (TERMS * QUERIES) + tl.arange(0, QUERIES)
    tl.store(at + LOG_SUM * QUERIES, tl.where(huge, log_sum, row_max * to_log2 + log_sum))
    tl.store(at + DELTA * QUERIES, delta)
    tl.store(at + SHIFT * QUERIES, tl.where(huge, row_max, 0.0))
    tl.store(at + SHIFTED * QUERIES, tl.max(huge.to(tl.float32)))


@triton.jit
def finish_kernel(
    d_q_sum: Rows,
    d_q: Rows,
    scale: tl.tensor,
    queries: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Round the sum of dQ. It goes backwards, since the heads that were summed last are still in L2."""
    program, tiles = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(queries, BLOCK)
    number, head, rows = (
        program // tiles // heads,
        program // tiles % heads,
        program % tiles * BLOCK + tl.arange(0, BLOCK),
    )
    wait_for_earlier_kernels(True)
    total = load_tile(d_q_sum, address(d_q_sum, number, rows, head), rows < queries, DIM)
    store_tile(d_q, address(d_q, number, rows, head), total * scale, rows < queries, DIM)


@triton.jit
def finish_blocks_kernel(
    d_q_blocks: tl.tensor, d_q: Rows, batch: Batch, schedule: Schedule, scale: tl.tensor, DIM: tl.constexpr
) -> None:
    """`finish_kernel` for the wide kernel. A program takes the 16 rows that one warp held, as they lay in its lanes."""
    wait_for_earlier_kernels(True)
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile = find_tile(schedule, batch, program // 4, 64)
    sequence, first = find_sequence(batch, tile.number), tile.start + program % 4 * 16
    if first >= sequence.queries:
        return
    row = first_block(batch, sequence, tile.number, tile.head, schedule.slots, 64).to(tl.int64) * 64 + first
    total = tl.load(d_q_blocks + row * WIDE + tl.arange(0, 16 * WIDE))
    total = total.reshape(WIDE // 8, 8, 4, 2, 2).permute(3, 1, 0, 2, 4).reshape(16, WIDE)
    rows = first + tl.arange(0, 16)
    starts = address(d_q, sequence.q_batch, sequence.q_start + rows, tile.head)
    store_tile(d_q, starts, total * scale, rows < sequence.queries, DIM)


@triton.jit
def clear_hidden_kernel(
    d_k: Rows, d_v: Rows, batch: Batch, schedule: Schedule, DIM: tl.constexpr, V_DIM: tl.constexpr, KEYS: tl.constexpr
) -> None:
    """Write zero gradients for the keys that the main kernel never visits."""
    wait_for_earlier_kernels(True)
    tile = find_tile(schedule, batch, tl.program_id(0), KEYS, True)
    sequence = find_sequence(batch, tile.number)
    keys = tile.start + tl.arange(0, KEYS)
    hidden = ((keys < key_origin(batch, sequence)) | (keys >= sequence.key_end)) & (keys < sequence.keys)
    rows = sequence.k_start + keys
    store_tile(
        d_k, address(d_k, sequence.k_batch, rows, tile.head), tl.zeros([KEYS, padded(DIM)], tl.float32), hidden, DIM
    )
    zeros = tl.zeros([KEYS, padded(V_DIM)], tl.float32)
    store_tile(d_v, address(d_v, sequence.k_batch, rows, tile.head), zeros, hidden, V_DIM)
