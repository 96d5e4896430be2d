"""Where all public functions meet: autocast, the dropout seed, and the route to the forward pass."""

import operator
from typing import Any

import torch

from . import ops, passes
from .autograd import EagerAttention
from .checks import caller_name, require_tensor
from .request import DIFFERENTIABLE, TENSOR_NAMES, Options, Tensors


def number(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def integer(name: str, value: Any) -> int:
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    return operator.index(value)


def window_reach(window_size: Any) -> tuple[int, int]:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise ValueError(f"window_size is {window_size!r}; expected (left, right), with -1 for no limit")
    left, right = window_size
    return -1 if left is None else integer("window_size", left), -1 if right is None else integer("window_size", right)


def require_tensors(tensors: Tensors, options: Options) -> None:
    for name, tensor in tensors.items():
        if type(tensor) is not torch.Tensor or tensor.is_nested:
            require_tensor(caller_name(name, tensors, options), tensor)


def autocast_dtype(q: torch.Tensor) -> torch.dtype | None:
    kind = "cuda" if q.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) and q.dtype != torch.float64 else None


def _autocast(tensors: Tensors, options: Options) -> None:
    dtype = autocast_dtype(tensors["q"])
    names = [name for name in ("q", "k", "v") if name in tensors] if dtype else []
    # flash-attn leaves 16-bit inputs of one dtype as they are. PyTorch casts all.
    if options.sdpa or any(tensors[n].dtype != tensors["q"].dtype or tensors[n].dtype == torch.float32 for n in names):
        for name in names:
            if tensors[name].is_floating_point():
                tensors[name] = tensors[name].to(dtype)


def attend(tensors: Tensors, options: Options) -> tuple[torch.Tensor, Any]:
    """The output, and the log-sum-exp if `options` wants it."""
    require_tensors(tensors, options)
    if not options.cached:
        _autocast(tensors, options)
        if options.dropout > 0:
            tensors["seed"] = torch.randint(-(2**31), 2**31 - 1, (3,), dtype=torch.int32, device=tensors["q"].device)
        if torch.is_grad_enabled() and any(tensors[n].requires_grad for n in DIFFERENTIABLE if n in tensors):
            options = options._replace(training=True, wants_lse=options.wants_lse or "sinks" in tensors)
    if ops.is_intercepted(tensors):
        if not options.training:
            tensors = {name: tensor.detach() for name, tensor in tensors.items()}
        return ops.attention(*ops.flatten(TENSOR_NAMES, tensors, options))[:2]
    if options.training:
        return EagerAttention.apply(*map(tensors.get, DIFFERENTIABLE), tensors, options)
    results = passes.forward(tensors, options)
    return results["out"], results.get("lse")
