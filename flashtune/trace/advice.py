"""What would make a traced program's attention faster, ranked by the time that it would save."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from ..core.problem import Problem
from .operations import WRITTEN, scores_bytes
from .remedies import remedy
from .summary import OURS, SPIN_US, Row
from .utilization import Utilization

MOST_SHAPES, _MOST_TUNED = 16, 4
_LEAST_OF_THE_PROGRAM, _LEAST_OF_THE_CALLS = 0.01, 0.04  # smaller savings are not worth a word, or are noise
_PADDED = 0.9  # real tokens, as a share
_PASSES_OVER_SCORES = 4  # Each matmul makes one, and the softmax two.


class Setup(NamedTuple):
    """One way to make a call."""

    problem: Problem
    via: str
    lengths: list[int] | None = None  # the real tokens of a padded or packed batch
    mask: str = ""  # what a dense mask holds: "causal" or "padding"
    tuned: bool = False

    @property
    def flops(self) -> float:
        if self.problem.varlen and self.lengths:
            return self.problem.useful_work(zip(self.lengths, self.lengths, strict=True))[0]
        return self.problem.flops


# Gives the second setup's time over the first's on the row's card, or None if it could not be measured.
Stopwatch = Callable[[Row, Setup, Setup], float | None]


@dataclass
class Advice:
    kind: str
    rows: list[Row] = field(default_factory=list)
    saves: float = 0.0  # microseconds; with no GPU, FLOPs
    measured: bool = True

    @property
    def text(self) -> str:
        return remedy(self.kind, self.rows[0])


def switch_refusal(row: Row) -> str | None:
    """Why the switch would leave such a call where it is."""
    from ..integrations.switch.verdict import problem_refusal

    return problem_refusal(row.problem, row.device)


def _as_traced(row: Row) -> Setup:
    """With the sampled mask of median padding, if all were of one plain kind."""
    kinds = {kind for kind, _ in row.masks}
    if len(kinds) != 1 or "other" in kinds:
        return Setup(row.problem, row.via)
    kind, shares = sorted(row.masks, key=lambda mask: sum(mask[1]))[len(row.masks) // 2]
    return Setup(row.problem, row.via, [max(round(share * row.problem.keys), 1) for share in shares], kind)


def _changes(row: Row, before: Setup, may_tune: bool) -> Iterator[tuple[str, Setup]]:
    plain = replace(row.problem, mask="none", causal=row.problem.causal or before.mask == "causal")
    shares = [share for _, sequences in row.masks for share in sequences]
    if before.mask and min(shares) == 1:
        yield "causal" if before.mask == "causal" else "no mask", Setup(plain, row.via)
    elif before.lengths and fmean(shares) < _PADDED:
        longest = max(before.lengths)
        yield "pack", Setup(replace(plain, varlen=True, queries=longest, keys=longest), OURS, before.lengths)
    if row.via != OURS and not row.switched and not switch_refusal(row):
        yield "switch", before._replace(via=OURS)
    if may_tune and row.via == OURS and row.coverage not in (None, "exact"):
        yield "tune", before._replace(tuned=True)


def _ratios(row: Row, may_tune: bool, stopwatch: Stopwatch) -> Iterator[tuple[str, float | None, float]]:
    """For each change that might help, its kind, and its time over today's: as measured, and as estimated."""
    moved, times, before = row.problem.bytes_moved, row.replayed, _as_traced(row)
    if_fused = moved / (moved + _PASSES_OVER_SCORES * scores_bytes(row.problem))
    if row.via == WRITTEN:
        yield "fuse", times.fused_us / times.written_us if times else None, if_fused
        return
    if row.asks_for_math:
        yield "math", stopwatch(row, before._replace(via="math"), before._replace(via=OURS)), if_fused
        return
    for kind, after in _changes(row, before, may_tune):
        yield kind, stopwatch(row, before, after), after.flops / before.flops


def _graph(rows: list[Row], utilization: Utilization) -> Advice:
    """In a graph, the loop would take as long as its kernels do."""
    busy_us = utilization.busy_us({tick for row in rows for tick in row.host_seconds})
    spins_us, attention_us = SPIN_US * sum(len(row.samples) for row in rows), sum(row.total_us or 0 for row in rows)
    loop_us = 1e6 * sum(sum(row.host_seconds.values()) for row in rows)
    return Advice("graph", rows, loop_us - max((busy_us or 0) - spins_us, attention_us), busy_us is not None)


def advise(rows: list[Row], utilization: Utilization, program_us: float | None, stopwatch: Stopwatch) -> list[Advice]:
    """A faster kernel is no help where the GPU waits for the host, though fewer kernels are.

    Where nothing was timed, FLOPs stand for time.
    """
    is_timed = any(row.samples for row in rows)

    def cost(row: Row) -> float:
        return (row.total_us or 0) if is_timed else row.calls * row.problem.flops

    least = _LEAST_OF_THE_PROGRAM * (program_us or sum(map(cost, rows)))
    may_gain = (row for row in rows if (row.via == WRITTEN or not row.waits_for_the_host) and not row.problem.refusal())
    weighty = [row for row in may_gain if cost(row) > least / 2]
    found: dict[tuple[str, ...], Advice] = {}
    for place, row in enumerate(weighty[:MOST_SHAPES]):
        for kind, ratio, estimate in _ratios(row, place < _MOST_TUNED, stopwatch if is_timed else lambda *_: None):
            sites = [] if kind in ("switch", "tune") else [row.caller, *row.call_sites]
            advice = found.setdefault((kind, *sites), Advice(kind))
            advice.rows.append(row)
            advice.measured &= bool(ratio)
            advice.saves += cost(row) * (1 - (ratio or estimate))
    every = list(found.values())
    if waiting := [row for row in rows if row.waits_for_the_host]:
        every.append(_graph(waiting, utilization))
    worthwhile = (one for one in every if one.saves > max(least, _LEAST_OF_THE_CALLS * sum(map(cost, one.rows))))
    return sorted(worthwhile, key=lambda one: -one.saves)
