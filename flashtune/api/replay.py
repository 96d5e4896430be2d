"""Traces a `score_mod` or a `mask_mod` as PyTorch's own operator has it: as a graph that takes its tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .tape import Gradients
from .tracing import Traced, Tracer, trace


class _Replay(Tracer):
    """Records each node of a graph of ATen's or of PyTorch's functions. It computes nothing."""

    is_grad_enabled = True

    def placeholder(self) -> object:
        return object()

    def gradients(self) -> Gradients:
        return "on" if self.is_grad_enabled else "off"

    def run(self, module: fx.GraphModule, captured: Sequence[Any]) -> Any:
        given, values = iter((*self.arguments(), *captured)), dict[fx.Node, Any]()
        for node in module.graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = getattr(module, node.target)
            elif node.target is torch._C._set_grad_enabled:
                self.is_grad_enabled = args[0] or not torch.is_grad_enabled()
            elif node.op != "output":
                target = getattr(Tensor, node.target) if node.op == "call_method" else node.target
                values[node] = self.record(target, args, kwargs)
        return args[0][0] if isinstance(args[0], (tuple, list)) else args[0]


def replay(function: Any, role: str, captured: Sequence[Any], device: torch.device) -> Traced:
    if not isinstance(function, fx.GraphModule):
        return trace(lambda *arguments: function(*arguments, *captured), role, device)
    tracer = _Replay(role, device)
    is_compiled = torch._guards.TracingContext.try_get() is not None
    return tracer.finish(tracer.run(function, captured), may_round=not is_compiled)
