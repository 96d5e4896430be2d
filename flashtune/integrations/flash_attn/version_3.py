"""The functions of FlashAttention-3's `flash_attn_interface`. Its scheduling hints have no effect here."""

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
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False, **more: Any
) -> Any:
    """With `num_heads_q`, the heads of Q, K and V lie along one axis."""
    if heads := more.pop("num_heads_q", None):
        q, k, v = qkv[:, :, :heads], *qkv[:, :, heads:].chunk(2, 2)
    else:
        q, k, v = qkv.unbind(-3)
    return flash_attn_func(q, k, v, softmax_scale, causal, **more)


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
    *,
    page_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    scheduler_metadata: Tensor | None = None,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    **more: Any,
) -> Any:
    """The arguments in `more` are named as in flash-attn 2."""
    refuse({name: more.pop(name, None) for name in ("qv", "cu_seqlens_k_new", "rotary_seqlens", "attention_chunk")})
    more |= {"block_table": page_table, "return_lse": return_softmax_lse}
    offsets, longest = more.pop("cu_seqlens_q", None), more.pop("max_seqlen_q", None)
    if offsets is not None:
        return _packed_step(q, k_cache, v_cache, offsets, longest or len(q), k=k, v=v, **more)
    refuse({"q_descale": more.pop("q_descale", None)})
    return version_2.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, **more)


def _packed_step(q: Tensor, k_cache: Tensor, v_cache: Tensor, offsets: Tensor, longest: int, **more: Any) -> Any:
    """A serving step, as engines pass it to FlashAttention-3."""
    absent = "k", "v", "rotary_cos", "rotary_sin", "cache_batch_idx", "cache_leftpad"
    refuse({f"{name} with cu_seqlens_q": more.pop(name, None) for name in absent})
    lengths = more.pop("cache_seqlens", None)
    refuse(
        {
            "cu_seqlens_q without page_table and a tensor of cache_seqlens": more["block_table"] is None
            or not isinstance(lengths, Tensor)
        }
    )
    more.pop("rotary_interleaved", None)
    more |= {"seqused_k": lengths, "deterministic": more.pop("num_splits", 0) > 0}
    return version_2.flash_attn_varlen_func(q, k_cache, v_cache, offsets, None, longest, 0, **more)
