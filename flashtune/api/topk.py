"""Top-k attention, in which each query names its keys, and the indexer that picks them."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..core.errors import FlashtuneError
from ..ops import topk as operators
from ..runtime import passes, routes
from ..runtime.request import Options, Tensors
from .attend import autocast, number, public
from .flash_attn import _integer, add_given
from .subclasses import DENSE, kind_of


@public
def topk_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    block_size: int = 1,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """Exact attention of each query over the keys that it names. A query that sees no key gives zeros.

    Args:
        q: (batch, queries, heads, dim), in float16, bfloat16 or float32.
        k: (batch, keys, KV heads, dim). A packed batch or a paged cache is a batch of 1, indexed by global slots.
        v: (batch, keys, KV heads, V dim). It may be `k`, or a view of its first columns.
        indices: int32 or int64, (batch, queries, topk) or (batch, queries, KV heads, topk), in any order. An entry
            that is negative or past the end is skipped. A row must not name a key twice.
        softmax_scale: 1 / sqrt(dim) by default.
        causal: also hide the keys after a query's position, which is i + keys - queries for query i.
        block_size: entry i names the keys from i × block_size to (i + 1) × block_size - 1.
        sinks: (heads,), a logit that joins each row's softmax and has no value. Differentiable.
        return_lse: return (out, lse). The natural log-sum-exp is float32 (batch, heads, queries), differentiable,
            and -inf on an empty row.
        deterministic: give the same gradients, bit for bit, on every run.
    """
    tensors = {"q": q, "k": k, "v": v, "indices": indices}
    add_given(tensors, sinks=sinks)
    _check_dense(tensors)
    v_dim = k.shape[-1] if v is k and k.ndim == 4 else 0
    out, lse = _attend(tensors, v_dim, softmax_scale, bool(causal), block_size, bool(deterministic), return_lse)
    return (out, lse) if return_lse else out


def attend_to_latent(q: Tensor, latent: Tensor, v_dim: int, indices: Tensor, softmax_scale: float | None) -> Tensor:
    """`topk_attention` with the first columns of `latent` as values, which then need no gradient of their own."""
    tensors = {"q": q, "k": latent, "v": latent[..., :v_dim], "indices": indices}
    is_joint = operators.may_read_once(latent.shape[-1], v_dim)
    return _attend(tensors, v_dim if is_joint else 0, softmax_scale, False, 1, False, False)[0]


def _attend(
    tensors: Tensors, v_dim: int, scale: Any, causal: bool, block_size: Any, deterministic: bool, wants_lse: bool
) -> tuple[Tensor, Any]:
    """If `v_dim` is not 0, V is so many of K's columns."""
    scale = None if scale is None else number("softmax_scale", scale, tensors)
    if v_dim:
        del tensors["v"]
    autocast(tensors, Options())
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors.values()):
        raise FlashtuneError(f"{operators.NO_HIGHER_DERIVATIVE}; it has no forward mode (jvp, jacfwd)")
    indices = tensors["indices"]
    if indices.ndim and indices.shape[-1] == 0:
        indices = indices.new_full((*indices.shape[:-1], 1), -1)
    operands = tensors["q"], tensors["k"], tensors.get("v"), indices, tensors.get("sinks")
    arguments = *operands, v_dim, scale, causal, _integer("block_size", block_size, least=1), deterministic
    if not routes.is_plain(tensors.values()) or (torch.is_grad_enabled() and torch._C._any_requires_grad(*operands)):
        return operators.ATTENTION(*arguments)[:2]
    tensors, options = operators.attention_request(*arguments)
    results = passes.forward(tensors, options._replace(wants_lse=bool(wants_lse)))
    return results["out"], results.get("lse")


@public
def topk_indices(
    q: Tensor,
    k: Tensor,
    weights: Tensor | None,
    topk: int,
    *,
    causal: bool = True,
    compress_ratio: int = 1,
    block_size: int = 1,
    local_blocks: int = 0,
    key_range: Tensor | None = None,
) -> Tensor:
    """Picks each query's `topk` best keys, without ever holding all the scores. It has no gradient.

    A key's score is the sum over the heads of weight × relu(q · k), in fp32. The result is int32
    (batch, queries, topk), ascending, with -1 in the places that are left over. A tie goes to the lower index.

    Args:
        q: (batch, queries, heads, dim), in float16, bfloat16 or float32.
        k: (batch, keys, dim).
        weights: (batch, queries, heads). If it is None, each head ranks blocks of keys by their largest q · k,
            and the result is (batch, queries, heads, topk).
        causal: key j is a candidate for the query at position t only if j < (t + 1) // compress_ratio.
        compress_ratio: the tokens that one key stands for. Query i stands at i + keys × compress_ratio - queries,
            or at i if the keys are those of the queries' own tokens: keys = queries // compress_ratio.
        block_size: without weights, the keys of a block.
        local_blocks: without weights, so many of a query's last blocks are always among its `topk`.
        key_range: int32 (batch, queries, 2): each query's first candidate, and the key after its last. It takes the
            place of the causal rule.
    """
    tensors = {"q": q, "k": k}
    add_given(tensors, weights=weights, key_range=key_range)
    _check_dense(tensors)
    if q.ndim != 4 or q.shape[2] == 0:
        raise ValueError(f"q has shape {tuple(q.shape)}; expected (batch, queries, heads, dim), with at least one head")
    if k.ndim != 3 or k.shape[0] != q.shape[0] or k.shape[2] != q.shape[3]:
        raise ValueError(f"k has shape {tuple(k.shape)}; expected (batch, keys, dim), with the batch and dim of q")
    tensors = {name: tensor.detach() for name, tensor in tensors.items()}
    autocast(tensors, Options())
    is_causal, ratio = bool(causal) and key_range is None, _integer("compress_ratio", compress_ratio, least=1)
    operands = tensors["q"], tensors["k"], tensors.get("weights"), key_range
    blocks = _integer("block_size", block_size, least=1), _integer("local_blocks", local_blocks, least=0)
    arguments = *operands, _integer("topk", topk, least=1), is_causal, ratio if is_causal else 1, *blocks
    if not routes.is_plain(tensors.values()):
        return operators.INDEXER(*arguments)
    return passes.forward(*operators.indexer_request(*arguments))["indices"]


def _check_dense(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if kind_of(name, tensor) != DENSE:
            raise TypeError(f"{name} is a {type(tensor).__name__}; pass this rank's shard, from .to_local()")
