"""The gradient formula, registered with the custom op and with a cheaper function for plain eager calls."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from . import ops, passes
from .request import DIFFERENTIABLE, TENSOR_NAMES, Options, Tensors


def _save(ctx: Any, tensors: Tensors, options: Options, results: Tensors) -> None:
    saved = tensors | results
    ctx.names, ctx.options = tuple(saved), options
    ctx.save_for_backward(*saved.values())
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: torch.Tensor | None, d_lse: torch.Tensor | None) -> list[torch.Tensor | None]:
    """One for each of DIFFERENTIABLE, which are the first inputs."""
    tensors, options = dict(zip(ctx.names, ctx.saved_tensors, strict=True)), ctx.options
    wanted = dict(zip(DIFFERENTIABLE, ctx.needs_input_grad, strict=False))
    if not options.training or "block_table" in tensors:
        raise RuntimeError("attention over a paged cache, or traced with gradients off, has no backward pass")
    lse = tensors.pop("lse", None)
    tensors["d_out"] = torch.zeros_like(tensors["out"]) if d_out is None else d_out
    if d_lse is not None and options.wants_lse:
        tensors["d_lse"] = d_lse
    if ops.is_intercepted(tensors):
        flat = ops.attention_backward(*ops.flatten(ops.BACKWARD_INPUTS, tensors, options), wanted["attn_mask"])
        results = dict(zip(ops.BACKWARD_RESULTS, flat, strict=True))
    else:
        results = passes.backward(tensors, options, wanted["attn_mask"])
    if wanted["sinks"]:
        sinks = tensors["sinks"]
        weights = torch.where(lse == float("-inf"), 0.0, torch.exp(sinks[:, None] - lse))
        per_head = -(weights * results["delta"]).sum(-1)
        results["d_sinks"] = per_head.sum_to_size(sinks.shape).to(sinks.dtype)
    return [results[f"d_{name}"] if wanted[name] else None for name in DIFFERENTIABLE]


class EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Takes the tensors of DIFFERENTIABLE, so that autograd sees them, and then the request."""
        tensors, options = arguments[-2:]
        results = passes.forward(tensors, options)
        _save(ctx, tensors, options, results)
        return results["out"], results.get("lse")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: torch.Tensor | None, d_lse: torch.Tensor | None) -> tuple[Any, ...]:
        return *_gradients(ctx, d_out, d_lse), None, None


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    _save(ctx, *ops.unflatten(TENSOR_NAMES, inputs), dict(zip(ops.FORWARD_RESULTS, output, strict=True)))
    ctx.mark_non_differentiable(output[2])


def _backward(ctx: Any, d_out: torch.Tensor | None, d_lse: torch.Tensor | None, _: Any) -> tuple[Any, ...]:
    return *_gradients(ctx, d_out, d_lse), *[None] * (len(ctx.needs_input_grad) - len(DIFFERENTIABLE))


ops.attention.register_autograd(_backward, setup_context=_setup_context)
