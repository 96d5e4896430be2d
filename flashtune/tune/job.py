"""Tunes a list of problems on one or more cards, and stores each result as it comes."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from ..core.device import Device
from ..core.errors import FlashtuneError
from ..core.problem import Problem
from ..core.profile import Entry
from ..kernels.registry import is_stale
from ..store import files, lookup
from ..worker import OutOfTime, Worker
from . import ranks
from .benchmarker import Benchmarker
from .building import Builder
from .journal import Journal
from .search import Outcome, Search

_LOOKAHEAD = 32  # problems whose kernels compile while one is timed

Outcomes = dict[tuple[str, Problem], Outcome]  # by card name and problem


class Target(NamedTuple):
    """A card to tune for. With no benchmarker, its results are estimated."""

    device: Device
    benchmarker: Benchmarker | None


@dataclass
class Job:
    problems: Sequence[Problem]
    budget_s: float | None = None
    force: bool = False
    exhaustive: bool = False
    trial_seconds: float = 60.0
    notify: Callable[[str], None] = print
    on_outcome: Callable[[Outcome], None] = lambda outcome: None
    began: float = field(default_factory=time.monotonic)

    def run(self, targets: Sequence[Target]) -> dict[Device, list[Outcome]]:
        """Like cards share the problems, here and across ranks. Every rank ends with all results."""
        measured = targets[0].benchmarker is not None
        devices = {target.device.name: target.device for target in reversed(targets)}
        journals = {
            name: Journal(d, self.problems, self.force, self.exhaustive, measured) for name, d in devices.items()
        }
        held = {name: self._still_good(device, journals[name], measured) for name, device in devices.items()}
        with ranks.joined():
            plans = ranks.gather((list(self.problems), held))
            if any(problems != plans[0][0] for problems, _ in plans):
                raise FlashtuneError("the ranks were given different workloads; run the same command on every machine")
            kept = [(name, entry) for _, theirs in plans for name in devices for entry in theirs.get(name, ())]
            outcomes = {(name, entry.problem): Outcome(entry.problem, "kept", entry) for name, entry in kept}
            for outcome in outcomes.values():
                self.on_outcome(outcome)
            queues = {}
            for name in devices:
                sharers = [number for number, (_, theirs) in enumerate(plans) if name in theirs]
                waiting = [problem for problem in self.problems if (name, problem) not in outcomes]
                queues[name] = iter(waiting[sharers.index(ranks.rank()) :: len(sharers)])
            for finished in ranks.gather(self._work(targets, queues, journals)):
                outcomes |= finished

        results, unreached = {}, "the budget ended; run the same command again to go on"
        for name, device in devices.items():
            found = [outcomes.get((name, p)) or Outcome(p, "not reached", reason=unreached) for p in self.problems]
            files.update(device, [outcome.entry for outcome in found if outcome.entry], self.notify)
            if all((name, problem) in outcomes for problem in self.problems):
                journals[name].discard()
            results[device] = found
        lookup.forget()
        return results

    def _still_good(self, device: Device, journal: Journal, measured: bool) -> list[Entry]:
        """The stored entries that this job need not redo. This also fails early if the profile cannot be written."""

        def is_good(entry: Entry) -> bool:
            if entry.measured != measured:  # an estimate could not replace a measurement anyway
                return entry.measured
            if self.force:
                return journal.is_finished(entry.problem)
            return not is_stale(entry) and entry.exhaustive >= self.exhaustive

        wanted, stored = set(self.problems), files.update(device, [], self.notify).preferred(lookup.installed_triton())
        return [entry for entry in stored if entry.problem in wanted and is_good(entry)]

    def _work(
        self, targets: Sequence[Target], queues: dict[str, Iterator[Problem]], journals: dict[str, Journal]
    ) -> Outcomes:
        """A thread for each card. The end of the budget, an error and Ctrl-C all stop every worker in the same way."""
        ended, futures = threading.Event(), []
        with closing(Builder(ended)) as builder, ThreadPoolExecutor(len(targets)) as threads:
            try:
                for device, benchmarker in targets:
                    worker, journal = Worker(type(benchmarker).__module__, ended), journals[device.name]
                    search = Search(device, builder, journal, self.exhaustive, benchmarker, worker, self.trial_seconds)
                    futures.append(threads.submit(self._drain, search, queues[device.name]))
                remaining = self.began + (self.budget_s or math.inf) - time.monotonic()
                wait(futures, min(remaining, threading.TIMEOUT_MAX), FIRST_EXCEPTION)
            finally:
                ended.set()
        return {key: outcome for future in futures for key, outcome in future.result().items()}

    def _drain(self, search: Search, queue: Iterator[Problem]) -> Outcomes:
        """Like cards take their problems from one `queue`."""
        finished = {}
        with closing(search.worker), suppress(OutOfTime):
            for problem in queue:
                began = time.monotonic()
                if search.benchmarker is not None:
                    search.worker.start()
                try:
                    search.prepare(problem)
                    for later in islice(copy(queue), _LOOKAHEAD):
                        with suppress(FlashtuneError):
                            search.prepare(later)
                except FlashtuneError as error:
                    outcome = Outcome(problem, "skipped", reason=str(error))
                else:
                    outcome = search.run(problem)
                if outcome.entry is not None:
                    files.update(search.device, [outcome.entry], self.notify)
                    search.journal.record(problem, None)
                finished[search.device.name, problem] = replace(outcome, seconds=time.monotonic() - began)
                self.on_outcome(outcome)
        return finished
