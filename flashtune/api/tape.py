"""Turns the tape of a function's operations into a formula, by PyTorch's rules for dtypes, aliases and gradients.

A tape is plain data that holds all that the formula depends on, so a tape that was seen before costs one look-up.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from ..formulas.graph import ARGUMENTS, FLOATS, HALVES, INTEGERS, FormulaError, Node, apply, argument, literal, load
from ..formulas.text import formula_refusal, text_of
from ..runtime.request import dtype_name
from .lookalikes import CONVERSIONS, EXACT, MEANINGS, PYTHON_TYPES, WRAPPING, Typed, cast

# An operand is a pair. It is (None, the slot of an earlier result), (list, operands) or (a type, a value of it).
Encoded = tuple[Any, ...]
Gradients = Literal["on", "off", "custom"]  # the last is within an autograd.Function


class Step(NamedTuple):
    """One operation on the tape. Its result takes the next slot. The first five slots are the function's arguments."""

    name: str  # of a meaning or a conversion; or "getitem"; or "capture", whose arguments are those of `_captured`
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Encoded], ...] = ()
    in_place: bool = False
    gradients: Gradients = "on"


class Setting(NamedTuple):
    role: str
    default_dtype: torch.dtype
    on_cpu: bool


class Formula(NamedTuple):
    text: str
    tensors: list[int]  # which of the captured tensors it reads, in the order of the text
    rounds: bool  # whether any arithmetic is rounded to 16 bits with no cast that says so


@dataclass(eq=False)
class Term(Typed):
    """What a tensor stands for: a node, or else a captured tensor of which only the first axes have been indexed."""

    dtype: torch.dtype
    node: Node | None = None
    has_gradient: bool = False
    is_number: bool = False  # a symbolic Python number, which counts for as little in a promotion as any other
    is_shared: bool = False  # another tensor has the same memory
    number: int = 0  # this and the rest are a captured tensor's
    shape: tuple[int, ...] = ()  # of the axes that are left
    indices: tuple[Node, ...] = ()
    is_detached: bool = False  # it was indexed under no_grad


def _captured(number: int, dtype: torch.dtype, shape: tuple[int, ...], has_gradient: bool, is_number: bool) -> Term:
    return Term(dtype, None, has_gradient, is_number, True, number, shape)


def _scalar(value: Any) -> Any:
    """A term's node. Anything else stays as it is."""
    if not isinstance(value, Term):
        return value
    if any(size != 1 for size in value.shape):
        raise FormulaError(f"it uses a tensor of shape {value.shape} as a scalar; give it an index for each axis")
    zeros = [literal(0, compiled_in=True)] * len(value.shape)
    node = value.node or load(value.number, dtype_name(value.dtype), [*value.indices, *zeros])
    return apply("detach", node) if value.is_detached else node


def _indexed(source: Term, index: Any) -> Term:
    if source.node is not None:
        raise FormulaError("it indexes a scalar")
    more = [_scalar(one) for one in (index if isinstance(index, list) else [index])]
    if not all(type(one) in (Node, int) for one in more) or len(more) > len(source.shape):
        raise FormulaError(f"a tensor of shape {source.shape} takes one integer for each axis, and no slice")
    for one, size in zip(more, source.shape, strict=False):
        if isinstance(one, int) and not -size <= one < size:
            raise IndexError(f"index {one} is out of bounds for an axis of size {size}")
    term = replace(source, shape=source.shape[len(more) :], indices=(*source.indices, *map(literal, more)))
    return term if term.shape else Term(term.dtype, _scalar(term), term.has_gradient)


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _promoted(operands: Sequence[Any], default: torch.dtype) -> torch.dtype:
    """As `torch.result_type`: a Python number counts only if it is of a higher kind than every tensor."""
    tensors = [one.dtype for one in operands if isinstance(one, Term) and not one.is_number]
    numbers = [one.dtype if isinstance(one, Term) else PYTHON_TYPES.get(type(one), torch.bool) for one in operands]
    dtype, highest = functools.reduce(torch.promote_types, tensors, torch.bool), max(numbers, key=_kind)
    if _kind(highest) <= _kind(dtype):
        return dtype
    return default if highest.is_floating_point and tensors else highest


def _rounded(number: float, dtype: torch.dtype) -> float:
    with torch.utils._python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
        return torch.tensor(float(number), dtype=dtype, device="cpu").item()


class _Reader:
    def __init__(self, steps: Sequence[Step], setting: Setting) -> None:
        self.setting, self.rounds = setting, False
        self.terms = [Term(getattr(torch, kind), argument(name), name == "score") for name, kind in ARGUMENTS.items()]
        for step in steps:
            try:
                self.terms.append(_captured(*step.args) if step.name == "capture" else self._run(step))
            except (TypeError, AttributeError) as error:
                raise FormulaError(f"flashtune does not support {step.name} with these arguments") from error

    def decoded(self, operand: Encoded) -> Any:
        kind, value = operand[:2]
        return self.terms[value] if kind is None else [*map(self.decoded, value)] if kind is list else value

    def _run(self, step: Step) -> Term:
        args, kwargs = [*map(self.decoded, step.args)], {key: self.decoded(one) for key, one in step.kwargs}
        has_gradient = any(isinstance(one, Term) and one.has_gradient for one in (*args, *kwargs.values()))
        if has_gradient and step.gradients == "custom":
            raise FormulaError("flashtune does not support an autograd.Function, whose own backward it cannot run")
        if step.name == "getitem":
            result = _indexed(*args)
        elif step.name in CONVERSIONS:
            result = self._converted(*CONVERSIONS[step.name](*args, **kwargs))
        else:
            result = self._computed(step.name, args, kwargs)
            result.has_gradient = has_gradient and result.dtype.is_floating_point and step.name != "detach"
        if step.in_place:
            return self._overwrite(args[0], result, step)
        if step.name == "detach":
            result.is_shared = (args[0] if args else kwargs["input"]).is_shared = True
        if step.gradients == "off" and result.has_gradient and not any(result is one for one in self.terms):
            node = result.node and apply("detach", result.node)
            return replace(result, node=node, has_gradient=False, is_detached=node is None)
        return result

    def _overwrite(self, target: Term, result: Term, step: Step) -> Term:
        """Every alias of `target` is the same term, and so sees the change."""
        if target.is_shared:
            raise FormulaError(f"the in-place operation {step.name}_ changes a captured or a detached tensor")
        if step.gradients == "off" and result.has_gradient:
            raise FormulaError(f"the in-place operation {step.name}_ runs under no_grad")
        if _kind(result.dtype) > _kind(target.dtype):
            raise FormulaError(f"the in-place operation {step.name}_ puts a {result.dtype} in a {target.dtype}")
        target.node, target.has_gradient = self._converted(result, target.dtype, True).node, result.has_gradient
        return target

    def _converted(self, source: Any, dtype: torch.dtype | None, copies: bool) -> Term:
        dtype = dtype or self.setting.default_dtype
        if not isinstance(source, Term) or source.is_number:
            return Term(dtype, cast(_scalar(source), dtype))
        if dtype == source.dtype and not copies:
            return source
        node = _scalar(source) if dtype == source.dtype else cast(_scalar(source), dtype)
        return Term(dtype, node, source.has_gradient and dtype.is_floating_point)

    def _computed(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Term:
        def meaning(convert: Any) -> Node:
            return MEANINGS[name](*map(convert, args), **{key: convert(one) for key, one in kwargs.items()})

        node, operands = meaning(_scalar), [*args, *kwargs.values()]
        dtype = _promoted(operands, self.setting.default_dtype)
        if name == "masked_fill":
            dtype = (args[0] if args else kwargs["input"]).dtype
        elif node.dtype in FLOATS and not dtype.is_floating_point:  # as from a division of integers
            dtype = self.setting.default_dtype
        elif dtype == torch.bool:
            dtype = getattr(torch, node.dtype)
        is_half, terms = dtype_name(dtype) in HALVES, [one for one in operands if isinstance(one, Term)]
        if is_half and node.op in ("floor_divide", "trunc_divide") and not node.inputs[1].is_literal:
            raise FormulaError(f"{node.op} by a tensor in {dtype} has no one result in PyTorch; convert with .float()")
        if is_half and name == "div" and len(operands) == 2 and type(operands[0]) in (int, float):
            return self._computed("mul", [self._computed("reciprocal", operands[1:], {}), operands[0]], {})
        if dtype not in (torch.float32, torch.int64) or any(one.is_number for one in terms):
            node = node if name.startswith("logical") else meaning(functools.partial(self._operand, name, dtype))
        if is_half and node.dtype in FLOATS and name not in EXACT:
            node, self.rounds = cast(node, dtype), True
        return Term(torch.bool if node.dtype == "bool" else dtype, node, is_number=all(t.is_number for t in terms))

    def _operand(self, name: str, dtype: torch.dtype, value: Any) -> Any:
        """As PyTorch converts it for an operation in `dtype`."""
        is_term, kind = isinstance(value, Term), dtype_name(dtype)
        if not (value.dtype not in (dtype, torch.bool) if is_term else type(value) in (int, float)):
            return _scalar(value)
        is_sum = name in ("add", "sub", "rsub") and self.setting.on_cpu  # on a GPU it takes the number as it is
        rounds_numbers = is_sum or name in EXACT or name in ("pow", "remainder", "fmod")
        if is_term and kind in HALVES:
            if value.is_number and not rounds_numbers:
                return cast(_scalar(value), torch.float32)
            self.rounds = True
        if is_term:
            return cast(_scalar(value), dtype) if dtype.is_floating_point or value.is_number else _scalar(value)
        if kind in FLOATS:
            return _rounded(value, dtype) if kind in HALVES and rounds_numbers else value
        low, high = INTEGERS[kind]
        if not low <= value <= high and name not in WRAPPING:
            raise FormulaError(f"{name} is given the number {value}, which does not fit a {kind}")
        return (value - low) % (high - low + 1) + low


@functools.lru_cache(256)
def term_of(steps: tuple[Step, ...], slot: int, setting: Setting) -> Term:
    return _Reader(steps, setting).terms[slot]


@functools.lru_cache(256)
def formula_of(steps: tuple[Step, ...], result: Encoded, setting: Setting) -> Formula:
    reader, is_mask = _Reader(steps, setting), setting.role == "mask_mod"
    node = _scalar(reader.decoded(result))
    if not isinstance(node, (Node, bool, int, float)):
        raise FormulaError(f"it returns a {type(node).__name__}; expected a scalar tensor")
    node = literal(node)
    text, tensors = text_of(node if is_mask or node.dtype == "float64" else cast(node, torch.float32))
    if refusal := formula_refusal(text, is_mask):
        raise FormulaError(refusal)
    return Formula("" if text == "score" else text, tensors, reader.rounds)
