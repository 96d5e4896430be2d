"""Gives a second derivative to the calls that stay with PyTorch's fused kernels, which have none.

No forward call can know that one will be wanted. So the first backward pass with `create_graph=True` hooks the fused
backward operators. Each still computes its own gradients, and leaves a node that runs flashtune's double backward.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function

from ...api.sdpa import read_arguments
from ...intercept.dispatcher import Arguments, namer, register
from ...intercept.sdpa import CUDNN, EFFICIENT, FLASH
from ...ops.autograd import Node, redispatcher, wants_gradient
from ...ops.second_order import backward_rule
from ...ops.tangents import has_tangent
from ...runtime import passes, routes
from ...runtime.request import Options, Tensors
from . import verdict

_BACKENDS = {FLASH: "AutogradCUDA", EFFICIENT: "AutogradCUDA", CUDNN: "AutogradCUDA", f"{FLASH}_for_cpu": "AutogradCPU"}
_GRADIENTS = ("d_q", "d_k", "d_v", "d_attn_mask")


def install(undo: ExitStack) -> None:
    """The switch calls this when it first leaves a call to PyTorch."""
    run_backward: Any = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
    hook_operators = cache(partial(_hook_operators, undo))

    @wraps(run_backward)
    @routes.hidden_from_dynamo
    def run(outputs: Any, gradients: Any, retain_graph: bool, create_graph: bool, *args: Any, **kwargs: Any) -> Any:
        if create_graph:
            hook_operators()
        return run_backward(outputs, gradients, retain_graph, create_graph, *args, **kwargs)

    undo.callback(setattr, torch.autograd, "_engine_run_backward", run_backward)
    torch.autograd._engine_run_backward = run  # type: ignore[attr-defined, assignment]


def _hook_operators(undo: ExitStack) -> None:
    for backend, key in _BACKENDS.items():
        operator = getattr(torch.ops.aten, f"_scaled_dot_product_{backend}_backward").default
        theirs = torch.library.get_kernel(operator, key)
        register(operator, _kernel_of(operator, theirs, backend == FLASH), key, undo, with_keyset=True)


def _request(given: Arguments, is_flash: bool) -> tuple[Tensors, Options] | None:
    """The call as flashtune's, if it has one. Its dropout mask is unknown, and a ring passes only some of the keys."""
    d_out, q, k, v = [*given.values()][:4]
    mask, node = given.get("attn_mask", given.get("attn_bias")), torch._C._current_autograd_node()
    is_whole = node is not None and node.name().startswith("ScaledDotProduct") and not passes.in_context_parallel()
    if given["dropout_p"] or not is_whole or q.is_nested or not verdict.are_known((d_out, q, k, v)):
        return None
    if is_flash and given["is_causal"] and q.shape[2] != k.shape[2]:  # this operator's diagonal is the other one
        return None
    tensors, options, _ = read_arguments(q, k, v, mask, 0.0, given["is_causal"], given["scale"], True)
    return tensors | {"d_out": d_out}, options


def _kernel_of(operator: Any, theirs: Any, is_flash: bool) -> Callable[..., Any]:
    by_name = namer(operator)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        is_wanted = wants_gradient(args) and not has_tangent(args)
        if not (request := is_wanted and _request(by_name(*args, **kwargs), is_flash)):
            return theirs.call_boxed(keys, *args, **kwargs)
        (tensors, options), run = request, partial(redispatcher(operator, keys), *args, **kwargs)
        with enable_single_level_autograd_function():
            return _FusedBackward.apply(run, options, (*tensors,), *tensors.values())  # type: ignore[attr-defined]

    return kernel


class _FusedBackward(Node):
    @staticmethod
    def forward(ctx: Any, run: Any, options: Options, names: tuple[str, ...], *inputs: Tensor) -> Any:
        ctx.options, ctx.names = options, names
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return (*run(),)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        incoming = {name: one for name, one in zip(_GRADIENTS, cotangents, strict=False) if one is not None}
        wanted = [name for name, need in zip(ctx.names, ctx.needs_input_grad[3:], strict=True) if need]
        tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        found = backward_rule(tensors, ctx.options, incoming, wanted) if incoming else {}
        return None, None, None, *(found.get(name) if name in wanted else None for name in ctx.names)
