"""Groups calls that differ only in their lengths, or in their functions' numbers, as those of `generate` do."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..core.plan import padded_dim
from ..core.problem import Problem
from ..formulas.text import fingerprint

MOST_LENGTHS = 6  # of one kind of call; more are grouped by powers of two


def without_numbers(problem: Problem) -> Problem:
    """A key for the problems whose functions differ only in their run-time numbers, such as a step's offset."""
    return replace(problem, score_mod=fingerprint(problem.score_mod), mask_mod=fingerprint(problem.mask_mod))


def _with_lengths(change: Callable[[int], int], problem: Problem) -> Problem:
    """The number of sequences in a packed batch varies as a length does."""
    names = ("queries", "keys", "batch") if problem.varlen else ("queries", "keys")
    lengths: dict[str, Any] = {name: change(getattr(problem, name)) for name in names}
    return replace(without_numbers(problem), **lengths)


# Both give keys, whose functions are fingerprints.
kind_of = partial(_with_lengths, lambda _: 0)
rounded_up = partial(_with_lengths, partial(padded_dim, least=1))
