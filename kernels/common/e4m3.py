"""FP8 (e4m3) as bytes, for the cards that have no instruction to convert it."""

import triton
import triton.language as tl

from .numerics import INTERPRETED


@triton.constexpr_function
def _widening(is_bf16: bool) -> str:
    """Returns PTX for four values. It shifts each one's 7 bits into a 16-bit float, and multiplies to fix the bias.

    Only e4m3's NaN carries out of those bits when 1 is added, and the carry fills the exponent with ones.
    """
    shift, carry, fill, bias, kind = (4, 0x800, 15, 0x7B80, "bf16x2") if is_bf16 else (1, 0x4000, 1, 0x5C00, "f16x2")
    pairs = (
        f"prmt.b32 x, $2, 0, {bytes_:#x}; and.b32 m, x, 0x7f007f00; shr.b32 m, m, {shift};"
        f" add.u32 c, m, {0x1000100 >> shift}; and.b32 c, c, {carry * 0x10001}; mad.lo.u32 m, c, {fill}, m;"
        f" lop3.b32 m, x, 0x80008000, m, 0xea; fma.rn.{kind} ${half}, m, bias, zero;"
        for half, bytes_ in enumerate((0x1404, 0x3424))
    )
    constants = f".reg .b32 x, m, c, bias, zero; mov.b32 bias, {bias * 0x10001}; mov.b32 zero, 0x80008000;"
    return f"{{ {constants} {' '.join(pairs)} }}"


@triton.jit
def from_e4m3(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts to fp16 or bf16, which is exact."""
    if INTERPRETED:
        wide = x.to(tl.float8e4nv, bitcast=True)
    else:
        wide = tl.inline_asm_elementwise(_widening(dtype == tl.bfloat16), "=&r,=r,r", [x], dtype.value, True, 4)
    return wide


@triton.jit
def to_e4m3(x: tl.tensor) -> tl.tensor:
    """Rounds fp32 to the nearest e4m3, with ties to even. `x` must be NaN or within e4m3's range."""
    bits = tl.abs(x).to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    subnormal = (tl.abs(x) + 2.0**14).to(tl.int32, bitcast=True) & 15  # that sum's last bit is worth 2^-9
    magnitude = tl.where(x == x, tl.where(tl.abs(x) < 2.0**-6, subnormal, normal), 0x7F)
    return (magnitude | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)).to(tl.uint8)
