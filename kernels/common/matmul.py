"""Matrix products of fp32 tiles on the tensor cores.

An fp32 value is the exact sum of three bf16 limbs. Of the nine products of limbs, the six largest give all of fp32's
digits. They take as long as three TF32 products, and err about half as much.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.problem import Problem

from .numerics import INTERPRETED, dot

WIDEST_IN_LIMBS = 256  # the limbs of wider rows do not fit an SM


class MmaMode(NamedTuple):
    """How fp32 tiles are multiplied: as bf16 limbs, as TF32, or if both fields are None, on the FMA units."""

    limbs: tl.tensor | None
    tf32: tl.tensor | None


def uses_limbs(problem: Problem) -> bool:
    return problem.dtype == "float32" and max(problem.head_dim, problem.v_dim) <= WIDEST_IN_LIMBS


def mma_argument(call: Call) -> MmaMode:
    on_tensor_cores = uses_limbs(call.problem) and not INTERPRETED
    return MmaMode(1 if on_tensor_cores and not call.tf32 else None, 1 if on_tensor_cores and call.tf32 else None)


@triton.jit
def _limbs(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    high = x.to(tl.bfloat16)
    rest = x - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    return high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _to_tf32(x: tl.tensor) -> tl.tensor:
    """Rounds to the nearest TF32. The tensor cores would truncate, which errs twice as much and always the same way."""
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def _matmul_in_limbs(
    a: tl.tensor, b: tl.tensor, total: tl.tensor | None, MIRRORED: tl.constexpr, NEAREST: tl.constexpr
) -> tl.tensor:
    """The smallest terms come first, since the tensor cores truncate what they add to."""
    a_limbs, b_limbs = _limbs(a), _limbs(b)
    small = dot(a_limbs[1], b_limbs[1], None)
    for limb in tl.static_range(2, 0, -1):
        small = dot(a_limbs[limb if MIRRORED else 0], b_limbs[0 if MIRRORED else limb], small)
        small = dot(a_limbs[0 if MIRRORED else limb], b_limbs[limb if MIRRORED else 0], small)
    small = tl.where(small == small, small, 0.0)  # an infinity's lower limbs are NaN
    if NEAREST:  # Triton would fold a plain addition back into the MMA
        total += small
        result = tl.fma(dot(a_limbs[0], b_limbs[0], None), 1.0, total)
    else:
        result = dot(a_limbs[0], b_limbs[0], small)
        if total is not None:
            result += total
    return result


@triton.jit
def matmul(
    mma: MmaMode,
    a: tl.tensor,
    b: tl.tensor,
    total: tl.tensor | None,
    MIRRORED: tl.constexpr = False,
    NEAREST: tl.constexpr = False,
) -> tl.tensor:
    """`total + a @ b` in fp32.

    A `MIRRORED` product has the bits of the transpose of `bᵀ @ aᵀ`. With `NEAREST` the largest term is added outside
    the tensor cores, so that a one-hot row of `a` gives a row of `b` exactly.
    """
    if mma.limbs is not None:
        result = _matmul_in_limbs(a, b, total, MIRRORED, NEAREST)
    elif mma.tf32 is not None:
        result = tl.dot(_to_tf32(a), _to_tf32(b), total, input_precision="tf32")
    else:
        result = dot(a, b, total)
    return result
