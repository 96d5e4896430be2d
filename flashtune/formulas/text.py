"""A formula as text, which is how it stands in a problem, a profile, a workload and a saved graph.

It looks like Python, as in `t0: bfloat16; score + t0[head, abs(query - key)]`. It is parsed, and never run.
"""

import ast
import functools
import hashlib
from collections import Counter
from math import inf, nan

from .graph import ARGUMENTS, MOST_NODES, FormulaError, Node, apply, argument, arguments_of, in_order, literal, load

LONGEST = 64 * MOST_NODES
_LONGEST_PART = 100  # a longer one gets a name, which also bounds the nesting
_INFIX = {
    "add": ("+", ast.Add),
    "sub": ("-", ast.Sub),
    "mul": ("*", ast.Mult),
    "div": ("/", ast.Div),
    "floor_divide": ("//", ast.FloorDiv),
    "remainder": ("%", ast.Mod),
    "bitwise_and": ("&", ast.BitAnd),
    "bitwise_or": ("|", ast.BitOr),
    "bitwise_xor": ("^", ast.BitXor),
    "lt": ("<", ast.Lt),
    "le": ("<=", ast.LtE),
    "gt": (">", ast.Gt),
    "ge": (">=", ast.GtE),
    "eq": ("==", ast.Eq),
    "ne": ("!=", ast.NotEq),
}
_OPERATIONS: dict[type, str] = {kind: op for op, (_, kind) in _INFIX.items()} | {
    ast.Pow: "pow",
    ast.LShift: "bitwise_left_shift",
    ast.RShift: "bitwise_right_shift",
    ast.USub: "neg",
    ast.Invert: "bitwise_not",
}


def text_of(formula: Node, numbers: bool = True) -> tuple[str, list[int]]:
    """Gives the text, and the numbers of the tensors that it reads. The text renumbers those as it meets them.

    Without `numbers`, each that is passed at run time shows only its dtype.
    """
    nodes = _within_limit(in_order(formula))
    uses = Counter([one for node in nodes for one in node.inputs])
    read = list(dict.fromkeys([node.value for node in nodes if node.op == "load"]))
    statements = [f"t{place}: {dtype}" for place, (_, dtype) in enumerate(read)]
    parts: dict[Node, str] = {}
    named: set[Node] = set()
    for node in nodes:
        if not node.inputs and node.op != "load":
            parts[node] = str(node.value) if numbers or node.op != "number" else node.dtype
            continue
        if node.op in _INFIX:
            sides = (f"({parts[one]})" if one.op in _INFIX and one not in named else parts[one] for one in node.inputs)
            part = f" {_INFIX[node.op][0]} ".join(sides)
        else:
            listed = ", ".join([parts[one] for one in node.inputs])
            part = f"t{read.index(node.value)}[{listed or '()'}]" if node.op == "load" else f"{node.op}({listed})"
        if uses[node] > 1 or (uses[node] and len(part) > _LONGEST_PART):
            statements.append(f"x{len(named)} = {part}")
            part = f"x{len(named)}"
            named.add(node)
        parts[node] = part
    return "; ".join([*statements, parts[formula]]), [number for number, _ in read]


def _within_limit(nodes: list[Node]) -> list[Node]:
    if sum([bool(node.inputs) for node in nodes]) > MOST_NODES:
        raise FormulaError(f"it has more than {MOST_NODES} operations")
    return nodes


@functools.lru_cache(256)
def fingerprint(text: str) -> str:
    """The same for formulas that differ only in their run-time numbers. It is empty for an empty text."""
    try:
        return text and hashlib.sha256(text_of(parse(text), numbers=False)[0].encode()).hexdigest()[:8]
    except FormulaError:
        return "unknown"


@functools.lru_cache(256)
def parse(text: str) -> Node:
    if len(text) > LONGEST:
        raise FormulaError(f"it is longer than {LONGEST} characters")
    try:
        statements = ast.parse(text.strip()).body
        formula = _read(statements)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise FormulaError(f"it is not an expression ({getattr(error, 'msg', 'it is nested too deeply')})") from None
    ranks = {(node.value[0], len(node.inputs)) for node in _within_limit(in_order(formula)) if node.op == "load"}
    if len(ranks) != len(dict(ranks)):
        raise FormulaError("it gives one tensor different numbers of indices")
    return formula


def _read(statements: list[ast.stmt]) -> Node:
    names: dict[str, Node] = {name: argument(name) for name in ARGUMENTS} | {"inf": literal(inf), "nan": literal(nan)}
    tensors: dict[str, str] = {}

    def read(tree: ast.expr) -> Node:
        match tree:
            case ast.Constant(value=bool() | int() | float() as value):
                return literal(value)
            case ast.Name(id=name) if name in names:
                return names[name]
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATIONS:
                inner = read(operand)
                is_negative = inner.is_literal and isinstance(op, ast.USub)
                return literal(-inner.value) if is_negative else apply(_OPERATIONS[type(op)], inner)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATIONS:
                return apply(_OPERATIONS[type(op)], read(left), read(right))
            case ast.Call(func=ast.Name(id=name), args=operands, keywords=[]):
                return apply(name, *map(read, operands))
            case ast.Subscript(value=ast.Name(id=name), slice=index) if name in tensors:
                indices = index.elts if isinstance(index, ast.Tuple) else [index]
                return load(int(name[1:]), tensors[name], [read(one) for one in indices])
        raise FormulaError(
            f"{ast.unparse(tree)[:40]!r} is no part of a formula, whose names are {', '.join(ARGUMENTS)}"
        )

    for statement in statements:
        match statement:
            case ast.AnnAssign(target=ast.Name(id=name), annotation=ast.Name(id=dtype), value=None) if (
                name == f"t{len(tensors)}"
            ):
                tensors[name] = dtype
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                names[name] = read(value)
            case ast.Expr(value=value) if statement is statements[-1]:
                return read(value)
            case _:
                raise FormulaError(f"{ast.unparse(statement)[:40]!r} is no part of a formula")
    raise FormulaError("it does not end in an expression")


@functools.lru_cache(256)
def formula_refusal(text: str, is_mask: bool) -> str | None:
    """Why a text is no `mask_mod`, or no `score_mod`, if so."""
    try:
        formula = parse(text)
    except ValueError as error:
        return str(error)
    if is_mask and "score" in arguments_of(formula):
        return "it reads the score"
    if (formula.dtype == "bool") != is_mask:
        return f"it gives a {formula.dtype}; expected a {'bool' if is_mask else 'number'}"
    return None
