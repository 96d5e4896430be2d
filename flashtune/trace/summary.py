"""Sums the logs of all traced processes up, shape by shape."""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from ..core.call import Call, View
from ..core.device import Device
from ..core.problem import Problem
from .lengths import MOST_LENGTHS, kind_of, rounded_up, without_numbers
from .operations import WRITTEN, Operation, Recipe, with_features
from .steps import SampledStep, with_typical_step
from .utilization import tick_of

OURS = "flashtune"
OWN, TORCH_NN = "own", "torch.nn"  # who made a call, if it was no other library
SPIN_US = 200  # before each timed call
_PAUSE_S = 0.05  # a longer wait between two calls is loading or compiling, not a loop's pace
_MOSTLY, _FEWEST_GLANCES = 0.6, 3


class Layout(NamedTuple):
    """A call of flashtune's with its real strides, and what it ran."""

    call: Call
    choice: str
    passed_over: dict[str, str]


class Replayed(NamedTuple):
    """One call of written-out attention, and one of SDPA in its place."""

    written_us: float
    fused_us: float
    written_bytes: float  # at the peak
    fused_bytes: float


@dataclass
class Row:
    problem: Problem
    via: str
    device: Device | None  # None for the CPU
    switched: bool = False  # the switch was on
    grouped: bool = False  # the problem's lengths are upper bounds
    uuids: list[str] = field(default_factory=list)
    sites: Counter[str] = field(default_factory=Counter)  # all calls; those with no site are under ""
    host_seconds: Counter[tuple[str, int]] = field(default_factory=Counter)  # up to its calls, by GPU and tick
    samples: list[list[float]] = field(default_factory=list)  # microseconds, FLOPs and bytes of each timed call
    idle: list[bool] = field(default_factory=list)  # whether sampled calls found the GPU out of work
    densities: list[float] = field(default_factory=list)
    masks: list[tuple[str, list[float]]] = field(default_factory=list)  # the kind, and each sequence's real share
    steps: list[SampledStep] = field(default_factory=list)
    layouts: list[Layout] = field(default_factory=list)
    callers: list[tuple[str, str]] = field(default_factory=list)  # who made the calls, and at which line
    recipes: list[Recipe] = field(default_factory=list)  # of some calls of written-out attention
    flops: list[float] = field(default_factory=list)  # of all calls, for each of the lengths that the row groups
    replayed: Replayed | None = None
    asks_for_math: bool = False  # the program turned PyTorch's fused back ends off

    @property
    def calls(self) -> int:
        return self.sites.total()

    @property
    def call_sites(self) -> list[str]:
        return [site for site, _ in self.sites.most_common() if site]

    @property
    def caller(self) -> str:
        return self.callers[0][0] if self.callers else OWN

    @property
    def is_only_causal(self) -> bool:
        """Whether every sampled mask is a causal triangle, with no padding."""
        return bool(self.masks) and all(kind == "causal" and min(shares) == 1 for kind, shares in self.masks)

    @property
    def total_us(self) -> float | None:
        """Calls that were not timed count as the typical one."""
        return median(sample[0] for sample in self.samples) * self.calls if self.samples else None

    @property
    def waits_for_the_host(self) -> bool:
        return len(self.idle) >= _FEWEST_GLANCES and fmean(self.idle) >= _MOSTLY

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

    def take_in(self, other: "Row") -> None:
        self.switched |= other.switched
        self.asks_for_math |= other.asks_for_math
        for name in (one.name for one in fields(Row) if callable(one.default_factory)):
            held, more = getattr(self, name), getattr(other, name)
            (held.extend if isinstance(held, list) else held.update)(more)


class Summary(NamedTuple):
    rows: list[Row]  # the most costly first
    steps: int  # of optimizers, in all processes together


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _problem(values: dict[str, Any]) -> Problem:
    return Problem(**{name: _frozen(value) for name, value in values.items()})


def _note(row: Row, kind: str, values: list[Any]) -> None:
    if kind == "call":
        site, when, host_seconds = values
        row.sites[site] += 1
        if row.uuids and host_seconds < _PAUSE_S:
            row.host_seconds[row.uuids[0], tick_of(when)] += host_seconds
    elif kind == "layout":
        call, choice, passed_over = values
        views = {name: View(*_frozen(view)) for name, view in call["views"].items()}
        call = Call(**call | {"problem": _problem(call["problem"]), "views": views})
        row.layouts.append(Layout(call, choice, passed_over))
    elif kind == "math":
        row.asks_for_math = True
    elif kind == "recipe":
        operations, *flags = _frozen(values[0])
        row.recipes.append(Recipe(tuple(Operation(*one) for one in operations), *flags))
    elif kind == "step":
        row.steps.append(SampledStep(*_frozen(values[0])))
    else:
        lists: dict[str, list[Any]] = {"idle": row.idle, "density": row.densities}
        lists |= {"time": row.samples, "mask": row.masks, "caller": row.callers}
        lists[kind].append(_frozen(values[0]) if len(values) == 1 else values)


def _read(path: Path) -> Summary:
    rows: dict[int, Row] = {}
    steps: Counter[int] = Counter()  # by optimizer
    with path.open("rb") as log:
        for line in log:
            with suppress(ValueError):  # cut short by a kill or a full disk
                kind, number, *values = json.loads(line)
                if kind == "shape":
                    problem, about = values
                    device, uuids = about["device"] and Device(**about["device"]), [about.get("uuid", "")]
                    rows[number] = Row(_problem(problem), about["via"], device, about["switched"], False, uuids)
                elif kind == "optimizer":
                    steps[number] += 1
                elif number in rows:
                    _note(rows[number], kind, values)
    return Summary([row for row in rows.values() if row.calls], max(steps.values(), default=0))


def _inherit_from_forward(rows: list[Row]) -> None:
    """Autograd makes the backward call, with the forward call's mask."""
    forwards = {(row.problem, row.via, row.device): row for row in rows}
    for row in (row for row in rows if row.problem.pass_ == "backward"):
        first = forwards.get((row.problem.in_pass("forward"), row.via, row.device))
        sites = dict.fromkeys(first.call_sites if first else (), 0)
        row.sites, row.masks = Counter({"": row.calls, **sites}), first.masks if first else []
        if first:
            row.asks_for_math = first.asks_for_math
            row.callers, row.idle = first.callers, first.idle if row.via == WRITTEN else row.idle


def summarise(folder: Path) -> Summary:
    logs = [_read(path) for path in sorted(folder.glob("*.jsonl"))]
    kinds: dict[Any, list[Row]] = defaultdict(list)
    for row in (row for log in logs for row in log.rows):
        row.flops.append(row.calls * row.problem.flops)
        kinds[kind_of(row.problem), row.via, row.device].append(row)
    merged: dict[Any, Row] = {}
    for rows in kinds.values():
        grouped = len({without_numbers(row.problem) for row in rows}) > MOST_LENGTHS
        functions = {(row.problem.score_mod, row.problem.mask_mod) for row in rows}
        typical = sorted(functions)[len(functions) // 2] if len(functions) > MOST_LENGTHS else None
        for row in rows:
            score_mod, mask_mod = typical or (row.problem.score_mod, row.problem.mask_mod)
            problem = rounded_up(row.problem) if grouped else row.problem
            key = replace(problem, score_mod=score_mod, mask_mod=mask_mod), row.via, row.device
            merged.setdefault(key, Row(*key, grouped=grouped)).take_in(row)
    _inherit_from_forward(list(merged.values()))
    for row in merged.values():
        if row.densities:
            row.problem = replace(row.problem, density=round(fmean(row.densities), 3))
        row.problem = with_typical_step(row.problem, row.steps)
        if row.via == WRITTEN:
            row.problem = with_features(row.problem, row.recipes)
    return Summary(sorted(merged.values(), key=most_costly_first), sum(log.steps for log in logs))


def most_costly_first(row: Row) -> tuple[float, float]:
    return -(row.total_us or 0), -row.calls * row.problem.flops
