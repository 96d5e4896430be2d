"""The online softmax, and the row statistics that every forward kernel leaves for every backward kernel."""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Pointer

from .attention import Attention
from .dropout import with_gain
from .numerics import INF, LN_2, LOG2_E, nan_if
from .sequences import Sequence, lse_index
from .tensors import Span, Table, look_up, table_argument
from .variant import Variant


class Softmax(NamedTuple):
    """The running state: `row_sum` and `out` are sums of P and of P V, where P = 2^((score - row_max) * to_log2)."""

    row_max: tl.tensor
    row_sum: tl.tensor
    out: tl.tensor


class Statistics(NamedTuple):
    """Where the rows' statistics go, as fp32 (batch, heads, queries). Run-time flags say which, so one binary serves.

    The backward pass reads `row_max` and `log_sum` rather than their sum, the LSE, which rounds the second away when
    the first is huge: P = 2^((score - row_max) * to_log2 - log_sum). An empty row has 0 and +inf.
    """

    lse: tl.tensor
    row_max: tl.tensor
    log_sum: tl.tensor
    wants_lse: tl.tensor
    wants_backward: tl.tensor
    sinks: Table | None


def statistics_argument(call: Call) -> Statistics:
    unused = call.views["out"]._replace(dtype="float32")
    lse, row_max, log_sum = (Pointer(call.views.get(name, unused)) for name in ("lse", "row_max", "log_sum"))
    sinks = table_argument(call.views.get("sinks"))
    return Statistics(lse, row_max, log_sum, int("lse" in call.views), int("row_max" in call.views), sinks)


@triton.jit
def initial_sums(sequence: Sequence, zeros: tl.tensor) -> tl.tensor:
    """A faulty sequence's row sums start as NaN, which reaches all its results and takes no register meanwhile."""
    return nan_if(sequence.faulty, zeros)


@triton.jit
def finite_max(row_max: tl.tensor) -> tl.tensor:
    """A row that has seen no key has a maximum of -inf, and -inf minus -inf is NaN."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def exp_below(variant: Variant, x: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """P if `x` is the scores, and the rescale factor if it is the old maximum.

    It subtracts first: `x * c - max * c` becomes an FMA, whose residue overflows when scores are huge.
    """
    return tl.exp2((x - finite_max(row_max)) * variant.to_log2)


@triton.jit
def finish_softmax(
    statistics: Statistics, attention: Attention, state: Softmax, queries: Span, rows: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """Store the rows' statistics, and return the factor that normalises their output."""
    empty, row_max = state.row_sum == 0, finite_max(state.row_max)
    row_sum = tl.where(empty, 1.0, state.row_sum)
    factor = tl.where(empty, 0.0, 1.0 / row_sum)
    if statistics.sinks is not None or statistics.wants_lse + statistics.wants_backward > 0:
        log_sum = tl.log2(row_sum)
        lse = tl.where(empty, -INF, row_max * (attention.variant.to_log2 * LN_2) + log_sum * LN_2)
        if statistics.sinks is not None:
            sink = look_up(statistics.sinks, head * 0, head)
            lead = tl.where(empty, INF, (sink - lse) * LOG2_E)  # log2 of the sink's weight over that of all keys
            rest = 1.0 + tl.exp2(-tl.abs(lead))
            factor *= tl.exp2(-tl.maximum(lead, 0.0)) / rest
            log_sum += tl.maximum(lead, 0.0) + tl.log2(rest)
            lse = tl.maximum(lse, sink) + tl.log2(rest) * LN_2
        index, valid = lse_index(attention.batch, queries, rows, head), rows < queries.length
        if statistics.wants_lse:
            tl.store(statistics.lse + index, lse, valid)
        if statistics.wants_backward:
            tl.store(statistics.row_max + index, row_max, valid)
            tl.store(statistics.log_sum + index, tl.where(empty, INF, log_sum), valid)
    return with_gain(attention.dropout, factor)
