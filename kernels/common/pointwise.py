"""What the code of a user's function calls (compiler/lowering.py): the operations where PyTorch differs from Triton.

None uses libdevice by name, which the interpreter lacks.
"""

import triton
import triton.language as tl

from .numerics import INF, INTERPRETED, round_to, tanh  # noqa: F401 (the generated code calls them)


@triton.jit
def place(index: tl.tensor, size: tl.tensor, MAY_BE_NEGATIVE: tl.constexpr) -> tl.tensor:
    """A negative index counts from the end. One that is still out of range is a fault, and reads the last element."""
    UNSIGNED: tl.constexpr = tl.uint32 if index.dtype == tl.int32 else tl.uint64
    if MAY_BE_NEGATIVE:
        index = tl.where(index < 0, index + size, index)
    return tl.minimum(index.to(UNSIGNED), (size - 1).to(UNSIGNED)).to(tl.uint32).to(tl.int64)


@triton.jit
def exact_div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)


@triton.jit
def exact_sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@triton.jit
def trunc(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    WHOLE: tl.constexpr = 2.0**x.dtype.fp_mantissa_width  # from here on, every float is a whole number
    whole = tl.where(x < 0, -WHOLE, WHOLE)
    return tl.where(tl.abs(x) < WHOLE, (x + whole) - whole, x)


@triton.jit
def trunc_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """A hidden position may divide an integer by 0."""
    return trunc(exact_div(a, b)) if a.dtype.is_floating() else a // tl.where(b == 0, 1, b)


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if not a.dtype.is_floating():
        rest = a % tl.where(b == 0, 1, b)
    elif INTERPRETED:  # the interpreter's FMA rounds twice
        rest = a % b
    else:
        rest = tl.fma(-trunc_divide(a, b), b, a)
        rest = tl.fma(-trunc_divide(rest, b), b, rest)  # a quotient past 2^24 was not exact
        rest = tl.where(sign(rest) * a < 0, rest + sign(a) * tl.abs(b), rest)  # the quotient was rounded up
        rest = tl.where(tl.abs(a) < tl.abs(b), a, rest)
    return rest


@triton.jit
def _overshoots(rest: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (rest != 0) & ((rest < 0) != (b < 0))


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = fmod(a, b)
    return tl.where(_overshoots(rest, b), rest + b, rest)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = fmod(a, b)
    whole = tl.where(b == 0, a / b, round_to_even((a - rest) / b)) if a.dtype.is_floating() else trunc_divide(a, b)
    return whole - _overshoots(rest, b).to(a.dtype)


@triton.jit
def bitwise_left_shift(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    BITS: tl.constexpr = a.dtype.primitive_bitwidth
    return tl.where((b < 0) | (b >= BITS), 0, a << (b & (BITS - 1)))


@triton.jit
def bitwise_right_shift(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    BITS: tl.constexpr = a.dtype.primitive_bitwidth
    return a >> tl.where((b < 0) | (b >= BITS), BITS - 1, b)


@triton.jit
def whole_power(base: tl.tensor, POWER: tl.constexpr) -> tl.tensor:
    """Raises `base` to a power from 1 to 63, by squaring."""
    result = base
    for bit in tl.static_range(4, -1, -1):
        if POWER >> (bit + 1):
            result = result * result * base if (POWER >> bit) & 1 else result * result
    return result


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    if base.dtype.is_floating():
        result = tl.where((exponent == 0) | (tl.abs(base) == 1), 1.0, tl.exp2(exponent * tl.log2(tl.abs(base))))
        is_whole, is_even = tl.floor(exponent) == exponent, tl.floor(exponent * 0.5) * 2 == exponent
        result = tl.where((base < 0) & ~is_even, tl.where(is_whole, -result, float("nan")), result)
    else:  # past 63, only the powers of -1, 0 and 1 fit, and those of an even number wrap round to 0
        is_outside = (exponent < 0) | (exponent > 63)
        bits = tl.where(is_outside, 62 + (exponent & 1), exponent)
        result = (~is_outside | tl.where(exponent < 0, tl.abs(base) == 1, base & 1 != 0)).to(base.dtype)
        for bit in tl.static_range(6):
            result, base = tl.where((bits >> bit) & 1 != 0, result * base, result), base * base
    return result


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    half = tanh(0.5 * x, True)
    return tl.where(tl.abs(x) < 1.0, 2.0 * half / (1.0 - half), tl.exp(x) - 1.0)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The second factor undoes the rounding of 1 + x."""
    rounded = 1.0 + x
    return tl.where((rounded == 1.0) | (x == INF), x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


# These serve 16-bit inputs. They err by 1e-6 at most, and are far shorter and quicker to compile than libdevice's.


@triton.jit
def _special(INSTRUCTION: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(INSTRUCTION, "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def _within_a_turn(x: tl.tensor) -> tl.tensor:
    """Reduces an angle to [-π, π] by Cody and Waite's method, with 2π as the sum of three floats."""
    turns = tl.floor(x * 0.15915494 + 0.5)
    x = tl.fma(turns, 1.7484555314695172e-07, tl.fma(turns, -6.2831854820251465, x))
    return tl.fma(turns, 6.860497997771531e-15, x)


@triton.jit
def quick_sin(x: tl.tensor) -> tl.tensor:
    return tl.sin(x) if INTERPRETED else _special("sin.approx.f32 $0, $1;", _within_a_turn(x))


@triton.jit
def quick_cos(x: tl.tensor) -> tl.tensor:
    return tl.cos(x) if INTERPRETED else _special("cos.approx.f32 $0, $1;", _within_a_turn(x))


@triton.jit
def quick_log2(x: tl.tensor) -> tl.tensor:
    return tl.log2(x) if INTERPRETED else _special("lg2.approx.f32 $0, $1;", x)


@triton.jit
def quick_log(x: tl.tensor) -> tl.tensor:
    return quick_log2(x) * 0.6931471805599453


@triton.jit
def quick_log1p(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 0.02, x * (1.0 + x * (x * 0.33333334 - 0.5)), quick_log(1.0 + x))
