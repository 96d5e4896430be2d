"""The output and its tangent in one sweep over the keys: six MMAs for the forward pass's two.

O′ = P′ V + P V′, where P′ = P ∘ (S′ − L′) and L′ is the mean of a row's S′ under P. That mean is known only at the end
of the row. So an online step centres S′ on the mean so far, and corrects the sum when the mean moves, as Welford's
variance does. To subtract L′ O once at the end would cancel most digits of a peaked row.

Correcting two accumulators is half of a step's arithmetic. So under the fixed maximum (common/fixed_max.py) the full
blocks keep the centre fixed too. They sum the rounded terms that the MMAs get, so that a peaked row cancels exactly.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.attention import Attention
from ..common.blocks import Blocks, block_count, count_of_kind, key_blocks, listed, nth_block, nth_entry, nth_of_kind
from ..common.dropout import kept, seed_philox, with_gain
from ..common.fixed_max import in_safe_range
from ..common.kv_layout import KVLayout
from ..common.matmul import matmul
from ..common.numerics import INF, INTERPRETED, round_pairs, round_to, widen_pairs
from ..common.scheduler import Schedule, find_tile
from ..common.scores import portable_scores
from ..common.sequences import Sequence, lse_index
from ..common.softmax import Softmax, Statistics, exp_below, finish_softmax, finite_max
from ..common.tensors import Rows, address, load_rows, look_up, padded, store_rows, zero_tile
from .operands import Keys, Queries, find_keys, load_block
from .row_sums import State, add_row_sums, empty_state
from .tangents import Tangents, score_tangents


class Sums(NamedTuple):
    """The online softmax and its tangent, so far. The sums are in the unit of the softmax's."""

    state: State
    centre: tl.tensor  # the mean of S′ over the blocks of the online steps
    t_out: tl.tensor  # P ∘ (S′ − centre) V + P V′
    t_row_sum: tl.tensor  # P ∘ S′
    excess: tl.tensor  # P ∘ (S′ − centre), as it was rounded for `t_out`


@triton.jit
def jvp_kernel(
    q: Rows,
    out: Rows,
    kv: KVLayout,
    stats: Statistics,
    tangents: Tangents,
    attention: Attention,
    schedule: Schedule,
    BLOCK_K: tl.constexpr,
    FIXED_MAX: tl.constexpr,
    PREFETCH: tl.constexpr,
) -> None:
    work, sequence = find_tile(schedule, attention.batch, tl.program_id(0))
    if work.start >= sequence.q.length:
        return
    places, head = tl.arange(0, schedule.block), work.head
    rows, philox = work.start + places, seed_philox(attention.dropout, attention.batch, sequence, head)
    tile, t_q = load_rows(q, sequence.q, rows, head), load_rows(tangents.q, sequence.q, rows, head)
    queries = Queries(tile, sequence, work.start, places, head, head // attention.batch.group, philox)

    blocks = key_blocks(attention.batch, sequence, work.start, schedule.block, BLOCK_K, FIXED_MAX)
    blocks, sums = listed(attention.lists, sequence, head, work.start, blocks), _empty(sequence, out, schedule.block)
    # The fixed maximum needs the partial blocks first. Under a dense mask, ptxas serialises the MMAs in that order.
    sums = _sweep(sums, queries, t_q, kv, tangents, attention, blocks, BLOCK_K, PARTIAL=FIXED_MAX, FIXED=False)
    sums = _sweep(sums, queries, t_q, kv, tangents, attention, blocks, BLOCK_K, not FIXED_MAX, FIXED_MAX, PREFETCH)
    if FIXED_MAX:
        if _is_unsafe(sums, attention):
            sums = _empty(sequence, out, schedule.block)
            for n in range(block_count(blocks)):
                keys = find_keys(kv, queries, nth_block(blocks, n, BLOCK_K), BLOCK_K, True, False)
                sums = _online_step(sums, queries, t_q, kv, tangents, attention, keys, n, True)

    softmax = sums.state.softmax
    t_lse, move = _mean(sums.t_row_sum, softmax.row_sum), _mean(sums.excess, softmax.row_sum)
    factor = finish_softmax(
        stats, Attention(attention.batch, attention.variant, None, attention.mma), softmax, sequence.q, rows, head
    )  # 1 / l, without dropout's gain
    if stats.sinks is not None:  # a sink is one more score, and moves the mean once more
        t_sink = 0.0 if tangents.sinks is None else look_up(tangents.sinks, head * 0, head)
        pull = (1.0 - factor * softmax.row_sum) * (t_sink - t_lse)
        t_lse, move = t_lse + pull, move + pull
    factor = with_gain(attention.dropout, factor)[:, None]
    store_rows(out, sequence.q, rows, head, softmax.out * factor)
    store_rows(tangents.out, sequence.q, rows, head, (sums.t_out - move[:, None] * softmax.out) * factor)
    tl.store(tangents.lse + lse_index(attention.batch, sequence.q, rows, head), t_lse, rows < sequence.q.length)


@triton.jit
def _sweep(
    sums: Sums,
    q: Queries,
    t_q: tl.tensor,
    kv: KVLayout,
    tangents: Tangents,
    attention: Attention,
    blocks: Blocks,
    BLOCK_K: tl.constexpr,
    PARTIAL: tl.constexpr,
    FIXED: tl.constexpr,
    PREFETCH: tl.constexpr = False,
) -> Sums:
    """Adds the partial or the full blocks."""
    count = count_of_kind(blocks, PARTIAL)
    for n in range(count):
        keys = find_keys(kv, q, nth_of_kind(blocks, n, BLOCK_K, PARTIAL), BLOCK_K, PARTIAL, False)
        if PREFETCH and not INTERPRETED:
            first_key = nth_of_kind(blocks, tl.minimum(n + 2, count - 1), BLOCK_K, PARTIAL)
            later = find_keys(kv, q, first_key, BLOCK_K, PARTIAL, False)
            _prefetch(kv.k, later, q.kv_head)
            _prefetch(kv.v, later, q.kv_head)
            _prefetch(tangents.k, later, q.kv_head)
            _prefetch(tangents.v, later, q.kv_head)
        if FIXED:
            sums = _fixed_step(sums, q, t_q, kv, tangents, attention, keys)
        else:
            sums = _online_step(sums, q, t_q, kv, tangents, attention, keys, nth_entry(blocks, n), PARTIAL)
    return sums


@triton.jit
def _prefetch(tensor: Rows, keys: Keys, kv_head: tl.tensor) -> None:
    """Has L2 fetch a full block of K or V, a line of 64 columns at a time."""
    columns = tl.minimum(64 * tl.arange(0, (padded(tensor.dim) + 63) // 64), tensor.dim - 1).to(tl.int64)
    lines = address(tensor, keys.entry, keys.row, kv_head)[:, None] + columns[None, :] * tensor.column
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, is_pure=False, pack=1)


@triton.jit
def _empty(sequence: Sequence, out: Rows, ROWS: tl.constexpr) -> Sums:
    zeros = tl.zeros([ROWS], tl.float32)
    return Sums(empty_state(sequence, out, ROWS), zeros, zero_tile(out, ROWS), zeros, zeros)


@triton.jit
def _mean(total: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    return total / tl.where(row_sum == 0, 1.0, row_sum)


@triton.jit
def _is_unsafe(sums: Sums, attention: Attention) -> tl.tensor:
    """Whether any row left the safe range of the fixed maximum. A sum is finite only if all its terms are."""
    softmax = sums.state.softmax
    is_finite = tl.abs(tl.sum(softmax.out + sums.t_out, 1) + sums.t_row_sum + sums.excess) < INF
    return tl.min((in_safe_range(attention.variant, softmax.row_max, softmax.row_sum) & is_finite).to(tl.int32)) == 0


@triton.jit
def _scores(
    q: Queries,
    t_q: tl.tensor,
    kv: KVLayout,
    tangents: Tangents,
    attention: Attention,
    keys: Keys,
    entry: tl.tensor | None,
    PARTIAL: tl.constexpr,
    offset: tl.tensor = 0.0,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns S, and S′ + `offset`."""
    k = tl.trans(load_block(kv.k, keys, q.kv_head, t_q.dtype, PARTIAL))
    t_k = tl.trans(load_block(tangents.k, keys, q.kv_head, t_q.dtype, PARTIAL))
    qk = matmul(attention.mma, q.tile, k, None)
    t_qk = matmul(attention.mma, q.tile, t_k, matmul(attention.mma, t_q, k, None))
    scores, derivative = portable_scores(attention, qk, keys.block, entry, PARTIAL)
    return scores, score_tangents(attention.variant, tangents, t_qk, scores, derivative, keys.block.at, offset)


@triton.jit
def _online_step(
    sums: Sums,
    q: Queries,
    t_q: tl.tensor,
    kv: KVLayout,
    tangents: Tangents,
    attention: Attention,
    keys: Keys,
    entry: tl.tensor,
    PARTIAL: tl.constexpr,
) -> Sums:
    DTYPE: tl.constexpr = t_q.dtype
    old, variant, mma = sums.state.softmax, attention.variant, attention.mma
    scores, t_scores = _scores(q, t_q, kv, tangents, attention, keys, entry, PARTIAL)
    row_max = tl.maximum(old.row_max, tl.max(scores, 1))
    rescale, p = exp_below(variant, old.row_max, row_max), exp_below(variant, scores, row_max[:, None])
    row_sum, carry = add_row_sums(sums.state, rescale, p, DTYPE)
    t_row_sum = sums.t_row_sum * rescale + tl.sum(p * t_scores, 1)
    centre = _mean(t_row_sum, row_sum)
    if attention.dropout is not None:
        p = tl.where(kept(q.philox, q.first, q.rows[:, None], keys.block.first_key, keys.block.keys[None, :]), p, 0.0)
    t_p, p = round_to(p * (t_scores - centre[:, None]), DTYPE), round_to(p, DTYPE)

    out = old.out * rescale[:, None]
    t_out = sums.t_out * rescale[:, None] - (centre - sums.centre)[:, None] * out
    v, t_v = load_block(kv.v, keys, q.kv_head, DTYPE, PARTIAL), load_block(tangents.v, keys, q.kv_head, DTYPE, PARTIAL)
    t_out = matmul(mma, p, t_v, matmul(mma, t_p, v, t_out), NEAREST=True)
    out = matmul(mma, p, v, out, NEAREST=True)
    return Sums(State(Softmax(row_max, row_sum, out), carry), centre, t_out, t_row_sum, sums.excess)


@triton.jit
def _fixed_step(
    sums: Sums, q: Queries, t_q: tl.tensor, kv: KVLayout, tangents: Tangents, attention: Attention, keys: Keys
) -> Sums:
    """For a full block in 16 bits, with no dropout."""
    DTYPE: tl.constexpr = t_q.dtype
    old, to_log2, mma = sums.state.softmax, attention.variant.to_log2, attention.mma
    scores, centred = _scores(q, t_q, kv, tangents, attention, keys, None, False, -sums.centre[:, None])
    p = round_pairs(tl.exp2(scores * to_log2 - (finite_max(old.row_max) * to_log2)[:, None]), DTYPE)
    wide_t_p, block_sum = widen_pairs(p) * centred, tl.sum(widen_pairs(p), 1)
    t_p = round_pairs(wide_t_p, DTYPE)
    t_row_sum = sums.t_row_sum + (tl.sum(wide_t_p, 1) + sums.centre * block_sum)

    v, t_v = load_block(kv.v, keys, q.kv_head, DTYPE, False), load_block(tangents.v, keys, q.kv_head, DTYPE, False)
    t_out = matmul(mma, t_p, v, matmul(mma, p, t_v, sums.t_out))
    softmax = Softmax(old.row_max, old.row_sum + block_sum, matmul(mma, p, v, old.out))
    excess = sums.excess + tl.sum(widen_pairs(t_p), 1)
    return Sums(State(softmax, sums.state.carry), sums.centre, t_out, t_row_sum, excess)
