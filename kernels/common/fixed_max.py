"""The guard of the fixed maximum.

Softmax does not care which constant is subtracted; a running maximum only guards the range. So only the partial
blocks, which come first, update the maximum. The full blocks keep it fixed, and need no maximum and no rescaling. A
work tile whose sums then leave the safe range is redone by the *fallback*, with the online softmax throughout.
"""

import triton
import triton.language as tl

from flashtune.core.problem import Problem

from .softmax import finite_max
from .variant import Variant

# Past this, the rounding error of `score * c - max * c` is no longer far below that of P.
LARGEST_PLAIN_LOGIT = tl.constexpr(1024.0)
LARGEST_SUM = tl.constexpr(2.0**100)


def fixed_max_options(problem: Problem) -> tuple[bool, ...]:
    """The values of a config's `fixed_max` that are worth trying, best guess first.

    The blocks that come first must give a fair guess of a row's maximum. Under ALiBi they must lie near the query,
    which takes the order of a causal mask or a window. A `score_mod` can put the maximum anywhere.
    """
    if problem.score_mod:
        return False, True
    return (not problem.alibi or (problem.window_size[1] >= 0 and not problem.has_block_lists),)


def first_is_partial(problem: Problem) -> bool:
    """Whether the first key block counts as partial, so that its scores enter the maximum before that is fixed.

    An fp16 P overflows at 2^16, and real models put a far larger score on the first token.
    """
    return problem.dtype == "float16"


@triton.jit
def is_huge(variant: Variant, row_max: tl.tensor) -> tl.tensor:
    return ~(tl.abs(row_max * variant.to_log2) <= LARGEST_PLAIN_LOGIT)


@triton.jit
def in_safe_range(variant: Variant, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    return ~is_huge(variant, finite_max(row_max)) & (row_sum <= LARGEST_SUM)
