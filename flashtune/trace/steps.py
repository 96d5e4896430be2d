"""Sums a serving step's real lengths up as a few kinds of sequence."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean

from ..core.problem import Problem, Step, step_sizes


def step_of(lengths: Iterable[Sequence[int]]) -> Step:
    """Sequences whose queries and keys lie within the same powers of four are one kind, with their mean lengths."""
    kinds = defaultdict(list)
    for queries, keys in lengths:
        if queries and keys:
            kinds[queries.bit_length() // 2, keys.bit_length() // 2].append((queries, keys))
    means = ((len(kind), *(round(fmean(side)) for side in zip(*kind, strict=True))) for kind in kinds.values())
    return tuple(sorted(means, key=lambda kind: kind[1:], reverse=True))  # type: ignore[arg-type]


def with_typical_step(problem: Problem, steps: Iterable[Step]) -> Problem:
    """The one with the median work."""
    posed = [replace(problem, step=step, **step_sizes(step)) for step in steps if step]  # type: ignore[arg-type]
    return sorted(posed, key=lambda one: one.flops)[len(posed) // 2] if posed else problem
