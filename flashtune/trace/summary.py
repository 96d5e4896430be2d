"""Sums the logs of all traced processes up, shape by shape."""

import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

from ..core.device import Device
from ..core.plan import padded_dim
from ..core.problem import Problem, Step
from .steps import with_typical_step

_MOST_LENGTHS = 6  # of one kind of call; more are grouped by powers of two


@dataclass
class Row:
    problem: Problem
    via: str
    device: Device | None  # None for the CPU
    calls: int = 0
    samples: list[list[float]] = field(default_factory=list)  # microseconds, FLOPs and bytes of each timed call
    densities: list[float] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    grouped: bool = False  # the problem's lengths are upper bounds

    @property
    def total_us(self) -> float | None:
        """Calls that were not timed count as the typical one."""
        return median(sample[0] for sample in self.samples) * self.calls if self.samples else None

    @property
    def coverage(self) -> str | None:
        """Which stored entry a flashtune call of this shape would use."""
        if self.device is None or self.problem.refusal():
            return None
        from ..runtime.dispatch import fitting_matches  # it loads torch, which must not delay the traced program

        match = next(fitting_matches(self.problem.as_dispatched(), self.device), None)
        if match is None:
            return "none"
        return "estimated" if not match.entry.measured else "exact" if match.exact else "nearest"


def _read(path: Path) -> list[Row]:
    rows: dict[int, Row] = {}
    with path.open("rb") as log:
        for line in log:
            with suppress(ValueError):  # cut short by a kill or a full disk
                kind, number, *rest = json.loads(line)
                if kind == "shape":
                    problem, via, device = rest
                    problem = {name: tuple(one) if isinstance(one, list) else one for name, one in problem.items()}
                    rows[number] = Row(Problem(**problem), via, device and Device(**device))
                elif number in rows and kind == "call":
                    rows[number].calls += 1
                elif number in rows and kind == "density":
                    rows[number].densities += rest
                elif number in rows and kind == "step":
                    rows[number].steps.append(tuple(map(tuple, rest[0])))
                elif number in rows:
                    rows[number].samples.append(rest)
    return list(rows.values())


def _with_lengths(problem: Problem, change: Callable[[int], int]) -> Problem:
    """The number of sequences in a packed batch varies as a length does."""
    names = ("queries", "keys", "batch") if problem.varlen else ("queries", "keys")
    lengths: dict[str, Any] = {name: change(getattr(problem, name)) for name in names}
    return replace(problem, **lengths)


def summarise(folder: Path) -> list[Row]:
    """The most costly first."""
    kinds: dict[Any, list[Row]] = defaultdict(list)
    for row in (row for path in sorted(folder.glob("*.jsonl")) for row in _read(path)):
        kinds[_with_lengths(row.problem, lambda _: 0), row.via, row.device].append(row)
    merged: dict[Any, Row] = {}
    for rows in kinds.values():
        grouped = len({row.problem for row in rows}) > _MOST_LENGTHS
        for row in rows:
            problem = _with_lengths(row.problem, partial(padded_dim, least=1)) if grouped else row.problem
            key = problem, row.via, row.device
            total = merged.setdefault(key, Row(*key, grouped=grouped))
            total.calls += row.calls
            total.samples += row.samples
            total.densities += row.densities
            total.steps += row.steps
    for row in merged.values():
        if row.densities:
            row.problem = replace(row.problem, density=round(fmean(row.densities), 3))
        row.problem = with_typical_step(row.problem, row.steps)
    return sorted(merged.values(), key=lambda row: (-(row.total_us or 0), -row.calls * row.problem.flops))
