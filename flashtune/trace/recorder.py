"""Counts and times attention calls inside the traced process.

Each call is one line in this process's log, written at once, so a process that is killed loses nothing. A sample
of the calls is timed with CUDA events, which are read only once they have passed.
"""

import atexit
import functools
import json
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields, replace
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from ..core.device import Device
from ..core.problem import Problem
from ..hardware.cuda import cuda_device
from ..hardware.emulation import planned_device
from ..program import TRACE_VARIABLE
from .steps import step_of

_ALWAYS_TIMED, _THEN_EVERY = 24, 16
_SPIN_CYCLES = 400_000  # about 0.2 ms

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Lengths = Callable[[], Tensor]  # gives (2, batch): the real queries and keys of each sequence
Density = Callable[[], Tensor]  # gives a BlockMask's


def never_raises(function: Callable[Parameters, Result]) -> Callable[Parameters, Result | None]:
    """Gives None in place of an exception. A bad call or a CUDA error is for the program itself to run into."""

    @functools.wraps(function)
    def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result | None:
        with suppress(Exception):
            return function(*args, **kwargs)
        return None

    return guarded


def _device_fields(index: int) -> dict[str, Any]:
    device = planned_device(cuda_device(index))
    return {field.name: getattr(device, field.name) for field in fields(Device)}


def _is_a_step(problem: Problem) -> bool:
    return problem.varlen and problem.page_size > 0


class _Sample(NamedTuple):
    problem: Problem
    start: Any  # None if the call is not timed
    end: Any  # None on the CPU
    lengths: Tensor | None
    density: Tensor | None


class Recorder:
    def __init__(self) -> None:
        self._folder = os.environ.get(TRACE_VARIABLE)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._collect, wait=True)

    def _reset(self) -> None:
        self._log_name = f"{os.getpid()}-{os.urandom(4).hex()}.jsonl"
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._calls: Counter[tuple[Any, ...]] = Counter()
        self._pending: deque[tuple[int, _Sample]] = deque()
        self._lock = threading.RLock()

    def _write(self, *record: Any) -> None:
        """No descriptor is kept, since the program may close it and get its number for a file of its own."""
        if self._folder:
            with open(os.path.join(self._folder, self._log_name), "ab", buffering=0) as log:
                log.write(b"\n" + json.dumps(record).encode())

    @never_raises
    def count(self, problem: Problem, via: str, where: torch.device, sample: _Sample | None = None) -> None:
        with self._lock:
            if sample is not None and sample.end is not None:  # first, or the log's write would count as GPU time
                sample.end.record(torch.cuda.current_stream(where))
            key = problem, via, where
            if key not in self._numbers:
                device = _device_fields(where.index) if where.type == "cuda" else None
                self._write("shape", len(self._numbers), asdict(problem), via, device)
                self._numbers[key] = len(self._numbers)
            self._calls[key] += 1
            self._write("call", self._numbers[key])
            if sample is not None:
                self._pending.append((self._numbers[key], sample))
            if where.type != "cuda" and sample is not None:
                self._collect()

    @contextmanager
    def watching(
        self,
        problem: Problem,
        via: str,
        where: torch.device,
        lengths: Lengths | None = None,
        density: Density | None = None,
    ) -> Iterator[None]:
        """A call that raises is not counted."""
        sample = self._start_timing(problem, self._calls[problem, via, where], where, lengths, density)
        yield
        self.count(problem, via, where, sample)

    @never_raises
    def _start_timing(
        self, problem: Problem, calls: int, where: torch.device, lengths: Lengths | None, density: Density | None
    ) -> _Sample | None:
        """The first call of a shape is not timed, since it may compile."""
        on_gpu = where.type == "cuda"
        if on_gpu and torch.cuda.is_current_stream_capturing():
            return None
        if on_gpu:
            self._collect()
        if calls > _ALWAYS_TIMED and calls % _THEN_EVERY:
            return None
        share = None if density is None else density().to("cpu", non_blocking=True)
        start, end = (torch.cuda.Event(enable_timing=True) if on_gpu else None for _ in range(2))
        is_timed = on_gpu and calls > 0
        wants_lengths = is_timed or _is_a_step(problem)
        real = lengths().to("cpu", non_blocking=True) if lengths is not None and wants_lengths else None
        if start is None or not is_timed:
            return None if share is None and real is None else _Sample(problem, None, end, real, share)
        with torch.cuda.device(where):
            torch.cuda._sleep(_SPIN_CYCLES)  # or an idle GPU would count the host's time for the launch
        start.record(torch.cuda.current_stream(where))
        return _Sample(problem, start, end, real, share)

    @never_raises
    def _collect(self, wait: bool = False) -> None:
        with self._lock:
            while self._pending:
                number, (problem, start, end, lengths, density) = self._pending[0]
                if end is not None:
                    if not (wait or end.query()):
                        return
                    end.synchronize()
                self._pending.popleft()
                if density is not None:
                    problem = replace(problem, density=float(density))
                    self._write("density", number, problem.density)
                if lengths is not None and _is_a_step(problem):
                    self._write("step", number, step_of(lengths.T.tolist()))
                if start is not None:
                    whole = problem.flops, problem.bytes_moved
                    work = whole if lengths is None else problem.useful_work(lengths.T.tolist())
                    self._write("time", number, 1e3 * start.elapsed_time(end), *work)
