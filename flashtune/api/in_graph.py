"""Traces a user's functions inside torch.compile.

Dynamo inlines them between two calls that it does not look into. While it traces, those calls deal in scalar tensors.
When its graph is run, or traced further, the first gives flashtune's placeholders instead. They pass through the
inlined operations, and the second makes formulas of them. So the compiled graph holds only flashtune's operator.
"""

import operator
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as _allowing_modes
from torch._dynamo.utils import get_current_node
from torch._higher_order_ops.wrap import wrap
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..formulas.graph import ARGUMENTS, FLOATS
from ..runtime.request import Tensors
from .flex_request import attend_traced
from .tracing import Traced, Tracer


class _Value:
    """A placeholder that records what the graph does with it. Dynamo has settled all that depends on its type."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(method := getattr(Tensor, name, None)):
            raise AttributeError(f"flashtune does not support .{name} in a {self.tracer.role}")
        return lambda *args, **kwargs: self.tracer.record(method, (self, *args), kwargs)

    def _operate(self, function: Any, is_reflected: bool, *others: Any) -> Any:
        return self.tracer.record(function, (*others, self) if is_reflected else (self, *others), {})

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer = next(one.tracer for one in tree_leaves((args, kwargs)) if isinstance(one, _Value))
        return tracer.record(function, args, kwargs or {})


_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()
for _name in (*_BINARY, *(f"i{name}" for name in _BINARY), *"lt le gt ge eq ne neg pos abs invert getitem".split()):
    setattr(_Value, f"__{_name}__", partialmethod(_Value._operate, getattr(operator, f"__{_name}__"), False))
for _name in _BINARY:
    setattr(_Value, f"__r{_name}__", partialmethod(_Value._operate, getattr(operator, f"__{_name}__"), True))


class _GraphTracer(Tracer):
    def placeholder(self) -> _Value:
        return _Value(self)


@torch.compiler.allow_in_graph
def _arguments(role: str, like: Tensor) -> list[Any]:
    """The score needs a gradient, or Dynamo would inline an autograd.Function and drop its backward."""
    if get_current_node() is None:
        return _GraphTracer(role, like.device).arguments()
    dtypes = list(ARGUMENTS.values())[role == "mask_mod" :]
    return [like.new_zeros((), dtype=getattr(torch, one), requires_grad=one in FLOATS).clone() for one in dtypes]


@torch.compiler.allow_in_graph
def _index(tensor: Any, indices: tuple[Any, ...]) -> Any:
    """PyTorch would read an index that is a scalar tensor, which has no value while Dynamo traces."""
    if get_current_node() is not None:
        return tensor[tuple(0 if _is_scalar(index) else index for index in indices)].clone()
    if all(isinstance(one, (Tensor, int, torch.SymInt)) for one in (tensor, *indices)):
        return tensor[tuple(index[None] if _is_scalar(index) else index for index in indices)][0]
    return tensor[indices]


def _is_scalar(index: Any) -> bool:
    return isinstance(index, Tensor) and index.ndim == 0


class _ScalarIndices(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(_is_scalar(index) for index in indices):
                return _index(args[0], indices)
        return function(*args, **(kwargs or {}))


def _run(function: Any, arguments: list[Any]) -> Any:
    with _ScalarIndices():
        return function(*arguments)


@torch.compiler.allow_in_graph
def _attend(outcomes: list[Any], tensors: Tensors, settings: Any) -> list[Tensor]:
    """Each of `outcomes` is None, or a function's first argument and its result."""
    traced: list[Traced | None] = [None, None]
    for n, outcome in enumerate(outcomes):
        if outcome is not None and get_current_node() is None:
            traced[n] = outcome[0].tracer.finish(outcome[1])
        elif outcome is not None and n == 1:
            traced[n] = Traced("True", {})
    return attend_traced(traced[0], traced[1], dict(tensors), settings)


def trace_and_attend(score_mod: Any, mask_mod: Any, tensors: Tensors, settings: Any) -> list[Tensor]:
    """`wrap` keeps the whole in one piece, which no graph break and no partition can split."""

    def body() -> list[Tensor]:
        outcomes: list[Any] = []
        for role, function in (("score_mod", score_mod), ("mask_mod", mask_mod)):
            if function is None:
                outcomes.append(None)
            else:
                arguments = _arguments(role, tensors["q"])
                outcomes.append((arguments[0], _allowing_modes(_run, function, arguments)))
        return _attend(outcomes, tensors, settings)

    return wrap(body)
