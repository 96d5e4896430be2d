"""Runs a user's program without and with the switch, in turn, and compares the two."""

import json
import math
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median, variance
from typing import Any, NamedTuple

from ..core.errors import FlashtuneError
from ..integrations.switch import summarise
from ..integrations.switch.tally import read_counts
from ..program import CLOCK_VARIABLE, SWITCH_VARIABLE
from ..program.run import run_program

SIDES = "without", "with"
FEWEST_STEPS = 5
_BLOCKS = 8
_LEAST_NOISE = 0.02  # A few runs may agree closely by chance.
# Student's t for 95%, by degrees of freedom. A number between two of these takes the lower one's.
_STUDENT = {2: 4.30, 4: 2.78, 6: 2.45, 8: 2.31, 12: 2.18, 20: 2.09, 40: 2.02}


class Run(NamedTuple):
    """Times are in seconds, and those that end in `_at` count from the program's start."""

    wall: float
    ready_at: float  # torch has been imported
    first_step_at: float | None
    step_seconds: list[float]  # of each step but the first
    gpu_bytes: int  # of the process and the GPU with the most
    host_bytes: int
    counts: Counter[str]


def run_once(command: list[str], side: str) -> Run:
    """Of several processes, the one with the most steps gives their times."""
    with tempfile.TemporaryDirectory(prefix="flashtune-bench-", ignore_cleanup_errors=True) as folder:
        clocks, tallies = (Path(tempfile.mkdtemp(dir=folder)) for _ in range(2))
        os.environ[CLOCK_VARIABLE], began = str(clocks), time.monotonic()
        status = run_program(command, [SWITCH_VARIABLE] * (side == "with"), tallies, output_to_stderr=True)
        wall, counts = time.monotonic() - began, read_counts(tallies)
        reports = [json.loads(text) for path in clocks.iterdir() if (text := path.read_text())]
    if status:
        raise FlashtuneError(f"the program ended with status {status} {side} the switch, so it cannot be timed")
    if not reports:
        return Run(wall, 0.0, None, [], 0, 0, counts)
    main = max(reports, key=lambda report: len(report["step_seconds"]))
    ready_at = min(report["ready_at"] for report in reports) - began
    peaks = (max(report[name] for report in reports) for name in ("gpu_bytes", "host_bytes"))
    first_step_at = main["first_step_at"] and main["first_step_at"] - began
    return Run(wall, ready_at, first_step_at, main["step_seconds"], next(peaks), next(peaks), counts)


def has_steps(runs: dict[str, list[Run]]) -> bool:
    return all(len(run.step_seconds) + 1 >= FEWEST_STEPS for side in runs.values() for run in side)


def take_turns(command: list[str], rounds: int, announce: Callable[[str], None]) -> dict[str, list[Run]]:
    """The order changes in each round, so that a drift hits both sides alike.

    A first run may compile kernels and read cold files. With no steps to tell that apart by, it is an extra round.
    """
    runs: dict[str, list[Run]] = {side: [] for side in SIDES}
    while (done := len(runs["with"])) < rounds + (not has_steps(runs)):
        for side in SIDES[:: -1 if done % 2 else 1]:
            announce(f"round {done + 1}, {side} the switch")
            runs[side].append(run_once(command, side))
    return runs


def steady_step(seconds: list[float]) -> float:
    """Without the first quarter, and as the median of some blocks' means, so that a rare stall does not count."""
    steady = seconds[math.ceil(len(seconds) / 4) :]
    size = math.ceil(len(steady) / _BLOCKS)
    return median(fmean(steady[start : start + size]) for start in range(0, len(steady), size))


def noise_of(without: list[float], with_: list[float]) -> float:
    """Half the width of the 95% confidence interval of the two means' ratio, as a share of that ratio."""
    spread = math.sqrt(sum(variance(map(math.log, times)) / len(times) for times in (without, with_)))
    student = _STUDENT[max(degrees for degrees in _STUDENT if degrees <= len(without) + len(with_) - 2)]
    return max(math.expm1(student * spread), _LEAST_NOISE)


def compare(runs: dict[str, list[Run]]) -> dict[str, Any]:
    by_steps, report = has_steps(runs), dict[str, Any]()
    usual_import = median(run.ready_at for run in runs["without"][1:])
    for side, (first, *later) in runs.items():
        if by_steps:
            times = [steady_step(run.step_seconds) for run in (first, *later)]
            cold, *warm = (run.first_step_at or 0.0 for run in (first, *later))
        else:  # What the switch adds to the import of torch, and all that a first run adds, count as start-up.
            times, warm = [run.wall - run.ready_at + usual_import for run in later], [run.ready_at for run in later]
            cold = max(first.wall - median(run.wall - run.ready_at for run in later), first.ready_at)
        report[side] = {
            "seconds": fmean(times),
            "runs": times,
            "wall_seconds": median(run.wall for run in later),
            "startup_seconds": median(warm),
            "first_startup_seconds": cold,
            "peak_gpu_bytes": max(run.gpu_bytes for run in later),
            "peak_host_bytes": max(run.host_bytes for run in later),
        }
    without, with_, last = report["without"], report["with"], runs["with"][-1]
    speedup, noise = without["seconds"] / with_["seconds"], noise_of(without["runs"], with_["runs"])
    is_within_noise = max(speedup, 1 / speedup) <= 1 + noise
    return {
        "measure": "step" if by_steps else "wall",
        "steps": len(last.step_seconds) + 1 if by_steps else 0,
        "speedup": speedup,
        "noise": noise,
        "within_noise": is_within_noise,
        "verdict": "no difference" if is_within_noise else "faster" if speedup > 1 else "slower",
        "calls": summarise(last.counts),
        **report,
    }
