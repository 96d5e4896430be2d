"""The score variant: all that turns q·k into a score, its derivative, and the tensors that it reads.

Main loops reach it through scores.py, and know no term by name. A new built-in term is a field of `Variant`, its
value in `variant_argument`, and its formula in `modify_scores`.

A score is kept in whatever unit saves a multiplication, and `to_log2` (always positive) turns it into a base-2 logit.
With no bias, the score is q·k itself, or the plain tanh under softcap. Row maxima are stored in that unit, so
`(score - row_max) * to_log2` is exactly 0 at the maximum however large the scores are, in the backward pass too.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call, View
from flashtune.core.plan import Constant
from flashtune.formulas.derivative import ONE, by_score
from flashtune.formulas.graph import apply
from flashtune.formulas.text import parse

from .drafts import depth_of, draft_argument, sees
from .numerics import INF, LOG2_E, tanh
from .sequences import Batch, Sequence
from .tensors import Rows, Table, look_up, mask_argument, rows_argument, table_argument
from .user_functions import UserFunction, function_argument, run_function


class Variant(NamedTuple):
    scale: tl.tensor
    to_log2: tl.tensor
    qk_factor: tl.tensor | None  # applied to q·k first
    nonlinear: tl.tensor | None  # set if the derivative varies, so the backward pass must hold it in registers
    capped: tl.tensor | None  # set if the scores go through softcap's tanh
    precise: tl.tensor | None
    softcap: tl.tensor | None  # applied to the tanh, unless that is left to `to_log2`
    alibi_slopes: Table | None
    mask: Rows | None  # (batch, queries, heads, keys). It has no `row` if all queries share one.
    key_mask: Rows | None  # a mask that all queries and heads share, in place of `mask`
    score_mod: UserFunction | None  # gives the score, and its derivative if that is `nonlinear`
    mask_mod: UserFunction | None  # see scores.py
    draft: Rows | None  # (batch, queries, 1, the last keys); only the decode pass reads it
    depths: Table | None  # the depth of each of the draft's tokens


class ScoreIndex(NamedTuple):
    """Which scores a tile holds. The last three broadcast to the tile, which may lie either way round."""

    sequence: Sequence
    head: tl.tensor
    query: tl.tensor
    key: tl.tensor


def variant_argument(call: Call, depths: Table | None = None) -> Variant:
    problem, scale, cap, mask = call.problem, call.scale, call.problem.softcap, call.views.get("mask")
    biased = problem.alibi or bool(problem.score_mod) or (mask is not None and mask.dtype != "bool")
    qk_factor: float | None
    if cap:
        qk_factor, unit = scale / cap, 1.0 if biased else cap
    elif biased or abs(scale) < 1e-30:
        qk_factor, unit = scale, 1.0
    else:
        qk_factor, unit = (None if scale > 0 else -1.0), abs(scale)
    score_mod, is_nonlinear = _score_mod_argument(call) if problem.score_mod else (None, bool(cap))
    return Variant(
        scale=scale,
        to_log2=unit * LOG2_E.value,
        qk_factor=qk_factor,
        nonlinear=1 if is_nonlinear else None,
        capped=1 if cap else None,
        precise=1 if problem.dtype == "float32" else None,
        softcap=cap if cap and biased else None,
        alibi_slopes=table_argument(call.views.get("alibi_slopes")),
        mask=_dense_mask_argument(call.views["mask"]) if problem.mask == "dense" else None,
        key_mask=mask_argument(mask) if problem.mask == "keys" else None,
        score_mod=score_mod,
        mask_mod=function_argument(call, "mask_mod", [parse(problem.mask_mod)]) if problem.mask_mod else None,
        draft=draft_argument(call),
        depths=depths,
    )


def _dense_mask_argument(view: View) -> Rows:
    rows = rows_argument(view)._replace(dim=Constant(0))  # the number of keys must not be compiled in
    rows = rows._replace(column=Constant(1)) if view.strides[3] == 1 else rows
    return rows if rows.row.value else rows._replace(row=None)


def _score_mod_argument(call: Call) -> tuple[UserFunction, bool]:
    """Returns the `score_mod` as a kernel argument, and whether its derivative is anything but 1."""
    formula = parse(call.problem.score_mod)
    slope = by_score(formula)
    if formula.op not in ("add", "sub", "where"):  # a final multiply would fuse with the max's subtraction
        formula = apply("add", formula, 0.0)
    return function_argument(call, "score_mod", [formula] if slope is ONE else [formula, slope]), slope is not ONE


@triton.jit
def _levels_apart(depths: Table, at: ScoreIndex) -> tl.tensor:
    """Returns the query's position minus the key's, where a draft's tokens stand at their depths in its tree."""
    number, tokens = at.sequence.number, at.sequence.q.length
    return depth_of(depths, number, at.query, tokens) - depth_of(depths, number, at.key - at.sequence.shift, tokens)


@triton.jit
def modify_scores(
    variant: Variant, qk: tl.tensor, at: ScoreIndex, distance: tl.tensor | None = None
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the scores, and their derivative by the scaled q·k. `distance` is as for `run_function`."""
    scores, derivative = qk if variant.qk_factor is None else qk * variant.qk_factor, 1.0
    if variant.score_mod is not None:
        results = run_function(variant.score_mod, scores, at.sequence.number, at.head, at.query, at.key, distance)
        scores = tl.broadcast(results[0], qk)[0]
        if variant.nonlinear is not None:
            derivative = results[1]
    if variant.capped is not None:
        scores = tanh(scores, variant.precise is not None)
        derivative = 1.0 - scores * scores
    if variant.softcap is not None:
        scores *= variant.softcap
    if variant.alibi_slopes is not None:
        if variant.depths is None:
            distance = tl.abs((at.query + at.sequence.shift).to(tl.float32) - at.key.to(tl.float32))
        else:
            distance = tl.abs(_levels_apart(variant.depths, at)).to(tl.float32)
        scores = tl.fma(distance, -look_up(variant.alibi_slopes, at.sequence.number, at.head), scores)
    return scores, derivative


@triton.jit
def curvature(variant: Variant, qk: tl.tensor) -> tl.tensor:
    """Returns the derivative by q·k of the derivative that `modify_scores` gives. Only softcap has one."""
    capped = tanh(qk * variant.qk_factor, variant.precise is not None)
    return (1.0 - capped * capped) * capped * variant.qk_factor * -2.0


@triton.jit
def with_mask(scores: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Adds `values` to the scores if they are a bias, and hides the scores where they are 0 if they are a bool mask."""
    return scores + values.to(tl.float32) if values.dtype.is_floating() else tl.where(values != 0, scores, -INF)


@triton.jit
def read_mask(variant: Variant, scores: tl.tensor, at: ScoreIndex, PARTIAL: tl.constexpr = True) -> tl.tensor:
    """Applies the caller's mask or bias. All keys of a full block exist, so its loads need no predicate."""
    mask, sequence = variant.key_mask if variant.mask is None else variant.mask, at.sequence
    if mask is not None:
        place = mask.base + sequence.number.to(tl.int64) * mask.batch
        if variant.mask is not None:
            place += at.head.to(tl.int64) * mask.head
            if mask.row is not None:
                place += tl.minimum(at.query, sequence.q.length - 1).to(tl.int64) * mask.row
        place += at.key.to(tl.int64) * mask.column
        scores = with_mask(scores, tl.load(place, at.key < sequence.k.length, 0) if PARTIAL else tl.load(place))
    return scores


@triton.jit
def read_draft(draft: Rows, batch: Batch, scores: tl.tensor, at: ScoreIndex) -> tl.tensor:
    """Apply the draft mask, whose keys begin at the sequence's `shift`, and the window among those keys."""
    queries, token = at.sequence.q.length, at.key - at.sequence.shift
    query, in_tree = tl.minimum(at.query, queries - 1), (token >= 0) & (token < queries)
    visible = sees(draft, at.sequence.number, query, token, in_tree)
    if batch.window_left is not None:
        visible &= _levels_apart(batch.depths, at) <= batch.window_left
    return tl.where(visible, scores, -INF)


@triton.jit
def visible_derivative(variant: Variant, scores: tl.tensor, derivative: tl.tensor) -> tl.tensor:
    """A `score_mod` may have no finite derivative where the score is hidden."""
    if variant.score_mod is not None and variant.nonlinear is not None:
        derivative = tl.where(scores == -INF, 0.0, derivative)
    return derivative


@triton.jit
def key_bias_of(variant: Variant, sequence: Sequence, keys: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """Loads the key mask as a bias, once, for a program whose keys never change."""
    return zeros if variant.key_mask is None else read_mask(variant, zeros, ScoreIndex(sequence, 0, keys, keys))
