"""What PyTorch's functions and methods mean, in the operations of a formula. Parameters are named as PyTorch's."""

from collections.abc import Callable
from functools import partial
from math import inf, log, pi
from typing import Any

import torch

from ..formulas.graph import ARITY, CASTS, FormulaError, Node, Operand, apply, literal
from ..runtime.request import dtype_name

add, sub, mul, div, where = (partial(apply, op) for op in ("add", "sub", "mul", "div", "where"))
exp, tanh, sigmoid, neg = (partial(apply, op) for op in ("exp", "tanh", "sigmoid", "neg"))


def cast(input: Operand, dtype: Any) -> Node:
    name = dtype_name({bool: torch.bool, int: torch.int64, float: torch.float64}.get(dtype, dtype))
    if name not in CASTS:
        raise FormulaError(f"it converts to {dtype}")
    node = literal(input)
    return node if node.dtype == name and not node.is_literal else apply(name, node)


def _to(input: Node, *targets: Any, dtype: Any = None, **_: Any) -> Node:
    """A device among the targets changes nothing."""
    for target in targets:
        dtype = target.dtype if isinstance(target, Node) else target if isinstance(target, torch.dtype) else dtype
    return input if dtype is None else cast(input, dtype)


def _scaled(op: str, input: Operand, other: Operand, alpha: Operand | None = None) -> Node:
    return apply(op, input, other if alpha is None else mul(other, alpha))


def _divide(input: Operand, other: Operand, rounding_mode: str | None = None) -> Node:
    return apply(f"{rounding_mode}_divide" if rounding_mode else "div", input, other)


def _power(input: Operand, exponent: Operand) -> Node:
    if not isinstance(input, Node) and input == 2 and literal(exponent).dtype == "float32":
        return apply("exp2", exponent)
    return apply("pow", input, exponent)


def _clamp(input: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    """On its bound, a float keeps its whole gradient. From `maximum` it would get half."""
    for bound, past, op in ((min, "lt", "maximum"), (max, "gt", "minimum")):
        if bound is not None:
            bound = literal(bound)
            input = (
                where(apply(past, input, bound), bound, input) if input.dtype == "float32" else apply(op, input, bound)
            )
    return input


def _extreme(op: str, input: Node, other: Any = None) -> Node:
    if not isinstance(other, Node):
        raise FormulaError(f"it reduces with {op[:3]}; torch.{op} takes two values")
    return apply(op, input, other)


def _logical(op: str, *inputs: Operand) -> Node:
    return apply(f"bitwise_{op}", *(cast(one, bool) for one in inputs))


def _softplus(input: Node, beta: float = 1.0, threshold: float = 20.0) -> Node:
    scaled = mul(input, float(beta))
    return where(apply("gt", scaled, threshold), input, div(apply("log1p", exp(scaled)), float(beta)))


def _gelu(input: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        step = tanh(mul(add(input, mul(apply("pow", input, 3), 0.044715)), (2 / pi) ** 0.5))
    else:
        step = apply("erf", mul(input, 0.5**0.5))
    return mul(mul(input, 0.5), add(step, 1.0))


def _filled(like: Node, value: Operand, size: Any = (), dtype: Any = None, **_: Any) -> Node:
    if size not in ((), []):
        raise FormulaError(f"it makes a tensor of size {size}, but every value must be a scalar")
    return cast(value, dtype or like.dtype)


_ALIASES = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide truediv true_divide",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "neg": "negative",
    "abs": "absolute",
    "sign": "sgn",
    "trunc": "fix",
    "sigmoid": "expit",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "ne": "not_equal",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_not": "invert",
    "bitwise_left_shift": "lshift",
    "bitwise_right_shift": "rshift",
    "clamp": "clip",
    "to": "type type_as",
}
_CONVERSIONS = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
_CONVERSIONS |= {"short": "int16", "char": "int8", "byte": "uint8", "bool": "bool", "bfloat16": "bfloat16"}

MEANINGS: dict[str, Callable[..., Node]] = {
    **{op: partial(apply, op) for op in ARITY if op not in CASTS},
    **{op: partial(lambda op, input, other: apply(op, input, other), op) for op in ARITY if ARITY[op] == 2},
    **{method: partial(cast, dtype=dtype) for method, dtype in _CONVERSIONS.items()},
    **{f"logical_{op}": partial(_logical, op) for op in ("and", "or", "xor", "not")},
    **dict.fromkeys(("pos", "positive", "clone", "contiguous"), lambda input: input),
    "to": _to,
    "add": partial(_scaled, "add"),
    "sub": partial(_scaled, "sub"),
    "rsub": lambda input, other: sub(other, input),
    "div": _divide,
    "pow": _power,
    "where": lambda condition, input, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, cast(value, input.dtype), input),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "min": partial(_extreme, "minimum"),
    "max": partial(_extreme, "maximum"),
    "square": lambda input: mul(input, input),
    "reciprocal": lambda input: div(1.0, input),
    "lerp": lambda input, end, weight: add(input, mul(weight, sub(end, input))),
    "log10": lambda input: div(apply("log", input), log(10)),
    "tan": lambda input: div(apply("sin", input), apply("cos", input)),
    "sinh": lambda input: mul(sub(apply("expm1", input), apply("expm1", neg(input))), 0.5),
    "cosh": lambda input: mul(add(exp(input), exp(neg(input))), 0.5),
    "relu": lambda input: where(apply("le", input, 0), 0, input),
    "leaky_relu": lambda input, negative_slope=0.01: where(apply("gt", input, 0), input, mul(input, negative_slope)),
    "silu": lambda input: mul(input, sigmoid(input)),
    "softplus": _softplus,
    "log_sigmoid": lambda input: neg(_softplus(neg(input))),
    "gelu": _gelu,
    "isnan": lambda input: apply("ne", input, input),
    "isinf": lambda input: apply("eq", apply("abs", input), inf),
    "isfinite": lambda input: apply("lt", apply("abs", input), inf),
    "zeros_like": lambda input, **more: _filled(input, False, **more),
    "ones_like": lambda input, **more: _filled(input, True, **more),
    "full_like": lambda input, fill_value, **more: _filled(input, fill_value, **more),
    "new_zeros": lambda input, size, **more: _filled(input, False, size, **more),
    "new_ones": lambda input, size, **more: _filled(input, True, size, **more),
    "new_full": lambda input, size, fill_value, **more: _filled(input, fill_value, size, **more),
}
MEANINGS |= {alias: MEANINGS[name] for name, aliases in _ALIASES.items() for alias in aliases.split()}
