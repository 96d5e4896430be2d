"""The functions of flash-attn 2, with its argument names, order, layout and meaning."""

import inspect
import operator
from collections.abc import Callable, Mapping, Set
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from ..runtime.request import Options, Tensors
from .attend import Function, attend, attend_into, is_captured, is_traced, number, public

_PACKED: Any = ...  # in place of k or v: it is packed into the argument before
_MAKE_FX = torch._C._TorchDispatchModeKey.PROXY
_Scoring = tuple[float | None, bool, int, int, tuple[tuple[str, float], ...]]  # the first five fields of `Options`


@public
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    attn_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """Exact attention: softmax(q kᵀ · softmax_scale) v, in memory linear in the sequence length.

    Query i stands at key position p = i + keys - queries. A query that sees no key gives zeros. The result is
    (batch, queries, heads, V dim), in the dtype of q.

    Args:
        q: (batch, queries, heads, dim), in float16, bfloat16 or float32.
        k: (batch, keys, KV heads, dim). Query head h reads KV head h // (heads / KV heads).
        v: (batch, keys, KV heads, V dim).
        dropout_p: the share of probabilities to drop, drawn from PyTorch's generator. Pass 0 for evaluation.
        softmax_scale: 1 / sqrt(dim) by default.
        causal: keep the keys j <= p.
        window_size: (left, right) keeps the keys p - left <= j <= p + right; -1 is no limit. Any sequence,
            array or tensor of two integers will do.
        softcap: if positive, a scaled score s becomes softcap · tanh(s / softcap).
        alibi_slopes: (heads,) or (batch, heads); adds -slope · |p - j|. They have no gradient.
        deterministic: give the same gradients, bit for bit, on every run, and a sequence the same output in any batch.
        return_attn_probs: return (out, lse, None), with lse = +inf on an empty row, as flash-attn does.
        attn_mask: bool (True keeps) or additive, broadcast to (batch, heads, queries, keys). Differentiable.
        sinks: (heads,), a logit that joins each row's softmax and has no value. Differentiable.
        return_lse: return (out, lse). The natural log-sum-exp is float32 (batch, heads, queries), differentiable,
            and -inf on an empty row.
        k_descale: float32, broadcast to (batch, KV heads), for k and v in torch.float8_e4m3fn. A key is its FP8 value
            times this. `v_descale` is alike, and so is `q_descale`: q may be FP8 too, and the result is then bfloat16.
            FP8 has no backward pass.
    """
    tensors = {"q": q, "k": k, "v": v}
    if attn_mask is not None or sinks is not None or alibi_slopes is not None:
        add_given(tensors, attn_mask=attn_mask, sinks=sinks, alibi_slopes=alibi_slopes)
    if q_descale is not None or k_descale is not None or v_descale is not None:
        add_given(tensors, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    scoring = read_scoring(tensors, softmax_scale, causal, window_size, softcap)
    return _attend(tensors, scoring, dropout_p, deterministic, return_attn_probs, return_lse)


@public
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on sequences that are packed end to end, as (tokens, heads, dim).

    Sequence b is rows cu_seqlens[b] to cu_seqlens[b + 1]; the offsets are int32. Rows that no sequence owns give
    zeros and get zero gradients. The log-sum-exp is (heads, tokens). Spare offsets at the end may be 0 or -1. A wrong
    offset, length or page number makes its sequence NaN, and so may a `max_seqlen_q` that is too small.

    Args:
        block_table: int32 (batch, pages of a sequence). Then k and v are a paged cache of shape
            (pages, page_size, KV heads, dim), the batch may mix prefill and decoding, and there is no backward pass.
        seqused_k: int32 (batch,), the number of each sequence's keys that count. With it and `block_table`,
            `cu_seqlens_k` may be None.
        out: is filled with the result, and returned. There is then no backward pass.
    """
    if v is _PACKED and block_table is not None:
        raise TypeError("a packed QKV or KV takes no block_table")
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q}
    if seqused_k is not None and block_table is not None:
        cu_seqlens_k = None
    add_given(tensors, cu_seqlens_k=cu_seqlens_k, cache_seqlens=seqused_k, block_table=block_table)
    add_given(
        tensors, sinks=sinks, alibi_slopes=alibi_slopes, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale
    )
    scoring = read_scoring(tensors, softmax_scale, causal, window_size, softcap)
    longest = _longest("max_seqlen_q", max_seqlen_q), _longest("max_seqlen_k", max_seqlen_k)
    return _attend(tensors, scoring, dropout_p, deterministic, return_attn_probs, return_lse, *longest, out=out)


def _with_settings_of(model: Callable[..., Any]) -> Callable[[Function], Function]:
    """Spell out `*settings, **named` in a function's signature: they are the optional arguments of `model`."""
    signature = inspect.signature(model)
    settings = [p for p in signature.parameters.values() if p.default is not p.empty and p.name != "block_table"]

    def spell_out(function: Any) -> Any:
        own = list(inspect.signature(function).parameters.values())[:-2]
        function.__signature__ = signature.replace(parameters=own + settings)
        return function

    return spell_out


@_with_settings_of(flash_attn_func)
def flash_attn_qkvpacked_func(qkv: Tensor, *settings: Any, **named: Any) -> Any:
    """`flash_attn_func` on `qkv` of shape (batch, seq, 3, heads, dim)."""
    return flash_attn_func(qkv, _PACKED, _PACKED, *settings, **named)


@_with_settings_of(flash_attn_func)
def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *settings: Any, **named: Any) -> Any:
    """`flash_attn_func` on `kv` of shape (batch, keys, 2, KV heads, dim)."""
    return flash_attn_func(q, kv, _PACKED, *settings, **named)


@_with_settings_of(flash_attn_varlen_func)
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *settings: Any, **named: Any
) -> Any:
    """`flash_attn_varlen_func` on `qkv` of shape (tokens, 3, heads, dim)."""
    sequences = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(qkv, _PACKED, _PACKED, *sequences, *settings, **named)


@_with_settings_of(flash_attn_varlen_func)
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *settings: Any,
    **named: Any,
) -> Any:
    """`flash_attn_varlen_func` on `kv` of shape (tokens, 2, KV heads, dim)."""
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return flash_attn_varlen_func(q, kv, _PACKED, *sequences, *settings, **named)


@public
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    draft_mask: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Append `k` and `v` to a cache in place, and attend to the cache. There is no backward pass.

    It never waits for the GPU, so one captured CUDA graph serves while `cache_seqlens` changes in place. Arguments
    that are not listed mean what they do in `flash_attn_func`.

    Args:
        k_cache: (batch, capacity, KV heads, dim), or with `block_table` (pages, page_size, KV heads, dim).
            In the dtype of q, or torch.float8_e4m3fn. `v_cache` is alike. For MLA the dim is 576, and
            `v_cache` is `k_cache[..., :512]`.
        k: (batch, new tokens, KV heads, dim), written at `cache_seqlens`. `v` is alike.
        rotary_cos: (positions, rotary_dim / 2), as is `rotary_sin`. New key t is rotated at cache_seqlens + t; so is
            query t if the call is causal or windowed, and otherwise every query is rotated at cache_seqlens.
        cache_seqlens: the lengths before the append, left pad included: an int or int32 (batch,). None is the whole
            cache. Tokens that would land outside the cache are an error for an int. For a tensor they make their
            sequence's result NaN, as does any length, row or page out of range; a negative row or page holds no keys.
        cache_batch_idx: int32 (batch,), the row of the cache that each sequence uses.
        cache_leftpad: int32 (batch,), the first position of each sequence that holds a token.
        block_table: int32 (batch, pages of a sequence). Any page size will do.
        rotary_interleaved: pair the columns (0, 1), (2, 3), ... rather than (0, rotary_dim / 2), ...
        num_splits: at most how many splits of each sequence's keys to make (split-KV), which gives a sequence the
            same bits in any batch. 0 or less chooses.
        return_softmax_lse: return (out, lse), with lse = +inf on an empty row, as flash-attn does.
        k_descale: float32, broadcast to (batch, KV heads). A key is its FP8 value times this; new keys are divided
            by it, and saturate at 448. `v_descale` is alike.
        draft_mask: bool, broadcast to (batch, queries, queries): which of the cache's last `queries` tokens each
            query sees. It hides no earlier token. A window, ALiBi and the rotation go by a token's depth in the tree.
        out: is filled with the result, and returned.
    """
    tensors = {"q": q, "k": k_cache, "v": v_cache}
    add_given(tensors, sinks=sinks, alibi_slopes=alibi_slopes, k_descale=k_descale, v_descale=v_descale)
    add_given(tensors, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad, block_table=block_table)
    if draft_mask is not None:
        tensors["draft_mask"] = draft_mask
    length = -1
    if isinstance(cache_seqlens, Tensor):
        tensors["cache_seqlens"] = cache_seqlens
    elif cache_seqlens is not None:
        length = _integer("cache_seqlens", cache_seqlens, least=0)
    if k is not None or v is not None or rotary_cos is not None or rotary_sin is not None:
        if (rotary_cos is None) != (rotary_sin is None):
            raise ValueError("rotary_cos and rotary_sin must be given together")
        if k is None or v is None:
            raise ValueError("k and v must be given together, and rotary_cos and rotary_sin need them")
        if cache_seqlens is None:
            raise ValueError("cache_seqlens must say where to append k and v")
        add_given(tensors, new_k=k, new_v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    options = Options(
        *read_scoring(tensors, softmax_scale, causal, window_size, softcap),
        wants_lse=bool(return_softmax_lse or return_lse),
        cached=True,
        cache_length=length,
        appended=_integer("the length of k", k.shape[1]) if isinstance(k, Tensor) and k.ndim > 1 else 0,
        splits=max(_integer("num_splits", num_splits), 0),
        interleaved=bool(rotary_interleaved),
    )
    out, lse = attend(tensors, options) if out is None else attend_into(out, tensors, options)
    return (out, lse) if return_lse else (out, flash_attn_lse(lse)) if return_softmax_lse else out


def add_given(tensors: Tensors, **optional: Tensor | None) -> None:
    for name, tensor in optional.items():
        if tensor is not None:
            tensors[name] = tensor


def flash_attn_lse(lse: Tensor) -> Tensor:
    """flash-attn marks an empty row with +inf."""
    return torch.where(lse == float("-inf"), float("inf"), lse)


def _attend(
    tensors: Tensors,
    scoring: _Scoring,
    dropout_p: Any,
    deterministic: Any,
    probs: Any,
    wants_lse: Any,
    *longest: Any,
    out: Tensor | None = None,
) -> Any:
    if probs and wants_lse:
        raise ValueError("return_attn_probs and return_lse both return the log-sum-exp; pass only one")
    if tensors["v"] is _PACKED:
        tensors = {name: tensor for name, tensor in tensors.items() if tensor is not _PACKED}
    dropout = dropout_p if type(dropout_p) is float else number("dropout_p", dropout_p, tensors)
    options = Options(*scoring, dropout, bool(deterministic), bool(probs or wants_lse), *longest)
    out, lse = attend(tensors, options) if out is None else attend_into(out, tensors, options)
    if probs:
        return out, flash_attn_lse(lse), None
    return (out, lse) if wants_lse else out


def read_scoring(tensors: Tensors, scale: Any, causal: Any, window_size: Any, softcap: Any) -> _Scoring:
    """Reads these arguments in any form that flash-attn takes. A softcap of 0 or less is off."""
    if type(window_size) is not tuple:
        if hasattr(window_size, "flatten"):  # a tensor or an array
            window_size = window_size.flatten().tolist()
        if hasattr(window_size, "__len__") and not isinstance(window_size, (str, Set, Mapping)):
            window_size = tuple(window_size)
    if not isinstance(window_size, tuple) or len(window_size) != 2:
        raise ValueError(f"window_size is {window_size!r}; expected (left, right), with -1 for no limit")
    left, right = window_size
    if type(left) is not int or type(right) is not int:
        left, right = (-1 if size is None else _integer("window_size", size) for size in window_size)
    scale = None if scale is None else number("softmax_scale", scale, tensors)
    softcap = softcap if type(softcap) is float else number("softcap", softcap, tensors)
    return scale, bool(causal), left, right, () if softcap <= 0 else (("softcap", softcap),)


def _integer(name: str, value: Any, least: int | None = None) -> int:
    if not isinstance(value, (int, torch.SymInt)):
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_floating_point():
            value = int(value.item())
        elif isinstance(value, Tensor) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an int, not {type(value).__name__}")
        else:
            value = operator.index(value)
    if least is not None and value < least:
        raise ValueError(f"{name} is {value}; expected {least} or more")
    return value


def _longest(name: str, value: Any) -> int:
    """A bound on the sequences' lengths. A tensor that has no value yet gives way to the number of tokens."""
    if type(value) is int:
        return value
    if isinstance(value, Tensor):
        absent = is_traced() or value.is_meta or isinstance(value, FakeTensor) or torch._C._get_dispatch_mode(_MAKE_FX)
        if absent or is_captured(value):
            return 2**31 - 1
    return _integer(name, value)
