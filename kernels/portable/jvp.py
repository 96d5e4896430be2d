"""The output and its tangent in one sweep over the keys: six MMAs for the forward pass's two.

O′ = P′ V + P V′, where P′ = P ∘ (S′ − L′) and L′ is the mean of a row's S′ under P. That mean is known only at the end
of the row. So the sweep centres S′ on the mean so far, and corrects its sum whenever the mean moves, as Welford's
variance does. To subtract L′ O once at the end would cancel most digits of a peaked row.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.attention import Attention
from ..common.blocks import count_of_kind, nth_entry, nth_of_kind
from ..common.dropout import kept, seed_philox, with_gain
from ..common.kv_layout import KVLayout
from ..common.matmul import matmul
from ..common.numerics import round_to
from ..common.scheduler import Schedule, find_tile
from ..common.scores import portable_scores
from ..common.sequences import lse_index
from ..common.softmax import Softmax, Statistics, exp_below, finish_softmax
from ..common.tensors import Rows, load_rows, look_up, store_rows, zero_tile
from .operands import Queries, blocks_to_visit, find_keys, load_block
from .row_sums import State, add_row_sums, empty_state
from .tangents import Tangents, score_tangents


class TangentState(NamedTuple):
    """The sums so far, in the unit of the online softmax's."""

    row_sum: tl.tensor  # of P ∘ S′
    mean: tl.tensor  # of S′ under P
    out: tl.tensor  # P ∘ (S′ − mean) V + P V′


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
) -> None:
    work, sequence = find_tile(schedule, attention.batch, tl.program_id(0))
    if work.start >= sequence.q.length:
        return
    places, head = tl.arange(0, schedule.block), work.head
    rows, philox = work.start + places, seed_philox(attention.dropout, attention.batch, sequence, head)
    tile, t_q = load_rows(q, sequence.q, rows, head), load_rows(tangents.q, sequence.q, rows, head)
    queries = Queries(tile, sequence, work.start, places, head, head // attention.batch.group, philox)

    state, zeros = empty_state(sequence, out, schedule.block), tl.zeros([schedule.block], tl.float32)
    t_state = TangentState(zeros, zeros, zero_tile(out, schedule.block))
    blocks = blocks_to_visit(attention, kv, queries, BLOCK_K)
    for PARTIAL in tl.static_range(2):
        for n in range(count_of_kind(blocks, PARTIAL)):
            first, entry = nth_of_kind(blocks, n, BLOCK_K, PARTIAL), nth_entry(blocks, n)
            state, t_state = _step(
                state, t_state, queries, t_q, kv, tangents, attention, first, entry, BLOCK_K, PARTIAL
            )

    softmax, t_lse, t_out = state.softmax, t_state.mean, t_state.out
    factor = finish_softmax(
        stats, Attention(attention.batch, attention.variant, None, attention.mma), softmax, sequence.q, rows, head
    )  # 1 / l, without dropout's gain
    if stats.sinks is not None:  # a sink is one more score, and moves the mean once more
        t_sink = 0.0 if tangents.sinks is None else look_up(tangents.sinks, head * 0, head)
        move = (1.0 - factor * softmax.row_sum) * (t_sink - t_state.mean)
        t_lse, t_out = t_lse + move, t_out - move[:, None] * softmax.out
    factor = with_gain(attention.dropout, factor)[:, None]
    store_rows(out, sequence.q, rows, head, softmax.out * factor)
    store_rows(tangents.out, sequence.q, rows, head, t_out * factor)
    tl.store(tangents.lse + lse_index(attention.batch, sequence.q, rows, head), t_lse, rows < sequence.q.length)


@triton.jit
def _step(
    state: State,
    t_old: TangentState,
    q: Queries,
    t_q: tl.tensor,
    kv: KVLayout,
    tangents: Tangents,
    attention: Attention,
    first_key: tl.tensor,
    entry: tl.tensor,
    BLOCK_K: tl.constexpr,
    PARTIAL: tl.constexpr,
) -> tuple[State, TangentState]:
    """Folds one block of keys into the online softmax and into its tangent."""
    DTYPE: tl.constexpr = t_q.dtype
    old, variant, mma = state.softmax, attention.variant, attention.mma
    keys = find_keys(kv, q, first_key, BLOCK_K, PARTIAL, False)
    k = tl.trans(load_block(kv.k, keys, q.kv_head, DTYPE, PARTIAL))
    t_k = tl.trans(load_block(tangents.k, keys, q.kv_head, DTYPE, PARTIAL))
    qk, t_qk = matmul(mma, q.tile, k, None), matmul(mma, q.tile, t_k, matmul(mma, t_q, k, None))
    scores, derivative = portable_scores(attention, qk, keys.block, entry, PARTIAL)
    t_scores = score_tangents(variant, tangents, t_qk, scores, derivative, keys.block.at)

    row_max = tl.maximum(old.row_max, tl.max(scores, 1))
    rescale, p = exp_below(variant, old.row_max, row_max), exp_below(variant, scores, row_max[:, None])
    row_sum, carry = add_row_sums(state, rescale, p, DTYPE)
    t_row_sum = t_old.row_sum * rescale + tl.sum(p * t_scores, 1)
    mean = t_row_sum / tl.where(row_sum == 0, 1.0, row_sum)
    if attention.dropout is not None:
        p = tl.where(kept(q.philox, q.first, q.rows[:, None], first_key, keys.block.keys[None, :]), p, 0.0)
    t_p, p = round_to(p * (t_scores - mean[:, None]), DTYPE), round_to(p, DTYPE)

    out = old.out * rescale[:, None]
    t_out = t_old.out * rescale[:, None] - (mean - t_old.mean)[:, None] * out
    v, t_v = load_block(kv.v, keys, q.kv_head, DTYPE, PARTIAL), load_block(tangents.v, keys, q.kv_head, DTYPE, PARTIAL)
    t_out = matmul(mma, p, t_v, matmul(mma, t_p, v, t_out), NEAREST=True)
    out = matmul(mma, p, v, out, NEAREST=True)
    return State(Softmax(row_max, row_sum, out), carry), TangentState(t_row_sum, mean, t_out)
