"""Finds the best candidate for one problem: by measuring, or for a card that is not present by the cost model."""

import math
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone

import torch
import triton

from ..core.device import Device
from ..core.kernel import Choice
from ..core.problem import Problem
from ..core.profile import Entry
from ..kernels.common.matmul import uses_limbs
from ..kernels.registry import source_hash
from ..measure.inputs import memory_needed
from ..runtime.describe import call_of
from ..worker import Worker, WorkFailed
from .benchmarker import Benchmarker, check_problem
from .building import Build, Builder
from .journal import Journal
from .space import Candidate, all_candidates, shortlist

_FINALISTS = 3
_FINALIST_SLOWDOWN = 1.06  # at most, against the best time
_HOPELESS = 1.15  # times the best, at a glance
_MIN_GAIN = 0.005
_NOISY = 0.04
_MAX_SPILL_BYTES = 400  # beyond the default's
_MOST_LISTED = 8  # of an entry's trials

Times = dict[Choice, float]  # in microseconds


@dataclass(frozen=True)
class Outcome:
    problem: Problem
    status: str  # "tuned", "estimated", "kept", "skipped", "failed" or "not reached"
    entry: Entry | None = None
    reason: str | None = None
    seconds: float = 0.0
    warnings: tuple[str, ...] = ()


@dataclass
class Search:
    """With no `benchmarker`, times are estimated, and `worker` is never started."""

    device: Device
    builder: Builder
    journal: Journal
    exhaustive: bool
    benchmarker: Benchmarker | None
    worker: Worker
    trial_seconds: float
    _lists: dict[Problem, tuple[list[Candidate], list[Candidate]]] = field(default_factory=dict)

    def prepare(self, problem: Problem) -> tuple[list[Candidate], list[Candidate]]:
        """Start compiling. Returns the candidates to try, and the rest, in case none of those works."""
        if problem not in self._lists:
            everything = all_candidates(problem, self.device)
            chosen = everything if self.exhaustive else shortlist(everything, self.device)
            if self.benchmarker is None:  # drawbacks and the order of fp32 tiles were measured: no estimate overrules
                rivals = [] if uses_limbs(problem) and problem.pass_ != "decode" else chosen[1:]
                chosen = chosen[:1] + [one for one in rivals if not one.kernel.drawback(problem, self.device)]
            for candidate in chosen:
                for one in [candidate, *self._prerequisites(candidate)]:
                    self.builder.submit(*one, self.device)
            self._lists[problem] = chosen, [candidate for candidate in everything if candidate not in chosen]
        return self._lists[problem]

    def run(self, problem: Problem) -> Outcome:
        try:
            if refusal := self._refusal(problem):
                return Outcome(problem, "skipped", reason=refusal)
            times, losers, rejected = self._trials(problem)
            if not times:
                status = "skipped" if all("OutOfMemoryError" in reason for reason in rejected) else "failed"
                return Outcome(problem, status, reason=f"no candidate works; {rejected[0]}")
            return self._decide(problem, times, losers, tuple(rejected))
        except WorkFailed as error:
            return Outcome(problem, "failed", reason=str(error))
        finally:
            self._lists.pop(problem, None)

    def _prerequisites(self, candidate: Candidate) -> list[Candidate]:
        """What else a trial launches: the candidate at the check's size, and the passes that come before it."""
        if self.benchmarker is None:
            return []
        problem, small = candidate.call.problem, check_problem(candidate.call.problem)
        before = (one.in_pass(pass_) for one in (problem, small) for pass_ in problem.earlier_passes)
        return [candidate._replace(call=call_of(small)), *(all_candidates(one, self.device)[0] for one in before)]

    def _refusal(self, problem: Problem) -> str | None:
        if self.benchmarker is not None:
            return self.worker.call(self.trial_seconds, self.benchmarker.refusal, problem)
        if (needed := memory_needed(problem)) > self.device.memory_bytes:
            return f"it needs {needed / 2**30:.1f} GiB, more than the card has"
        return None

    def _deadline(self, problem: Problem) -> float:
        """Room for fifty calls of a slow kernel."""
        return self.trial_seconds + 50 * problem.flops / 5e12

    def _trials(self, problem: Problem) -> tuple[Times, Times, list[str]]:
        """The times of candidates that passed the check, those of losers that were spared it, and the rejections.

        The first time is the baseline's: that of the default, which is the first candidate that works.
        """
        (chosen, reserve), rejected, spill_limit = self.prepare(problem), [], math.inf
        times: Times = {}
        losers: Times = {}
        for number, candidate in enumerate([*chosen, *reserve]):
            if number >= len(chosen) and times:
                break
            for other in self._prerequisites(candidate):  # or the timing worker would compile them, on one core
                wait(self.builder.submit(*other, self.device))
            try:
                build = self.builder.build(*candidate, self.device)
            except WorkFailed as error:
                rejected.append(f"{candidate.choice}: compiling {error}")
                continue
            spills = build.spill_bytes > spill_limit and f"spills {build.spill_bytes} bytes of registers"
            result = build.refusal or spills or self._losing_time(problem, candidate.choice, times)
            if isinstance(result, float):
                losers[candidate.choice] = result
                continue
            result = result or self._trial(problem, candidate, build, next(iter(times), None))
            if isinstance(result, str):
                rejected.append(f"{candidate.choice}: {result}")
                continue
            if not times and not self.exhaustive:
                spill_limit = build.spill_bytes + _MAX_SPILL_BYTES
            times[candidate.choice] = result
        return times, losers, rejected

    def _losing_time(self, problem: Problem, choice: Choice, times: Times) -> float | str | None:
        """Microseconds, if a glance shows that the candidate cannot win; or how it failed."""
        if self.benchmarker is None or self.exhaustive or not times or self.journal.result(problem, choice):
            return None
        try:
            microseconds = self.worker.call(self._deadline(problem), self.benchmarker.glance, problem, choice)
        except WorkFailed as error:
            self.journal.record(problem, choice, str(error))
            return str(error)
        return microseconds if microseconds > _HOPELESS * min(times.values()) else None

    def _trial(self, problem: Problem, candidate: Candidate, build: Build, baseline: Choice | None) -> float | str:
        """Microseconds, or why the candidate is rejected."""
        if self.benchmarker is None:
            return candidate.estimate_us(self.device, build.spill_bytes)
        choice = candidate.choice
        if (result := self.journal.result(problem, choice)) is None:
            try:
                result = self.worker.call(self._deadline(problem), self.benchmarker.trial, problem, choice, baseline)
            except WorkFailed as error:
                result = str(error)
            self.journal.record(problem, choice, result)
        return result

    def _speedup(self, problem: Problem, best: Choice) -> float:
        """Over PyTorch, or 0. If PyTorch crashes or hangs, that costs only this figure."""
        if self.benchmarker is not None:
            with suppress(WorkFailed):
                return self.worker.call(self._deadline(problem), self.benchmarker.speedup, problem, best)
        return 0.0

    def _decide(self, problem: Problem, times: Times, losers: Times, rejected: tuple[str, ...]) -> Outcome:
        default, margin, warnings, tried = next(iter(times)), _MIN_GAIN, [], times | losers
        if self.benchmarker is not None:
            fastest = sorted(times, key=times.__getitem__)[:_FINALISTS]
            close = [choice for choice in fastest if times[choice] <= _FINALIST_SLOWDOWN * times[fastest[0]]]
            finalists, seconds = list(dict.fromkeys([default, *close])), 4 * self._deadline(problem)
            timings, warnings = self.worker.call(seconds, self.benchmarker.final, problem, finalists)
            times = {choice: timing.microseconds for choice, timing in timings.items()}
            noise = timings[default].noise + min(timings.values()).noise
            margin = max(margin, noise)
            if noise > 2 * _NOISY:
                warnings.append("timings varied by several percent")
        best = min(times, key=times.__getitem__)
        best = best if times[best] < times[default] * (1 - margin) else default
        ranked = sorted((tried | times).items(), key=lambda pair: pair[1])[:_MOST_LISTED]
        entry = Entry(
            problem,
            best,
            times[best],
            times[default],
            measured=self.benchmarker is not None,
            torch=str(torch.__version__),
            triton=triton.__version__,
            source_hash=source_hash(best.kernel),
            tuned_at=datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
            exhaustive=self.exhaustive,
            rejected=rejected,
            pytorch_us=times[best] * self._speedup(problem, best),
            trials=tuple((str(choice), round(microseconds, 2)) for choice, microseconds in ranked),
        )
        return Outcome(problem, "tuned" if entry.measured else "estimated", entry, warnings=tuple(warnings))
