"""Sums a serving step up as a few kinds of sequence, and a few levels of shared prefixes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from ..core.prefixes import Prefixes
from ..core.problem import Problem, Step, step_sizes


class SampledStep(NamedTuple):
    step: Step  # empty unless the batch is packed
    shared: Prefixes
    repeated: float  # the share of the reads of pages that another sequence makes too, beyond each page's first


def sampled_step(problem: Problem, lengths: Sequence[Sequence[int]], pages_by_readers: Sequence[int]) -> SampledStep:
    contexts = [keys - queries for queries, keys in lengths if 0 < queries <= keys]
    reads = sum(readers * pages for readers, pages in enumerate(pages_by_readers))
    shared = _prefixes_of(pages_by_readers, len(contexts), problem.page_size)
    if shared and problem.window[0] >= 0:  # The prefix starts before the window, where no page was counted.
        (size, keys), *inner = shared
        unseen = int(fmean(max(context - problem.window[0], 0) // problem.page_size for context in contexts))
        shared = (size, keys + unseen * problem.page_size), *inner
    repeated = 1 - sum(pages_by_readers[1:]) / reads if reads else 0.0
    return SampledStep(step_of(lengths) if problem.varlen else (), shared, repeated)


def _prefixes_of(pages_by_readers: Sequence[int], sequences: int, page_size: int) -> Prefixes:
    """Pages whose readers number within the same powers of two are one level, spread evenly over the sequences."""
    pages: Counter[int] = Counter()
    reads: Counter[int] = Counter()
    for readers, count in enumerate(pages_by_readers[2:], 2):
        pages[readers.bit_length()] += count
        reads[readers.bit_length()] += count * readers
    levels = [level for level in sorted(reads, reverse=True) if reads[level] >= sequences > 0]
    return tuple((round(reads[level] / pages[level]), reads[level] // sequences * page_size) for level in levels)


def step_of(lengths: Iterable[Sequence[int]]) -> Step:
    """Sequences whose queries and keys lie within the same powers of four are one kind, with their mean lengths."""
    kinds = defaultdict(list)
    for queries, keys in lengths:
        if queries and keys:
            kinds[queries.bit_length() // 2, keys.bit_length() // 2].append((queries, keys))
    means = ((len(kind), *(round(fmean(side)) for side in zip(*kind, strict=True))) for kind in kinds.values())
    return tuple(sorted(means, key=lambda kind: kind[1:], reverse=True))  # type: ignore[arg-type]


def with_typical_step(problem: Problem, samples: Iterable[SampledStep]) -> Problem:
    """The one with the median work."""
    posed = [
        replace(problem, step=step, shared=shared, **step_sizes(step) if step else {})  # type: ignore[arg-type]
        for step, shared, _ in samples
        if step or not problem.varlen
    ]
    return sorted(posed, key=lambda one: (one.flops, one.bytes_moved))[len(posed) // 2] if posed else problem
