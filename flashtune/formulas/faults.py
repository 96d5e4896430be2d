"""Where a formula has no value, since it reads past a tensor's end or divides an integer by zero.

PyTorch raises there. A kernel cannot, so it makes the score NaN, which a mask may still hide.
"""

from collections.abc import Mapping, Sequence
from functools import partial, reduce

from .graph import DIVISIONS, INTEGERS, Node, apply, in_order
from .ranges import Range, ranges_of

Shapes = Mapping[int, Sequence[int]]  # of a formula's tensors

_and, _or = partial(apply, "bitwise_and"), partial(apply, "bitwise_or")


def _own(node: Node, shapes: Shapes, known: Mapping[Node, Range]) -> list[Node]:
    """The conditions under which an operation fails, but for those that the ranges of its inputs rule out."""
    found = []
    if node.op == "load":
        for index, size in zip(node.inputs, shapes[node.value[0]], strict=True):
            found += [apply("lt", index, -size)] if known[index][0] < -size else []
            found += [apply("ge", index, size)] if known[index][1] >= size else []
    elif node.op in DIVISIONS and node.dtype in INTEGERS and known[node.inputs[1]][0] <= 0 <= known[node.inputs[1]][1]:
        found.append(apply("eq", node.inputs[1], False))
    return found


def _inherited(node: Node, faults: list[Node | None]) -> list[Node | None]:
    """Of the inputs' faults, those that matter. A guard such as `(key < n) & table[key]` makes one harmless."""
    if node.op == "where" and any(faults[1:]):
        return [faults[0], apply("where", node.inputs[0], faults[1] or False, faults[2] or False)]
    if node.op in ("bitwise_and", "bitwise_or") and node.dtype == "bool":
        undecided = [one if node.op == "bitwise_and" else apply("bitwise_not", one) for one in node.inputs]
        first, second = faults
        return [first and _and(first, undecided[1]), second and _and(second, _or(first or False, undecided[0]))]
    return faults


def fault_of(formula: Node, shapes: Shapes, arguments: Mapping[str, int]) -> Node | None:
    """A bool formula, or None if there can be no fault. `arguments` gives the largest of each position."""
    nodes = in_order(formula)
    known = ranges_of(nodes, arguments)
    faults: dict[Node, Node] = {}
    for node in nodes:
        found = [*_inherited(node, [faults.get(one) for one in node.inputs]), *_own(node, shapes, known)]
        if conditions := dict.fromkeys(filter(None, found)):
            faults[node] = reduce(_or, conditions)
    return faults.get(formula)


def checked(formula: Node, shapes: Shapes, arguments: Mapping[str, int]) -> list[Node]:
    """A score that is NaN where it has no value. Or a mask, and after it its fault, if it can have one."""
    if (fault := fault_of(formula, shapes, arguments)) is None:
        return [formula]
    return [formula, fault] if formula.dtype == "bool" else [apply("where", fault, float("nan"), formula)]
