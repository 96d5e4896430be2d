"""The tangents of dQ, dK and dV while dO stays fixed, in the backward pass's two sweeps.

    dQ′ = dS′ K + dS K′        dK′ = dS′ᵀ Q + dSᵀ Q′        dV′ = P′ᵀ dO

They are the product of the Hessian of dO · O with the tangents. A Hessian is symmetric, so they are also the gradients
of dO · O′, and what a backward pass through the backward pass needs. tangents.py has the formulas of P′ and dS′.
"""

import triton
import triton.language as tl

from ..common.attention import Attention
from ..common.blocks import count_of_kind, key_blocks, listed, nth_entry, nth_of_kind, query_blocks
from ..common.dropout import with_gain
from ..common.matmul import matmul
from ..common.numerics import nan_if, round_to
from ..common.scheduler import Schedule, find_tile
from ..common.tensors import Rows, store_rows, zero_tile
from .backward import PaddedStatistics, first_row
from .gradients import RowStatistics, Saved, load_keys, load_queries, load_statistics, score_gradients
from .tangents import RowTangents, Tangents, gradient_tangents, load_query_tangents, load_row_tangents

STATISTICS = len(RowStatistics._fields + RowTangents._fields)  # in the padded copy


@triton.jit
def dq_tangent_kernel(
    d_q: Rows, saved: Saved, tangents: Tangents, copy: PaddedStatistics, attention: Attention, BLOCK_K: tl.constexpr
) -> None:
    BLOCK_Q: tl.constexpr = copy.schedule.block
    DTYPE: tl.constexpr = d_q.base.dtype.element_ty
    batch = attention.batch
    work, sequence = find_tile(copy.schedule, batch, tl.program_id(0))
    if work.start >= sequence.q.length:
        return
    rows, head = work.start + tl.arange(0, BLOCK_Q), work.head
    queries = load_queries(saved, sequence, work.start, head, load_statistics(saved, batch, sequence.q, rows, head))
    t_statistics = load_row_tangents(tangents, batch, sequence, rows, head)
    t_queries = load_query_tangents(tangents, sequence, queries, t_statistics)
    at = first_row(copy, batch, sequence, work.number, head) + rows
    for n in tl.static_range(5):
        tl.store(at + n * copy.stride, queries.statistics[n] if n < 3 else t_statistics[n - 3])

    total, blocks = zero_tile(d_q, BLOCK_Q), key_blocks(batch, sequence, work.start, BLOCK_Q, BLOCK_K)
    blocks = listed(attention.lists, sequence, head, work.start, blocks)
    for PARTIAL in tl.static_range(2):
        for step in range(count_of_kind(blocks, PARTIAL)):
            first = nth_of_kind(blocks, step, BLOCK_K, PARTIAL)
            keys = load_keys(saved, sequence, first, head // batch.group, BLOCK_K, PARTIAL)
            t_keys = load_keys(tangents, sequence, first, head // batch.group, BLOCK_K, PARTIAL)
            block = score_gradients(saved, attention, sequence, queries, keys, PARTIAL, False, nth_entry(blocks, step))
            t_block = gradient_tangents(saved, tangents, attention, queries, t_queries, keys, t_keys, block, False)
            total = matmul(attention.mma, round_to(t_block.d_qk, DTYPE), keys.k.tile, total)
            total = matmul(attention.mma, round_to(block.d_qk, DTYPE), t_keys.k.tile, total)
    store_rows(d_q, sequence.q, rows, head, total * attention.variant.scale)


@triton.jit
def dk_dv_tangent_kernel(
    d_k: Rows | None,
    d_v: Rows | None,
    saved: Saved,
    tangents: Tangents,
    copy: PaddedStatistics,
    attention: Attention,
    schedule: Schedule,
    heads: tl.tensor,
    BLOCK_Q: tl.constexpr,
) -> None:
    """A program sums over `heads` query heads: its KV head's whole group, or a split of it."""
    BLOCK_K: tl.constexpr = schedule.block
    DTYPE: tl.constexpr = saved.k.base.dtype.element_ty
    batch = attention.batch
    work, sequence = find_tile(schedule, batch, tl.program_id(0))
    if work.start >= sequence.k.length:
        return
    keys = load_keys(saved, sequence, work.start, work.head * heads // batch.group, BLOCK_K, True)
    t_keys = load_keys(tangents, sequence, work.start, work.head * heads // batch.group, BLOCK_K, True)
    k_total, v_total = zero_tile(saved.k, BLOCK_K), nan_if(sequence.faulty, zero_tile(saved.v, BLOCK_K))
    closed_form = query_blocks(batch, sequence, work.start, BLOCK_K, BLOCK_Q)
    for n in range(heads):
        head = work.head * heads + n
        blocks = listed(attention.lists, sequence, head, work.start, closed_form)
        for PARTIAL in tl.static_range(2):
            for step in range(count_of_kind(blocks, PARTIAL)):
                first, entry = nth_of_kind(blocks, step, BLOCK_Q, PARTIAL), nth_entry(blocks, step)
                at = first_row(copy, batch, sequence, sequence.number, head) + first + tl.arange(0, BLOCK_Q)
                statistics = RowStatistics(tl.load(at), tl.load(at + copy.stride), tl.load(at + 2 * copy.stride))
                t_statistics = RowTangents(tl.load(at + 3 * copy.stride), tl.load(at + 4 * copy.stride))
                queries = load_queries(saved, sequence, first, head, statistics)
                t_queries = load_query_tangents(tangents, sequence, queries, t_statistics)
                block = score_gradients(saved, attention, sequence, queries, keys, PARTIAL, True, entry)
                t_block = gradient_tangents(saved, tangents, attention, queries, t_queries, keys, t_keys, block, True)
                if d_v is not None:
                    v_total = matmul(attention.mma, round_to(t_block.p, DTYPE), queries.d_out.tile, v_total)
                if d_k is not None:
                    k_total = matmul(attention.mma, round_to(t_block.d_qk, DTYPE), queries.q.tile, k_total)
                    k_total = matmul(attention.mma, round_to(block.d_qk, DTYPE), t_queries.q.tile, k_total)
    rows = work.start + tl.arange(0, BLOCK_K)
    if d_k is not None:
        store_rows(d_k, sequence.k, rows, work.head, k_total * attention.variant.scale)
    if d_v is not None:
        store_rows(d_v, sequence.k, rows, work.head, with_gain(attention.dropout, v_total))
