"""Derivatives of a formula, as further formulas. At a kink they are PyTorch's."""

from collections.abc import Callable
from functools import partial, reduce
from math import log, pi

from .graph import FLOATS, INTEGERS, Node, Operand, apply, in_order, literal, loads_of

ONE = literal(1.0)
_add, _sub, _mul, _div, _where = (partial(apply, op) for op in ("add", "sub", "mul", "div", "where"))
_constant = partial(literal, compiled_in=True)


def _as_float(node: Node) -> Node:
    return node if node.dtype in FLOATS else apply("float32", node)


def _share_of_ties(wins: str, a: Node, b: Node) -> Node:
    return _where(apply("eq", a, b), _constant(0.5), apply("float32", apply(wins, a, b)))


def _power_by_base(_: Node, base: Node, power: Node) -> Node:
    lower = _constant(power.value - 1) if power.is_literal else _sub(power, 1.0)
    return _where(apply("eq", power, 0.0), 0.0, _mul(power, apply("pow", _as_float(base), lower)))


def _power_by_exponent(y: Node, base: Node, power: Node) -> Node:
    is_flat = apply("bitwise_and", apply("eq", base, 0.0), apply("ge", power, 0.0))
    return _where(is_flat, 0.0, _mul(y, apply("log", base)))


# For each input, the operation's slope, given the result and the inputs.
_SLOPES: dict[str, tuple[Callable[..., Operand], ...]] = {
    **dict.fromkeys(FLOATS, (lambda *_: ONE,)),
    "add": (lambda *_: ONE, lambda *_: ONE),
    "sub": (lambda *_: ONE, lambda *_: -1.0),
    "mul": (lambda y, a, b: b, lambda y, a, b: a),
    "div": (lambda y, a, b: _div(1.0, b), lambda y, a, b: apply("neg", _div(y, b))),
    "pow": (_power_by_base, _power_by_exponent),
    "remainder": (lambda *_: ONE, lambda y, a, b: apply("neg", apply("floor_divide", a, b))),
    "fmod": (lambda *_: ONE, lambda y, a, b: apply("neg", apply("trunc_divide", a, b))),
    "minimum": (lambda y, a, b: _share_of_ties("lt", a, b), lambda y, a, b: _share_of_ties("lt", b, a)),
    "maximum": (lambda y, a, b: _share_of_ties("gt", a, b), lambda y, a, b: _share_of_ties("gt", b, a)),
    "neg": (lambda *_: -1.0,),
    "abs": (lambda y, x: apply("sign", x),),
    "exp": (lambda y, x: y,),
    "exp2": (lambda y, x: _mul(y, _constant(log(2))),),
    "expm1": (lambda y, x: _add(y, 1.0),),
    "log": (lambda y, x: _div(1.0, x),),
    "log2": (lambda y, x: _div(_constant(1 / log(2)), x),),
    "log1p": (lambda y, x: _div(1.0, _add(x, 1.0)),),
    "sqrt": (lambda y, x: _div(_constant(0.5), y),),
    "rsqrt": (lambda y, x: _mul(_mul(y, y), _mul(y, _constant(-0.5))),),
    "sin": (lambda y, x: apply("cos", x),),
    "cos": (lambda y, x: apply("neg", apply("sin", x)),),
    "tanh": (lambda y, x: _sub(1.0, _mul(y, y)),),
    "sigmoid": (lambda y, x: _mul(y, _sub(1.0, y)),),
    "erf": (lambda y, x: _mul(apply("exp", apply("neg", _mul(x, x))), _constant(2 / pi**0.5)),),
}


def _product(a: Node, b: Operand) -> Node:
    b = _as_float(literal(b))
    return b if a is ONE else a if b is ONE else _mul(a, b)


def derivative(formula: Node, variable: Node) -> Node | None:
    """With respect to the score or to one load. None is 0, and `ONE` is 1.

    It goes forwards, so the side of a `where` that is not taken cannot spoil it with 0 × ∞.
    """
    tangents = {variable: ONE}
    for node in in_order(formula):
        if node.dtype in INTEGERS or not any(one in tangents for one in node.inputs):
            continue
        if node.op == "where":
            sides = [tangents.get(one, 0.0) for one in node.inputs[1:]]
            tangents[node] = ONE if sides[0] is sides[1] is ONE else _where(node.inputs[0], *sides)
        elif node.op in _SLOPES:
            pairs = zip(node.inputs, _SLOPES[node.op], strict=True)
            terms = (_product(tangents[one], slope(node, *node.inputs)) for one, slope in pairs if one in tangents)
            tangents[node] = reduce(_add, terms)
    return tangents.get(formula)


def by_score(formula: Node) -> Node:
    score = next((node for node in in_order(formula) if node.op == "argument" and node.value == "score"), None)
    return (score and derivative(formula, score)) or literal(0.0)


def by_loads(formula: Node, tensors: list[int]) -> dict[Node, Node]:
    """The derivative with respect to each load from `tensors`, wherever it is not 0."""
    loads = (node for node in loads_of(formula) if node.value[0] in tensors)
    return {node: slope for node in loads if (slope := derivative(formula, node))}
