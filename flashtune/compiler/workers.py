"""Compiles launches into the cache side by side, in processes that end when they are done or when the program does.

A fresh Python imports Triton once and forks for each launch. The program itself is never forked or imported again, so
its threads and its CUDA context do not matter. Nothing comes back but through the cache: the program compiles what it
needs itself, and the cache's locks make it wait if a worker has begun. So a worker that fails costs only time.
"""

import atexit
import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..core.call import Call
from ..core.device import Device
from ..core.errors import UsageError
from ..core.kernel import Kernel
from ..core.plan import Launch
from .compile import compile_into_cache

VARIABLE = "FLASHTUNE_COMPILE_WORKERS"
_MOST_WORKERS = 16
_NICENESS = 5  # of a launch that is not needed yet
_MAIN = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(int(sys.argv[1]), sys.argv[2])"


class Job(NamedTuple):
    """One launch of a plan, in a form that can be pickled."""

    kernel: Kernel
    call: Call
    config: Any
    device: Device
    place: int

    def launch(self) -> Launch:
        return self.kernel.plan(self.call, self.config, self.device).launches[self.place]


def worker_count() -> int:
    """One core is left to the program. Ranks need not divide the cores, since they wait for the same binaries."""
    if text := os.environ.get(VARIABLE, "").strip():
        if not text.isdecimal():
            raise UsageError(f"{VARIABLE} is {text!r}; expected a number of processes, or 0 for none")
        return int(text)
    is_python = Path(sys.executable or "").name.startswith("python")  # and not a program that embeds it
    return is_python * min(max(len(os.sched_getaffinity(0)) - 1, 1), _MOST_WORKERS)


class Workers:
    """They import `modules` at once, while the caller works out their jobs."""

    def __init__(self, modules: Iterable[str]) -> None:
        # With -S no sitecustomize runs, and no finder of an editable install either. So flashtune's folder is named.
        paths = *map(str, sys.path), str(Path(__file__).parents[2])
        command = [sys.executable, "-S", "-c", _MAIN, str(os.getpid()), " ".join(modules), *paths]
        streams: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(command, start_new_session=True, **streams)
        self._reaper = threading.Thread(target=self._process.wait, name="flashtune-compile", daemon=True)
        self._reaper.start()
        _started.append(self)

    def take(self, needed: Sequence[Job], later: Sequence[Job]) -> None:
        """Must be called once. Jobs begin in their order."""
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pickle.dump((worker_count(), [(job, 0) for job in needed] + [(job, _NICENESS) for job in later]), pipe)

    def wait(self, seconds: float) -> None:
        self._reaper.join(seconds)

    def stop(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self.wait(1)


_started: list[Workers] = []
os.register_at_fork(after_in_child=_started.clear)


@atexit.register
def _stop_all() -> None:
    for workers in _started:
        workers.stop()


def _end_without(parent: int) -> None:
    if os.getppid() != parent:
        os.killpg(0, signal.SIGKILL)


def serve(parent: int, modules: str) -> None:
    gc.disable()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the program's mask is inherited, and so is an ignored SIGCHLD
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGALRM, lambda *_: _end_without(parent))
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
    for module in modules.split():
        importlib.import_module(module)
    count, jobs = pickle.load(sys.stdin.buffer)
    for begun, (job, niceness) in enumerate(jobs):
        if begun >= count:
            os.wait()
        if os.fork() == 0:
            try:
                os.nice(niceness)
                compile_into_cache(job.launch(), job.device.capability, job.device.runs_on)
            finally:
                os._exit(0)
    for _ in jobs[:count]:
        os.wait()
    os._exit(0)
