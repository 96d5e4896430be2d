"""The rotary embedding by position, in plain PyTorch."""

import torch
from torch import Tensor

from flashtune.cpu.rotation import rotate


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
