"""Top-k attention and its indexer in plain PyTorch. They take a block of queries at a time, so memory stays linear."""

from collections.abc import Iterator
from itertools import product
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..core.call import Call
from .attention import softmax_with_sinks

_ELEMENTS_IN_A_BLOCK = 2**23


class _Block(NamedTuple):
    """Some queries of one sequence and KV head. Tensors are (queries, heads or named keys, ...)."""

    rows_at: tuple[int, slice, slice]  # in (batch, queries, heads)
    statistics_at: tuple[int, slice, slice]  # in (batch, heads, queries)
    kv_head: int
    keys: Tensor
    visible: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    scores: Tensor


def _blocks(call: Call, tensors: dict[str, Tensor]) -> Iterator[_Block]:
    problem, wide = call.problem, torch.promote_types(tensors["q"].dtype, torch.float32)
    indices = tensors["indices"] if tensors["indices"].ndim == 4 else tensors["indices"][:, :, None]
    size, group = min(problem.topk_block, max(problem.keys, 1)), problem.group
    step = max(1, _ELEMENTS_IN_A_BLOCK // (problem.topk * size * max(problem.head_dim, problem.v_dim, group)))
    for entry, kv_head, first in product(
        range(problem.batch), range(problem.kv_heads), range(0, problem.queries, step)
    ):
        rows, heads = slice(first, first + step), slice(kv_head * group, (kv_head + 1) * group)
        units = indices[entry, rows, kv_head % indices.shape[2]].long().clamp(-1, problem.keys)
        keys = (units[..., None] * size + torch.arange(size)).flatten(1)
        ends = torch.arange(first, first + len(keys))[:, None] + problem.first_position + 1
        visible = (keys >= 0) & (keys < (ends if problem.causal else problem.keys))
        q, gathered = tensors["q"][entry, rows, heads].to(wide), []
        for name in "kv":  # a key that is not visible is never read
            gathered.append(q.new_zeros(*keys.shape, tensors[name].shape[-1]))
            gathered[-1][visible] = tensors[name][entry, keys[visible], kv_head].to(wide)
        scores = (q @ gathered[0].mT * call.scale).masked_fill(~visible[:, None], -inf)
        yield _Block((entry, rows, heads), (entry, heads, rows), kv_head, keys, visible, q, *gathered, scores)  # type: ignore[call-arg]


def forward(call: Call, tensors: dict[str, Tensor]) -> None:
    sinks = tensors.get("sinks", torch.full([call.problem.heads], -inf))
    for block in _blocks(call, tensors):
        probabilities, row_max, log_sum = softmax_with_sinks(block.scores, sinks[block.rows_at[2], None])
        tensors["out"][block.rows_at] = (probabilities @ block.v).to(tensors["out"].dtype)
        if "lse" in tensors:
            tensors["lse"][block.statistics_at] = (row_max + log_sum).T
        if "statistics" in tensors:
            tensors["statistics"][0][block.statistics_at] = row_max.T
            tensors["statistics"][1][block.statistics_at] = log_sum.where(log_sum != -inf, inf).T


def backward(call: Call, tensors: dict[str, Tensor]) -> None:
    wide = tensors["delta"].dtype
    sums = {name: torch.zeros_like(tensors[name], dtype=wide) for name in ("d_k", "d_v") if name in tensors}
    dv_sums = sums.get("d_v", sums["d_k"][..., : call.problem.v_dim])
    for block in _blocks(call, tensors):
        row_max, log_sum = (part[block.statistics_at].T[..., None] for part in tensors["statistics"])
        p, d_out = (block.scores - row_max - log_sum).exp(), tensors["d_out"][block.rows_at].to(wide)
        d_p = d_out @ block.v.mT
        delta = (p * d_p).sum(-1)
        if "d_lse" in tensors:
            delta -= tensors["d_lse"][block.statistics_at].T
        d_scores = p * (d_p - delta[..., None]) * call.scale
        tensors["delta"][block.statistics_at] = delta.T
        tensors["d_q"][block.rows_at] = (d_scores @ block.k).to(tensors["d_q"].dtype)
        for total, share in ((sums["d_k"], d_scores.mT @ block.q), (dv_sums, p.mT @ d_out)):
            total[block.rows_at[0], :, block.kv_head].index_add_(0, block.keys[block.visible], share[block.visible])
    for name, total in sums.items():
        tensors[name].copy_(total)


def _candidates(call: Call, tensors: dict[str, Tensor], entry: int, rows: slice) -> Tensor:
    """bool (queries, keys)."""
    problem, keys = call.problem, torch.arange(call.problem.keys)
    if "key_range" in tensors:
        first, end = tensors["key_range"][entry, rows, :, None].unbind(1)
        return (keys >= first) & (keys < end)
    positions = torch.arange(problem.queries)[rows, None] + problem.first_position
    return (keys < (positions + 1) // problem.compress_ratio) | (not problem.causal)


def indexer(call: Call, tensors: dict[str, Tensor]) -> None:
    problem, wide = call.problem, torch.promote_types(tensors["q"].dtype, torch.float32)
    size, result = min(problem.topk_block, max(problem.keys, 1)), tensors["indices"].fill_(-1)
    step = max(1, _ELEMENTS_IN_A_BLOCK // max(problem.heads * problem.keys, 1))
    for entry, first in product(range(problem.batch if problem.keys else 0), range(0, problem.queries, step)):
        rows = slice(first, first + step)
        dots = tensors["q"][entry, rows].to(wide) @ tensors["k"][entry, :, 0].to(wide).T
        is_candidate = _candidates(call, tensors, entry, rows)
        if "weights" in tensors:
            scores = (dots.relu() * tensors["weights"][entry, rows, :, None].to(wide)).sum(1)
            precedence = is_candidate.int()
        else:
            padding = 0, -problem.keys % size
            scores = functional.pad(dots.masked_fill(~is_candidate[:, None], -inf), padding, value=-inf)
            scores = scores.unflatten(-1, (-1, size)).amax(-1)
            has_any = functional.pad(is_candidate, padding).unflatten(-1, (-1, size)).any(-1)[:, None]
            is_local = has_any.flip(-1).cumsum(-1).flip(-1) <= problem.local_blocks
            precedence = (has_any * (1 + is_local.int())).expand_as(scores)
        order = scores.argsort(dim=-1, descending=True, stable=True)
        precedence, places = precedence.gather(-1, order).sort(dim=-1, descending=True, stable=True)
        chosen = order.gather(-1, places).where(precedence > 0, problem.keys)[..., : problem.topk].sort(-1).values
        result[entry, rows][..., : chosen.shape[-1]] = chosen.where(chosen < problem.keys, -1)
