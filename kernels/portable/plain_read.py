"""Reads a buffer and does next to nothing with it, to measure the card's bandwidth."""

import triton
import triton.language as tl

from flashtune.core.call import View
from flashtune.core.plan import Plan, Pointer

BLOCK = tl.constexpr(8192)


def plan_read(words: int) -> Plan:
    """The buffer `data` holds `words` float32 values, a multiple of BLOCK."""
    plan, programs = Plan(), words // BLOCK.value
    data = Pointer(View.dense("data", "float32", (words,)), aligned=True)
    plan.add(read_kernel, programs, data, Pointer(plan.scratch("float32", programs)), warps=8)
    return plan


@triton.jit
def read_kernel(data: tl.tensor, sums: tl.tensor) -> None:
    program = tl.program_id(0).to(tl.int64)
    tl.store(sums + program, tl.sum(tl.load(data + program * BLOCK + tl.arange(0, BLOCK))))
