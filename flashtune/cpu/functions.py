"""A call's `score_mod` and `mask_mod` on a block of scores, in plain PyTorch."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..core.problem import Problem
from ..formulas.derivative import by_loads, by_score
from ..formulas.faults import checked
from ..formulas.graph import ARGUMENTS, MOST_TENSORS, Node
from ..formulas.text import parse
from .formula import evaluate, places

Block = tuple[slice, ...]  # of (batch, heads, queries, keys)


def _numbered(tensors: Mapping[str, Tensor], prefix: str) -> dict[int, Tensor]:
    return {n: tensors[f"{prefix}_{n}"] for n in range(MOST_TENSORS) if f"{prefix}_{n}" in tensors}


def _evaluate(
    results: list[Node], role: str, tensors: Mapping[str, Tensor], scores: Tensor, at: Block
) -> dict[Node, Tensor]:
    ranges = (
        torch.arange(part.start or 0, (part.start or 0) + size) for part, size in zip(at, scores.shape, strict=True)
    )
    positions = (one.view(-1, *[1] * (3 - axis)) for axis, one in enumerate(ranges))
    arguments = dict(zip(ARGUMENTS, (scores, *positions), strict=True))
    return evaluate(results, arguments, _numbered(tensors, role), scores.dtype)


def _checked(problem: Problem, role: str, tensors: Mapping[str, Tensor]) -> list[Node]:
    shapes = {n: tensor.shape for n, tensor in _numbered(tensors, role).items()}
    return checked(parse(getattr(problem, role)), shapes, problem.last_positions)


def _listed(tensors: Mapping[str, Tensor], prefix: str, problem: Problem, at: Block) -> Tensor:
    """Whether each score lies in one of a BlockMask's partial, or else full, blocks."""
    (block_q, block_k), (numbers, _, rows, keys) = problem.block_size, at
    rows_of_blocks, columns = torch.arange(rows.start, rows.stop) // block_q, -(-problem.keys // block_k)
    counts, indices = (tensors[prefix + name] for name in ("kv_num_blocks", "kv_indices"))
    counts, indices = (one[numbers if len(one) > 1 else slice(None), :, rows_of_blocks] for one in (counts, indices))
    used = (torch.arange(indices.shape[3]) < counts[..., None]) & (indices >= 0) & (indices < columns)
    found = used.new_zeros(*used.shape[:3], columns + 1).scatter_(3, indices.where(used, columns).long(), True)
    return found[..., torch.arange(keys.start, keys.stop) // block_k]


def finite_keys(tensors: Mapping[str, Tensor], k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """K for the scores, and K and V for the sums. Under a BlockMask a NaN spoils only the rows that see its key."""
    if "kv_indices" not in tensors:
        return k, k, v
    is_finite = k.isfinite().all(-1, keepdim=True) & v.isfinite().all(-1, keepdim=True)
    return k.where(is_finite, torch.nan), k.where(is_finite, 0.0), v.where(is_finite, 0.0)


def apply_functions(
    problem: Problem, tensors: Mapping[str, Tensor], scores: Tensor, at: Block
) -> tuple[Tensor, Tensor | float]:
    """The new scores, and their derivative with respect to the old."""
    slope: Tensor | float = 1.0
    if problem.score_mod and scores.numel():
        results = [*_checked(problem, "score_mod", tensors), by_score(parse(problem.score_mod))]
        values = _evaluate(results, "score_mod", tensors, scores, at)
        scores, slope = values[results[0]].to(scores.dtype).expand_as(scores), values[results[1]]
    if problem.mask_mod and scores.numel():
        results = _checked(problem, "mask_mod", tensors)
        values = _evaluate(results, "mask_mod", tensors, scores, at)
        masked = scores.where(values[results[0]], -torch.inf)
        for fault in results[1:]:
            masked = masked.masked_fill(values[fault], torch.nan)
        if "kv_indices" in tensors:
            masked = masked.where(_listed(tensors, "", problem, at), -torch.inf)
        if "full_kv_indices" in tensors:
            masked = scores.where(_listed(tensors, "full_", problem, at), masked)
        scores = masked
    return scores, torch.where(scores == -torch.inf, 0.0, slope) if isinstance(slope, Tensor) else slope


def add_captured_gradients(
    problem: Problem, tensors: Mapping[str, Tensor], scores: Tensor, d_scores: Tensor, at: Block
) -> None:
    """`scores` are those that `score_mod` was given."""
    sums = _numbered(tensors, "d_score_mod")
    slopes = by_loads(parse(problem.score_mod), list(sums)) if sums and scores.numel() else {}
    values = _evaluate([*slopes, *slopes.values()], "score_mod", tensors, scores, at)
    for load, slope in slopes.items():
        total, terms = sums[load.value[0]], (d_scores * values[slope]).where(d_scores != 0, 0.0)
        terms = terms.sum_to_size(values[load].shape) if values[load].ndim else terms.sum()
        if load.inputs:
            total.index_put_(places(total, [values[index] for index in load.inputs]), terms, accumulate=True)
        else:
            total += terms
