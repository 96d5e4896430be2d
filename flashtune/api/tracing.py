"""Runs a `score_mod` or a `mask_mod` on placeholders, and records its operations on a tape. It refuses all others.

Every call runs the function anew, so whatever it reads, a change to it is seen. What it computes from its captured
tensors alone runs in PyTorch meanwhile.
"""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from ..formulas.graph import ARGUMENTS, FormulaError
from ..runtime.request import Tensors
from .lookalikes import operation_of
from .tape import Encoded, Gradients, Setting, Step, formula_of, term_of

with _disable_current_modes(), torch._C._DisableFuncTorch():
    _BLANK = torch.empty((), device="meta")  # whatever escapes the tracer finds no data in it

_PLAIN = (bool, int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_ABOUT_DEVICE = {"device": lambda d: d, "is_cuda": lambda d: d.type == "cuda", "is_cpu": lambda d: d.type == "cpu"}
# These are answered by an empty tensor of the same dtype and shape, so `is_meta` tells a placeholder from real data.
_ABOUT_TENSOR = {"dtype", "shape", "ndim", "is_meta", "dim", "size", "numel", "is_floating_point", "__len__"}
_RANDOM = ("rand", "normal", "bernoulli", "uniform", "multinomial", "dropout")
_ADVICE = {
    "__bool__": ("`if`, `and`, `or`, `not`, min() or max() on a value", "use torch.where, &, | or ~"),
    "view_as": ("view_as, or an autograd.Function that returns its input,", "use detach() to steer gradients"),
    "__index__": ("a value as the index of a list, or as a Python integer", "index a tensor"),
    **dict.fromkeys(("__float__", "__int__"), ("float(), int() or a function of `math`", "use PyTorch's functions")),
}


class Traced(NamedTuple):
    text: str
    tensors: Tensors  # named as in a request


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Tracer(TorchFunctionMode):
    """Its placeholders are plain tensors, so that a function which looks at their type finds what PyTorch gives it."""

    def __init__(self, role: str, device: torch.device) -> None:
        """`role` is "score_mod" or "mask_mod"."""
        self.role, self.device = role, device
        self._setting = Setting(role, torch.get_default_dtype(), device.type == "cpu")
        self._steps: list[Step] = []
        self._slots: dict[int, tuple[int, Any]] = {}  # by the id of each placeholder, which it keeps alive
        self._captured: dict[int, tuple[int, Tensor, int]] = {}  # by its id, each tensor's slot and first version
        self._refusal: FormulaError | None = None
        self._needs_gradients = role == "score_mod" and torch.is_grad_enabled()
        self._was_forward_enabled = torch._C._is_fwd_grad_enabled()
        self._is_symbolic = False  # a shape on the tape may be, and then the tape has no hash

    def placeholder(self) -> Any:
        return Tensor._make_subclass(Tensor, _BLANK)

    def _hold(self, slot: int) -> Any:
        value = self.placeholder()
        self._slots[id(value)] = slot, value
        return value

    def arguments(self) -> list[Any]:
        return [self._hold(slot) for slot in range(self.role == "mask_mod", len(ARGUMENTS))]

    def unsupported(self, what: str, advice: str = "docs/flex.md lists what it does") -> FormulaError:
        """The refusal stands even if the function catches it, since PyTorch would not have taken that path."""
        error = FormulaError(f"flashtune does not support {what} in a {self.role}; {advice}")
        self._refusal = self._refusal or error
        return error

    def _is_traced(self, values: Any) -> bool:
        for one in values:
            if id(one) in self._slots or (isinstance(one, (tuple, list)) and self._is_traced(one)):
                return True
        return False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_traced(args) or (kwargs and self._is_traced(kwargs.values())):
            return self.record(function, args, kwargs or {})
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        if name.startswith(_RANDOM) and isinstance(result, Tensor) and result.ndim == 0:
            raise self.unsupported(f"the random operation {name}", "draw a tensor beforehand, and index it")
        if name.endswith("_") and id(result) in self._captured and args and result is args[0]:
            raise self.unsupported(f"the in-place operation {name} on a tensor that has been read")
        return result

    def record(self, target: Any, args: Any, kwargs: Any) -> Any:
        """`target` is one of PyTorch's functions, methods or operators."""
        operation = operation_of(target)
        if operation is None or (target is Tensor.type and len(args) + len(kwargs) == 1):
            return self._answer(target, args, kwargs)
        name, in_place, is_reflected = operation
        operands = tuple([self._encoded(one) for one in (args[::-1] if is_reflected else args)])
        named = [(key, self._encoded(one)) for key, one in kwargs.items() if key != "inplace" or one]
        return self._hold(self._append(Step(name, operands, tuple(named), in_place, self.gradients())))

    def gradients(self) -> Gradients:
        """An autograd.Function turns forward-mode gradients off as well, which `no_grad` does not."""
        if not self._needs_gradients:
            return "on"
        is_forward_enabled = torch._C._is_fwd_grad_enabled()
        if torch.is_grad_enabled() and is_forward_enabled == self._was_forward_enabled:
            return "on"
        return "off" if is_forward_enabled or torch.is_inference_mode_enabled() else "custom"

    def _answer(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Answers a question about a placeholder, such as its dtype, if the answer is the same for every score."""
        name = getattr(target, "__name__", repr(target))
        name = getattr(target.__self__, "__name__", "an attribute") if name in ("__get__", "__set__") else name
        if name in _ABOUT_DEVICE:
            return _ABOUT_DEVICE[name](self.device)
        if name in ("__repr__", "__format__"):
            return f"{self.role}'s value"
        if name == "view_as" and args[0] is args[-1] and not self._needs_gradients:
            return self.record(Tensor.positive, args[:1], {})
        if name == "data" and len(args) == 1:
            return self.record(Tensor.detach, args, {})
        if name not in _ABOUT_TENSOR or not args or id(args[0]) not in self._slots:
            raise self.unsupported(*_ADVICE.get(name, [f"the operation {name}"]))
        term = self._read(term_of, self._slots[id(args[0])][0])
        with _disable_current_modes():
            return target(torch.empty(term.shape, dtype=term.dtype, device="meta"), *args[1:], **kwargs)

    def _append(self, step: Step) -> int:
        self._steps.append(step)
        return len(ARGUMENTS) + len(self._steps) - 1

    def _encoded(self, value: Any) -> Encoded:
        kind = type(value)
        if held := self._slots.get(id(value)):
            return None, held[0]
        if kind in _PLAIN:
            return kind, value
        if kind is float:
            return (float, value) if value else (float, value, str(value))  # to Python, 0.0 equals -0.0
        if isinstance(value, (tuple, list)):
            return list, tuple([self._encoded(one) for one in value])
        if isinstance(value, Tensor):
            return None, self._capture(value)
        if isinstance(value, (torch.SymInt, torch.SymFloat)):  # only the running graph knows it
            dtype = torch.int64 if isinstance(value, torch.SymInt) else torch.float64
            return None, self._capture(torch.full((), value, dtype=dtype, device=self.device), True)  # type: ignore[call-overload]
        if isinstance(value, Real):  # numpy's
            return self._encoded(int(value) if isinstance(value, Integral) else float(value))
        if isinstance(value, type):
            return type, value
        raise self.unsupported(f"a {kind.__name__} as an operand", "give scalars, and one integer for each axis")

    def _capture(self, tensor: Tensor, is_number: bool = False) -> int:
        if known := self._captured.get(id(tensor)):
            return known[0]
        is_plain, shape = type(tensor) in (Tensor, torch.nn.Parameter), tuple(tensor.shape)
        if not shape and tensor.is_meta and self.device.type != "meta":
            raise self.unsupported("a value from an autograd.Function, from TorchScript or from another call")
        if not shape and tensor.is_cpu and not self._setting.on_cpu:  # PyTorch takes it beside any device's tensors
            if is_plain and not tensor.requires_grad and not torch.compiler.is_compiling():
                return self._append(Step("tensor", (self._encoded(tensor.item()), self._encoded(tensor.dtype))))
            tensor = tensor.to(self.device)
        has_gradient = tensor.requires_grad or not is_plain or torch._C._are_functorch_transforms_active()
        about = len(self._captured), tensor.dtype, shape, has_gradient and tensor.is_floating_point(), is_number
        self._is_symbolic |= not is_plain or torch.compiler.is_compiling()
        self._captured[id(tensor)] = self._append(Step("capture", about)), tensor, _version(tensor)
        return self._captured[id(tensor)][0]

    def _read(self, reader: Any, *wanted: Any) -> Any:
        try:
            return (reader.__wrapped__ if self._is_symbolic else reader)(tuple(self._steps), *wanted, self._setting)
        except (FormulaError, IndexError) as error:
            raise type(error)(f"{self.role}: {error}") from error.__cause__

    def finish(self, result: Any, may_round: bool = True) -> Traced:
        """Without `may_round`, it refuses arithmetic in 16 bits."""
        if self._refusal:
            raise self._refusal
        formula = self._read(formula_of, self._encoded(result))
        if formula.rounds and not may_round:
            raise self.unsupported("compiled arithmetic in 16 bits, which PyTorch's back ends round in different ways")
        captured = list(self._captured.values())
        if any(_version(tensor) != version for _, tensor, version in captured):
            raise self.unsupported("an in-place operation on a tensor that has been read")
        tensors = (captured[n][1] for n in formula.tensors)
        if self.role == "mask_mod":
            tensors = (one.detach() if one.is_floating_point() else one for one in tensors)
        return Traced(formula.text, {f"{self.role}_{n}": one for n, one in enumerate(tensors)})


def trace(function: Callable[..., Any], role: str, device: torch.device) -> Traced:
    tracer = Tracer(role, device)
    arguments = tracer.arguments()
    with tracer:
        result = function(*arguments)
    return tracer.finish(result)
