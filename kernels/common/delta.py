"""Delta, the row sums of dO ∘ O, which every backward kernel needs before it starts."""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call

from .matmul import MmaMode, matmul, mma_argument
from .sequences import Batch, lse_index
from .tensors import Rows, Span, load_rows, pointer_argument, rows_arguments


class Delta(NamedTuple):
    out: Rows
    d_out: Rows
    d_lse: tl.tensor | None
    delta: tl.tensor
    mma: MmaMode


def delta_argument(call: Call) -> Delta:
    out, d_out = rows_arguments(call, "out", "d_out")
    d_lse, delta = pointer_argument(call.views.get("d_lse")), pointer_argument(call.views["delta"])
    return Delta(out, d_out, d_lse, delta, mma_argument(call))


@triton.jit
def store_delta(tensors: Delta, batch: Batch, queries: Span, rows: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Store and return delta = O · dO - dLSE.

    O · dO is taken as the diagonal of an MMA, so that it is summed in the same order as dP = dO Vᵀ. On a one-hot row
    O equals V, and the two then cancel exactly.
    """
    out, d_out = load_rows(tensors.out, queries, rows, head), load_rows(tensors.d_out, queries, rows, head)
    square = matmul(tensors.mma, d_out, tl.trans(out), None)
    delta = tl.sum(tl.where(rows[:, None] == rows[None, :], square, 0.0), 1)
    index, valid = lse_index(batch, queries, rows, head), rows < queries.length
    if tensors.d_lse is not None:
        delta -= tl.load(tensors.d_lse + index, valid, 0.0)
    tl.store(tensors.delta + index, delta, valid)
    return delta
