"""Attention under transformers' continuous batching, which packs a step's sequences into one row."""

from typing import Any

import torch
from torch import Tensor

from ...api.flash_attn import flash_attn_varlen_func


def _updated(module: Any, key: Tensor, value: Tensor, more: dict[str, Any]) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Early releases leave the cache to the attention function. Gives what later ones pass to that."""
    cache, layer = more["cache"], module.layer_idx
    keys, values = cache.update(key, value, layer, more["read_index"], more["write_index"])
    window = cache.sliding_windows[layer]  # 1 is none
    offsets, longest = more["cu_seq_lens_k"], more["max_seqlen_k"]
    if isinstance(offsets, dict):
        offsets, longest = (
            by_kind["sliding_attention" if window > 1 else "full_attention"] for by_kind in (offsets, longest)
        )
    lengths = {"cu_seq_lens_k": offsets, "max_length_q": more["max_seqlen_q"], "max_length_k": longest}
    return keys, values, more | lengths | {"sliding_window": window if window > 1 else None}


def attend_in_step(
    module: Any, query: Tensor, key: Tensor, value: Tensor, more: dict[str, Any], **options: Any
) -> Tensor:
    """Takes (1, heads, tokens, dim). transformers gathers each sequence's keys from its own cache."""
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if "max_seqlen_q" in more:
        k, v, more = _updated(module, key, value, more)
    offsets, longest = (more["cu_seq_lens_q"].int(), more["cu_seq_lens_k"].int()), more["max_length_k"]
    if more["max_length_q"] > 1 and len(k) > len(q):  # as pages, the sequences that decode are scheduled as such
        options["block_table"] = offsets[1][:-1, None] + torch.arange(longest, dtype=torch.int32, device=q.device)
        k, v = k[:, None], v[:, None]
    options |= {"causal": True, "window_size": ((more.get("sliding_window") or 0) - 1, 0)}
    out = flash_attn_varlen_func(q.to(v.dtype), k.to(v.dtype), v, *offsets, more["max_length_q"], longest, **options)
    return out[None]
