"""From q·k to the score: scale, softcap, ALiBi and the caller's mask.

A score is kept in whatever unit saves a multiplication, and `to_log2` (always positive) turns it into a base-2 logit.
With no bias, the score is the plain product, or the plain tanh under softcap. Row maxima are stored in that unit, so
`(score - row_max) * to_log2` is exactly 0 at the maximum however large the scores are, in the backward pass too.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call

from .numerics import INF, LOG2_E, tanh
from .sequences import Sequence
from .tensors import load_per_head, per_head_argument, rows_argument


class Scoring(NamedTuple):
    """Members that the call has no use for are None. Switches are 1 or None: a bool would become a run-time value."""

    scale: Any
    to_log2: Any
    dot_factor: Any  # applied to q·k first
    capped: Any  # whether a tanh follows
    cap_factor: Any  # applied to the tanh
    precise: Any
    slopes: Any
    mask: Any  # `Rows` of (batch, queries, heads, keys)
    key_mask: Any  # or one that all queries and heads share


def scoring_argument(call: Call) -> Scoring:
    problem, scale, cap = call.problem, call.scale, call.problem.softcap
    mask = call.views.get("mask")
    biased = problem.alibi or (mask is not None and mask.dtype != "bool")
    mask_rows = rows_argument(mask, wide_loads=problem.mask == "dense")
    dot_factor: float | None
    if cap:
        dot_factor, unit = scale / cap, 1.0 if biased else cap
    elif biased or abs(scale) < 1e-30:
        dot_factor, unit = scale, 1.0
    else:
        dot_factor, unit = (None if scale > 0 else -1.0), abs(scale)
    return Scoring(
        scale=scale,
        to_log2=unit * LOG2_E.value,
        dot_factor=dot_factor,
        capped=1 if cap else None,
        cap_factor=cap if cap and biased else None,
        precise=1 if problem.dtype == "float32" else None,
        slopes=per_head_argument(call.views.get("alibi_slopes")),
        mask=mask_rows if problem.mask == "dense" else None,
        key_mask=mask_rows if problem.mask == "keys" else None,
    )


@triton.jit
def squash(scoring: Scoring, dots: tl.tensor) -> tl.tensor:
    """The first step. Under softcap the result is the tanh, whose slope the backward pass needs."""
    if scoring.dot_factor is not None:
        dots *= scoring.dot_factor
    if scoring.capped is not None:
        dots = tanh(dots, scoring.precise is not None)
    return dots


@triton.jit
def add_alibi(
    scoring: Scoring, sequence: Sequence, head: tl.tensor, scores: tl.tensor, queries: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """The second step. `head`, `queries` and `keys` broadcast to the tile, which may lie either way round."""
    if scoring.cap_factor is not None:
        scores *= scoring.cap_factor
    if scoring.slopes is not None:
        distance = tl.abs((queries + sequence.shift).to(tl.float32) - keys.to(tl.float32))
        scores = tl.fma(distance, -load_per_head(scoring.slopes, sequence.number, head), scores)
    return scores


@triton.jit
def apply_mask(
    scoring: Scoring,
    sequence: Sequence,
    head: tl.tensor,
    scores: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    EDGE: tl.constexpr = True,
) -> tl.tensor:
    """The third step. Off the `EDGE` all keys exist, and the loads can be wide."""
    if scoring.mask is not None or scoring.key_mask is not None:
        mask = scoring.key_mask if scoring.mask is None else scoring.mask
        at = mask.base + sequence.number.to(tl.int64) * mask.batch
        if scoring.mask is not None:
            at += head.to(tl.int64) * mask.head + tl.minimum(queries, sequence.queries - 1).to(tl.int64) * mask.row
        at += keys.to(tl.int64) * mask.column
        value = tl.load(at, keys < sequence.keys, 0) if EDGE else tl.load(at)
        if mask.base.dtype.element_ty.is_floating():
            scores += value.to(tl.float32)
        else:
            scores = tl.where(value != 0, scores, -INF)
    return scores


@triton.jit
def add_biases(
    scoring: Scoring,
    sequence: Sequence,
    head: tl.tensor,
    scores: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    EDGE: tl.constexpr,
) -> tl.tensor:
    """The second and third steps."""
    scores = add_alibi(scoring, sequence, head, scores, queries, keys)
    return apply_mask(scoring, sequence, head, scores, queries, keys, EDGE)
