"""The forward pass, as in FlashAttention-2: a program owns a tile of queries, and sweeps the keys that they see."""

import triton
import triton.language as tl

from ..common.attention import Attention
from ..common.blocks import count_of_kind, nth_entry, nth_of_kind
from ..common.dropout import kept, seed_philox
from ..common.kv_layout import KVLayout, descale, widen
from ..common.matmul import matmul
from ..common.numerics import round_to
from ..common.scheduler import Schedule, find_tile
from ..common.sequences import queries_to_read
from ..common.softmax import Softmax, Statistics, exp_below, finish_softmax
from ..common.tensors import Rows, load_rows, store_rows
from .operands import Queries, block_scores, blocks_to_visit, find_keys, load_block
from .row_sums import State, add_row_sums, empty_state


@triton.jit
def forward_kernel(
    q: Rows,
    out: Rows,
    kv: KVLayout,
    q_tail: Rows | None,
    stats: Statistics,
    attention: Attention,
    schedule: Schedule,
    BLOCK_K: tl.constexpr,
) -> None:
    work, sequence = find_tile(schedule, attention.batch, tl.program_id(0))
    if work.start >= sequence.q.length:
        return
    rows, head, span = tl.arange(0, schedule.block), work.head, queries_to_read(attention.batch, sequence)
    philox = seed_philox(attention.dropout, attention.batch, sequence, head)
    tile = widen(load_rows(q, span, work.start + rows, head), out.base.dtype.element_ty)
    tail = None if q_tail is None else load_rows(q_tail, span, work.start + rows, head)
    queries = Queries(tile, sequence, work.start, rows, head, head // attention.batch.group, philox, tail)

    state = empty_state(sequence, out, schedule.block)  # m = -inf, l = 0, O = 0
    blocks = blocks_to_visit(attention, kv, queries, BLOCK_K)
    for PARTIAL in tl.static_range(2):  # one loop for the blocks that need no mask, and one for those that do
        for n in range(count_of_kind(blocks, PARTIAL)):
            first_key = nth_of_kind(blocks, n, BLOCK_K, PARTIAL)
            state = attend(state, queries, kv, attention, first_key, nth_entry(blocks, n), BLOCK_K, PARTIAL, PARTIAL)

    factor = finish_softmax(stats, attention, state.softmax, sequence.q, work.start + rows, head)  # 1 / l
    factor = descale(kv.v_descale, sequence.number, queries.kv_head, factor)
    store_rows(out, sequence.q, work.start + rows, head, state.softmax.out * factor[:, None])


@triton.jit
def attend(
    state: State,
    q: Queries,
    kv: KVLayout,
    attention: Attention,
    first_key: tl.tensor,
    entry: tl.tensor | None,
    BLOCK_K: tl.constexpr,
    PARTIAL: tl.constexpr,
    IRREGULAR: tl.constexpr,
    bias: tl.tensor | None = None,
) -> State:
    """Folds one block of keys into the online softmax. operands.py explains `entry` and the kinds of block."""
    old, variant = state.softmax, attention.variant
    keys = find_keys(kv, q, first_key, BLOCK_K, PARTIAL, IRREGULAR)
    k = load_block(kv.k, keys, q.kv_head, q.tile.dtype, PARTIAL)
    scores = block_scores(attention, kv, q, k, keys, entry, PARTIAL, IRREGULAR, bias)  # S = mask(Q Kᵀ)

    row_max = tl.maximum(old.row_max, tl.max(scores, 1))  # m = max(m_old, rowmax(S))
    rescale = exp_below(variant, old.row_max, row_max)  # exp(m_old - m)
    p = exp_below(variant, scores, row_max[:, None])  # P = exp(S - m)
    row_sum, carry = add_row_sums(state, rescale, p, q.tile.dtype)  # l = rescale l + rowsum(P)
    if attention.dropout is not None:
        p = tl.where(kept(q.philox, q.first, q.rows[:, None], first_key, keys.block.keys[None, :]), p, 0.0)

    v = k if kv.v is None else load_block(kv.v, keys, q.kv_head, q.tile.dtype, PARTIAL)
    out = matmul(attention.mma, round_to(p, v.dtype), v, old.out * rescale[:, None], NEAREST=True)  # rescale O + P V
    return State(Softmax(row_max, row_sum, out), carry)
