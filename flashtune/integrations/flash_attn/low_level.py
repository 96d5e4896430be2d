"""The two passes with no autograd between them, as ring-attention libraries and PyTorch's operators call them."""

from typing import Any

import torch
from torch import Tensor

from ...api.attend import draw_seed
from ...api.flash_attn import flash_attn_lse
from ...core.errors import FlashtuneError
from ...runtime import parts, passes
from ...runtime.request import Options, Tensors


class NotTakenError(FlashtuneError):
    """An argument of flash-attn's that flashtune does not have."""


def refuse(arguments: dict[str, Any]) -> None:
    """Each must be absent, 0 or False."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) or value:
            raise NotTakenError(f"flashtune, which stands in for flash-attn here, does not take `{name}`")


@torch._disable_dynamo
def forward(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """The output, its LSE, and the dropout seed as two int64."""
    state = torch.zeros(4, dtype=torch.int32, device=tensors["q"].device)
    if options.dropout:
        tensors["seed"] = state[:3].copy_(draw_seed(tensors["q"]))
    results = passes.forward(tensors, options._replace(wants_lse=True))
    return results["out"], flash_attn_lse(results["lse"]), state.view(torch.int64)


@torch._disable_dynamo
def backward(
    tensors: Tensors, options: Options, d_out: Tensor, out: Tensor, lse: Tensor, state: Tensor | None
) -> Tensors:
    """`out` and `lse` may be of more keys than `tensors` holds."""
    q = tensors["q"]
    per_row = (q.shape[1], q.shape[0]) if "cu_seqlens_q" in tensors else (q.shape[0], q.shape[2], q.shape[1])
    rows = (*q.shape[:-1], tensors["v"].shape[-1])
    for name, tensor, shape in (("dout", d_out, rows), ("out", out, rows), ("softmax_lse", lse, per_row)):
        if tensor.shape != shape or tensor.device != q.device:
            raise ValueError(f"{name} is {tuple(tensor.shape)} on {tensor.device}; expected {shape} on {q.device}")
    if options.dropout:
        if state is None:
            raise ValueError("with dropout, the backward pass needs the rng_state of the forward pass")
        tensors["seed"] = state.view(torch.int32)[:3]
    statistics = parts.statistics_of(lse.to(torch.promote_types(q.dtype, torch.float32)))
    return parts.backward_of_part(tensors | {"d_out": d_out, "out": out, "statistics": statistics}, options)
