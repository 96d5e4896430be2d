"""The gradient of an additive mask, in the mask's own shape.

A program owns one tile of the mask and sums over every axis along which the mask is broadcast. So the memory is the
mask's, not batch × heads × queries × keys, and the order of the sum is fixed.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant, Plan, ceil_div

from ..common.dropout import Dropout, dropout_argument
from ..common.numerics import round_to
from ..common.row_terms import delta_rows
from ..common.scores import Scoring, scoring_argument
from ..common.sequences import Batch, find_sequence
from ..common.tensors import Rows, rows_argument
from .gradients import Saved, load_keys, load_queries, saved_argument, score_gradients


class Extents(NamedTuple):
    """Counts of sequences, query tiles, heads and key tiles."""

    batch: Any
    queries: Any
    heads: Any
    keys: Any


def plan_mask_gradient(plan: Plan, call: Call, batch: Batch) -> None:
    d_mask, problem = call.views.get("d_mask"), call.problem
    if d_mask is None:
        return
    block = delta_rows(problem) if max(problem.head_dim, problem.v_dim) <= 128 else 16
    whole = problem.batch, ceil_div(problem.queries, block), problem.heads, ceil_div(problem.keys, block)
    owned = Extents(*(1 if size == 1 else count for size, count in zip(d_mask.shape, whole, strict=True)))
    summed = Extents(*(count if size == 1 else 1 for size, count in zip(d_mask.shape, whole, strict=True)))
    plan.add(
        mask_gradient_kernel,
        owned.batch * owned.queries * owned.heads * owned.keys,
        rows_argument(d_mask, wide_loads=False),
        saved_argument(call),
        batch,
        scoring_argument(call),
        dropout_argument(call),
        owned,
        summed,
        Constant(d_mask.shape[1] == 1),
        Constant(d_mask.shape[3] == 1),
        Constant(block),
    )


@triton.jit
def unravel(n: tl.tensor, extents: Extents) -> Extents:
    keys, n = n % extents.keys, n // extents.keys
    heads, n = n % extents.heads, n // extents.heads
    return Extents(n // extents.queries, n % extents.queries, heads, keys)


@triton.jit
def mask_gradient_kernel(
    d_mask: Rows,
    saved: Saved,
    batch: Batch,
    scoring: Scoring,
    dropout: Dropout | None,
    owned: Extents,
    summed: Extents,
    ONE_ROW: tl.constexpr,
    ONE_COLUMN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    own = unravel(tl.program_id(0), owned)
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for n in range(summed.batch * summed.queries * summed.heads * summed.keys):
        step = unravel(n, summed)
        sequence, head = find_sequence(batch, own.batch + step.batch), own.heads + step.heads
        queries = load_queries(saved, batch, sequence, head, (own.queries + step.queries) * BLOCK, BLOCK)
        keys = load_keys(saved, sequence, head // batch.group, (own.keys + step.keys) * BLOCK, BLOCK, True)
        total += score_gradients(queries, keys, batch, sequence, scoring, dropout, True, True).d_bias

    key, query = own.keys * BLOCK + tl.arange(0, BLOCK)[:, None], own.queries * BLOCK + tl.arange(0, BLOCK)[None, :]
    if ONE_ROW:
        total, query = tl.sum(total, 1, keep_dims=True), tl.zeros([1, 1], tl.int32)
    if ONE_COLUMN:
        total, key = tl.sum(total, 0, keep_dims=True), tl.zeros([1, 1], tl.int32)
    at = d_mask.base + own.batch * d_mask.batch + own.heads * d_mask.head + query * d_mask.row + key * d_mask.column
    tl.store(at, round_to(total, d_mask.base.dtype.element_ty), (query < batch.queries) & (key < batch.keys))
