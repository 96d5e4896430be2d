"""Arithmetic that must mean the same on a GPU and in Triton's interpreter."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
INF = tl.constexpr(float("inf"))
_maximum = tl.standard._elementwise_max  # with any other function, Triton's interpreter goes element by element


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def largest(x: tl.tensor) -> tl.tensor:
    """`tl.max` of a vector, in a form that Gluon can call too."""
    return tl.reduce(x, 0, _maximum)


@triton.jit
def split_columns(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the left and the right half of a tile's columns."""
    return x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute((0, 2, 1)).split()


@triton.jit
def nan_if(condition: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(condition, float("nan"), x)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor | None) -> tl.tensor:
    """`total + a @ b` in fp32. fp32 operands are not cut to tf32."""
    if INTERPRETED:  # the interpreter's bf16 dot is silently wrong
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter would truncate
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(dtype)


@triton.jit
def round_pairs(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to 16 bits two values at a time. The compiler would go one by one where they are also used singly."""
    TEXT: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == tl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return round_to(x, dtype) if INTERPRETED else tl.inline_asm_elementwise(TEXT, "=r,r,r", [x], dtype.value, True, 2)


@triton.jit
def widen_pairs(x: tl.tensor) -> tl.tensor:
    """Turns what `round_pairs` gave into fp32. For bf16 the compiler would take two instructions for each value."""
    if INTERPRETED or x.dtype != tl.bfloat16:
        wide = x.to(tl.float32)
    else:
        TEXT: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        wide = tl.inline_asm_elementwise(TEXT, "=&r,=r,r", [x], tl.float32, True, 2)
    return wide


@triton.jit
def tanh(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """The hardware's tanh is good to 2^-11, which is the rounding of a 16-bit score but not enough for fp32."""
    if PRECISE or INTERPRETED:
        # Lambert's continued fraction near 0, where the exponential form cancels.
        near = clamp(x, -1.0, 1.0)
        square = near * near
        fraction = square / (3.0 + square / (5.0 + square / (7.0 + square / (9.0 + square / 11.0))))
        far = 1.0 - 2.0 / (tl.exp2(tl.minimum(x * (2 * LOG2_E), 120.0)) + 1.0)
        y = tl.where(tl.abs(x) < 1.0, near - near * (fraction / (1.0 + fraction)), tl.where(x == x, far, x))
    else:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    return y
