"""The tangents of one block of scores, of P and of dS, which the JVP and the double backward are made of.

A prime marks a tangent, and the code calls X′ `t_x`. With S = f(Q Kᵀ) + bias and L the LSE:

    S′ = f′ ∘ (Q′ Kᵀ + Q K′ᵀ) + bias′        P′ = P ∘ (S′ − L′)        L′ = rowsum(P ∘ S′)
    dS′ = dS ∘ (S′ − L′) + P ∘ (dO V′ᵀ − delta′)        delta′ = rowsum(dO ∘ O′)
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant

from ..common.attention import Attention
from ..common.dropout import with_gain
from ..common.numerics import INF
from ..common.sequences import Batch, Sequence, lse_index
from ..common.tensors import (
    Rows,
    Table,
    address,
    address_in,
    pointer_argument,
    rows_argument,
    rows_arguments,
    table_argument,
)
from ..common.variant import ScoreIndex, Variant, curvature
from .gradients import KeyBlock, Operand, QueryBlock, Saved, ScoreGradients, load_operand, matmul_nt


class Tangents(NamedTuple):
    """The tangent of each of these tensors. The JVP writes that of the LSE, and the double backward reads it."""

    q: Rows
    k: Rows
    v: Rows
    out: Rows
    mask: Rows | None
    sinks: Table | None
    lse: tl.tensor
    delta: tl.tensor | None


class RowTangents(NamedTuple):
    lse: tl.tensor
    delta: tl.tensor


class QueryTangents(NamedTuple):
    q: Operand
    statistics: RowTangents


class GradientTangents(NamedTuple):
    """The tangents of the fields of `ScoreGradients` that have these names."""

    p: tl.tensor
    d_scores: tl.tensor
    d_qk: tl.tensor


def tangents_argument(call: Call) -> Tangents:
    q, k, v, out = rows_arguments(call, "t_q", "t_k", "t_v", "t_out")
    view, sinks = call.views.get("t_mask"), table_argument(call.views.get("t_sinks"))
    mask = view and rows_argument(view)._replace(dim=Constant(0))
    return Tangents(q, k, v, out, mask, sinks, *(pointer_argument(call.views.get(n)) for n in ("t_lse", "t_delta")))


@triton.jit
def score_tangents(
    variant: Variant,
    tangents: Tangents,
    t_qk: tl.tensor,
    scores: tl.tensor,
    derivative: tl.tensor,
    at: ScoreIndex,
    offset: tl.tensor = 0.0,
) -> tl.tensor:
    """Returns S′ + `offset`. The FMA keeps the scale from fusing with a later subtraction, which may have to give 0."""
    t_scores = tl.fma(t_qk, derivative * variant.scale, offset)
    if tangents.mask is not None:
        sequence, mask = at.sequence, tangents.mask
        row = address(mask, sequence.number, tl.minimum(at.query, sequence.q.length - 1), at.head)
        t_bias = tl.load(row + at.key.to(tl.int64) * mask.column, at.key < sequence.k.length, 0.0)
        t_scores = tl.where(scores == -INF, 0.0, t_scores + t_bias.to(tl.float32))  # a hidden score's may be NaN
    return t_scores


@triton.jit
def load_row_tangents(
    tangents: Tangents, batch: Batch, sequence: Sequence, rows: tl.tensor, head: tl.tensor
) -> RowTangents:
    index, valid = lse_index(batch, sequence.q, rows, head), rows < sequence.q.length
    return RowTangents(tl.load(tangents.lse + index, valid, 0.0), tl.load(tangents.delta + index, valid, 0.0))


@triton.jit
def load_query_tangents(
    tangents: Tangents, sequence: Sequence, queries: QueryBlock, statistics: RowTangents
) -> QueryTangents:
    rows = queries.first + tl.arange(0, statistics.delta.shape[0])
    starts = address_in(tangents.q, sequence.q, rows, queries.head)
    return QueryTangents(load_operand(tangents.q, starts, queries.q.valid), statistics)


@triton.jit
def gradient_tangents(
    saved: Saved,
    tangents: Tangents,
    attention: Attention,
    queries: QueryBlock,
    t_queries: QueryTangents,
    keys: KeyBlock,
    t_keys: KeyBlock,
    block: ScoreGradients,
    TRANSPOSED: tl.constexpr,
) -> GradientTangents:
    """Returns the tangents of `block`, which lie the same way round."""
    mma, variant = attention.mma, attention.variant
    KEY_AXIS: tl.constexpr = 0 if TRANSPOSED else 1
    if TRANSPOSED:
        t_qk = matmul_nt(keys.k, saved.k, t_queries.q, tangents.q, mma, True)
        t_qk = matmul_nt(t_keys.k, tangents.k, queries.q, saved.q, mma, True, t_qk)
        t_d_p = matmul_nt(t_keys.v, tangents.v, queries.d_out, saved.d_out, mma, True)
    else:
        t_qk = matmul_nt(t_queries.q, tangents.q, keys.k, saved.k, mma, False)
        t_qk = matmul_nt(queries.q, saved.q, t_keys.k, tangents.k, mma, False, t_qk)
        t_d_p = matmul_nt(queries.d_out, saved.d_out, t_keys.v, tangents.v, mma, False)
    if attention.dropout is not None:
        t_d_p = tl.where(block.p == 0, 0.0, with_gain(attention.dropout, t_d_p))

    t_scores = score_tangents(variant, tangents, t_qk, block.scores, block.derivative, block.at)
    t_log_p = t_scores - tl.expand_dims(t_queries.statistics.lse, KEY_AXIS)
    t_delta = tl.expand_dims(t_queries.statistics.delta, KEY_AXIS)
    t_d_scores = block.d_scores * t_log_p + block.softmax * (t_d_p - t_delta)
    t_d_qk = t_d_scores * block.derivative
    if variant.nonlinear is not None:
        t_d_qk += block.d_scores * curvature(variant, block.qk) * t_qk
    return GradientTangents(block.p * t_log_p, t_d_scores, t_d_qk)
