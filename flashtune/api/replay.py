"""Traces a `score_mod` or a `mask_mod` as PyTorch's own operator has it: as a graph that takes its tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .tracing import Traced, Tracer, Value


class _Replay(fx.Interpreter):
    """Runs a graph of ATen's or of PyTorch's functions on flashtune's proxies. It computes nothing."""

    def __init__(self, module: fx.GraphModule, tracer: Tracer) -> None:
        super().__init__(module)
        self.tracer = tracer

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name, like = target.__name__.partition(".")[0], self.tracer.arguments()[0]
        if name in ("full", "scalar_tensor", "tensor", "ones", "zeros"):
            value = {"ones": 1, "zeros": 0}.get(name, args[-1])
            return torch.full_like(like, value, dtype=kwargs.get("dtype") or type(value))  # type: ignore[arg-type]
        if name in ("convert_element_type", "_to_copy"):
            return self.call_method("to", args, kwargs)
        return self.tracer.create_proxy("call_function", target, args, kwargs)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_method", target, args, kwargs)


def replay(function: Any, role: str, captured: Sequence[Any], device: torch.device) -> Traced:
    tracer = Tracer(role, device)
    run = _Replay(function, tracer).run if isinstance(function, fx.GraphModule) else function
    result = run(*tracer.arguments(), *captured)
    return tracer.finish(result if isinstance(result, (Value, Tensor)) else result[0])
