"""What PyTorch's functions and methods mean, in the operations of a formula. Parameters are named as PyTorch's."""

from collections.abc import Callable
from functools import lru_cache, partial
from math import inf, log, pi
from typing import Any, NamedTuple

import torch

from ..formulas.graph import (
    ARITY,
    CASTS,
    COMPARISONS,
    DIVISIONS,
    FLOATS,
    ROUNDINGS,
    FormulaError,
    Node,
    Operand,
    apply,
    literal,
)
from ..runtime.request import dtype_name

add, sub, mul, div, where = (partial(apply, op) for op in ("add", "sub", "mul", "div", "where"))
exp, tanh, sigmoid, neg = (partial(apply, op) for op in ("exp", "tanh", "sigmoid", "neg"))


class Typed:
    """A traced tensor, as far as a conversion needs to know it."""

    dtype: torch.dtype
    has_gradient: bool
    is_number: bool


class Operation(NamedTuple):
    name: str
    in_place: bool
    is_reflected: bool  # its operands come in the other order


# What to convert; to which dtype, where None is the default one; and whether the result is a copy in any case.
Conversion = tuple[Any, torch.dtype | None, bool]


def cast(input: Operand, dtype: torch.dtype) -> Node:
    if (name := dtype_name(dtype)) not in CASTS:
        raise FormulaError(f"it converts to {dtype}")
    node = literal(input)
    return node if node.dtype == name and not node.is_literal else apply(name, node)


def _like(node: Node, input: Operand) -> Node:
    return cast(input, getattr(torch, node.dtype))


def _scaled(op: str, input: Operand, other: Operand, alpha: Operand | None = None) -> Node:
    plain = apply(op, input, other)
    if alpha is None:
        return plain
    is_number = not isinstance(other, Node) and not isinstance(alpha, Node)
    return apply(op, input, other * alpha if is_number else mul(_like(plain, other), alpha))  # type: ignore[operator]


def _divide(input: Operand, other: Operand, rounding_mode: str | None = None) -> Node:
    return apply(f"{rounding_mode}_divide" if rounding_mode else "div", input, other)


def _power(input: Operand, exponent: Operand) -> Node:
    if not isinstance(input, Node) and input == 2 and literal(exponent).dtype in FLOATS:
        return apply("exp2", exponent)
    return apply("pow", input, exponent)


def _clamp(input: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    """On its bound, a float keeps its whole gradient. From `maximum` it would get half."""
    for bound, past, op in ((min, "lt", "maximum"), (max, "gt", "minimum")):
        if bound is not None:
            bound = literal(bound)
            input = where(apply(past, input, bound), bound, input) if input.dtype in FLOATS else apply(op, input, bound)
    return input


def _extreme(op: str, input: Node, other: Any = None) -> Node:
    if not isinstance(other, Node):
        raise FormulaError(f"it reduces with {op[:3]}; torch.{op} takes two values")
    return apply(op, input, other)


def _logical(op: str, *inputs: Operand) -> Node:
    return apply(f"bitwise_{op}", *(cast(one, torch.bool) for one in inputs))


def _softplus(input: Node, beta: float = 1.0, threshold: float = 20.0) -> Node:
    scaled = mul(input, float(beta))
    return where(apply("gt", scaled, threshold), input, div(apply("log1p", exp(scaled)), float(beta)))


def _gelu(input: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        step = tanh(mul(add(input, mul(apply("pow", input, 3), 0.044715)), (2 / pi) ** 0.5))
    else:
        step = apply("erf", mul(input, 0.5**0.5))
    return mul(mul(input, 0.5), add(step, 1.0))


def _dtype(given: Any) -> torch.dtype:
    """The dtype that `given` names: it may be a tensor, `float`, `torch.LongTensor` or "torch.cuda.LongTensor"."""
    if isinstance(given, str):
        given = getattr(torch, given.removeprefix("torch.").removeprefix("cuda."))
    dtype = given if isinstance(given, torch.dtype) else PYTHON_TYPES.get(given) or given.dtype
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{given} names no dtype")
    return dtype


def _check_placement(options: dict[str, Any]) -> None:
    """Where and how a scalar is stored changes nothing."""
    known = ("device", "non_blocking", "memory_format", "layout", "pin_memory")
    if unknown := [key for key, value in options.items() if key not in known and (key != "requires_grad" or value)]:
        raise FormulaError(f"flashtune does not support the argument {unknown[0]}")


def _to(input: Typed, *targets: Any, dtype: Any = None, copy: bool = False, **placement: Any) -> Conversion:
    """`targets` are a device, a dtype or a tensor, and then the flags `non_blocking` and `copy`."""
    targets += tuple(placement.pop(key) for key in ("other", "tensor") if key in placement)
    _check_placement(placement)
    named = [one for one in targets if isinstance(one, (Typed, torch.dtype, type))]
    flags = [one for one in targets if isinstance(one, bool)]
    return input, _dtype(dtype or (*named, input)[0]), copy or any(flags[1:])


def _filled(value: Any, size: Any, like: Any, dtype: Any = None, **placement: Any) -> Conversion:
    _check_placement(placement)
    if size != []:
        raise FormulaError(f"it makes a tensor of size {size}, but every value must be a scalar")
    if isinstance(value, Typed) and value.has_gradient:
        raise FormulaError("it fills a tensor with a value that has a gradient; detach the value, or use .to()")
    return value, (dtype or like) and _dtype(dtype or like), True


def _of_number(value: Any) -> Any:
    """The dtype of a tensor that is filled with `value`. None means PyTorch's default dtype."""
    dtype = value.dtype if isinstance(value, Typed) else _dtype(type(value))
    return None if dtype.is_floating_point else dtype


def _tensor(data: Any, dtype: Any = None, **more: Any) -> Conversion:
    return _filled(
        data, [], data if isinstance(data, Typed) and not data.is_number else _of_number(data), dtype, **more
    )


def _as_tensor(data: Any, dtype: Any = None, **more: Any) -> Conversion:
    return (_to if isinstance(data, Typed) and not data.is_number else _tensor)(data, dtype=dtype, **more)


PYTHON_TYPES: dict[Any, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
_METHODS = {"float": "float32", "double": "float64", "half": "float16", "long": "int64", "int": "int32"}
_METHODS |= {"short": "int16", "char": "int8", "byte": "uint8", "bool": "bool", "bfloat16": "bfloat16"}

CONVERSIONS: dict[str, Callable[..., Conversion]] = {
    **{method: partial(_to, dtype=getattr(torch, dtype)) for method, dtype in _METHODS.items()},
    **dict.fromkeys(("to", "type_as", "positive", "contiguous", "alias"), _to),
    **dict.fromkeys(("clone", "to_copy", "convert_element_type", "lift_fresh_copy"), partial(_to, copy=True)),
    "type": lambda input, dtype, non_blocking=False: _to(input, dtype=dtype),
    "as_tensor": _as_tensor,
    "tensor": _tensor,
    "scalar_tensor": lambda s, **more: _filled(s, [], None, **more),
    "zeros": lambda size, **more: _filled(False, size, None, **more),
    "ones": lambda size, **more: _filled(True, size, None, **more),
    "full": lambda size, fill_value, **more: _filled(fill_value, size, _of_number(fill_value), **more),
    "zeros_like": lambda input, **more: _filled(False, [], input, **more),
    "ones_like": lambda input, **more: _filled(True, [], input, **more),
    "full_like": lambda input, fill_value, **more: _filled(fill_value, [], input, **more),
    "new_zeros": lambda input, size, **more: _filled(False, size, input, **more),
    "new_ones": lambda input, size, **more: _filled(True, size, input, **more),
    "new_full": lambda input, size, fill_value, **more: _filled(fill_value, size, input, **more),
}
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
    "positive": "pos",
    "getitem": "index",
}

MEANINGS: dict[str, Callable[..., Node]] = {
    **{op: partial(lambda op, input: apply(op, input), op) for op in ARITY if ARITY[op] == 1 and op not in CASTS},
    **{op: partial(lambda op, input, other: apply(op, input, other), op) for op in ARITY if ARITY[op] == 2},
    **{f"logical_{op}": partial(_logical, op) for op in ("and", "or", "xor", "not")},
    "add": partial(_scaled, "add"),
    "sub": partial(_scaled, "sub"),
    "rsub": lambda input, other: sub(other, input),
    "div": _divide,
    "pow": _power,
    "where": lambda condition, input, other: where(condition, input, other),
    "where_else": lambda input, condition, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, _like(input, value), input),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "min": partial(_extreme, "minimum"),
    "max": partial(_extreme, "maximum"),
    "square": lambda input: mul(input, input) if input.dtype != "bool" else cast(input, torch.int64),
    "reciprocal": lambda input: div(1.0, input),
    "lerp": lambda input, end, weight: add(input, mul(weight, sub(end, input))),
    "log10": lambda input: div(apply("log", input), log(10)),
    "tan": lambda input: div(apply("sin", input), apply("cos", input)),
    "sinh": lambda input: mul(sub(apply("expm1", input), apply("expm1", mul(input, -1.0))), 0.5),
    "cosh": lambda input: mul(add(exp(input), exp(mul(input, -1.0))), 0.5),
    "relu": lambda input: where(apply("le", input, 0), 0, input),
    "leaky_relu": lambda input, negative_slope=0.01: where(apply("gt", input, 0), input, mul(input, negative_slope)),
    "silu": lambda input: mul(input, sigmoid(input)),
    "softplus": _softplus,
    "log_sigmoid": lambda input: neg(_softplus(neg(input))),
    "gelu": _gelu,
    "isnan": lambda input: apply("ne", input, input),
    "isinf": lambda input: apply("eq", apply("abs", input), inf),
    "isfinite": lambda input: apply("lt", apply("abs", input), inf),
}
# These take a Python number as a value of their dtype, and their results need no rounding.
EXACT = {*COMPARISONS, *ROUNDINGS, "neg", "abs", "sign", "detach", "relu", "minimum", "maximum", "min", "max"}
EXACT |= {"where", "where_else", "masked_fill", "clamp", "clamp_min", "clamp_max"}
# These wrap a Python integer round if it does not fit their dtype.
WRAPPING = {*COMPARISONS, *DIVISIONS, "add", "sub", "rsub", "mul", "div", "bitwise_and", "bitwise_or", "bitwise_xor"}
_NAMES = {name: name for name in (*MEANINGS, *CONVERSIONS, "getitem") if name not in ("trunc_divide", "where_else")}
_NAMES |= {alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()}
# The homes of PyTorch's own functions, as a user's may have the same name. A tensor's methods have none.
_MODULES = {None, "torch", "_operator", "torch.nn.functional"}
_MODULES |= {f"torch.{name}" for name in ("_tensor", "_C._nn", "_C._special", "_ops.aten")}


@lru_cache(1024)
def operation_of(target: Any) -> Operation | None:
    """What a function, a method or an operator does, under any of its spellings. None if that is not known."""
    spelt, module = getattr(target, "__name__", "").partition(".")[0], getattr(target, "__module__", None)
    if module not in _MODULES and (module, spelt) != ("torch._ops.prims", "convert_element_type"):
        return None
    name, is_operator = spelt.removeprefix("special_").strip("_"), spelt.startswith("__") or module == "_operator"
    if target is torch.Tensor.where:
        return Operation("where_else", False, False)
    if name in ("index", "int", "float", "bool") and is_operator:  # these give Python's numbers
        return None
    if name in _NAMES:
        return Operation(_NAMES[name], spelt.endswith("_") and not is_operator, False)
    if is_operator and name[0] in "ir" and name[1:] in _NAMES:  # as `__iadd__` and `__radd__`
        return Operation(_NAMES[name[1:]], name[0] == "i", name[0] == "r")
    return None
