"""The per-query term of the softmax's gradient, which every backward kernel needs before it starts."""

import triton
import triton.language as tl

from flashtune.core.problem import Problem

from .numerics import dot
from .sequences import Batch, Sequence
from .tensors import Rows, address, load_tile


def delta_rows(problem: Problem) -> int:
    """Rows in a tile for `store_delta` that fits any card."""
    return 64 if problem.v_dim <= 256 and problem.dtype != "float32" else 16


@triton.jit
def first_block(
    batch: Batch, sequence: Sequence, number: tl.tensor, head: tl.tensor, slots: tl.tensor, QUERIES: tl.constexpr
) -> tl.tensor:
    """The block of row terms of a sequence's first tile. A head has `slots` blocks, numbered as in schedule.py."""
    block = (sequence.q_batch * batch.heads + head) * slots
    if batch.cu_queries is not None:
        block += sequence.q_start // QUERIES + number + 1
    return block


@triton.jit
def store_delta(
    out: Rows,
    d_out: Rows,
    d_lse: tl.tensor | None,
    deltas: tl.tensor,
    sequence: Sequence,
    head: tl.tensor,
    rows: tl.tensor,
    index: tl.tensor,
    V_DIM: tl.constexpr,
) -> tl.tensor:
    """Store and return delta = out · d_out - d_lse.

    The product is the diagonal of a matrix product, so that it is summed in the same order as d_out · v. On a one-hot
    row out equals v, and the two then cancel exactly.
    """
    valid = rows < sequence.queries
    out_tile = load_tile(out, address(out, sequence.q_batch, sequence.q_start + rows, head), valid, V_DIM)
    d_out_tile = load_tile(d_out, address(d_out, sequence.q_batch, sequence.q_start + rows, head), valid, V_DIM)
    products = dot(d_out_tile, tl.trans(out_tile), None)
    delta = tl.sum(tl.where(rows[:, None] == rows[None, :], products, 0.0), 1)
    if d_lse is not None:
        delta -= tl.load(d_lse + index, valid, 0.0)
    tl.store(deltas + index, delta, valid)
    return delta
