"""The running state of the portable online softmax. For fp32 inputs its row sums are Kahan sums."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.numerics import INF
from ..common.sequences import Sequence
from ..common.softmax import Softmax, initial_sums
from ..common.tensors import Rows, zero_tile


class State(NamedTuple):
    softmax: Softmax
    carry: tl.tensor  # what rounding has dropped from the row sums


@triton.jit
def empty_state(sequence: Sequence, out: Rows, ROWS: tl.constexpr) -> State:
    zeros = tl.zeros([ROWS], tl.float32)
    return State(Softmax(tl.full([ROWS], -INF, tl.float32), initial_sums(sequence, zeros), zero_tile(out, ROWS)), zeros)


@triton.jit
def add_row_sums(state: State, rescale: tl.tensor, p: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the new sums and carry. After a key that leads by 20 nats, a plain sum would drop all later blocks."""
    old, carry = state.softmax.row_sum * rescale, state.carry
    if dtype == tl.float32:
        term = carry * rescale + tl.sum(p, 1)
        row_sum = old + term
        carry = term - (row_sum - old)
    else:
        row_sum = old + tl.sum(p, 1)
    return row_sum, carry
