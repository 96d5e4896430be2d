"""Runs a plan in Triton's interpreter, for machines with no GPU."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from ..compiler.signature import map_leaves
from ..core.plan import Constant, Plan, Pointer, Stride

_patch_tensor, _multiply = interpreter._patch_lang_tensor, interpreter_builder.create_dot
_patch_language, _splat = interpreter._patch_lang, interpreter_builder.create_splat
_numpy_dtype = interpreter._get_np_dtype
_numpy_dtypes: dict[str, Any] = {}


def _patch_tensor_with_index(tensor: Any, scope: Any) -> None:
    """Before 3.7.1, Triton reads a loop's bound with int() on a one-element array, which numpy 2.4 refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


if triton.__version__.startswith(("3.6.", "3.7.0")):
    interpreter._patch_lang_tensor = _patch_tensor_with_index


def _multiply_in_float64(a: Any, b: Any, total: Any, *more: Any) -> Any:
    """Unlike a GPU, numpy sums a transposed matmul in another order. In fp32 the passes would see different scores."""
    wide = _multiply(a, b, TensorHandle(total.data.astype("float64"), tl.float64), *more)
    return TensorHandle(wide.data.astype(total.data.dtype), total.dtype.scalar)


def _splat_keeping_bools(kind: Any, scalar: Any) -> Any:
    """Triton labels the result of a comparison with its operands' dtype."""
    return _splat(kind, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)


def _patching_once() -> Callable[[Any], Any]:
    """At every call of a jitted function, Triton patches its language anew, which takes 40% of a launch's time."""
    scopes: dict[str, Any] = {}
    return lambda fn: scopes.get(fn.__module__) or scopes.setdefault(fn.__module__, _patch_language(fn))


def _cached_numpy_dtype(dtype: Any) -> Any:
    """Triton builds a table for each lookup, which takes a sixth of the time."""
    name = dtype.scalar.name
    return _numpy_dtypes[name] if name in _numpy_dtypes else _numpy_dtypes.setdefault(name, _numpy_dtype(dtype))


# The overflow checks triple the cost of integer arithmetic, and their results are read only in debug mode.
@patch.object(interpreter_builder, "options", replace(interpreter_builder.options, sanitize_overflow=False))
@patch.object(interpreter, "_get_np_dtype", _cached_numpy_dtype)
@patch.object(interpreter_builder, "create_dot", _multiply_in_float64)
@patch.object(interpreter_builder, "create_splat", _splat_keeping_bools)
def interpret(plan: Plan, tensors: dict[str, torch.Tensor]) -> None:
    for launch in plan.launches:
        arguments = map_leaves(lambda leaf: _interpreted(leaf, tensors), launch.arguments)
        with patch.object(interpreter, "_patch_lang", _patching_once()):
            launch.function[(launch.programs,)](*arguments)


def _interpreted(argument: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(argument, Constant):
        return tl.constexpr(argument.value)
    if isinstance(argument, Stride):
        return argument.value
    if isinstance(argument, Pointer):
        view, tensor = argument.view, tensors[argument.view.buffer]
        first = (int(tensor.storage_offset()) * tensor.element_size() + view.offset) // view.item_bytes
        dtype = torch.uint8 if view.dtype == "bool" else getattr(torch, view.dtype)
        room = int(tensor.untyped_storage().nbytes() >= (first + 1) * view.item_bytes)
        return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), first, (room,), (1,))
    return argument
