"""The rotation itself, in plain PyTorch."""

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


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`x` is (batch, seq, heads, dim), or with `cu_seqlens` (tokens, heads, dim). `cos` and `sin` are by position."""
    positions = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is not None:
        sequence = torch.searchsorted(cu_seqlens[1:].contiguous(), positions, right=True)
        owned, sequence = sequence < len(cu_seqlens) - 1, sequence.clamp(max=len(cu_seqlens) - 2)
        offsets = seqlen_offsets[sequence] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
        positions = (positions - cu_seqlens[sequence] + offsets).where(owned, 0)
    elif isinstance(seqlen_offsets, Tensor):
        positions = positions + seqlen_offsets[:, None]
    elif len(positions) + seqlen_offsets > len(cos):
        raise ValueError(f"cos has {len(cos)} positions; expected at least {len(positions) + seqlen_offsets}")
    else:
        positions = positions + seqlen_offsets
    rotated = rotate(x, cos[positions], -sin[positions] if conjugate else sin[positions], interleaved)
    return x.copy_(rotated) if inplace else rotated
