"""The operations of a formula, with PyTorch's rules for their dtypes.

A floating-point value is a "float32" or a "float64". A cast to a 16-bit float rounds the value, which stays a float32.
"""

from dataclasses import dataclass
from typing import Any

MOST_NODES, MOST_TENSORS = 512, 8  # an operator takes at most 64 arguments
ARGUMENTS = {"score": "float32", "batch": "int64", "head": "int64", "query": "int64", "key": "int64"}
INTEGERS = {"bool": (0, 1), "uint8": (0, 255)} | {
    f"int{n}": (-(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)
}
HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")

# Each is named as PyTorch's function, but for `trunc_divide`. A cast is named as its dtype.
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")
SHIFTS = ("bitwise_left_shift", "bitwise_right_shift")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", *SHIFTS)
ROUNDINGS = ("floor", "ceil", "trunc", "round")
TRANSCENDENTAL = tuple("exp exp2 expm1 log log2 log1p sqrt rsqrt sin cos tanh sigmoid erf".split())
CASTS = (*INTEGERS, *FLOATS)
ARITY = {
    **dict.fromkeys(("neg", "abs", "sign", "bitwise_not", "detach", *ROUNDINGS, *TRANSCENDENTAL, *CASTS), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "minimum", "maximum", *DIVISIONS, *COMPARISONS, *BITWISE), 2),
    "where": 3,
}
_COMMUTATIVE = ("add", "mul", "bitwise_and", "bitwise_or", "bitwise_xor")
_LARGEST_NUMBER = 3.4028235e38  # that can be passed as a float32
_RANKS = [*INTEGERS, "float32", "float64"]


class FormulaError(ValueError):
    """A function does what a formula cannot, or a text is no formula."""


@dataclass(eq=False, slots=True)
class Node:
    """Besides the operations in `ARITY`, there are these, of which only a load has inputs.

    | op | value |
    | argument | its name |
    | number | what is passed at run time, so that a new one compiles nothing |
    | constant | what is compiled in |
    | load | the number and the dtype of the captured tensor, which the inputs index |

    A float literal is as precise as the operation that takes it, like a Python number in PyTorch.
    """

    op: str
    dtype: str
    inputs: tuple["Node", ...] = ()
    value: Any = None

    @property
    def is_literal(self) -> bool:
        return self.op in ("number", "constant")


Operand = Node | bool | int | float


def argument(name: str) -> Node:
    return Node("argument", ARGUMENTS[name], value=name)


def literal(value: Operand, compiled_in: bool = False) -> Node:
    if isinstance(value, Node):
        return literal(value.value, True) if compiled_in and value.op == "number" else value
    if isinstance(value, float):
        is_plain = compiled_in or value in (0, 1, -1) or not abs(value) < _LARGEST_NUMBER
        return Node("constant" if is_plain else "number", "float32", value=value)
    if isinstance(value, bool):
        return Node("constant", "bool", value=value)
    if not INTEGERS["int64"][0] <= value <= INTEGERS["int64"][1]:
        raise FormulaError(f"the integer {value} does not fit 64 bits")
    return Node("constant" if compiled_in else "number", "int64", value=value)


def load(number: int, dtype: str, indices: list[Operand]) -> Node:
    nodes = tuple(literal(index) for index in indices)
    if number >= MOST_TENSORS:
        raise FormulaError(f"it reads more than {MOST_TENSORS} tensors")
    if dtype not in CASTS:
        raise FormulaError(f"it reads a tensor of dtype {dtype}; expected one of {', '.join(CASTS)}")
    if wrong := next((node.dtype for node in nodes if not node.dtype.startswith("int")), None):
        raise FormulaError(f"it indexes a tensor with a {wrong}; convert the index with .long()")
    return Node("load", "float32" if dtype in HALVES else dtype, nodes, (number, dtype))


def _promoted(nodes: tuple[Node, ...]) -> str:
    """A Python number counts only if it is of a higher kind than every tensor."""
    dtypes = {node.dtype for node in nodes if not node.is_literal}
    if dtypes <= {"bool"} or any(node.dtype == "float32" for node in nodes):
        dtypes = {node.dtype for node in nodes}
    return "int16" if dtypes == {"uint8", "int8"} else max(dtypes, key=_RANKS.index)


def apply(op: str, *operands: Operand) -> Node:
    if ARITY.get(op) != len(operands):
        raise FormulaError(f"{op} takes {ARITY[op]} operands" if op in ARITY else f"there is no operation {op}")
    inputs = tuple(literal(operand) for operand in operands)
    dtype = _promoted(inputs[1:] if op == "where" else inputs)
    if op == "where" and inputs[0].dtype != "bool":
        raise FormulaError(f"the condition of where is a {inputs[0].dtype}; expected a bool")
    if dtype in FLOATS and op.startswith("bitwise"):
        raise FormulaError(f"{op} takes bools and integers, not a float")
    if dtype == "bool" and op in ("sub", "neg"):
        raise FormulaError("bools cannot be subtracted or negated; use ^ or ~")
    if op == "pow" or op in SHIFTS or (op in DIVISIONS and dtype in INTEGERS):  # far cheaper with a known operand
        inputs = inputs[0], literal(inputs[1], compiled_in=True)
        if op in DIVISIONS and inputs[1].is_literal and inputs[1].value == 0:
            raise FormulaError("it divides an integer by zero")
    if op in _COMMUTATIVE and inputs[0].is_literal and not inputs[1].is_literal:  # as PyTorch hands `2 * x` over
        inputs = inputs[::-1]
    if op in CASTS:
        dtype = "float32" if op in HALVES else op
    elif op in COMPARISONS:
        dtype = "bool"
    elif dtype in INTEGERS and (op == "div" or op in TRANSCENDENTAL):
        dtype = "float32"
    return Node(op, dtype, inputs)


def in_order(*results: Node) -> list[Node]:
    """All that `results` depend on, each after its inputs."""
    done: dict[Node, None] = {}
    pending = [(node, False) for node in reversed(results)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            done[node] = None
        elif node not in done:
            pending += [(node, True), *((one, False) for one in reversed(node.inputs))]
    return list(done)


def arguments_of(formula: Node) -> set[str]:
    return {node.value for node in in_order(formula) if node.op == "argument"}


def loads_of(formula: Node) -> list[Node]:
    return [node for node in in_order(formula) if node.op == "load"]


def working_float(node: Node) -> str | None:
    """The floating-point dtype that it computes in, as a comparison of floats does. None if it has none."""
    dtypes = {node.dtype, *(one.dtype for one in node.inputs if node.op in COMPARISONS)}
    return "float64" if "float64" in dtypes else "float32" if "float32" in dtypes else None


def before_a_step(nodes: list[Node]) -> set[Node]:
    """The nodes that feed a comparison, a rounding or an integer, where a tiny error can change the result by much."""
    steps = (node for node in nodes if node.dtype != "float32" or node.op in (*ROUNDINGS, *DIVISIONS, "sign"))
    return set(in_order(*steps))
