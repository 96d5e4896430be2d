"""Random indices for top-k attention, the mask that they stand for, and a check of the indexer's choice."""

from math import inf

import torch
from torch import Tensor
from torch.nn import functional

from ..core.plan import ceil_div
from ..core.problem import Problem

_QUERIES_AT_ONCE = 1024
_NEIGHBOURS = 64  # queries in a row that lean to the same keys
_CHECKED_ROWS = 256


def random_indices(problem: Problem, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Ascending, with -1 last. Under the causal mask a query names its own block, and none after it.

    For a share `overlap` of the keys, neighbouring queries draw the same number, and so make the same choice.
    """
    device, units = generator.device, ceil_div(problem.keys, problem.topk_block)
    heads, ids = problem.kv_heads if problem.topk_per_head else 1, torch.arange(units, device=device)
    indices = torch.full((problem.batch, problem.queries, heads, problem.topk), -1, dtype=torch.int32, device=device)

    def draw(rows: int) -> Tensor:
        return torch.rand(problem.batch, rows, heads, units, generator=generator, device=device)

    for first in range(0, problem.queries, _QUERIES_AT_ONCE):
        rows = torch.arange(first, min(first + _QUERIES_AT_ONCE, problem.queries), device=device)
        scores = draw(len(rows))
        if problem.overlap:
            common = draw(ceil_div(len(rows), _NEIGHBOURS))[:, (rows - first) // _NEIGHBOURS]
            scores = scores.where(draw(1) >= problem.overlap, common)
        if problem.causal:
            own = ((rows + problem.first_position) // problem.topk_block)[:, None, None]
            scores = scores.masked_fill(ids == own, 2).masked_fill(ids > own, -1)
        best = scores.topk(min(problem.topk, units))
        chosen = best.indices.where(best.values >= 0, units).sort().values
        indices[:, rows, :, : chosen.shape[-1]] = chosen.where(chosen < units, -1).int()
    return indices.view(shape)


def named_keys(problem: Problem, indices: Tensor) -> Tensor:
    """For some sequences' and queries' indices, a bool mask that broadcasts to (batch, heads, queries, keys)."""
    units = ceil_div(problem.keys, problem.topk_block)
    indices = (indices if indices.ndim == 4 else indices[:, :, None]).transpose(1, 2).long()
    named = torch.zeros(*indices.shape[:3], units + 1, dtype=torch.bool, device=indices.device)
    named.scatter_(3, indices.where((indices >= 0) & (indices < units), units), True)
    named = named[..., torch.arange(problem.keys, device=indices.device) // problem.topk_block]
    return named.repeat_interleave(problem.group, 1) if named.shape[1] > 1 else named


def _scores(problem: Problem, tensors: dict[str, Tensor], entry: int, rows: Tensor) -> tuple[Tensor, Tensor]:
    """In float64: (rows, heads or 1, units), with -inf for no candidate and +inf for a local block; and a tolerance."""
    q, k = tensors["q"][entry, rows].double(), tensors["k"][entry, :, 0].double()
    first, end = torch.zeros_like(rows), torch.full_like(rows, problem.keys)
    if "key_range" in tensors:
        first, end = tensors["key_range"][entry, rows].clamp(0, problem.keys).unbind(1)
    elif problem.causal:
        end = ((rows + problem.first_position + 1) // problem.compress_ratio).clamp(0, problem.keys)
    keys, size = torch.arange(problem.keys, device=q.device), problem.topk_block
    hidden = ((keys < first[:, None]) | (keys >= end[:, None]))[:, None]
    dots, reach = q @ k.T, q.norm(dim=-1, keepdim=True) * k.norm(dim=-1).nan_to_num(0, 0, 0).max()
    if "weights" in tensors:
        weights = tensors["weights"][entry, rows, None].double()
        return (weights @ dots.relu()).masked_fill(hidden, -inf), 2**-21 * weights.abs() @ reach
    scores = functional.pad(dots.masked_fill(hidden, -inf), (0, -problem.keys % size), value=-inf)
    scores = scores.unflatten(-1, (-1, size)).amax(-1)
    is_local = keys[: scores.shape[-1]] > ((end - 1) // size - problem.local_blocks)[:, None, None]
    return scores.masked_fill(is_local & (scores > -inf), inf), 2**-21 * reach


def missed_share(problem: Problem, expected: Tensor, found: Tensor) -> float:
    """Of the keys that `expected` names for the last queries, the share that `found` lacks, in whatever order."""
    wanted, given = (named_keys(problem, indices[:, -_CHECKED_ROWS:]) for indices in (expected, found))
    return float((wanted & ~given).sum() / wanted.sum().clamp(min=1))


def indexer_refusal(problem: Problem, tensors: dict[str, Tensor], found: Tensor) -> str | None:
    """Why `found` is not the top-k, if so. Scores that fp32 cannot tell apart may go either way."""
    shape = (problem.batch, problem.queries, *[problem.heads] * problem.topk_per_head, problem.topk)
    if found.shape != shape:
        return f"the indices have shape {tuple(found.shape)}, not {shape}"
    rows = (
        torch.linspace(0, problem.queries - 1, min(problem.queries, _CHECKED_ROWS), device=found.device).round().long()
    )
    for entry in range(problem.batch):
        scores, tolerance = _scores(problem, tensors, entry, rows)
        units, chosen = scores.shape[-1], found[entry, rows].long().view(*scores.shape[:2], -1)
        if ((chosen < -1) | (chosen >= units)).any():
            return "an index is out of range"
        chosen = chosen.where(chosen >= 0, units)
        if (chosen.diff() < 0).any():
            return "the indices are not ascending, with -1 last"
        taken = torch.zeros(*scores.shape[:2], units + 1, dtype=torch.bool, device=found.device)
        taken, due = taken.scatter_(2, chosen, True)[..., :units], (scores > -inf).sum(-1).clamp(max=problem.topk)
        if (taken.sum(-1) != due).any() or ((chosen < units).sum(-1) != due).any():
            return "a row has the wrong number of keys"
        worst_taken, best_left = scores.masked_fill(~taken, inf).amin(-1), scores.masked_fill(taken, -inf).amax(-1)
        if (best_left > worst_taken + tolerance[..., 0]).any():
            return "a key was left out that scores higher than one that was taken"
    return None
