"""Widens an FP8 cache, which lies in shared memory as 16-bit pairs.

A tile of pairs is widened to fp16 in registers, with its even columns first and its odd ones after. The WGMMAs do
not care, as long as Q is loaded and the output is stored in that same order.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.gluon_base import Smem


@gluon.jit
def widen_pairs(buffer: Smem, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Loads FP8 pairs as fp16. The pairs lie along `AXIS`, whose length doubles."""
    TEXT: gl.constexpr = (
        "{ .reg .b32 sorted; .reg .b16 even, odd; prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted;"
        " cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }"
    )
    even, odd = gl.inline_asm_elementwise(TEXT, "=r,=r,r", [buffer.load(LAYOUT)], (gl.float16, gl.float16), True, 2)
    if AXIS == 0:
        tile = gl.join(even, odd).permute((2, 0, 1)).reshape([2 * even.shape[0], even.shape[1]])
    else:
        tile = gl.join(even, odd).permute((0, 2, 1)).reshape([even.shape[0], 2 * even.shape[1]])
    return gl.convert_layout(tile, LAYOUT, assert_trivial=True)


@gluon.jit
def widened_columns(places: gl.tensor) -> gl.tensor:
    """Returns the original column of each position in a widened tile."""
    HALF: gl.constexpr = places.shape[0] // 2
    return places % HALF * 2 + places // HALF


@gluon.jit
def fit_to_fp16(q: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Scales each row by a power of two into fp16's range, which is exact for bf16. Also returns the inverse factor."""
    q = q.to(gl.float32)
    exponent = gl.maximum(gl.max(gl.abs(q), 1).to(gl.int32, bitcast=True) >> 23, 20) - 14
    down, up = (exponent << 23).to(gl.float32, bitcast=True), (254 - exponent << 23).to(gl.float32, bitcast=True)
    return (q * up[:, None]).to(gl.float16), down
