"""The rotary embedding's helpers. A name that ends in an underscore works in place."""

from typing import Any

import torch
from torch import Tensor

from flashtune.cpu.rotation import rotate

from ..ops.triton.rotary import apply_rotary


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Every pair, turned by a right angle."""
    ones = x.new_ones(x.shape[-1] // 2)
    return rotate(x[..., None, :], 0 * ones, ones, interleaved)[..., 0, :]


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    return rotate(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    rotated = apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved)
    return _written(x, rotated) if inplace else rotated


apply_rotary_emb_func = apply_rotary_emb


def _written(x: Tensor, result: Tensor) -> Tensor:
    """As in flash-attn, autograd does not see the write, so `x` may be a leaf or any view. Use what this returns."""
    x.data.copy_(result.detach())
    return result if result.requires_grad else x


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """`qkv` is (batch, seq, 3, heads, dim), or with `num_heads_q` (batch, seq, the heads of all three, dim)."""
    if qkv.ndim == 4 and num_heads_q is None:
        raise ValueError("a qkv with four axes needs num_heads_q")
    heads, joined = qkv.shape[3] if qkv.ndim == 5 else num_heads_q, qkv.flatten(2, -2)
    k, v = joined[:, :, heads:].chunk(2, 2)
    q = apply_rotary(joined[:, :, :heads], cos, sin, seqlen_offsets, interleaved=interleaved)
    tables = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    k = apply_rotary(k, *tables, seqlen_offsets, interleaved=interleaved)
    return _written(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """`kv` is (batch, seq, 2, heads, dim)."""
    k = apply_rotary(kv[:, :, 0], cos, sin, seqlen_offsets, interleaved=interleaved)
    return _written(kv, torch.stack([k, kv[:, :, 1]], 2))


class RotaryEmbedding(torch.nn.Module):
    """Models subclass this and read its private tables, so those keep flash-attn's names. There is no xPos."""

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        if scale_base is not None or not pos_idx_in_fp32:
            raise ValueError("flashtune, which stands in for flash-attn here, takes no scale_base or 16-bit positions")
        self.dim, self.base, self.interleaved, self.scale, self.scale_base = dim, float(base), interleaved, None, None
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached = self._sin_cached = torch.empty(0)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return self.base ** torch.arange(0, -self.dim, -2, device=device, dtype=torch.float32).div(self.dim)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        held = self._cos_cached
        if seqlen <= len(held) and (held.device, held.dtype) == (device, dtype):
            return
        with torch.inference_mode(False):  # or a later training step could not save the tables
            exact = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
            angles = torch.arange(seqlen, device=device)[:, None] * exact.to(device)
            self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """With `kv`, `qkv` holds only the queries, and both are returned."""
        if max_seqlen is None:
            max_seqlen = qkv.shape[1] + int(torch.as_tensor(seqlen_offset).max())
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        cos, sin, interleaved = self._cos_cached, self._sin_cached, self.interleaved
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, None, None, interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos, sin, interleaved, seqlen_offset)
