"""Memory that must hold zeros before a kernel adds to it."""

from math import prod

import triton
import triton.language as tl

from flashtune.core.call import View
from flashtune.core.plan import Plan, Pointer, Stride, ceil_div

_WORDS = tl.constexpr(4096)  # that one program clears


def cleared(plan: Plan, dtype: str, *shape: int) -> View:
    """Scratch memory that holds zeros."""
    view = plan.scratch(dtype, *shape)
    plan_clear(plan, view)
    return view


def plan_clear(plan: Plan, view: View, is_scratch: bool = True) -> None:
    """For a whole, dense tensor. The plan rounds the sizes of scratch memory up, which allows wide stores."""
    unit = 4 if is_scratch else 1
    words, target = ceil_div(prod(view.shape) * view.item_bytes, 4 * unit) * unit, view._replace(dtype="int32")
    plan.add(clear_kernel, ceil_div(words, _WORDS.value), Pointer(target, aligned=is_scratch), Stride(words, unit))


@triton.jit
def clear_kernel(words: tl.tensor, count: tl.tensor) -> None:
    places = tl.program_id(0).to(tl.int64) * _WORDS + tl.arange(0, _WORDS)
    tl.store(words + places, 0, places < count)
