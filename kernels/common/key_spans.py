"""Reduces a key mask to the range of keys that it leaves visible, so that the blocks of the padding are skipped."""

import triton
import triton.language as tl

from flashtune.core.call import View
from flashtune.core.plan import Plan, Pointer
from flashtune.core.problem import Problem

from .numerics import INF
from .tensors import Rows, mask_argument

BLOCK = tl.constexpr(4096)


def plan_key_spans(plan: Plan, mask: View, problem: Problem) -> View:
    """Returns (batch, 3): the first visible key, one past the last, and whether the mask changes any between them."""
    shared = mask.strides[0] == 0
    spans = plan.scratch("int32", 1 if shared else problem.batch, 3)
    plan.add(key_spans_kernel, spans.shape[0], mask_argument(mask), Pointer(spans), problem.keys, warps=8)
    return spans._replace(strides=(0, 1)) if shared else spans


@triton.jit
def key_spans_kernel(mask: Rows, spans: tl.tensor, keys: tl.tensor) -> None:
    program = tl.program_id(0).to(tl.int64)
    row = mask.base + program * mask.batch
    begin, end, untouched = keys, 0, 0
    for start in range(0, keys, BLOCK):
        key = start + tl.arange(0, BLOCK)
        value = tl.load(row + key.to(tl.int64) * mask.column, key < keys, 0)
        if mask.base.dtype.element_ty.is_floating():
            visible = (value.to(tl.float32) != -INF) & (key < keys)
            plain = visible & (value.to(tl.float32) == 0)
        else:
            visible = value != 0
            plain = visible
        begin = tl.minimum(begin, tl.min(tl.where(visible, key, keys)))
        end = tl.maximum(end, tl.max(tl.where(visible, key + 1, 0)))
        untouched += tl.sum(plain.to(tl.int32))
    tl.store(spans + 3 * program, begin)
    tl.store(spans + 3 * program + 1, end)
    tl.store(spans + 3 * program + 2, (untouched < end - begin).to(tl.int32))
