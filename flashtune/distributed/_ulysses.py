"""Ulysses: an all-to-all turns shards of the sequence into shards of the heads, and another turns them back."""

from math import lcm
from typing import Any

import torch
from torch import Tensor

from ..api import attend as single
from ..runtime.parts import seed_of_part
from ..runtime.request import Options, Tensors
from ._blocks import packed
from ._group import Group

_HEAD_AXES = {"attn_mask": -3, "alibi_slopes": -1, "sinks": -1}


def check(tensors: Tensors, offsets: list[int] | None, size: int) -> None:
    if (heads := tensors["q"].shape[2]) % size:
        raise ValueError(f"q has {heads} heads, which do not divide among {size} ranks; use strategy='ring'")


class _Exchange(torch.autograd.Function):
    """Splits one axis over the ranks, and joins their pieces along another.

    Tensors that travel together share a node, so every rank sends all their gradients, whichever its own loss uses.
    """

    @staticmethod
    def forward(ctx: Any, split: int, join: int, ranks: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.inverse = join, split, ranks
        pieces = (x.unflatten(split, (ranks.size, x.shape[split] // ranks.size)).movedim(split, 0) for x in tensors)
        joined = [ranks.all_to_all(x).movedim(0, join).flatten(join, join + 1).contiguous() for x in pieces]
        ctx.mark_non_differentiable(*(x for x, given in zip(joined, tensors, strict=True) if not given.requires_grad))
        return tuple(joined)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_Exchange.apply(*ctx.inverse, *gradients)


def attend(tensors: Tensors, options: Options, offsets: list[int] | None, ranks: Group) -> tuple[Tensor, Any]:
    q, k, v = (tensors[name] for name in "qkv")
    if (kv_heads := k.shape[2]) % ranks.size:  # each rank needs whole KV heads
        k, v = (x.repeat_interleave(lcm(kv_heads, ranks.size) // kv_heads, 2) for x in (k, v))
    local = tensors | dict(zip("qkv", _Exchange.apply(2, 1, ranks, q, k, v), strict=True))
    for name, axis in _HEAD_AXES.items():
        if name in local and local[name].ndim >= -axis and local[name].shape[axis] > 1:
            local[name] = local[name].chunk(ranks.size, axis)[ranks.rank]
    if "seed" in local:
        local["seed"] = seed_of_part(local["seed"], ranks.rank)
    if offsets is None:
        out, lse = single.attend(local, options)
    else:
        out, lse = single.attend(*packed(local, options, offsets))
        out, lse = out[None], lse[None] if options.wants_lse else None
    if not options.wants_lse:
        return _Exchange.apply(1, 2, ranks, out)[0], None
    out, lse = _Exchange.apply(1, 2, ranks, out, lse.mT)
    return out, lse.mT.contiguous()
