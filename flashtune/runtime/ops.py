"""The passes as PyTorch custom ops, for torch.compile, export and anything else that intercepts operators."""

from collections.abc import Sequence
from typing import Any

import torch

from . import passes
from .checks import check
from .memory import Spec, backward_specs, forward_specs
from .request import TENSOR_NAMES, Options, Tensors

FORWARD_RESULTS = ("out", "lse", "statistics")
BACKWARD_INPUTS = ("d_out", "d_lse", "out", "statistics", *TENSOR_NAMES)
BACKWARD_RESULTS = ("d_q", "d_k", "d_v", "d_attn_mask", "delta")
APPEND_INPUTS = ("new_k", "new_v", "rotary_cos", "rotary_sin", *TENSOR_NAMES)

_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", float | None: "float?"}


def _schema(tensors: Sequence[str], flag: str | None, results: int, written: Sequence[str] = ()) -> str:
    parameters = [f"Tensor({name}!) {name}" if name in written else f"Tensor? {name}" for name in tensors]
    parameters += [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Options.__annotations__.items()]
    parameters += [f"bool {flag}"] if flag else []
    return f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * results)})"


def flatten(names: Sequence[str], tensors: Tensors, options: Options) -> list[Any]:
    return [*[tensors.get(name) for name in names], *options]


def unflatten(names: Sequence[str], arguments: Sequence[Any]) -> tuple[Tensors, Options]:
    tensors = {name: tensor for name, tensor in zip(names, arguments, strict=False) if tensor is not None}
    return tensors, Options(*arguments[len(names) : len(names) + len(Options._fields)])


def _in_order(names: Sequence[str], results: Tensors, tensors: Tensors) -> tuple[torch.Tensor, ...]:
    """An operator has a fixed number of results, so those that were not wanted are empty."""
    return tuple(results[name] if name in results else tensors["q"].new_empty(0) for name in names)


def _blank(specs: dict[str, Spec], tensors: Tensors) -> Tensors:
    return {name: tensors["q"].new_empty_strided(s.shape, s.strides, dtype=s.dtype) for name, s in specs.items()}


@torch.library.custom_op("flashtune::attention", mutates_args=(), schema=_schema(TENSOR_NAMES, None, 3))
def attention(*arguments: Any) -> tuple[torch.Tensor, ...]:
    tensors, options = unflatten(TENSOR_NAMES, arguments)
    return _in_order(FORWARD_RESULTS, passes.forward(tensors, options), tensors)


@attention.register_fake
def _(*arguments: Any) -> tuple[torch.Tensor, ...]:
    tensors, options = unflatten(TENSOR_NAMES, arguments)
    check(tensors, options)
    return _in_order(FORWARD_RESULTS, _blank(forward_specs(tensors, options), tensors), tensors)


@torch.library.custom_op(
    "flashtune::attention_backward", mutates_args=(), schema=_schema(BACKWARD_INPUTS, "mask_gradient", 5)
)
def attention_backward(*arguments: Any) -> tuple[torch.Tensor, ...]:
    tensors, options = unflatten(BACKWARD_INPUTS, arguments)
    return _in_order(BACKWARD_RESULTS, passes.backward(tensors, options, arguments[-1]), tensors)


@attention_backward.register_fake
def _(*arguments: Any) -> tuple[torch.Tensor, ...]:
    tensors, options = unflatten(BACKWARD_INPUTS, arguments)
    return _in_order(BACKWARD_RESULTS, _blank(backward_specs(tensors, options, arguments[-1]), tensors), tensors)


@torch.library.custom_op(
    "flashtune::append", mutates_args=("k", "v"), schema=_schema(APPEND_INPUTS, "interleaved", 1, ("k", "v"))
)
def append(*arguments: Any) -> torch.Tensor:
    tensors, options = unflatten(APPEND_INPUTS, arguments)
    return _in_order(("rotated_q",), passes.append(tensors, options, arguments[-1]), tensors)[0]


@append.register_fake
def _(*arguments: Any) -> torch.Tensor:
    tensors, options = unflatten(APPEND_INPUTS, arguments)
    check(tensors, options)
    return tensors["q"].new_empty(tensors["q"].shape if "rotary_cos" in tensors else 0)


def is_intercepted(tensors: Tensors) -> bool:
    """Whether something must see the operator. If not, calling the pass directly saves tens of microseconds."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        return True
    for tensor in tensors.values():
        if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
            return True
    return tensors["q"].is_meta or torch._C._are_functorch_transforms_active()
