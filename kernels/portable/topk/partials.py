"""Partial results of the forward pass, each over some of a row's keys, and the kernel that joins them."""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant, Plan, Pointer, ceil_div, padded_dim
from flashtune.core.problem import Problem

from ...common.attention import Attention
from ...common.numerics import INF
from ...common.softmax import Softmax, Statistics, exp_below, finish_softmax, statistics_argument
from ...common.tensors import Rows, Span, address, load_tile, rows_argument, store_rows, zero_tile
from ..places import own_place
from .chunks import scaled, store_chunks

_COMBINED = 2048  # elements of the output that a program joins


class Partials(NamedTuple):
    """They hold some *spans* of queries, which are numbered through the whole batch."""

    out: Rows  # (spans × count, queries of a span, heads, V dim), normalised
    row_max: tl.tensor  # this and the next have the same first three axes
    row_sum: tl.tensor  # 0 if the other two hold nothing
    count: tl.tensor  # for each row
    span: tl.tensor
    first_span: tl.tensor


def plan_partials(plan: Plan, problem: Problem, dtype: str, spans: int, span: int, count: int) -> Partials:
    rows = spans * count, span, problem.heads
    out = rows_argument(plan.scratch(dtype, *rows, 8 * ceil_div(problem.v_dim, 8)).columns(0, problem.v_dim))
    row_max, row_sum = (Pointer(plan.scratch("float32", *rows)) for _ in range(2))
    return Partials(out, row_max, row_sum, count, span, 0)


def plan_combine(plan: Plan, call: Call, attention: Attention, partials: Partials, spans: int) -> None:
    rows = _COMBINED // padded_dim(call.problem.v_dim)
    arguments = rows_argument(call.views["out"]), statistics_argument(call), attention, partials, Constant(rows)
    plan.add(combine_kernel, spans * ceil_div(partials.span * call.problem.heads, rows), *arguments)


@triton.jit
def _index(partials: Partials, heads: tl.tensor, entry: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    return (entry.to(tl.int64) * partials.span + row) * heads + head


@triton.jit
def store_partial(
    partials: Partials,
    heads: tl.tensor,
    entry: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    valid: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    total: tl.tuple,
    WIDTH: tl.constexpr,
) -> None:
    """`entry` is the place on the first axis, and `row` the query's place in its span."""
    out = scaled(total, (1.0 / tl.where(row_sum == 0, 1.0, row_sum))[:, None])
    store_chunks(partials.out, address(partials.out, entry, row, head), valid, out, WIDTH)
    tl.store(partials.row_max + _index(partials, heads, entry, row, head), row_max, valid)
    tl.store(partials.row_sum + _index(partials, heads, entry, row, head), row_sum, valid)


@triton.jit
def combine_kernel(
    out: Rows, statistics: Statistics, attention: Attention, partials: Partials, ROWS: tl.constexpr
) -> None:
    batch, variant = attention.batch, attention.variant
    place, spans = own_place(partials.span, batch.heads, ROWS), tl.cdiv(batch.queries, partials.span)
    sequence, number = (partials.first_span + place.batch) // spans, (partials.first_span + place.batch) % spans
    query = tl.where(place.valid, number * partials.span + place.position, batch.queries)
    state = Softmax(tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32), zero_tile(out, ROWS))
    for part in range(partials.count):
        entry, valid = place.batch * partials.count + part, query < batch.queries
        index = _index(partials, batch.heads, entry, place.position, place.head)
        own = load_tile(partials.out, address(partials.out, entry, place.position, place.head), valid)
        own_sum = tl.load(partials.row_sum + index, valid, 0.0)
        own_max = tl.where(own_sum == 0, -INF, tl.load(partials.row_max + index, valid))
        row_max = tl.maximum(state.row_max, own_max)
        rescale, weight = exp_below(variant, state.row_max, row_max), exp_below(variant, own_max, row_max) * own_sum
        total = (
            state.out * rescale[:, None] + tl.where(own_sum[:, None] == 0, 0.0, own.to(tl.float32)) * weight[:, None]
        )
        state = Softmax(row_max, state.row_sum * rescale + weight, total)
    queries = Span(sequence, sequence * 0, batch.queries)
    factor = finish_softmax(statistics, attention, state, queries, query, place.head)
    store_rows(out, queries, query, place.head, state.out * factor[:, None])
