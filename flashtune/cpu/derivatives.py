"""The JVP and the double backward in plain PyTorch. kernels/portable/tangents.py has their formulas."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.call import Call
from ..core.score_terms import MASK
from .attention import QueryBlock, forward, grouped, keys_or_values, load, per_row, query_blocks, view_of


class _Tangents(NamedTuple):
    """The tangents of one block, with the axes of a `QueryBlock`'s tensors."""

    q: Tensor
    k: Tensor
    v: Tensor
    dots: Tensor
    lse: Tensor
    probabilities: Tensor


def _tangents(call: Call, tensors: dict[str, Tensor], block: QueryBlock) -> _Tangents:
    t_q = load(call, tensors, "t_q", block.q_at)
    t_k, t_v = (keys_or_values(call, tensors, name, block.segment) for name in ("t_k", "t_v"))
    t_dots = t_q @ block.k.mT + block.q @ t_k.mT
    t_scores = t_dots.flatten(1, 2) * block.derivative
    if "t_attn_mask" in tensors:
        t_scores += MASK.block_of(tensors["t_attn_mask"], block.scores_at)
    t_scores = grouped(t_scores, call).where(block.probabilities != 0, 0.0)  # a hidden score's may be NaN
    t_lse = (block.probabilities * t_scores).sum(-1, keepdim=True)
    if "t_sinks" in tensors:
        shares = (tensors["sinks"][:, None] - block.row_max - block.log_sum).exp().where(block.log_sum != -inf, 0.0)
        t_lse += grouped(shares * tensors["t_sinks"][:, None], call)[..., None]
    return _Tangents(t_q, t_k, t_v, t_dots, t_lse, block.probabilities * (t_scores - t_lse))


def jvp(call: Call, tensors: dict[str, Tensor]) -> None:
    forward(call, tensors)
    t_out = view_of(call, tensors, "t_out").zero_()
    tensors["t_lse"].copy_(tensors["t_sinks"][:, None] if "t_sinks" in tensors else torch.zeros(()))
    for block in query_blocks(call, tensors):
        t = _tangents(call, tensors, block)
        result = (t.probabilities * block.dropout) @ block.v + (block.probabilities * block.dropout) @ t.v
        t_out[block.q_at] = result.flatten(1, 2).transpose(1, 2)
        per_row(tensors["t_lse"], block).copy_(t.lse[..., 0].flatten(1, 2))


def double_backward(call: Call, tensors: dict[str, Tensor]) -> None:
    """It takes the softmax and its tangent again, so it reads none of the JVP's results."""
    d_q, d_k, d_v = (tensors["t_lse"].new_zeros(call.views[name].shape) for name in "qkv")
    d_mask = d_q.new_zeros(tensors["d_attn_mask"].shape) if "d_attn_mask" in tensors else None
    for block in query_blocks(call, tensors):
        p, t, d_out = block.probabilities, _tangents(call, tensors, block), load(call, tensors, "d_out", block.q_at)
        d_p, t_d_p = (d_out @ values.mT * block.dropout for values in (block.v, t.v))
        delta, t_delta = (terms.sum(-1, keepdim=True) for terms in (p * d_p, t.probabilities * d_p + p * t_d_p))
        if "d_lse" in tensors:
            delta -= grouped(per_row(tensors["d_lse"], block), call)[..., None]
        d_scores = (p * (d_p - delta)).flatten(1, 2)
        t_d_scores = (t.probabilities * (d_p - delta) + p * (t_d_p - t_delta)).flatten(1, 2)
        if d_mask is not None:
            total = MASK.block_of(d_mask, block.scores_at)
            total += t_d_scores.sum_to_size(total.shape)
        d_dots = grouped(d_scores * block.derivative, call)
        t_d_dots = grouped(t_d_scores * block.derivative + d_scores * block.curvature * t.dots.flatten(1, 2), call)
        d_q[block.q_at] = (t_d_dots @ block.k + d_dots @ t.k).flatten(1, 2).transpose(1, 2)
        d_k[block.segment.k_at] += (t_d_dots.mT @ block.q + d_dots.mT @ t.q).sum(2).transpose(1, 2)
        d_v[block.segment.k_at] += ((t.probabilities * block.dropout).mT @ d_out).sum(2).transpose(1, 2)
    for name, total in (("d_q", d_q), ("d_k", d_k), ("d_v", d_v)):
        view_of(call, tensors, name).copy_(total)
    if d_mask is not None:
        tensors["d_attn_mask"].copy_(d_mask)
