"""The forward pass for large blocks: a program holds a block of keys, and sweeps the queries that name it.

A query's row of Q then moves once for each of its blocks, in place of the blocks themselves. Each block leaves a
partial result, so the queries are taken a band at a time, which bounds the memory.
"""

from typing import Any

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant, Plan, ceil_div
from flashtune.core.problem import Problem

from ...common.clearing import plan_clear
from ...common.sequences import Batch
from ...common.softmax import exp_below
from ...common.tensors import address
from .by_keys import KeyTiling, listed_rows
from .chunks import accumulate, load_chunks, row_products, zero_chunks
from .indices import Indices, load_units, position_of
from .lists import COLUMNS, Lists, find_list, plan_lists, span_for
from .partials import Partials, plan_combine, plan_partials, store_partial
from .query_tiles import Operands, load_keys_and_values, masked_scores, operands_argument
from .work import union_share

BAND_BYTES = 2**29
_ENTRIES = tl.constexpr(128)  # of a list, in one step of `place_kernel`


def partial_bytes(problem: Problem, block_k: int) -> int:
    """Of one query."""
    count = problem.topk * ceil_div(problem.topk_block, block_k)
    return count * problem.heads * problem.v_dim * problem.item_bytes


def plan_forward_by_keys(call: Call, block_q: int, block_k: int, **options: Any) -> Plan:
    problem, plan = call.problem, Plan()
    operands, most_queries = operands_argument(call, plan), BAND_BYTES // partial_bytes(problem, block_k)
    indices, batch = operands.indices, operands.attention.batch
    span = span_for(problem.group * union_share(problem, 1), min(problem.queries, most_queries // 2 + 1))
    lists, programs = plan_lists(plan, indices, batch, 1, True, span), ceil_div(problem.topk_block, block_k)
    plan.add(place_kernel, problem.batch * indices.heads * lists.spans * lists.tiles, lists, indices, batch)

    span, spans = min(span, problem.queries), problem.batch * lists.spans
    band = min(max(most_queries // span, 1), spans)
    partials = plan_partials(plan, problem, problem.dtype, band, span, problem.topk * programs)
    tiling = KeyTiling(lists, *map(Constant, (1, programs, block_k, block_q, problem.group)))
    for number in range(ceil_div(spans, band)):
        partials, count = partials._replace(first_span=number * band), min(band, spans - number * band)
        plan_clear(plan, partials.row_sum.view)
        tiles = count * problem.kv_heads * lists.tiles * programs
        plan.add(forward_by_keys_kernel, tiles, operands, tiling, partials, **options)
        plan_combine(plan, call, operands.attention, partials, count)
    return plan


def fits_a_band(problem: Problem, block_k: int) -> bool:
    return COLUMNS.value * partial_bytes(problem, block_k) <= BAND_BYTES


@triton.jit
def place_kernel(lists: Lists, indices: Indices, batch: Batch) -> None:
    """A list of one unit needs no masks of members. In their stead, this writes where each query names the unit."""
    matrix, unit = tl.program_id(0) // lists.tiles // lists.spans, tl.program_id(0) % lists.tiles
    start, length = find_list(lists, matrix, tl.program_id(0) // lists.tiles % lists.spans, unit)
    for first in range(0, length, _ENTRIES):
        entries = first + tl.arange(0, _ENTRIES)
        query = tl.load(lists.columns + start + entries, entries < length, 0)[:, None]
        given = address(indices.rows, matrix // indices.heads, query, matrix % indices.heads)
        found, is_listed = tl.zeros([_ENTRIES], tl.int32), (entries < length)[:, None]
        for first_place in range(0, indices.topk, 16):
            places = first_place + tl.arange(0, 16)[None, :]
            units = load_units(indices, batch, given, places, is_listed & (places < indices.topk), query)
            found = tl.maximum(found, tl.max(tl.where(units == unit, places, 0), 1))
        tl.store(lists.members + start + entries, found, entries < length)


@triton.jit
def forward_by_keys_kernel(operands: Operands, tiling: KeyTiling, partials: Partials) -> None:
    UNIT: tl.constexpr = operands.indices.block_size
    attention, indices, lists = operands.attention, operands.indices, tiling.lists
    batch, number, part = attention.batch, tl.program_id(0) // tiling.programs, tl.program_id(0) % tiling.programs
    kv_heads, unit = batch.heads // tiling.group, number % lists.tiles
    in_band, kv_head = number // lists.tiles // kv_heads, number // lists.tiles % kv_heads
    sequence, span = (partials.first_span + in_band) // lists.spans, (partials.first_span + in_band) % lists.spans
    start, length = find_list(lists, sequence * indices.heads + kv_head % indices.heads, span, unit)
    if length == 0:
        return

    offsets = part * tiling.block_k + tl.arange(0, tiling.block_k)
    keys, last_key = unit * UNIT + offsets, unit * UNIT + tl.minimum(batch.keys - unit * UNIT, UNIT) - 1
    if batch.window_right is not None:  # A key that even the last query does not see may hold NaN.
        last_key = tl.minimum(last_key, position_of(batch, tl.load(lists.columns + start + length - 1)))
    exists = keys <= last_key
    k, v = load_keys_and_values(operands, sequence, keys, kv_head, exists)

    for first_row in range(0, length * tiling.group, tiling.block_q):
        query, in_group, place = listed_rows(tiling, start, length, first_row, batch.queries)
        head, valid = kv_head * tiling.group + in_group, query < batch.queries
        q = load_chunks(operands.q, address(operands.q, sequence, query, head), valid, operands.width)
        visible = exists[None, :]
        if batch.window_right is not None:
            visible = keys[None, :] <= tl.minimum(position_of(batch, query), last_key)[:, None]
        scores = masked_scores(operands, row_products(attention.mma, q, k, len(q), False), visible)
        row_max = tl.max(scores, 1)
        p = exp_below(attention.variant, scores, row_max[:, None])
        total = accumulate(attention.mma, p, v, zero_chunks(partials.out, tiling.block_q, operands.width), False)
        entry = in_band * partials.count + place * tiling.programs + part
        row = query - span * partials.span
        store_partial(partials, batch.heads, entry, row, head, valid, row_max, tl.sum(p, 1), total, operands.width)
