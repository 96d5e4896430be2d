"""Row sums of the rounded P, the one that multiplies V. Otherwise a one-hot row is a rounding step off.

They are kept as [rows, 8]: eight equal sums from the tensor cores, or four partial sums that need no warp shuffle.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ...common.gluon_base import indices
from ...common.numerics import split_columns
from ..parts.mma import as_operand


@gluon.jit
def _add_halves(p: gl.tensor) -> gl.tensor:
    """Adds the right half of the columns to the left, in packed pairs. Before sm90, bf16 has an FMA but no addition."""
    BF16: gl.constexpr = "{ .reg .b32 ones; mov.b32 ones, 0x3f803f80; fma.rn.bf16x2 $0, $1, ones, $2; }"
    TEXT: gl.constexpr = BF16 if p.dtype == gl.bfloat16 else "add.rn.f16x2 $0, $1, $2;"
    left, right = split_columns(p)
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [left, right], p.dtype, True, 2)


@gluon.jit
def _pair_sums(p: gl.tensor) -> gl.tensor:
    """Adds each pair of columns in fp32, into the even column. The odd columns are left undefined."""
    BF16: gl.constexpr = "{ .reg .b32 a, b; shl.b32 a, $2, 16; and.b32 b, $2, 0xffff0000; add.f32 $0, a, b; }"
    FP16: gl.constexpr = (
        "{ .reg .b16 x, y; .reg .b32 a, b; mov.b32 {x, y}, $2; cvt.f32.f16 a, x; cvt.f32.f16 b, y; add.f32 $0, a, b; }"
    )
    return gl.inline_asm_elementwise(BF16 if p.dtype == gl.bfloat16 else FP16, "=r,=r,r", [p], gl.float32, True, 2)


@gluon.jit
def add_row_sums(row_sum: gl.tensor, p: gl.tensor, BY_MMA: gl.constexpr, HALVINGS: gl.constexpr) -> gl.tensor:
    """Adds the row sums of P. Each halving first adds pairs of columns in 16 bits, which halves the remaining work."""
    if BY_MMA:
        ones = gl.full([p.shape[1], 8], 1, p.dtype, gl.DotOperandLayout(1, row_sum.type.layout, 2))
        row_sum = mma_v2(as_operand(p), ones, row_sum)
    else:
        for _ in gl.static_range(HALVINGS):
            p = _add_halves(p)
        partial_sums = gl.sum(_pair_sums(p).reshape([p.shape[0], p.shape[1] // 8, 8]), 1)
        row_sum += gl.convert_layout(partial_sums, row_sum.type.layout, assert_trivial=True)
        row_sum = gl.where(indices(row_sum)[1][None, :] & 1 == 0, row_sum, 0.0)  # constants take no registers
    return row_sum


@gluon.jit
def whole_row_sums(row_sum: gl.tensor, BY_MMA: gl.constexpr) -> gl.tensor:
    return gl.sum(row_sum, 1) * (0.125 if BY_MMA else 1.0)
