"""The exponential of the forward kernel's inner tiles.

At head dim 64 the special-function unit needs as long for a tile as the tensor cores do. A polynomial on the FMA
units takes some of the columns off it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

HIGHEST, RANGE = gl.constexpr(127.0), gl.constexpr(252.0)
ROUNDER = gl.constexpr(1.5 * 2**23)  # adding it leaves a whole number in the low bits


@gluon.jit
def polynomial_exp2(scores: gl.tensor, factor: gl.tensor, offset: gl.tensor) -> gl.tensor:
    """2^(scores * factor - offset), good to 1e-4. The power is clamped, and NaN gives 2^127: both trip the guard."""
    depth = gl.inline_asm_elementwise(
        "fma.rn.sat.f32 $0, $1, $2, $3;",
        "=f,f,f,f",
        [scores, factor * (-1 / RANGE), (offset + HIGHEST) * (1 / RANGE)],
        dtype=gl.float32,
        is_pure=True,
        pack=1,
    )
    rounded = (ROUNDER + HIGHEST) - depth * RANGE
    rest = ((ROUNDER + HIGHEST) - rounded) - depth * RANGE
    power = 1.0 + rest * (0.6932830 + rest * (0.2422114 + rest * 0.0550090))  # minimax on [-1/2, 1/2]
    return (power.to(gl.int32, bitcast=True) + (rounded.to(gl.int32, bitcast=True) << 23)).to(gl.float32, bitcast=True)


@gluon.jit
def inner_weights(scores: gl.tensor, factor: gl.tensor, offset: gl.tensor, EVERY: gl.constexpr) -> gl.tensor:
    """One in `EVERY` runs of eight columns takes the polynomial; with 0, none does."""
    weights = gl.exp2(scores * factor - offset)
    if EVERY:
        columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        weights = gl.where((columns & (8 * EVERY - 8)) == 0, polynomial_exp2(scores, factor, offset), weights)
    return weights
