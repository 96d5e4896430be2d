"""PyTorch's flex_attention, on flashtune's kernels."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime.request import BLOCK_LISTS, Options, Tensors
from .attend import attend, number
from .flash_attn import read_scoring
from .flex_request import attend_traced
from .subclasses import kind_of
from .tracing import Traced, trace

Mod = Callable[..., Any]

WHOLE = 2**30  # the block size of PyTorch's mask for "no mask", whose lengths mean nothing


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, with no need of torch.compile. docs/flex.md has the rest.

    Args:
        query: (batch, heads, queries, dim).
        key: (batch or 1, KV heads, keys, dim).
        value: (batch or 1, KV heads, keys, V dim).
        score_mod: `(score, batch, head, query, key) -> score`, on scalars. The tensors that it reads get gradients.
        block_mask: PyTorch's `BlockMask`. A query that sees no key gives zeros.
        scale: 1 / sqrt(dim) by default.
        enable_gqa: allow fewer KV heads than heads.
        return_lse: return (out, lse). The natural log-sum-exp is float32 (batch, heads, queries), and differentiable.
        kernel_options: ignored, since they are for PyTorch's kernels.
        return_aux: PyTorch's `AuxRequest`; return (out, `AuxOutput`). Its `max_scores` cost a second forward pass.
    """
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux both return the log-sum-exp; pass only one")
    tensors = read_qkv(query, key, value, enable_gqa)
    block_size = (0, 0) if block_mask is None else _add_block_lists(tensors, block_mask)
    mask_mod = None if block_mask is None else block_mask.mask_mod
    scale = None if scale is None else number("scale", scale, tensors)
    wants_lse, wants_max = (bool(return_lse), False) if return_aux is None else (return_aux.lse, return_aux.max_scores)
    settings = scale, *block_size, wants_lse, wants_max
    if torch.compiler.is_dynamo_compiling():
        from .in_graph import trace_and_attend  # it loads the compiler

        results = trace_and_attend(score_mod, mask_mod, tensors, settings)
    else:
        results = _trace_and_attend(score_mod, mask_mod, tensors, settings)
    if return_aux is None:
        return (results[0], results[1]) if return_lse else results[0]
    from torch.nn.attention.flex_attention import AuxOutput

    return results[0], AuxOutput(results[1] if wants_lse else None, results[-1] if wants_max else None)


@torch._disable_dynamo  # where Dynamo has given the caller up, it would still compile the frames below
def _trace_and_attend(score_mod: Mod | None, mask_mod: Mod | None, tensors: Tensors, settings: Any) -> list[Tensor]:
    where = tensors["q"].device
    score, mask = _traced("score_mod", score_mod, where), _traced("mask_mod", mask_mod, where)
    return attend_traced(score, mask, tensors, settings)


def _traced(role: str, function: Mod | None, device: torch.device) -> Traced | None:
    try:
        return None if function is None else trace(function, role, device)
    except TypeError:
        names = ("score", "batch", "head", "query", "key")[role == "mask_mod" :]
        try:
            inspect.signature(function).bind(*names)  # type: ignore[arg-type]
        except TypeError:
            raise TypeError(f"{role} must be a function of ({', '.join(names)}), but is {function!r}") from None
        raise


def read_qkv(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Tensors:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        kind_of(name, tensor)
        if tensor.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected (batch, heads, positions, dim)")
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ValueError(f"query has {query.shape[1]} heads and key has {key.shape[1]}; for GQA pass enable_gqa=True")
    if key.shape[0] == 1 and value.shape[0] == 1 and query.shape[0] != 1:
        key, value = (tensor.expand(query.shape[0], -1, -1, -1) for tensor in (key, value))
    return {"q": query, "k": key, "v": value}


def _add_block_lists(tensors: Tensors, block_mask: Any) -> tuple[int, int]:
    """Returns the block size. The lists by keys are not needed: the kernels make their own."""
    if not hasattr(block_mask, "kv_indices"):
        raise TypeError(f"block_mask must be PyTorch's BlockMask, not {type(block_mask).__name__}")
    size = block_mask.BLOCK_SIZE
    block_q, block_k = (size, size) if isinstance(size, int) else size
    lengths, made_for = (tensors["q"].shape[2], tensors["k"].shape[2]), tuple(block_mask.seq_lengths)
    if block_q != WHOLE and (made_for[0] != lengths[0] or made_for[1] != lengths[1]):
        raise ValueError(f"block_mask was made for {made_for} queries and keys, but the call has {lengths}")
    for name in BLOCK_LISTS:
        if (tensor := getattr(block_mask, name)) is not None:
            missing = len(BLOCK_LISTS[name].axes) - tensor.ndim
            tensors[name] = (tensor[(None,) * missing] if missing > 0 else tensor).int()
    return block_q, block_k


def attend_under_mask(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask_mod: Mod | Traced,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """`flash_attn_func` under a `mask_mod` that has no `BlockMask`: its blocks are found on the device."""
    mask = mask_mod if isinstance(mask_mod, Traced) else trace(mask_mod, "mask_mod", q.device)
    tensors = {"q": q, "k": k, "v": v} | ({} if sinks is None else {"sinks": sinks}) | mask.tensors
    scoring = read_scoring(tensors, softmax_scale, False, (-1, -1), softcap)
    options = Options(*scoring, float(dropout_p), deterministic, return_lse, mask_mod=mask.text)
    out, lse = attend(tensors, options)
    return (out, lse) if return_lse else out
