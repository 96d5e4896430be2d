"""The online softmax, and the row statistics that every forward kernel leaves for every backward kernel."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Pointer

from .numerics import INF, LN_2, LOG2_E
from .scores import Scoring
from .tensors import load_per_head, per_head_argument


class Statistics(NamedTuple):
    """Each is fp32 (batch, heads, queries). Whether they are wanted is a run-time matter, to save variants.

    The backward pass reads `row_max` and `log_sum` rather than their sum, the log-sum-exp, which rounds the second
    away when the first is huge: weight = 2^((score - row_max) * to_log2 - log_sum). An empty row has 0 and +inf.
    """

    lse: Any
    row_max: Any
    log_sum: Any
    wants_lse: Any
    wants_parts: Any
    sinks: Any


def statistics_argument(call: Call) -> Statistics:
    unused = call.views["out"]._replace(dtype="float32")
    lse, row_max, log_sum = (Pointer(call.views.get(name, unused)) for name in ("lse", "row_max", "log_sum"))
    sinks = per_head_argument(call.views.get("sinks"))
    return Statistics(lse, row_max, log_sum, int("lse" in call.views), int("row_max" in call.views), sinks)


@triton.jit
def finite_max(row_max: tl.tensor) -> tl.tensor:
    """A row that has seen no key has a maximum of -inf, and -inf minus -inf is NaN."""
    return tl.where(row_max == -INF, 0.0, row_max)


@triton.jit
def weights_below(scoring: Scoring, scores: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """Subtract first: `score * c - max * c` becomes an FMA, whose residue overflows when scores are huge."""
    return tl.exp2((scores - finite_max(row_max)[:, None]) * scoring.to_log2)


@triton.jit
def shrink_factor(scoring: Scoring, old_max: tl.tensor, new_max: tl.tensor) -> tl.tensor:
    """What a row's sums are multiplied by when its maximum rises."""
    return tl.exp2((old_max - finite_max(new_max)) * scoring.to_log2)


@triton.jit
def finish_rows(
    statistics: Statistics,
    scoring: Scoring,
    head: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    index: tl.tensor,
    valid: tl.tensor,
) -> tl.tensor:
    """Store the rows' statistics at `index`, and return the factor that normalises their output."""
    empty = row_sum == 0
    row_max = finite_max(row_max)
    row_sum = tl.where(empty, 1.0, row_sum)
    factor = tl.where(empty, 0.0, 1.0 / row_sum)
    if statistics.sinks is not None or statistics.wants_lse + statistics.wants_parts > 0:
        log_sum = tl.log2(row_sum)
        lse = tl.where(empty, -INF, row_max * (scoring.to_log2 * LN_2) + log_sum * LN_2)
        if statistics.sinks is not None:
            sink = load_per_head(statistics.sinks, head * 0, head)
            lead = tl.where(empty, INF, (sink - lse) * LOG2_E)  # of the sink over all keys together
            rest = 1.0 + tl.exp2(-tl.abs(lead))
            factor *= tl.exp2(-tl.maximum(lead, 0.0)) / rest
            log_sum += tl.maximum(lead, 0.0) + tl.log2(rest)
            lse = tl.maximum(lse, sink) + tl.log2(rest) * LN_2
        if statistics.wants_lse:
            tl.store(statistics.lse + index, lse, valid)
        if statistics.wants_parts:
            tl.store(statistics.row_max + index, row_max, valid)
            tl.store(statistics.log_sum + index, tl.where(empty, INF, log_sum), valid)
    return factor


@triton.jit
def recompute_weights(scoring: Scoring, scores: tl.tensor, row_max: tl.tensor, log_sum: tl.tensor) -> tl.tensor:
    """The normalised weights, never above 1 even if a huge score is rounded otherwise than in the forward pass."""
    return tl.exp2(tl.minimum((scores - row_max) * scoring.to_log2 - log_sum, 0.0))
