"""The derivatives by the sinks. They need only a few numbers for each row, so they are plain PyTorch."""

from math import inf

import torch
from torch import Tensor

from ..runtime.request import Options, Tensors


def _row_dots(d_out: Tensor, rows: Tensor, options: Options) -> Tensor:
    """As ([batch,] heads, queries)."""
    wide = torch.promote_types(d_out.dtype, torch.float32)
    dots = (d_out.to(wide) * rows.to(wide)).sum(-1)
    return dots if options.sdpa else dots.mT


def delta_of(tensors: Tensors, options: Options) -> Tensor:
    """The backward pass's delta, in a form that can itself be differentiated."""
    return _row_dots(tensors["d_out"], tensors["out"], options) - tensors.get("d_lse", 0.0)


def _where_owned(tensors: Tensors, per_row: Tensor, other: Tensor | float) -> Tensor:
    """In a packed batch, d_out may hold anything in rows that no sequence owns."""
    if "cu_seqlens_q" not in tensors:
        return per_row
    offsets, rows = tensors["cu_seqlens_q"], torch.arange(per_row.shape[-1], device=per_row.device)
    owned = (rows >= offsets[0]) & (rows < offsets.max())  # spare slots at the end may hold 0 or -1
    return torch.where(owned, per_row, other)


def sinks_gradient(tensors: Tensors, lse: Tensor, delta: Tensor) -> Tensor:
    sinks, delta = tensors["sinks"], _where_owned(tensors, delta, -tensors.get("d_lse", 0.0))
    probabilities = torch.exp(sinks[:, None] - lse.masked_fill(lse == -inf, inf))
    per_head = -(probabilities * delta).sum(-1)
    return (per_head.sum(0) if per_head.ndim == 2 else per_head).to(sinks.dtype)


def sinks_gradient_tangent(tensors: Tensors, options: Options) -> Tensor:
    """While d_out stays fixed. A row that no sequence owns adds nothing, since its sink has all of the probability."""
    t_log_p = (tensors["t_sinks"][:, None] if "t_sinks" in tensors else 0.0) - tensors["t_lse"]
    terms = t_log_p * delta_of(tensors, options) + _row_dots(tensors["d_out"], tensors["t_out"], options)
    return sinks_gradient({name: tensors[name] for name in tensors.keys() - {"d_lse"}}, tensors["lse"], terms)
