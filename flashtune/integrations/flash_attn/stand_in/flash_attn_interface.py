"""flashtune's stand-in for FlashAttention-3."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from flashtune.api.merge import merge_attention
from flashtune.integrations.flash_attn import repacking, version_3
from flashtune.integrations.flash_attn.low_level import NotTakenError

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def _either(direct: Callable[..., Any], repacked: Callable[[Any], Any]) -> Callable[..., Any]:
    defaults = {name: parameter.default for name, parameter in inspect.signature(direct).parameters.items()}

    @functools.wraps(direct, assigned=("__name__", "__qualname__"))
    def attention(*args: Any, **kwargs: Any) -> Any:
        try:
            return direct(*args, **kwargs)
        except NotTakenError:  # It is raised before anything is written.
            pass
        return repacked(SimpleNamespace(**{**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}))

    return attention


flash_attn_func = _either(version_3.flash_attn_func, repacking.attend_batch)
flash_attn_qkvpacked_func = _either(version_3.flash_attn_qkvpacked_func, repacking.attend_qkv)
flash_attn_varlen_func = _either(version_3.flash_attn_varlen_func, repacking.attend_packed)
flash_attn_with_kvcache = _either(version_3.flash_attn_with_kvcache, repacking.attend_cache)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Joins (splits, batch, queries, heads, dim) by LSEs of (splits, batch, queries, heads)."""
    merged, lse = merge_attention(out_partial, lse_partial.mT)
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *settings: Any,
    **named: Any,
) -> Tensor:
    """flashtune's kernels schedule their work on the device as they run, so no call reads this tensor."""
    return cache_seqlens.new_zeros(1)
