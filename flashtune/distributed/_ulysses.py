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
    """Splits one axis over the ranks, and joins their pieces along another."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, split: int, join: int, ranks: Group) -> Tensor:
        ctx.inverse = join, split, ranks
        pieces = x.unflatten(split, (ranks.size, x.shape[split] // ranks.size)).movedim(split, 0)
        return ranks.all_to_all(pieces).movedim(0, join).flatten(join, join + 1).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(gradient, *ctx.inverse), None, None, None


def attend(tensors: Tensors, options: Options, offsets: list[int] | None, ranks: Group) -> tuple[Tensor, Any]:
    local, kv_heads = dict(tensors), tensors["k"].shape[2]
    for name in "qkv":
        x = tensors[name]
        if name != "q" and kv_heads % ranks.size:  # each rank needs whole KV heads
            x = x.repeat_interleave(lcm(kv_heads, ranks.size) // kv_heads, 2)
        local[name] = _Exchange.apply(x, 2, 1, ranks)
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
    return _Exchange.apply(out, 1, 2, ranks), _Exchange.apply(lse, 2, 1, ranks) if options.wants_lse else None
