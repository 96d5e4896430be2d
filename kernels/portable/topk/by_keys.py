"""The backward sweep of a tile of keys over the queries that name any of them. dK and dV stay in registers."""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.plan import ceil_div
from flashtune.core.problem import Problem

from ...common.numerics import INF, round_to
from ...common.tensors import Rows, Span, address
from .chunks import accumulate, add_chunk, product, scaled, store_chunks, zero_chunks
from .gradients import Saved, load_query_block, score_gradients
from .indices import position_of
from .lists import MOST_MEMBERS, Lists, find_list
from .query_tiles import Operands, load_keys_and_values

_NO_KEY = tl.constexpr(2**31 - 1)


class KeyTiling(NamedTuple):
    """A list belongs to some whole units. If those are more than `block_k` keys, several programs sweep it."""

    lists: Lists
    units: tl.constexpr
    programs: tl.constexpr
    block_k: tl.constexpr
    block_q: tl.constexpr  # rows in a step, where a row is one head of one listed query
    group: tl.constexpr


def key_tile_shape(problem: Problem, block_k: int) -> tuple[int, int]:
    """The units that share a list, and the programs that do."""
    return min(max(block_k // problem.topk_block, 1), MOST_MEMBERS), ceil_div(problem.topk_block, block_k)


@triton.jit
def _for_each_row(runs: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return runs[:, None].broadcast_to(runs.shape[0], ROWS // runs.shape[0]).reshape(ROWS)


@triton.jit
def listed_rows(
    tiling: KeyTiling, start: tl.tensor, length: tl.tensor, first_row: tl.tensor, queries: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns each row's query, its head within the group, and its members. Past the list, the query is `queries`.

    The list is read once for each run of rows that must share a query. The compiler then works out their addresses
    once too, which would otherwise take more instructions than all else in a step.
    """
    RUN: tl.constexpr = min(tiling.group & -tiling.group, tiling.block_q)
    runs = first_row // RUN + tl.arange(0, tiling.block_q // RUN)
    places, first_heads = runs // (tiling.group // RUN), runs % (tiling.group // RUN) * RUN
    query = tl.load(tiling.lists.columns + start + places, places < length, queries)
    members = tl.load(tiling.lists.members + start + places, places < length, 0)
    in_group = tl.arange(0, tiling.block_q) % RUN
    if tiling.group > RUN:
        in_group += _for_each_row(first_heads, tiling.block_q)
    return _for_each_row(query, tiling.block_q), in_group, _for_each_row(members, tiling.block_q)


@triton.jit
def _are_finite(k: tl.tuple) -> tl.tensor:
    finite = tl.full([k[0].shape[0]], 1, tl.int32)
    for n in tl.static_range(len(k)):
        finite &= tl.min((tl.abs(k[n].to(tl.float32)) < INF).to(tl.int32), 1)
    return finite != 0


@triton.jit
def _hand_in(
    target: Rows, span: Span, keys: tl.tensor, head: tl.tensor, chunks: tl.tuple, WIDTH: tl.constexpr, ADD: tl.constexpr
) -> None:
    starts = address(target, span.batch, keys, head)
    if ADD:
        for n in tl.static_range(len(chunks)):
            add_chunk(target, starts, keys < span.length, chunks[n], WIDTH, n)
    else:
        store_chunks(target, starts, keys < span.length, chunks, WIDTH)


@triton.jit
def by_keys_kernel(
    operands: Operands,
    tiling: KeyTiling,
    saved: Saved,
    dq_sums: Rows | None,
    d_k: Rows,
    d_v: Rows | None,
    ADD: tl.constexpr,
    SWAP: tl.constexpr,
) -> None:
    """Under `ADD`, several spans of queries add to `d_k` and `d_v`. Without `d_v`, V is K, and dV is added to dK.

    Programs that run together share a span, so that its Q, dO and sums of dQ stay in L2.
    """
    attention, indices, lists = operands.attention, operands.indices, tiling.lists
    batch, mma, number = attention.batch, attention.mma, tl.program_id(0) // tiling.programs
    kv_heads, outer, tile = batch.heads // tiling.group, number // lists.tiles // lists.spans, number % lists.tiles
    sequence, kv_head = outer // kv_heads, outer % kv_heads
    matrix = sequence * indices.heads + kv_head % indices.heads
    start, length = find_list(lists, matrix, number // lists.tiles % lists.spans, tile)
    if ADD:
        if length == 0:
            return

    UNIT: tl.constexpr = operands.indices.block_size
    OWNED: tl.constexpr = tiling.units * UNIT
    offsets = tl.program_id(0) % tiling.programs * tiling.block_k + tl.arange(0, tiling.block_k)
    exists = offsets < tl.minimum(batch.keys - tile * OWNED, OWNED)
    keys = tl.where(exists, tile * OWNED + offsets, batch.keys)
    if dq_sums is not None:  # A key that no one names may hold NaN, and in dS K, 0 × NaN is NaN.
        exists &= _are_finite(load_keys_and_values(operands, sequence, keys, kv_head, exists)[0])
    k, v = load_keys_and_values(operands, sequence, keys, kv_head, exists)
    own_bit = 1 << tl.minimum(offsets // UNIT, 31)
    k_total = zero_chunks(operands.k, tiling.block_k, operands.width)
    v_total = zero_chunks(saved.d_out, tiling.block_k, operands.width)

    queries = Span(sequence, sequence * 0, batch.queries)
    for first_row in range(0, length * tiling.group, tiling.block_q):
        query, in_group, members = listed_rows(tiling, start, length, first_row, batch.queries)
        head, last_keys = kv_head * tiling.group + in_group, tl.full(query.shape, _NO_KEY - 1, tl.int32)
        if batch.window_right is not None and UNIT > 1:
            last_keys = position_of(batch, query)
        visible = tl.where(exists, keys, _NO_KEY)[:, None] <= tl.where(query < batch.queries, last_keys, -1)[None, :]
        if tiling.units > 1:
            visible &= members[None, :] & own_bit[:, None] != 0
        rows = load_query_block(operands, saved, queries, query, head)
        p, d_scores = score_gradients(operands, rows, k, v, visible, True)
        v_total = accumulate(mma, p, rows.d_out, v_total, False)
        k_total = accumulate(mma, d_scores, rows.q, k_total, False)
        if dq_sums is not None:
            d_scores, starts = tl.trans(round_to(d_scores, k[0].dtype)), address(dq_sums, sequence, query, head)
            for n in tl.static_range(len(k)):
                d_q = product(mma, d_scores, k[n], None, SWAP) * attention.variant.scale
                add_chunk(dq_sums, starts, query < batch.queries, d_q, operands.width, n)

    k_total, span = scaled(k_total, attention.variant.scale), Span(sequence, sequence * 0, batch.keys)
    if d_v is None:
        joint: tl.tuple = ()
        for n in tl.static_range(len(k_total)):
            joint += (k_total[n] + v_total[n] if n < len(v_total) else k_total[n],)
        _hand_in(d_k, span, keys, kv_head, joint, operands.width, ADD)
    else:
        _hand_in(d_k, span, keys, kv_head, k_total, operands.width, ADD)
        _hand_in(d_v, span, keys, kv_head, v_total, operands.width, ADD)
