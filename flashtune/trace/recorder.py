"""Counts and times attention calls inside the traced process.

Each call is one line in this process's log, written at once, so a process that is killed loses nothing. A sample
of the calls is timed with CUDA events, which are read only once they have passed.
"""

import atexit
import json
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.problem import Problem
from ..hardware.cuda import cuda_device
from ..store.codec import problem_to_json
from .program import FOLDER_VARIABLE

_ALWAYS_TIMED, _THEN_EVERY = 24, 16
_SPIN_CYCLES = 400_000  # about 0.2 ms

Lengths = Callable[[], Tensor]  # gives (2, batch): the real queries and keys of each sequence


class _Sample(NamedTuple):
    number: int
    problem: Problem
    start: Any
    end: Any
    lengths: Tensor | None


class Recorder:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._collect, wait=True)

    def _reset(self) -> None:
        self._log: int | None = None
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._calls: Counter[int] = Counter()
        self._pending: deque[_Sample] = deque()
        self._lock = threading.RLock()

    def _write(self, record: list[Any]) -> None:
        try:
            if self._log is None:
                name = os.path.join(os.environ[FOLDER_VARIABLE], f"{os.getpid()}-{os.urandom(4).hex()}.jsonl")
                self._log = os.open(name, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            os.write(self._log, json.dumps(record).encode() + b"\n")
        except (OSError, KeyError):  # the process has outlived the trace
            pass

    def count(self, problem: Problem, via: str, where: torch.device) -> int:
        with self._lock:
            key = problem, via, where
            if key not in self._numbers:
                self._numbers[key] = len(self._numbers)
                device = asdict(cuda_device(where.index)) if where.type == "cuda" else None
                self._write(["shape", self._numbers[key], problem_to_json(problem), via, device])
            self._calls[self._numbers[key]] += 1
            self._write(["call", self._numbers[key]])
            return self._numbers[key]

    @contextmanager
    def watching(
        self, problem: Problem, via: str, where: torch.device, lengths: Lengths | None = None
    ) -> Iterator[None]:
        """The first call of a shape is not timed, since it may compile."""
        number = self.count(problem, via, where)
        calls = self._calls[number]
        if where.type != "cuda" or torch.cuda.is_current_stream_capturing():
            yield
            return
        self._collect()
        if calls == 1 or (calls > _ALWAYS_TIMED and calls % _THEN_EVERY):
            yield
            return
        stream, (start, end) = (
            torch.cuda.current_stream(where),
            (torch.cuda.Event(enable_timing=True) for _ in range(2)),
        )
        real = None if lengths is None else lengths().to("cpu", non_blocking=True)
        with torch.cuda.device(where):
            torch.cuda._sleep(_SPIN_CYCLES)  # or an idle GPU would count the host's time for the launch
        start.record(stream)
        yield
        end.record(stream)
        self._pending.append(_Sample(number, problem, start, end, real))

    def _collect(self, wait: bool = False) -> None:
        with self._lock:
            try:
                while self._pending and (wait or self._pending[0].end.query()):
                    number, problem, start, end, lengths = self._pending.popleft()
                    end.synchronize()
                    work = (
                        (problem.flops, problem.bytes_moved)
                        if lengths is None
                        else problem.useful_work(lengths.T.tolist())
                    )
                    self._write(["time", number, 1e3 * start.elapsed_time(end), *work])
            except RuntimeError:  # the program's own CUDA error is for the program to report
                self._pending.clear()
