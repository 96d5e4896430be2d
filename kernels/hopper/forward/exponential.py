"""The exponential of the forward kernel's full blocks.

At head dim 64 the special-function unit needs as long for a block as the tensor cores do. A polynomial on the FMA
units takes some of the columns off it, as in FlashAttention-4.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.gluon_base import indices

HIGHEST, RANGE = gl.constexpr(127.0), gl.constexpr(252.0)
ROUNDER = gl.constexpr(1.5 * 2**23)  # adding it leaves a whole number in the low bits


@gluon.jit
def polynomial_exp2(scores: gl.tensor, factor: gl.tensor, offset: gl.tensor) -> gl.tensor:
    """Returns 2^(scores * factor - offset) to within 1e-4. An overflow or NaN gives 2^127, and so the fallback."""
    operands = [scores, factor * (-1 / RANGE), (offset + HIGHEST) * (1 / RANGE)]
    depth = gl.inline_asm_elementwise("fma.rn.sat.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, True, 1)
    rounded = (ROUNDER + HIGHEST) - depth * RANGE
    rest = ((ROUNDER + HIGHEST) - rounded) - depth * RANGE
    power = 1.0 + rest * (0.6932830 + rest * (0.2422114 + rest * 0.0550090))  # minimax on [-1/2, 1/2]
    return (power.to(gl.int32, bitcast=True) + (rounded.to(gl.int32, bitcast=True) << 23)).to(gl.float32, bitcast=True)


@gluon.jit
def mixed_exp2(scores: gl.tensor, factor: gl.tensor, offset: gl.tensor, EVERY: gl.constexpr) -> gl.tensor:
    """Uses the polynomial for one in `EVERY` groups of eight columns, and the hardware for the rest. 0 means never."""
    p = gl.exp2(scores * factor - offset)
    if EVERY:
        columns = indices(scores)[1][None, :]
        p = gl.where((columns & (8 * EVERY - 8)) == 0, polynomial_exp2(scores, factor, offset), p)
    return p
