"""PyTorch's scaled_dot_product_attention."""

import math
import warnings

import torch
from torch import Tensor

from ..runtime import routes
from ..runtime.request import Options, Tensors, laid_out_like
from .attend import attend, number, public, route_of
from .subclasses import CAUSAL_BIAS, kind_of


@public
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on flashtune's kernels.

    Tensors are (..., heads, positions, dim), and their leading axes broadcast. `is_causal` keeps the keys j <= i,
    counted from the top left, and may be combined with `attn_mask`. A query that sees no key gives zeros.
    `attn_mask` may be one of PyTorch's causal bias objects.
    """
    inputs = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    settings = attn_mask is None, dropout_p, is_causal, scale, enable_gqa
    if route := routes.recall(settings, inputs):
        return route(*inputs)[0]
    tensors, options, leading = read_arguments(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if leading is None and routes.is_plain(inputs) and routes.is_constant(settings):
        return routes.remember(settings, inputs, route_of(tensors, options))(*inputs)[0]
    out = attend(tensors, options)[0]
    return out if leading is None else out.reshape(*leading, *out.shape[2:])


def read_arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensors, Options, tuple[int, ...] | None]:
    """The request; and the leading axes of the result, if the request has others."""
    tensors = {"q": query, "k": key, "v": value}
    if attn_mask is not None:
        tensors["attn_mask"] = attn_mask
    if torch.jit.is_tracing():
        with warnings.catch_warnings():  # that sizes were compared; the operator checks them again on every run
            warnings.simplefilter("ignore", torch.jit.TracerWarning)
            leading = None if _is_regular(query, key, value, enable_gqa) else _regularise(tensors, enable_gqa)
    else:
        leading = None if _is_regular(query, key, value, enable_gqa) else _regularise(tensors, enable_gqa)
    order = laid_out_like(tensors["q"])
    scale = None if scale is None else number("scale", scale, tensors)
    dropout = dropout_p if type(dropout_p) is float else number("dropout_p", dropout_p, tensors)
    options = Options(scale, bool(is_causal), dropout=dropout, sdpa=True, **order)
    return tensors, options, leading


def _is_regular(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Whether all three are (batch, heads, positions, dim) with nothing to broadcast."""
    for tensor in (query, key, value):
        if not isinstance(tensor, Tensor) or tensor.is_nested or tensor.ndim != 4:
            return False
    q, k, v = query.shape, key.shape, value.shape
    return q[0] == k[0] and k[0] == v[0] and k[1] == v[1] and (q[1] == k[1] or (enable_gqa and q[1] > 1))


def _regularise(tensors: Tensors, enable_gqa: bool) -> tuple[int, ...]:
    """Bring the tensors to four axes, in place in the dict. Returns the leading axes of the result."""
    labels = {"q": "query", "k": "key", "v": "value", "attn_mask": "attn_mask"}
    dense = {name: tensor for name, tensor in tensors.items() if kind_of(labels[name], tensor) != CAUSAL_BIAS}
    for name in "qkv":
        if tensors[name].ndim < 2:
            raise ValueError(f"{labels[name]} has shape {tuple(tensors[name].shape)}; expected (..., positions, dim)")
    rank = max(tensors[name].ndim for name in "qkv")
    if "attn_mask" in dense and tensors["attn_mask"].ndim > rank:
        raise ValueError(f"attn_mask has shape {tuple(tensors['attn_mask'].shape)}; expected at most {rank} axes")
    padded = {name: tensor[(None,) * (max(rank, 4) - tensor.ndim)] for name, tensor in dense.items()}

    counts = [padded[name].shape[-3] for name in "qkv"]
    heads = max(counts) if counts[0] == 1 else counts[0]
    if not all(n in (1, heads) or (enable_gqa and n > 0 and heads % n == 0) for n in counts):
        hint = "the heads of key and value must divide those of query" if enable_gqa else "for GQA pass enable_gqa=True"
        raise ValueError(f"query, key and value have {counts[0]}, {counts[1]} and {counts[2]} heads; {hint}")
    kv_heads = max(counts[1:]) if counts[1] == counts[2] or 1 in counts[1:] else heads
    wanted_heads = {"q": heads, "k": kv_heads, "v": kv_heads}
    try:
        batch = tuple(torch.broadcast_shapes(*(padded[name].shape[:-3] for name in "qkv")))
        if "attn_mask" in padded and math.prod(padded["attn_mask"].shape[:-3]) != 1:
            padded["attn_mask"] = padded["attn_mask"].expand(*batch, -1, -1, -1)
    except RuntimeError:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors.values())
        raise ValueError(f"the leading axes of query, key, value and attn_mask do not broadcast: {shapes}") from None

    for name, tensor in padded.items():
        if name in wanted_heads:
            if tensor.shape[-3] not in (1, wanted_heads[name]):
                tensor = tensor.repeat_interleave(wanted_heads[name] // tensor.shape[-3], -3)
            tensor = tensor.expand(*batch, wanted_heads[name], -1, -1)
        tensors[name] = tensor.flatten(0, -4)
    return (*batch, heads)[max(4 - rank, 0) :]
