"""Turns a formula into the source of a Triton function. Only names from the tables here and numbers get into it."""

import struct
from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any, NamedTuple

from ..core.call import View
from ..core.plan import Pointer, Stride
from ..formulas.graph import (
    ARGUMENTS,
    CASTS,
    COMPARISONS,
    FLOATS,
    HALVES,
    INTEGERS,
    ROUNDINGS,
    Node,
    before_a_step,
    in_order,
    working_float,
)
from ..formulas.ranges import exact_range, ranges_of, within

PARAMETERS = (*ARGUMENTS, "distance", "values")  # the distance is query - key

# Any other operation is the function of its name in kernels/common/pointwise.py.
_TEMPLATES = {
    **{op: f"{{}} {sign} {{}}" for op, sign in zip(COMPARISONS, ("<", "<=", ">", ">=", "==", "!="), strict=True)},
    **{op: f"{{}} {sign} {{}}" for op, sign in (("add", "+"), ("sub", "-"), ("mul", "*"), ("div", "/"))},
    **{f"bitwise_{op}": f"{{}} {sign} {{}}" for op, sign in (("and", "&"), ("or", "|"), ("xor", "^"))},
    **{op: f"tl.{op}({{}})" for op in "abs floor ceil exp exp2 log log2 sqrt rsqrt sin cos erf".split()},
    **{op: f"tl.{op}({{}}, {{}})" for op in ("minimum", "maximum")},
    "neg": "-{}",
    "bitwise_not": "~{}",
    "detach": "{}",
    "round": "round_to_even({})",
    "pow": "power({}, {})",
    "where": "tl.where({}, {}, {})",
}
_OF_FLOATS = {op: f"tl.{op}({{}}, {{}}, tl.PropagateNan.ALL)" for op in ("minimum", "maximum")}
# For what is later compared or rounded: 6 / 3 must not come out just under 2.
_EXACT = {"div": "exact_div({}, {})", "sqrt": "exact_sqrt({})"}
_QUICK = {op: f"quick_{op}({{}})" for op in ("sin", "cos", "log", "log2", "log1p")}
_DISTANCES = {("query", "key"): "distance", ("key", "query"): "-distance"}


class Lowered(NamedTuple):
    """`body` returns the results. Its parameter `values` takes the tuple `values`, as a launch's arguments."""

    body: list[str]
    values: tuple[Any, ...]


class _Writer:
    def __init__(self, nodes: list[Node], tensors: Mapping[int, View], largest: int, precise: bool) -> None:
        self.tensors, self.bounds = tensors, dict.fromkeys(ARGUMENTS, largest)
        self.ranges = ranges_of(nodes, self.bounds)
        self.lines: list[str] = []
        self.values: dict[Any, Any] = {}
        self.names: dict[Node, str] = {}
        self.places: dict[Node, list[str]] = {}
        self.exact = set(nodes) if precise else before_a_step(nodes)
        self.of_score: set[Node] = set()
        for node in nodes:
            if node.value == "score" or any(one in self.of_score for one in node.inputs):
                self.of_score.add(node)
            self.names[node] = self._define(self._expression(node))

    def _define(self, expression: str) -> str:
        self.lines.append(f"x{len(self.lines)} = {expression}")
        return f"x{len(self.lines) - 1}"

    def _passed(self, key: Any, value: Any) -> str:
        self.values[key] = value
        return f"values[{list(self.values).index(key)}]"

    def size(self, number: int, axis: int) -> str:
        return self._passed((number, "size", axis), self.tensors[number].shape[axis])

    def _held_in(self, node: Node) -> str:
        """Triton's dtype for a node's value."""
        if node.dtype in ("bool", *FLOATS):
            return "int1" if node.dtype == "bool" else node.dtype
        return "int32" if within(self.ranges[node], INTEGERS["int32"]) else "int64"

    def as_dtype(self, node: Node, dtype: str) -> str:
        if dtype == "float64" and node.is_literal:  # Triton would take it as a float32, so its bits are passed
            bits = struct.unpack("q", struct.pack("d", node.value))[0]
            source = bits if node.op == "constant" else self._passed((node, "bits"), Stride(bits))
            return f"tl.cast({source}, tl.int64).to(tl.float64, bitcast=True)"
        return self.names[node] if self._held_in(node) == dtype else f"{self.names[node]}.to(tl.{dtype})"

    def _expression(self, node: Node) -> str:
        held = self._held_in(node)
        if node.op == "argument":
            return f"tl.cast({node.value}, tl.{held})"
        if node.op == "constant":
            return f"tl.cast({repr(node.value) if isfinite(node.value) else f'float({str(node.value)!r})'}, tl.{held})"
        if node.op == "number":
            return f"tl.cast({self._passed(node, Stride(node.value) if held == 'int64' else node.value)}, tl.{held})"
        if node.op == "load":
            return self._load(node)
        if node.op == "sub" and (sign := _DISTANCES.get(tuple(one.value for one in node.inputs))):
            return f"tl.cast({sign}, tl.{held})"
        if node.op in HALVES:
            return f"round_to({self.as_dtype(node.inputs[0], 'float32')}, tl.{node.op}).to(tl.float32)"
        if node.op == "bool":
            return self.as_dtype(node.inputs[0], "int1")
        if dtype := working_float(node):
            return self._operation(node, dtype)
        if node.op.startswith("bitwise") and all(one.dtype == "bool" for one in node.inputs):
            return self._operation(node, "int1")
        exact = exact_range(node, self.ranges, self.bounds)
        spans = [exact, *(self.ranges[one] for one in node.inputs if one in self.ranges)]
        working = "int32" if all(within(span, INTEGERS["int32"]) for span in spans) else "int64"
        result = self._operation(node, working)
        if node.dtype != "bool" and not within(exact, INTEGERS[node.dtype]):
            result, working = f"({result}).to(tl.{node.dtype})", node.dtype
        return result if node.op in COMPARISONS or working == held else f"({result}).to(tl.{held})"

    def _operation(self, node: Node, dtype: str) -> str:
        op, last = node.op, node.inputs[-1]
        operands = [self.as_dtype(one, dtype) for one in node.inputs]
        if op == "where":
            operands[0] = self.names[node.inputs[0]]
        if op in CASTS or (op in ROUNDINGS and dtype not in FLOATS):
            return operands[0]
        if op == "tanh":
            return f"tanh({operands[0]}, {node in self.exact or node not in self.of_score})"
        if last.op == "constant" and (shortcut := _with_constant(op, operands[0], last.value, dtype in FLOATS)):
            return shortcut
        templates = _TEMPLATES | (_OF_FLOATS if dtype in FLOATS else {})
        templates |= _EXACT if node in self.exact else _QUICK
        return templates[op].format(*operands) if op in templates else f"{op}({', '.join(operands)})"

    def _load(self, node: Node) -> str:
        number = node.value[0]
        view, steps = self.tensors[number], []
        self.places[node] = [
            self._define(f"place({self.names[index]}, {self.size(number, axis)}, {self.ranges[index][0] < 0})")
            for axis, index in enumerate(node.inputs)
        ]
        for axis, (index, place) in enumerate(zip(node.inputs, self.places[node], strict=True)):
            if axis < len(view.shape) - 1 or view.strides[axis] != 1:
                place += " * " + self._passed((number, "stride", axis), Stride(view.strides[axis]))
            steps.append(
                (len({one.value for one in in_order(index) if one.op == "argument"} - {"batch", "head"}), place)
            )
        address = " + ".join(
            [self._passed(number, Pointer(view)), *(step for _, step in sorted(steps))]
        )  # scalars first
        return f"tl.load({address}).to(tl.{self._held_in(node)})"


def _with_constant(op: str, x: str, constant: Any, of_floats: bool) -> str | None:
    """Cheaper code for an operation whose last operand is known."""
    if op == "pow" and constant in range(1, 64):
        return f"whole_power({x}, {int(constant)})"
    if op == "pow" and of_floats and -constant in range(1, 64):
        return f"1.0 / whole_power({x}, {-int(constant)})"
    if op == "pow" and abs(constant) == 0.5:
        return f"exact_sqrt({x})" if constant > 0 else f"tl.rsqrt({x})"
    if op in ("floor_divide", "remainder") and not of_floats and constant > 0 and constant.bit_count() == 1:
        return f"{x} >> {constant.bit_length() - 1}" if op == "floor_divide" else f"{x} & {constant - 1}"
    return None


def lower(
    results: Sequence[Node], tensors: Mapping[int, View], largest: int, precise: bool, loads: Sequence[Node] = ()
) -> Lowered:
    """The function returns `results`, and then for each of `loads` its offset in a contiguous copy of its tensor.

    No position is past `largest`. Without `precise`, smooth functions may err as a 16-bit score does.
    """
    writer = _Writer(in_order(*results, *loads), tensors, largest, precise)
    returned = [writer.as_dtype(node, "int1" if node.dtype == "bool" else "float32") for node in results]
    for node in loads:
        offset = "tl.cast(0, tl.int64)"
        for axis, place in enumerate(writer.places[node]):
            offset = f"({offset} * {writer.size(node.value[0], axis)} + {place})"
        returned.append(offset)
    return Lowered([*writer.lines, f"return ({', '.join(returned)},)"], tuple(writer.values.values()))
