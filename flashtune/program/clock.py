"""Times a program's optimizer steps from inside it, for `flashtune bench`. It never waits for the GPU before the end.

The program's processes load this file by its path, so that a run without the switch imports nothing of flashtune.
"""

import atexit
import json
import os
import resource
import sys
import time
from collections import deque
from contextlib import suppress
from multiprocessing import util
from typing import Any
from weakref import WeakKeyDictionary

_MOST_OPTIMIZERS = 8  # Some programs have one for each parameter.


class _Steps:
    """The seconds between one optimizer's steps. The host runs ahead of a GPU, so there they come from CUDA events."""

    def __init__(self) -> None:
        self.first_at = time.monotonic()
        self.seconds: list[float] = []  # The first step has no start, so its entry means nothing.
        self._last_at, self._events = self.first_at, deque[Any]()
        self._device: int | None = None

    def mark(self, cuda: Any) -> None:
        if not cuda.is_initialized():
            before, self._last_at = self._last_at, time.monotonic()
            self.seconds.append(self._last_at - before)
            return
        if self._device is None:
            self._device = cuda.current_device()
            self.seconds.append(0.0)
        self._events.append(event := cuda.Event(enable_timing=True))
        event.record(cuda.current_stream(self._device))
        self.collect()

    def collect(self, waits: bool = False) -> None:
        if waits and self._events:
            self._events[-1].synchronize()
        while len(self._events) > 1 and self._events[0].query() and self._events[1].query():
            self.seconds.append(self._events.popleft().elapsed_time(self._events[0]) / 1e3)


class Clock:
    """It is made once torch has been imported, and the switch has been installed if it is on."""

    def __init__(self, folder: str) -> None:
        self._folder, self._ready_at, self._torch = folder, time.monotonic(), sys.modules["torch"]
        self._steps: list[_Steps] = []
        self._steps_of: WeakKeyDictionary[Any, _Steps] = WeakKeyDictionary()
        self._stepping: set[int] = set()
        self._is_in_a_graph = False

    def watch(self) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

        register_optimizer_step_pre_hook(self._before_a_step)
        register_optimizer_step_post_hook(self._after_a_step)
        atexit.register(self._write)
        os.register_at_fork(after_in_child=self._steps.clear)
        os.register_at_fork(after_in_child=self._steps_of.clear)
        # A process that multiprocessing forks skips atexit. That may be this one, or one that it forks later.
        util.Finalize(None, self._write, exitpriority=0)
        util.register_after_fork(self, lambda _: util.Finalize(None, self._write, exitpriority=0))

    def _before_a_step(self, optimizer: Any, *_: Any) -> None:
        if not self._torch.compiler.is_compiling():
            self._stepping.add(id(optimizer))

    def _after_a_step(self, optimizer: Any, *_: Any) -> None:
        """A `step` that calls that of its base class comes here twice, and counts once."""
        if self._torch.compiler.is_compiling() or (key := id(optimizer)) not in self._stepping:
            return
        self._stepping.discard(key)
        cuda = self._torch.cuda
        self._is_in_a_graph |= cuda.is_initialized() and cuda.is_current_stream_capturing()  # Replays pass no hook.
        if optimizer not in self._steps_of and len(self._steps) < _MOST_OPTIMIZERS:
            self._steps.append(self._steps_of.setdefault(optimizer, _Steps()))
        if optimizer in self._steps_of and not self._is_in_a_graph:
            self._steps_of[optimizer].mark(cuda)

    def _write(self) -> None:
        """The steps are those of the optimizer that was at work for the longest."""
        with suppress(OSError, RuntimeError):  # The process has outlived `flashtune bench`, or CUDA has failed.
            cuda, all_steps = self._torch.cuda, [] if self._is_in_a_graph else self._steps
            for steps in all_steps:
                steps.collect(waits=True)
            longest = max(all_steps, key=lambda steps: sum(steps.seconds), default=None)
            gpus = range(cuda.device_count()) if cuda.is_initialized() else ()
            report = {
                "ready_at": self._ready_at,
                "first_step_at": longest and longest.first_at,
                "step_seconds": longest.seconds[1:] if longest else [],
                "gpu_bytes": max(map(cuda.max_memory_allocated, gpus), default=0),
                "host_bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            }
            with open(os.path.join(self._folder, f"{os.getpid()}-{os.urandom(4).hex()}"), "w") as file:
                json.dump(report, file)
