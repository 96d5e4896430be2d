"""Joins the results of attention over disjoint sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..core.problem import MAX_HEAD_DIM
from ..cpu import merging as cpu_merging
from ..ops import merging as operators
from ..ops.autograd import wants_gradient
from ..runtime import merging, passes, routes
from .attend import public
from .subclasses import kind_of

_MOST_PARTS = 8  # One launch merges at most so many partial results.


@public
def merge_attention(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """The (out, lse) over all keys, from those of the same queries over disjoint keys. It is differentiable.

    A row whose LSE is infinite saw no key, and counts for nothing whatever its output holds.

    Args:
        outs: each (batch, queries, heads, dim), or packed (tokens, heads, dim), as `flash_attn_func` and its kin give.
        lses: each float32 (batch, heads, queries), or packed (heads, tokens), as `return_lse` gives.
    """
    outs, lses = list(outs), list(lses)
    _check(outs, lses)
    # The kernel has no tangent, and in forward mode its operator would drop the given ones in silence.
    is_fused = passes.uses_kernels(outs[0]) and forward_ad._current_level < 0
    return _merge(outs, lses) if is_fused else cpu_merging.merge(outs, lses)


def _merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    if len(outs) > _MOST_PARTS:  # in fp32, so that the output is rounded once
        groups = (slice(first, first + _MOST_PARTS) for first in range(0, len(outs), _MOST_PARTS))
        merged = [_merge([out.float() for out in outs[group]], lses[group]) for group in groups]
        out, lse = _merge([out for out, _ in merged], [lse for _, lse in merged])
        return out.to(outs[0].dtype), lse
    if routes.is_plain(outs + lses) and not wants_gradient(outs + lses):
        return merging.merge(outs, lses)
    return operators.merge(outs, lses)


def _check(outs: list[Tensor], lses: list[Tensor]) -> None:
    if not outs or len(outs) != len(lses):
        raise ValueError(f"there are {len(outs)} outs and {len(lses)} lses; expected as many of each, and at least one")
    named = {f"{name}[{n}]": one for name, given in (("outs", outs), ("lses", lses)) for n, one in enumerate(given)}
    for name, tensor in named.items():
        kind_of(name, tensor)
    first = outs[0]
    if first.ndim not in (3, 4) or first.shape[-1] < 1 or (first.is_cuda and first.shape[-1] > MAX_HEAD_DIM):
        expected = f"(batch, queries, heads, dim) or (tokens, heads, dim), with a dim from 1 to {MAX_HEAD_DIM}"
        raise ValueError(f"outs[0] has shape {tuple(first.shape)}; expected {expected}")
    is_double = first.dtype == torch.float64 and not first.is_cuda
    if first.dtype not in (torch.float16, torch.bfloat16, torch.float32) and not is_double:
        raise TypeError(f"outs[0] has dtype {first.dtype}; expected torch.float16, torch.bfloat16 or torch.float32")
    for name, tensor in named.items():
        shape, dtype, advice = tuple(first.shape), first.dtype, ""
        if name.startswith("lses"):
            shape, dtype = (*shape[:-3], shape[-2], shape[-3]), dtype if is_double else torch.float32
            advice = ". If heads come first in outs, as flex_attention has them, transpose those"
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but outs[0] is on {first.device}")
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {shape}{advice}")
        if tensor.dtype != dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected {dtype}")
