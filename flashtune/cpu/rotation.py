"""The rotary embedding's rotation, in plain PyTorch."""

import torch
from torch import Tensor


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`x` is (..., heads, dim), and `cos` and `sin` are (..., pairs). Columns past the pairs stay as they are."""
    pairs, wide = cos.shape[-1], torch.promote_types(x.dtype, torch.float32)
    if 2 * pairs > x.shape[-1]:
        raise ValueError(f"cos has {pairs} pairs of columns, but the head dim is only {x.shape[-1]}")
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    first, second = x[..., : 2 * pairs].to(wide).unflatten(-1, shape).unbind(axis)
    cos, sin = cos[..., None, :].to(wide), sin[..., None, :].to(wide)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1)


def rotate_at(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`cos` and `sin` are tables with a row for each position. A position that they lack gives NaN."""
    rows = positions.clamp(0, len(cos) - 1)
    return rotate(x, cos[rows].where((rows == positions)[..., None], torch.nan), sin[rows], interleaved)
