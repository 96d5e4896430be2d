"""Bounds on the integers of a formula. Its positions are int64, as in PyTorch, yet most values fit 32 bits."""

from collections.abc import Mapping
from itertools import product

from .graph import COMPARISONS, INTEGERS, Node, in_order, loads_of

Range = tuple[int, int]  # both ends included
_ANY = INTEGERS["int64"]
_USUAL = 512  # the size of an axis whose indices have no useful bound


def within(inner: Range, outer: Range) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _hull(*values: int) -> Range:
    return min(values), max(values)


def _unary(op: str, low: int, high: int) -> Range:
    if op == "abs":
        return max(low, -high, 0), max(high, -low)
    return {"neg": (-high, -low), "bitwise_not": (~high, ~low), "sign": (-1, 1)}.get(op, (low, high))


def _binary(op: str, a: Range, b: Range) -> Range:
    corners, largest = list(product(a, b)), max(-a[0], a[1], -b[0], b[1])
    match op:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "mul":
            return _hull(*(x * y for x, y in corners))
        case "minimum" | "maximum":
            return _hull(*(min(pair) if op == "minimum" else max(pair) for pair in corners))
        case "floor_divide" | "trunc_divide" if b[0] > 0:
            return min(x // y for x, y in corners), max(-(-x // y) for x, y in corners)
        case "remainder" if b[0] >= 0:
            return 0, b[1]
        case "floor_divide" | "trunc_divide" | "remainder" | "fmod":
            return 0 if min(a[0], b[0]) >= 0 else -largest, largest
        case "bitwise_and" if max(a[0], b[0]) >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case "bitwise_and" | "bitwise_or" | "bitwise_xor":
            return 0 if min(a[0], b[0]) >= 0 else -(1 << largest.bit_length()), (1 << largest.bit_length()) - 1
        case "bitwise_right_shift":
            return _hull(0, *a)
        case "bitwise_left_shift" if b[1] < 64:
            return _hull(0, *(x << max(b[1], 0) for x in a))
    return _ANY


def exact_range(node: Node, known: Mapping[Node, Range], arguments: Mapping[str, int]) -> Range:
    """Of an integer's value before it wraps round to its dtype. `arguments` gives the largest of each position."""
    if node.is_literal:
        return int(node.value), int(node.value)
    if node.op == "argument":
        return 0, arguments[node.value]
    if node.op == "load" or node.op in COMPARISONS or any(one not in known for one in node.inputs):
        return INTEGERS[node.dtype]
    inputs = [known[one] for one in node.inputs]
    if node.op == "where":
        return _hull(*inputs[1], *inputs[2])
    return _unary(node.op, *inputs[0]) if len(inputs) == 1 else _binary(node.op, *inputs)


def ranges_of(nodes: list[Node], arguments: Mapping[str, int]) -> dict[Node, Range]:
    """For each of `nodes`, which are in order, that is a bool or an integer."""
    known: dict[Node, Range] = {}
    for node in nodes:
        if node.dtype != "float32":
            exact = exact_range(node, known, arguments)
            known[node] = exact if within(exact, INTEGERS[node.dtype]) else INTEGERS[node.dtype]
    return known


def natural_shapes(formula: Node, arguments: Mapping[str, int]) -> dict[int, tuple[int, ...]]:
    """For a formula's tensors, where the real ones are not at hand: as far as its indices reach, within reason."""
    known, shapes, most = ranges_of(in_order(formula), arguments), {}, 2 * max(arguments.values()) + 2
    for node in loads_of(formula):
        reaches = (max(-known[index][0], known[index][1] + 1) for index in node.inputs)
        shapes[node.value[0]] = tuple(reach if reach <= max(most, _USUAL) else _USUAL for reach in reaches)
    return shapes
