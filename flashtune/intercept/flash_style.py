"""Reads a call of any function in the style of flash-attn: its versions 2 to 4, `varlen_attn`, and ATen's operators."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..runtime.request import Options, Tensors
from .dispatcher import Arguments

# By flashtune's name for a tensor or an option, the names that it has elsewhere. The first that is given counts.
_TENSORS = {
    "q": ("q", "query", "qkv"),
    "k": ("k_cache", "k", "key", "kv"),
    "v": ("v_cache", "v", "value"),
    "cu_seqlens_q": ("cu_seqlens_q", "cu_seq_q", "cum_seq_q", "cu_seqlens"),
    "cu_seqlens_k": ("cu_seqlens_k", "cu_seq_k", "cum_seq_k", "cu_seqlens"),
    "cache_seqlens": ("cache_seqlens", "seqused_k"),
    "cache_batch_idx": ("cache_batch_idx", "kv_batch_idx"),
    "block_table": ("block_table", "page_table"),
    "alibi_slopes": ("alibi_slopes",),
}
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "scale": (float, "softmax_scale", "scale"),
    "causal": (bool, "causal", "is_causal"),
    "left": (int, "window_size_left"),
    "right": (int, "window_size_right"),
    "dropout": (float, "dropout_p"),
    "deterministic": (bool, "deterministic"),
    "max_seqlen_q": (int, "max_seqlen_q", "max_q", "max_seqlen"),
    "max_seqlen_k": (int, "max_seqlen_k", "max_k", "max_seqlen"),
}
# What a backward pass takes besides the request: the output's gradient, the output, its LSE and the dropout seed.
_SAVED = (("dout", "grad_out"), ("out",), ("softmax_lse", "lse", "logsumexp"), ("rng_state",))
_ANY_LENGTH = 2**31 - 1


def _first(arguments: Arguments, names: Sequence[str]) -> Any:
    return next((arguments[name] for name in names if arguments.get(name) is not None), None)


def read_saved(arguments: Arguments) -> list[Any]:
    """What a backward pass is given beside its request, in the order of `_SAVED`."""
    return [_first(arguments, names) for names in _SAVED]


def read(arguments: Arguments) -> tuple[Tensors, Options]:
    """The request for the attention itself, without any append."""
    given = {name: value for name, value in arguments.items() if value is not None}
    sides = zip(("window_size_left", "window_size_right"), given.get("window_size", ()), strict=False)
    given |= {name: size for name, size in sides if size is not None}
    first = partial(_first, given)
    tensors = {name: value for name, names in _TENSORS.items() if (value := first(names)) is not None}
    if not isinstance(tensors.get("cache_seqlens"), Tensor):  # It may be one length for all sequences.
        tensors.pop("cache_seqlens", None)
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    if {"cache_seqlens", "block_table"} <= tensors.keys():
        tensors.pop("cu_seqlens_k", None)
    is_packed = "cu_seqlens_q" in tensors
    options: dict[str, Any] = dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), _ANY_LENGTH)
    options |= {name: kind(value) for name, (kind, *names) in _OPTIONS.items() if (value := first(names)) is not None}
    if not is_packed:
        options |= {"max_seqlen_q": 0, "max_seqlen_k": 0}
    if not (softcap := float(given.get("softcap", 0))) <= 0:  # NaN goes on to the checks.
        options["score_numbers"] = (("softcap", softcap),)
    is_cached = "k_cache" in given or not tensors.keys().isdisjoint(("cache_seqlens", "cache_batch_idx", "block_table"))
    return tensors, Options(**options, cached=is_cached and not is_packed)
