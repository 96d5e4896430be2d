"""The public function, and the checks that its strategies share."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..api.attend import autocast, draw_seed, number
from ..api.flash_attn import add_given, flash_attn_lse, read_scoring
from ..api.subclasses import DENSE, kind_of
from ..runtime.checks import check
from ..runtime.request import Options, Tensors
from . import _ring, _ulysses
from ._group import Group
from ._shards import check_order, chunks_of, note_order


@torch._disable_dynamo
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    strategy: str = "ring",
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    attn_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """`flash_attn_func` over a sequence that is spread over the ranks of `group`. Every rank must call it.

    q, k and v are this rank's shards, (batch, positions, heads, dim), as `shard` gives them. So are the results.
    Positions, as in a causal mask or a window, are those in the whole sequence.

    Args:
        group: a process group; by default, all ranks.
        strategy: "ring" passes K and V round the ranks. "ulysses" gives each rank all tokens of some heads.
        attn_mask: of the whole sequence, broadcast to (batch, heads, all queries, all keys).
        sinks: each rank gets its share of their gradient, as with any weight. The shares add up to the whole.
        cu_seqlens: the offsets of the documents that are packed into the whole sequence, in a batch of 1.
    """
    ranks = Group(group)
    with ranks.agreeing(q, k, v) as alike:
        chunks_of(strategy, 0, 1)
        method: Any = _ring if strategy == "ring" else _ulysses
        if return_attn_probs and return_lse:
            raise ValueError("return_attn_probs and return_lse both return the log-sum-exp; pass only one")
        tensors = {"q": q, "k": k, "v": v}
        add_given(tensors, attn_mask=attn_mask, sinks=sinks, alibi_slopes=alibi_slopes)
        for name, tensor in tensors.items():
            if kind_of(name, tensor) != DENSE:
                raise TypeError(f"{name} is a {type(tensor).__name__}; expected a plain tensor")
        scoring = read_scoring(tensors, softmax_scale, causal, window_size, softcap)
        dropout, wants_lse = number("dropout_p", dropout_p, tensors), bool(return_attn_probs or return_lse)
        options = Options(*scoring, dropout, bool(deterministic), wants_lse)
        autocast(tensors, options)
        _check_whole(tensors, options, ranks.size)
        offsets = None if cu_seqlens is None else _read_offsets(cu_seqlens, tensors, ranks.size)
        method.check(tensors, offsets, ranks.size)
        is_local = options.causal or options.left >= 0 or options.right >= 0
        if order_matters := is_local or offsets is not None or attn_mask is not None or alibi_slopes is not None:
            for name in "qkv":
                check_order(name, tensors[name], ranks, strategy)
        alike |= {"strategy": strategy, "cu_seqlens": offsets, **options._asdict()}
        for name, tensor in tensors.items():
            trained = tensor.requires_grad and torch.is_grad_enabled()
            alike[name] = f"{tuple(tensor.shape)} {tensor.dtype} {tensor.device.type}" + " with a gradient" * trained
    if offsets and ranks.size > 1 and 0 < offsets[-1] <= q.shape[1]:
        raise ValueError(
            f"cu_seqlens ends at {offsets[-1]}, within one shard's length; expected the offsets in the whole sequence, "
            f"not in a shard. If the rest is padding, end it with the whole length, {ranks.size * q.shape[1]}"
        )
    if dropout:
        tensors["seed"] = draw_seed(q)
    out, lse = method.attend(tensors, options, offsets, ranks)
    if order_matters:
        note_order(out, ranks, strategy)
    if return_attn_probs:
        return out, flash_attn_lse(lse), None
    return (out, lse) if return_lse else out


def _check_whole(tensors: Tensors, options: Options, size: int) -> None:
    """The shards by themselves, so that an error names their shapes; then the rest, against the whole sequence."""
    shards = {name: tensors[name] for name in "qkv"}
    check(shards, options)
    whole = {name: x.new_empty(()).expand(len(x), size * x.shape[1], *x.shape[2:]) for name, x in shards.items()}
    check(tensors | whole, options)


def _read_offsets(cu_seqlens: Tensor, tensors: Tensors, size: int) -> list[int]:
    if not isinstance(cu_seqlens, Tensor) or cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise TypeError("cu_seqlens must be a tensor of int32 or int64")
    (batch, queries, *_), keys = tensors["q"].shape, tensors["k"].shape[1]
    if batch != 1 or queries != keys or "attn_mask" in tensors:
        raise ValueError("cu_seqlens needs a batch of 1, as many keys as queries, and no attn_mask")
    offsets = cu_seqlens.tolist()
    if cu_seqlens.ndim != 1 or not offsets or any(a > b for a, b in pairwise([0, *offsets, size * queries])):
        raise ValueError(f"cu_seqlens must be offsets that rise from 0 to at most the whole length, {size * queries}")
    return offsets
