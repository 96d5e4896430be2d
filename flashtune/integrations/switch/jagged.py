"""Runs scaled_dot_product_attention on jagged nested tensors as a packed batch."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...api.attend import attend
from ...intercept.sdpa import arguments_of
from ...runtime.request import Options
from . import verdict
from .sdpa import asks_for_math


def install(undo: ExitStack) -> None:
    """A nested tensor takes that call before it reaches the dispatcher."""
    module: Any = sys.modules["torch.nested._internal.ops"]
    theirs = module.jagged_scaled_dot_product_attention
    undo.callback(setattr, module, "jagged_scaled_dot_product_attention", theirs)
    module.jagged_scaled_dot_product_attention = partial(_attention, theirs)


def _attention(theirs: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    out = None if torch.compiler.is_compiling() else _as_packed_batch(*args, **kwargs)
    return theirs(*args, **kwargs) if out is None else out


def _as_packed_batch(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """The tensors are (batch, heads, ragged positions, dim)."""
    packable = all(
        x.layout == torch.jagged and x.ndim == 4 and x._ragged_idx == 2 and x.lengths() is None
        for x in (query, key, value)
    )
    # With other lengths for the keys, the causal diagonal would lie in another corner.
    packable = packable and key.size(2) == value.size(2) and (not is_causal or query.size(2) == key.size(2))
    if not packable or attn_mask is not None or query.size(1) != key.size(1) or asks_for_math():
        verdict.passed_on(verdict.UNSUPPORTED, query)
        return None
    tensors = {name: x.values().transpose(0, 1) for name, x in zip("qkv", (query, key, value), strict=True)}
    tensors |= {"cu_seqlens_q": query.offsets().int(), "cu_seqlens_k": key.offsets().int()}
    if torch.is_autocast_enabled(query.device.type):
        tensors.update(zip("qkv", arguments_of(tensors["q"], tensors["k"], tensors["v"]).tensors, strict=True))
    queries, keys = (x._get_max_seqlen() for x in (query, key))
    options = Options(scale, is_causal, dropout=dropout_p, max_seqlen_q=queries, max_seqlen_k=keys)
    if verdict.passed_on(verdict.early_refusal(*tensors.values()) or verdict.refusal(tensors, options), query):
        return None
    lengths = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": queries}
    out = attend(tensors, options)[0]
    return torch.nested.nested_tensor_from_jagged(out, query.offsets(), **lengths).transpose(1, 2)
