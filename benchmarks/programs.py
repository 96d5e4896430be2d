"""Time a step of whole, unchanged programs, without and with the switch.

Each program has a worker process, or one for each side if it is compiled. The workers build and compile side by side.
Then one program at a time has the GPU, and its sides take turns. A program whose package is missing is skipped.
"""

import argparse
import importlib.util
import math
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import Mock

import torch
from report import Row, report
from unchanged_programs import DEVICE, PROGRAMS, TWINS, build

import flashtune
from flashtune.bench.program import noise_of
from flashtune.runtime import ahead

THEIRS, NO_CUDNN, OURS = SIDES = "PyTorch", "without cuDNN", "flashtune"
WARM_TURNS, MOST_ROUNDS = 3, 27
FAR_BEHIND = 3  # A side that takes so many times as long as the fastest has only three rounds.
MOST_STEPS, MOST_NEW_LENGTHS = 60, 2  # in a round. A program has only so many lengths.
CAPTION = (
    "Milliseconds for a step. Where lengths change, no batch's length has been seen before, and PyTorch is also timed "
    "without its cuDNN back end; the speed-up is over the faster of the two."
)


class Runner:
    """One program, in its worker."""

    def __init__(self, name: str, sides: list[str]) -> None:
        # As under `flashtune run`, the switch comes before the libraries. Holding its function keeps that in place.
        flashtune.enable()
        self._sdpa, self._name, self._sides = torch.nn.functional.scaled_dot_product_attention, name, sides
        self._misses = ahead.start = Mock(wraps=ahead.start)  # It is called for each plan that the cache lacks.

    def _use(self, side: str) -> None:
        flashtune.enable() if side == OURS else flashtune.disable()
        torch.backends.cuda.enable_cudnn_sdp(side != NO_CUDNN)

    def _seconds(self, numbers: list[int]) -> float:
        torch.get_device_module(DEVICE).synchronize()
        began = time.perf_counter()
        for number in numbers:
            self._result = self._step(number)
        torch.get_device_module(DEVICE).synchronize()
        return time.perf_counter() - began

    def warm_up(self) -> dict[str, Any]:
        """By side, the first step's seconds and a sample of its result."""
        self._use(self._sides[0])
        self._step, found = build(self._name), {}
        for side in self._sides:
            self._use(side)
            seconds, values = self._seconds([0]), self._result.flatten()
            found[side] = seconds, values[:: len(values) // 50_000 | 1].tolist()
            self._misses.reset_mock()
            self.time(side, range(1, WARM_TURNS))
        torch.cuda.empty_cache()  # The other workers need the room.
        return found

    def time(self, side: str, turns: range) -> float:
        """Milliseconds for a step. The sides take different twins, so none finds a plan that another has paid for."""
        self._use(side)
        self._step(0)  # It fills the allocator, and what the switch forgot when it was turned off.
        twin = (turns.start + SIDES.index(side)) % TWINS
        return 1e3 * self._seconds([TWINS * turn + twin for turn in turns]) / len(turns)

    def finish(self) -> Row:
        self._use(OURS)
        before = sum(flashtune.stats()["passed_on"].values())
        self._seconds([0])
        passed_on = sum(flashtune.stats()["passed_on"].values()) - before
        return {"compiles after the first step": self._misses.call_count, "calls passed on": passed_on}


def serve(pipe: Connection, name: str, sides: list[str]) -> None:
    warnings.simplefilter("ignore")
    os.dup2(2, 1)  # stdout is the report's
    runner = Runner(name, sides)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((getattr(runner, method)(*arguments), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


class Worker:
    def __init__(self, name: str, sides: list[str], caches: str | None) -> None:
        context, self.sides = multiprocessing.get_context("spawn"), sides
        for variable in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR") if caches else ():
            os.environ[variable] = tempfile.mkdtemp(dir=caches)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, name, sides))
        self.process.start()
        theirs.close()
        self.pipe.send(("warm_up", ()))

    def answer(self) -> Any:
        value, error = self.pipe.recv()
        if error:
            raise RuntimeError(error)
        return value

    def ask(self, method: str, *arguments: Any) -> Any:
        self.pipe.send((method, arguments))
        return self.answer()


def race(name: str, workers: dict[str, Worker], seconds: float) -> dict[str, list[float]]:
    """By side, the times of its rounds. One round of a single step comes before them, and sets their length."""
    times, sides, first, count, began = defaultdict(list), [*workers], WARM_TURNS, 1, time.monotonic()
    most = MOST_NEW_LENGTHS if PROGRAMS[name].lengths_change else MOST_STEPS
    for number in range(MOST_ROUNDS):
        for side in sides[:: -1 if number % 2 else 1]:
            times[side].append(workers[side].ask("time", side, range(first, first + count)))
        if number == 2:
            fastest, began = min(map(min, times.values())), time.monotonic()
            sides = [side for side in sides if side == OURS or min(times[side]) < FAR_BEHIND * fastest]
        round_ms = sum(times[side][-1] for side in sides)
        first, count = first + count, max(1, min(most, int(1e3 * seconds / MOST_ROUNDS / round_ms)))
        if number > 1 and time.monotonic() - began > seconds:
            break
    return {side: found[1:] for side, found in times.items()}


def measure(name: str, team: list[Worker], seconds: float) -> Row:
    first_steps = {side: found for worker in team for side, found in worker.answer().items()}
    workers = {side: worker for worker in team for side in worker.sides}
    rounds = race(name, workers, seconds)
    times = {side: statistics.median(found) for side, found in rounds.items()}
    baseline = min(times.keys() - {OURS}, key=times.__getitem__)
    row: Row = {"program": PROGRAMS[name].title, **{side: round(times[side], 2) for side in SIDES if side in times}}
    row["speed-up"] = round(times[baseline] / times[OURS], 3)
    row["noise"] = f"±{noise_of(rounds[baseline], rounds[OURS]):.0%}"
    # An eager program has had its first step without the switch already.
    (our_seconds, ours), (their_seconds, theirs) = first_steps[OURS], first_steps[THEIRS]
    added = our_seconds - (their_seconds if PROGRAMS[name].is_compiled else times[OURS] / 1e3)
    row |= {"added to the first step, s": round(added, 1), **workers[OURS].ask("finish")}
    if not PROGRAMS[name].has_dropout:
        row["relative difference"] = round(math.dist(ours, theirs) / math.hypot(*theirs), 4)
    return row


def rows(names: list[str], seconds: float, patience: float, caches: str | None) -> Iterator[Row]:
    """Programs that are not ready in time are paused while the others are timed."""
    waiting, deadline = dict[str, list[Worker]](), time.monotonic() + patience
    for name in sorted(names, key=lambda name: not PROGRAMS[name].is_compiled):
        sides = [side for side in SIDES if side != NO_CUDNN or PROGRAMS[name].lengths_change]
        teams = [[side] for side in sides] if PROGRAMS[name].is_compiled else [sides]
        waiting[name] = [Worker(name, own, caches) for own in teams]

    def send(number: int, some: Iterable[str]) -> None:
        for worker in (worker for name in some for worker in waiting[name] if worker.process.is_alive()):
            os.kill(worker.process.pid, number)

    def is_ready(name: str) -> bool:
        return all(worker.pipe.poll(max(deadline - time.monotonic(), 0)) for worker in waiting[name])

    try:
        while waiting:
            ready = [name for name in names if name in waiting and is_ready(name)]
            send(signal.SIGSTOP, waiting.keys() - ready)
            for name in ready:
                try:
                    yield measure(name, waiting[name], seconds)
                except (EOFError, OSError, RuntimeError) as error:
                    print(f"{name} failed: {str(error) or 'its worker died'}", file=sys.stderr)
                    yield {"program": PROGRAMS[name].title, "speed-up": "failed"}
                send(signal.SIGKILL, [name])
                del waiting[name]
            send(signal.SIGCONT, waiting)
            deadline = time.monotonic() + patience
    finally:
        send(signal.SIGKILL, waiting)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROGRAMS, default=[*PROGRAMS])
    parser.add_argument("--seconds", type=float, default=4.0, help="to time each program for, in 3 rounds or more")
    parser.add_argument("--wait", type=float, default=180.0, help="seconds after which those that are ready are timed")
    parser.add_argument("--cold", action="store_true", help="give each worker empty compile caches of its own")
    given = parser.parse_args()
    missing = {name for name in given.only if not importlib.util.find_spec(PROGRAMS[name].package)}
    for name in sorted(missing):
        print(f"{name} is skipped, since {PROGRAMS[name].package} is not installed", file=sys.stderr)
    names = [name for name in dict.fromkeys(given.only) if name not in missing]
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that no worker is left paused
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        found = rows(names, given.seconds, given.wait, folder if given.cold else None)
        report(CAPTION, found, sorted({PROGRAMS[name].package for name in names}))
