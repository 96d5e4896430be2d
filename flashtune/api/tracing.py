"""Traces a `score_mod` or a `mask_mod` with torch.fx's proxies, into a formula and the tensors that it reads.

Every call traces anew, so whatever the function reads, a change to it is seen. What it computes from its captured
tensors alone runs in PyTorch as it is traced.
"""

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.fx.proxy import TracerBase

from ..formulas.graph import ARGUMENTS, FormulaError, Node, argument, literal, load
from ..formulas.text import formula_refusal, text_of
from ..runtime.request import Tensors, dtype_name
from .lookalikes import MEANINGS, cast


class Traced(NamedTuple):
    text: str
    tensors: Tensors  # named as in a request


class _Indexed(NamedTuple):
    """A captured tensor, of which only the first axes have been indexed."""

    tensor: Tensor
    indices: list[Node]


class Value(Proxy):
    """A scalar. Its `node` is a formula's, not a graph's: building an fx graph would cost each call far more."""

    node: Any
    tracer: "Tracer"

    def __repr__(self) -> str:
        return f"{self.tracer.role}'s value"

    def __getattr__(self, name: str) -> Any:
        if name == "dtype":
            return self.node.tensor.dtype if isinstance(self.node, _Indexed) else getattr(torch, self.node.dtype)
        if name == "device":
            return self.tracer.device
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"flashtune does not support .{name} in a {self.tracer.role}")
        return lambda *args, **kwargs: self.tracer.create_proxy("call_method", name, (self, *args), kwargs)

    def __float__(self) -> float:
        raise self.tracer.unsupported("float(), int() or a function of `math`", "use PyTorch's functions")

    __int__ = __float__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [member for one in given if isinstance(one, (tuple, list)) for member in one]
        tracer = next(one.tracer for one in given if isinstance(one, Value))
        kind = "call_method" if function is Tensor.where else "call_function"
        return tracer.create_proxy(kind, function, args, kwargs or {})


class Tracer(TracerBase):
    def __init__(self, role: str, device: torch.device) -> None:
        """`role` is "score_mod" or "mask_mod"."""
        self.role, self.device = role, device
        self._captured: list[Tensor] = []

    def arguments(self) -> list[Value]:
        return [Value(argument(name), self) for name in list(ARGUMENTS)[self.role == "mask_mod" :]]  # type: ignore[arg-type]

    def unsupported(self, what: str, advice: str = "docs/flex.md lists what it does") -> FormulaError:
        return FormulaError(f"flashtune does not support {what} in a {self.role}; {advice}")

    def to_bool(self, value: Any) -> bool:
        raise self.unsupported("`if`, `and`, `or`, `not`, min() or max() on a value", "use torch.where, &, | or ~")

    def iter(self, value: Any) -> Any:
        raise self.unsupported("a loop over a value")

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Any:
        spelt = target if isinstance(target, str) else target.__name__
        name = spelt.partition(".")[0].removeprefix("special_")  # as in "add.Tensor"
        if name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_"):
            raise self.unsupported(f"the in-place operation {spelt}", f"use {name[:-1]}")
        name = name.strip("_")
        if spelt.startswith("__r") and name not in MEANINGS:
            name, args = name[1:], args[::-1]
        if kind == "call_method" and name == "where":  # x.where(condition, y)
            args, kwargs = ((args[1], args[0], *args[2:]), kwargs) if args[1:] else ((), kwargs | {"input": args[0]})
        if name not in MEANINGS and name not in ("getitem", "index"):
            raise self.unsupported(f"the operation {spelt}")
        try:
            if name in ("getitem", "index"):
                return Value(self._index(*args), self)
            named = {key: self._operand(value) for key, value in kwargs.items() if key != "inplace" or value}
            return Value(MEANINGS[name](*map(self._operand, args), **named), self)  # type: ignore[arg-type]
        except FormulaError as error:
            raise FormulaError(f"{self.role}: {error}") from None
        except (TypeError, AttributeError) as error:
            raise self.unsupported(f"{spelt} with these arguments") from error

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Value) and value.tracer is not self:
            raise FormulaError("it uses a value that was kept from another call")
        if isinstance(value, Value) and isinstance(value.node, Node):
            return value.node
        if isinstance(value, (Value, Tensor)):
            tensor, indices = value.node if isinstance(value, Value) else (value, [])
            if any(size != 1 for size in tensor.shape[len(indices) :]):
                shape = tuple(tensor.shape[len(indices) :])
                raise FormulaError(f"it uses a tensor of shape {shape} as a scalar; give it an index for each axis")
            return self._load(tensor, indices + [literal(0, compiled_in=True)] * (tensor.ndim - len(indices)))
        if isinstance(value, (torch.SymInt, torch.SymFloat)):  # only the running graph knows it
            dtype = torch.int64 if isinstance(value, torch.SymInt) else torch.float32
            return self._load(torch.full((), value, dtype=dtype, device=self.device), [])  # type: ignore[call-overload]
        if type(value) not in (bool, int, float) and isinstance(value, Real):  # numpy's
            return int(value) if isinstance(value, Integral) else float(value)
        return value

    def _index(self, source: Any, index: Any) -> Any:
        if isinstance(source, Value) and not isinstance(source.node, _Indexed):
            raise FormulaError("it indexes a scalar")
        tensor, indices = source.node if isinstance(source, Value) else (source, [])
        more = [self._operand(one) for one in (index if isinstance(index, (tuple, list)) else [index])]
        if not all(isinstance(one, (Node, int)) for one in more) or len(indices) + len(more) > tensor.ndim:
            raise FormulaError(f"a tensor of shape {tuple(tensor.shape)} takes one integer for each axis, and no slice")
        for one, size in zip(more, tensor.shape[len(indices) :], strict=False):
            if isinstance(one, int) and not -size <= one < size:
                raise IndexError(f"{self.role}: index {one} is out of bounds for an axis of size {size}")
        indices = indices + [literal(one) for one in more]
        return self._load(tensor, indices) if len(indices) == tensor.ndim else _Indexed(tensor, indices)

    def _load(self, tensor: Tensor, indices: Sequence[Node]) -> Node:
        if tensor.ndim == 0 and tensor.is_cpu and self.device.type != "cpu":  # PyTorch takes it for a number too
            if type(tensor) is Tensor and not tensor.requires_grad and not torch.compiler.is_compiling():
                return cast(tensor.item(), tensor.dtype)
            tensor = tensor.to(self.device)
        if not any(tensor is known for known in self._captured):
            self._captured.append(tensor)
        number = next(number for number, known in enumerate(self._captured) if tensor is known)
        return load(number, dtype_name(tensor.dtype), list(indices))

    def finish(self, result: Any) -> Traced:
        try:
            node = self._operand(result)
            if not isinstance(node, (Node, bool, int, float)):
                raise FormulaError(f"it returns a {type(node).__name__}; expected a scalar tensor")
            text, numbers = text_of(literal(node) if self.role == "mask_mod" else cast(node, torch.float32))
        except FormulaError as error:
            raise FormulaError(f"{self.role}: {error}") from None
        if refusal := formula_refusal(text, self.role == "mask_mod"):
            raise FormulaError(f"{self.role}: {refusal}")
        tensors = (self._captured[n] if self.role == "score_mod" else self._captured[n].detach() for n in numbers)
        return Traced("" if text == "score" else text, {f"{self.role}_{n}": one for n, one in enumerate(tensors)})


def trace(function: Callable[..., Any], role: str, device: torch.device) -> Traced:
    tracer = Tracer(role, device)
    return tracer.finish(function(*tracer.arguments()))
