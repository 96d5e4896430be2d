"""The functions of FlashAttention-3's `flash_attn_interface`. Its scheduling hints have no effect here.

These refuse an argument that flashtune's kernels lack, so that a real FlashAttention-3 keeps such a call.
"""

from typing import Any

from torch import Tensor

from ...api import flash_attn as version_2
from .low_level import refuse

_Window = tuple[int, int]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: _Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    refuse({"qv": qv, "attention_chunk": attention_chunk})
    more: dict[str, Any] = {
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
        "return_lse": return_attn_probs,
    }
    scoring = softmax_scale, causal, window_size, softcap
    return version_2.flash_attn_func(q, k, v, 0.0, *scoring, None, deterministic, **more)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: _Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    settings = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    q, k, v = unpack(qkv, num_heads_q)
    return flash_attn_func(q, k, v, *settings, deterministic=deterministic, return_attn_probs=return_attn_probs)


def unpack(qkv: Tensor, heads: int | None) -> tuple[Tensor, ...]:
    """With `heads`, which counts those of Q, the heads of Q, K and V lie along one axis."""
    return (qkv[:, :, :heads], *qkv[:, :, heads:].chunk(2, 2)) if heads and qkv.ndim == 4 else qkv.unbind(-3)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: _Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    refuse({"qv": qv, "attention_chunk": attention_chunk, "seqused_q": seqused_q})
    more: dict[str, Any] = {
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
        "return_lse": return_attn_probs,
    }
    packed = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scoring = softmax_scale, causal, window_size, softcap
    return version_2.flash_attn_varlen_func(*packed, 0.0, *scoring, None, deterministic, seqused_k=seqused_k, **more)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    refuse({"qv": qv, "attention_chunk": attention_chunk, "cu_seqlens_k_new": cu_seqlens_k_new})
    refuse({"rotary_seqlens": rotary_cos is not None and rotary_seqlens is not None})
    refuse({"cache_batch_idx with page_table": cache_batch_idx is not None and page_table is not None})
    scoring = softmax_scale, causal, window_size, softcap
    more: dict[str, Any] = {"k_descale": k_descale, "v_descale": v_descale, "return_lse": return_softmax_lse}
    if cu_seqlens_q is None:
        refuse({"q_descale": q_descale, "q in FP8": q.element_size() == 1})
        cache = k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad
        settings = page_table, *scoring, rotary_interleaved, None, num_splits
        return version_2.flash_attn_with_kvcache(q, *cache, *settings, **more)
    is_step = page_table is not None and isinstance(cache_seqlens, Tensor)  # This is how serving engines call it.
    is_step = is_step and all(x is None for x in (k, v, rotary_cos, rotary_sin, cache_leftpad))
    refuse({"cu_seqlens_q with more, or less, than page_table and a tensor of cache_seqlens": not is_step})
    more |= {"q_descale": q_descale, "block_table": page_table, "seqused_k": cache_seqlens}
    packed = q, k_cache, v_cache, cu_seqlens_q, None, max_seqlen_q or len(q), 0
    return version_2.flash_attn_varlen_func(*packed, 0.0, *scoring, None, num_splits > 0, **more)
