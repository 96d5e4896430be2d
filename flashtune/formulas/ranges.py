"""Bounds on the integers of a formula. Its positions are int64, as in PyTorch, yet most values fit 32 bits."""

from collections.abc import Mapping
from itertools import product

from .graph import COMPARISONS, INTEGERS, Node, in_order, loads_of

Range = tuple[int, int]  # both ends included
_ANY = INTEGERS["int64"]
STAND_IN_INTEGERS = 0, 3  # in a tensor that is made up for tuning
_LONGEST_AXIS = 2**27  # of such a tensor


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
        case "floor_divide" if b[0] > 0:
            return _hull(*(x // y for x, y in corners))
        case "trunc_divide" if b[0] > 0:
            return min(x // y for x, y in corners), max(-(-x // y) for x, y in corners)
        case "remainder" if b[0] >= 0:
            return 0, max(b[1] - 1, 0)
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
    """The range of an integer before it overflows its dtype. `arguments` gives the largest of each position."""
    if node.is_literal:
        return int(node.value), int(node.value)
    if node.op == "argument":
        return 0, arguments[node.value]
    if node.op in ("load", "bool", *COMPARISONS):
        return INTEGERS[node.dtype]
    if any(one not in known for one in node.inputs):  # a float becomes a narrow integer by way of an int32
        return _ANY if node.dtype == "int64" else INTEGERS["int32"]
    inputs = [known[one] for one in node.inputs]
    if node.op == "where":
        return _hull(*inputs[1], *inputs[2])
    return _unary(node.op, *inputs[0]) if len(inputs) == 1 else _binary(node.op, *inputs)


def ranges_of(nodes: list[Node], arguments: Mapping[str, int], loaded: Range = _ANY) -> dict[Node, Range]:
    """For each of `nodes`, which are in order, that is a bool or an integer. `loaded` bounds what the tensors hold."""
    known: dict[Node, Range] = {}
    for node in nodes:
        if node.dtype in INTEGERS:
            exact = loaded if node.op == "load" else exact_range(node, known, arguments)
            known[node] = exact if within(exact, INTEGERS[node.dtype]) else INTEGERS[node.dtype]
    return known


def natural_shapes(formula: Node, arguments: Mapping[str, int]) -> dict[int, tuple[int, ...]]:
    """Shapes for made-up captured tensors: each axis is as long as the formula's indices reach, up to a limit."""
    known, usual = ranges_of(in_order(formula), arguments, STAND_IN_INTEGERS), max(2 * max(arguments.values()) + 2, 512)
    shapes: dict[int, tuple[int, ...]] = {}
    for node in loads_of(formula):
        reaches = (max(-known[index][0], known[index][1] + 1) for index in node.inputs)
        shape = [reach if reach <= _LONGEST_AXIS else usual for reach in reaches]
        shapes[node.value[0]] = tuple(map(max, shape, shapes.get(node.value[0], shape)))
    return shapes
