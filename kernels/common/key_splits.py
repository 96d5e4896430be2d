"""Split-KV for a forward pass that has too few tiles of queries to fill the card.

Each split of a sequence's keys counts as a sequence of its own, which `find_sequence` cuts out. So a main loop knows
nothing of it, and leaves a usual output and statistics for each split. A small kernel then joins those.
"""

from dataclasses import replace

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.plan import Constant, Plan, ceil_div, padded_dim

from .attention import Attention
from .numerics import INF
from .partials import joined, no_partials
from .pdl import has_pdl, wait_for_earlier_kernels
from .sequences import lse_index
from .softmax import Softmax, Statistics, finish_softmax, statistics_argument
from .tensors import Rows, Span, address, padded, rows_argument, store_rows

FEWEST_KEYS = 1024  # of a split. With fewer, it saves less than the join costs.
MOST_SPLITS = 32
ELEMENTS, TOGETHER = 1024, tl.constexpr(8)  # of the output in one program of the join, and the splits in one step


def with_key_splits(plan: Plan, call: Call, device: Device, block_q: int, packed_heads: int = 1) -> Call:
    """Returns the call that the main kernel is to carry out, which is `call` itself unless splits pay."""
    problem, (batch, queries, heads, dim) = call.problem, call.views["out"].shape
    if call.invariant or not problem.may_split_keys or problem.keys < 2 * FEWEST_KEYS:
        return call
    tiles = batch * heads // packed_heads * ceil_div(queries, block_q)
    if 2 * tiles > device.sms:
        return call
    splits = min(device.sms // tiles, problem.keys // FEWEST_KEYS, MOST_SPLITS)
    views = {name: view for name, view in call.views.items() if name not in ("lse", "sinks")}
    views["out"] = plan.scratch(views["out"].dtype, splits * batch, queries, heads, dim)
    views |= {name: plan.scratch("float32", splits * batch, heads, queries) for name in ("row_max", "log_sum")}
    return replace(call, views=views, key_splits=splits)


def plan_join(plan: Plan, whole: Call, split: Call, attention: Attention, device: Device) -> None:
    if split.key_splits:
        problem, pdl = whole.problem, has_pdl(device)
        rows = ELEMENTS // padded_dim(problem.v_dim)
        results = rows_argument(whole.views["out"]), statistics_argument(whole)
        partials = rows_argument(split.views["out"]), statistics_argument(split)
        arguments = *results, *partials, attention._replace(dropout=None), Constant(rows), Constant(pdl)
        plan.add(join_kernel, problem.batch * ceil_div(problem.queries * problem.heads, rows), *arguments, pdl=pdl)


@triton.jit
def join_kernel(
    out: Rows,
    statistics: Statistics,
    outs: Rows,
    partial: Statistics,
    attention: Attention,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program joins some rows of one sequence, where a row is one head of one query."""
    batch, programs = attention.batch, tl.cdiv(attention.batch.queries * attention.batch.heads, ROWS)
    number, places = tl.program_id(0) // programs, tl.program_id(0) % programs * ROWS + tl.arange(0, ROWS)
    rows, heads, columns = places // batch.heads, places % batch.heads, tl.arange(0, padded(out.dim))
    state, queries = no_partials(out, ROWS), Span(number, 0, batch.queries)
    wait_for_earlier_kernels(PDL)
    for first in range(0, batch.key_splits, TOGETHER):  # type: ignore[arg-type]
        splits = first + tl.arange(0, TOGETHER)[None, :]
        entries, present = splits * batch.count + number, (splits < batch.key_splits) & (rows < batch.queries)[:, None]
        index = lse_index(batch, Span(entries, 0, batch.queries), rows[:, None], heads[:, None])
        at = address(outs, entries, rows[:, None], heads[:, None])[:, :, None] + columns.to(tl.int64) * outs.column
        maxima = tl.load(partial.row_max + index, present, 0.0)
        log_sums = tl.load(partial.log_sum + index, present, INF)
        results = tl.load(at, present[:, :, None] & (columns < out.dim), 0.0).to(tl.float32)
        maxima, sums = tl.where(log_sums == INF, -INF, maxima), tl.where(log_sums == INF, 0.0, tl.exp2(log_sums))
        state = joined(state, attention.variant, Softmax(maxima, sums, results * sums[:, :, None]))
    factor = finish_softmax(statistics, attention, state, queries, rows, heads)
    store_rows(out, queries, rows, heads, state.out * factor[:, None])
