"""Times a traced call against a changed one, once the program has ended. That happens in a worker process."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from operator import mul

import torch
from torch import Tensor

from ..bench.peers import present_peers
from ..bench.peers.pytorch import pytorch_default
from ..core.errors import FlashtuneError
from ..core.kernel import Choice
from ..core.problem import Problem
from ..hardware import nvml
from ..hardware.cuda import cuda_device, device_count, uuid_of
from ..measure.ceilings import Ceilings, measure_ceilings
from ..measure.inputs import Inputs
from ..measure.timing import Work, race
from ..measure.work import flashtune_work, input_sets, timed_work
from ..runtime.passes import Policy
from ..tune.benchmarker import Benchmarker
from ..tune.building import Builder
from ..tune.journal import Journal
from ..tune.search import Search
from ..worker import Worker, WorkFailed
from .advice import Setup
from .operations import Operation, Recipe
from .replay import replayed
from .summary import OURS, Replayed, Row

_SECONDS = 180
_MOST_RECIPES = 3


def traced_mask(inputs: Inputs, kind: str) -> Tensor:
    """In place of the random one. It is additive, as PyTorch's kernels get it."""
    random = inputs.tensors["attn_mask"]
    keys = torch.arange(inputs.problem.keys, device=random.device)
    hidden = keys >= torch.tensor(inputs.k_lengths, device=random.device).view(-1, 1, 1, 1)
    hidden = hidden | (keys > keys[:, None]) if kind == "causal" else hidden
    return torch.zeros_like(random).masked_fill_(hidden, float("-inf"))


def work_of(setup: Setup, where: torch.device, choice: Choice | None = None) -> Work:
    sets = input_sets(setup.problem, where, setup.lengths)
    if setup.mask and setup.problem.mask == "dense":
        sets = [replace(one, tensors=one.tensors | {"attn_mask": traced_mask(one, setup.mask)}) for one in sets]
    if setup.via == OURS:
        return flashtune_work(sets, Policy({setup.problem.pass_: choice} if choice else {}))
    peer = pytorch_default if setup.via.startswith("sdpa") else present_peers()[setup.via]
    return timed_work(sets, [peer(inputs) for inputs in sets])


def _survey(index: int) -> tuple[Ceilings, list[str]]:
    return measure_ceilings(torch.device("cuda", index)), nvml.disturbances(uuid_of(index))


def _time_ratio(index: int, before: Setup, after: Setup, choice: Choice | None) -> float:
    torch.cuda.set_device(index)
    where = torch.device("cuda", index)
    times = race({"before": work_of(before, where), "after": work_of(after, where, choice)}, rounds=5, burst_ms=3.0)
    return times["after"].microseconds / times["before"].microseconds


class Stopwatch(ExitStack):
    def __init__(self, notify: Callable[[str], None]) -> None:
        super().__init__()
        self._notify, ended = notify, threading.Event()
        self._worker = self.enter_context(closing(Worker(__name__, ended)))
        self._builder = self.enter_context(closing(Builder(ended)))
        self._indices = {uuid_of(index): index for index in range(device_count())}
        self.failures = 0

    @contextmanager
    def _measuring(self, subject: str) -> Iterator[None]:
        """A failure ends the block, and costs only this figure."""
        try:
            yield
        except (WorkFailed, FlashtuneError, OSError) as error:
            self.failures += 1
            self._notify(f"cannot measure {subject}: {error}")

    def _index(self, row: Row) -> int:
        """The program may have numbered the GPUs its own way, and other people may be using those that it did not."""
        for uuid in row.uuids:
            if uuid in self._indices:
                return self._indices[uuid]
        raise WorkFailed("the GPU that it ran on is not visible to flashtune")

    def ceilings(self, row: Row) -> Ceilings | None:
        """Of the GPU that ran these calls."""
        ceilings, disturbances = None, []
        with self._measuring(f"the roofline of {row.device and row.device.name}"):
            ceilings, disturbances = self._worker.call(_SECONDS, _survey, self._index(row))
        for cause in disturbances:
            self._notify(f"{cause}, which may have spoilt the times and the advice; trace again when the GPU is quiet")
        return ceilings

    def replay(self, row: Row) -> None:
        """Gives a row of written-out attention its time. Its recipes count as often as they were seen."""
        problem, plainest = row.problem, Recipe((Operation("softmax", row.problem.dtype),))
        recipes, counts = zip(*Counter(row.recipes or [plainest]).most_common(_MOST_RECIPES), strict=True)
        with self._measuring(f"the written-out {problem}"):
            index, is_causal = self._index(row), row.is_only_causal
            each = [self._worker.call(_SECONDS, replayed, index, problem, one, is_causal) for one in recipes]
            means = (sum(map(mul, figures, counts)) / sum(counts) for figures in zip(*each, strict=True))
            row.replayed = Replayed(*means)
            share = sum(row.flops) / (row.calls * problem.flops) if row.grouped else 1  # Its lengths are upper bounds.
            row.samples = [[share * one for one in (row.replayed.written_us, problem.flops, problem.bytes_moved)]]

    def _best(self, problem: Problem, index: int) -> Choice:
        """What `tune` would store."""
        journal = Journal(device := cuda_device(index), [problem], "advice")
        outcome = Search(device, self._builder, journal, False, Benchmarker(index), self._worker, 60).run(problem)
        journal.discard()
        if outcome.entry is None:
            raise WorkFailed(outcome.reason)
        return outcome.entry.choice

    def __call__(self, row: Row, before: Setup, after: Setup) -> float | None:
        with self._measuring(f"a change to {row.problem}"):
            index = self._index(row)
            choice = self._best(after.problem, index) if after.tuned else None
            return self._worker.call(_SECONDS, _time_ratio, index, before, after, choice)
        return None
