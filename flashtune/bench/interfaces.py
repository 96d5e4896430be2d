"""Poses a problem through the public functions that `Inputs` does not choose by itself.

Each has a memory layout of its own, which the peers get too. Q, K and V keep flash-attn's axes, as views.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..api import flash_attn
from ..api.sdpa import scaled_dot_product_attention
from ..measure.inputs import Inputs

PublicCall = tuple[Callable[..., Any], list[Tensor], dict[str, Any]]
_SDPA_FEATURES = {"causal", "dropout", "key-mask", "dense-mask"}


@functools.wraps(scaled_dot_product_attention)
def _sdpa(q: Tensor, k: Tensor, v: Tensor, return_lse: bool = False, **keywords: Any) -> Any:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    out = scaled_dot_product_attention(q, k, v, **keywords).transpose(1, 2)
    return (out, None) if return_lse else out


class _SdpaInputs(Inputs):
    def public_call(self) -> PublicCall:
        problem, tensors = self.problem, self.tensors
        keywords = {"attn_mask": tensors.get("attn_mask"), "dropout_p": problem.dropout, "is_causal": problem.causal}
        return _sdpa, [tensors[name] for name in "qkv"], keywords | {"enable_gqa": problem.group > 1}


class _Joined(torch.autograd.Function):
    """Gives the tensor that `parts` are views of, and hands each its part of the gradient. Neither step copies."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, *parts: Tensor) -> Tensor:
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, *gradient.unbind(-3)


@dataclass(kw_only=True)
class _PackedInputs(Inputs):
    packed: str  # "qkv" or "kv"
    whole: Tensor

    def public_call(self) -> PublicCall:
        _, tensors, keywords = super().public_call()
        function = getattr(flash_attn, f"flash_attn_{'varlen_' * self.problem.varlen}{self.packed}packed_func")
        apart = len(tensors) - len(self.packed)
        if self.problem.varlen and not apart:
            keywords |= {name: keywords.pop(f"{name}_q") for name in ("cu_seqlens", "max_seqlen")}
            del keywords["cu_seqlens_k"], keywords["max_seqlen_k"]

        @functools.wraps(function)
        def call(*qkv: Tensor, **named: Any) -> Any:
            return function(*qkv[:apart], _Joined.apply(self.whole, *qkv[apart:]), **named)

        return call, tensors, keywords


def _with_views(inputs: Inputs, views: dict[str, Tensor]) -> dict[str, Any]:
    """The fields of `inputs`, with `views` in the place of those tensors."""
    leaves = {name: view.detach().requires_grad_(inputs.tensors[name].requires_grad) for name, view in views.items()}
    return vars(inputs) | {"tensors": inputs.tensors | leaves}


def _through_sdpa(inputs: Inputs, heads_first: bool) -> Inputs:
    problem = inputs.problem
    is_bottom_right = problem.causal and problem.queries != problem.keys
    is_uneven = inputs.cached and min(inputs.k_lengths) < problem.keys
    if set(problem.features) - _SDPA_FEATURES or is_bottom_right or is_uneven:
        raise ValueError(f"no call of scaled_dot_product_attention means {problem}")

    def laid_out(tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2).contiguous().transpose(1, 2) if heads_first else tensor

    fields = _with_views(inputs, {name: laid_out(inputs.tensors[name]) for name in "qkv"})
    return replace(_SdpaInputs(**fields), d_out=laid_out(inputs.d_out))


def _through_packed(inputs: Inputs, packed: str) -> Inputs:
    whole = torch.stack([inputs.tensors[name].detach() for name in packed], -3)
    fields = _with_views(inputs, dict(zip(packed, whole.unbind(-3), strict=True)))
    return _PackedInputs(**fields, packed=packed, whole=whole)


INTERFACES: dict[str, Callable[[Inputs], Inputs]] = {
    "": lambda inputs: inputs,
    "sdpa": functools.partial(_through_sdpa, heads_first=False),
    "sdpa-heads-first": functools.partial(_through_sdpa, heads_first=True),
    "qkvpacked": functools.partial(_through_packed, packed="qkv"),
    "kvpacked": functools.partial(_through_packed, packed="kv"),
}
