"""The attention function that transformers calls."""

from typing import Any

import torch
from torch import Tensor

from ...api.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ...api.flex import attend_under_mask
from ...core.errors import warn_once
from .batching import attend_in_step
from .pattern import Pattern

_UNSUPPORTED = ("indices", "block_indices", "head_mask", "cache", "sinks")


def _pattern_of(mask: Any, module: Any, q: Tensor, keys: int, more: dict[str, Any]) -> Pattern:
    """A mask says it all, as it does for eager attention. Only without one do the layer's own flags count."""
    queries = q.shape[1]
    if isinstance(mask, Pattern):
        mask = mask if mask.device == q.device else mask.to(q.device)
        fits = mask.shape[2:] == (queries, keys) or not (mask.causal or mask.function)
        if mask.function and (more.get("position_bias") is not None or mask.shape[0] != q.shape[0]):
            fits = False
        if mask.full is None and fits:
            return mask
        mask = mask.dense() if mask.full is None else mask.full
    pattern = Pattern(torch.Size((q.shape[0], 1, queries, keys)), q.dtype, q.device)
    if mask is not None:
        pattern.full = mask[:, None, None, -keys:] != 0 if mask.ndim == 2 else mask[..., :keys]
        return pattern
    # A layer that has no such flag, as Mllama's cross-attention, sees every key in eager attention.
    causal = getattr(module, "is_causal", False) if more.get("is_causal") is None else more["is_causal"]
    reach = (more.get("sliding_window") or 0) - 1
    pattern.causal, pattern.window = bool(causal), (reach, reach)
    if causal and 1 < queries < keys:  # the prefill of a static cache
        pattern.used_keys = queries
    return pattern


def _average_empty_rows(out: Tensor, lse: Tensor, v: Tensor) -> Tensor:
    """Eager attention gives a query that sees no key the mean of all values."""
    mean = v.mean(1, keepdim=True).repeat_interleave(out.shape[2] // v.shape[2], dim=2)
    return torch.where(lse.isneginf().mT[..., None], mean.to(out.dtype), out)


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return mask if bias is None else bias
    return torch.where(mask, bias, float("-inf")) if mask.dtype == torch.bool else mask + bias


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, positions, dim), and gives (batch, positions, heads, dim). Nothing is copied."""
    is_step = "read_index" in more
    for name in _UNSUPPORTED:
        if more.get(name) is not None and not (is_step and name == "cache"):
            raise ValueError(f"flashtune cannot run {type(module).__name__}: it does not support `{name}`")
    if more.get("output_attentions"):
        warn_once("output_attentions", "flashtune never forms the attention weights; use eager attention to see them")
    options: dict[str, Any] = {
        "softmax_scale": scaling,
        "softcap": more.get("softcap") or 0.0,
        "sinks": more.get("s_aux"),
    }
    if is_step:
        if more.get("position_bias") is not None:
            raise ValueError("flashtune cannot run continuous batching with a position bias")
        return attend_in_step(module, query, key, value, more, **options), None
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    if q.is_meta or not torch.is_autocast_enabled(q.device.type):
        q, k = q.to(v.dtype), k.to(v.dtype)
    pattern = _pattern_of(attention_mask, module, q, k.shape[1], more)
    mask = _with_bias(pattern.key_mask if pattern.full is None else pattern.full, more.get("position_bias"))
    leaks = q.shape[1] > 1 and "flashtune_padding_leaks" in getattr(module, "__dict__", ())
    if pattern.function:
        found = attend_under_mask(q, k, v, pattern.function, dropout, return_lse=leaks, **options)
        return _average_empty_rows(found[0], found[1], v) if leaks else found, None
    options |= {"causal": pattern.causal, "window_size": pattern.window}

    offsets = [more.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k")]
    q_offsets, k_offsets = (pattern.documents if given is None else given.int() for given in offsets)
    if q_offsets is not None and k_offsets is not None and pattern.full is None:
        if mask is not None:
            raise ValueError("flashtune cannot combine packed sequences with padding or a position bias")
        packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out = flash_attn_varlen_func(*packed, q_offsets, k_offsets, q.shape[1], k.shape[1], dropout, **options)
        return out.unflatten(0, q.shape[:2]), None
    if pattern.cache_lengths is not None:
        if mask is not None or dropout:
            raise ValueError("flashtune cannot compile the prefill of a static cache with a position bias or dropout")
        return flash_attn_with_kvcache(q, k, v, cache_seqlens=pattern.cache_lengths, **options), None
    all_values = v
    if pattern.used_keys is not None:
        k, v = k[:, : pattern.used_keys], v[:, : pattern.used_keys]
        mask = None if mask is None else mask[..., : pattern.used_keys]
    if mask is not None and leaks:
        out, lse = flash_attn_func(q, k, v, dropout, attn_mask=mask, return_lse=True, **options)
        return _average_empty_rows(out, lse, all_values), None
    return flash_attn_func(q, k, v, dropout, attn_mask=mask, **options), None
