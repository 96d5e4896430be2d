"""A process that runs functions for another. When one crashes or hangs, only that call is lost."""

import importlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any

from .core.errors import FlashtuneError, HostError, brief

_START_SECONDS = 300
# The parent's import path is passed on, so the worker runs the same flashtune wherever it was started.
_BOOTSTRAP = (
    f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(int(sys.argv[1]), sys.argv[2])"
)


class WorkFailed(Exception):
    """The function raised, crashed or hung."""


class OutOfTime(Exception):
    """The job ended first, which says nothing about the function."""


class Worker:
    """The process starts on demand and imports `preload` first, so that imports do not count against a deadline.

    Once any thread sets `ended`, the current call and all later ones give up.
    """

    def __init__(
        self, preload: str, ended: threading.Event | None = None, survives_errors: bool = False, niceness: int = 0
    ) -> None:
        self._preload, self._ended, self._survives_errors = preload, ended or threading.Event(), survives_errors
        self._niceness = niceness
        self._running: tuple[subprocess.Popen[bytes], Connection, IO[bytes]] | None = None
        self._ready = False

    def start(self) -> None:
        if self._running is None:
            (ours, theirs), said = Pipe(), tempfile.TemporaryFile()
            with theirs:
                command = [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), self._preload, *sys.path]
                streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": said, "stderr": said}
                process = subprocess.Popen(command, pass_fds=[theirs.fileno()], **streams)
            os.setpriority(os.PRIO_PROCESS, process.pid, os.nice(0) + self._niceness)
            self._running, self._ready = (process, ours, said), False

    def call(self, seconds: float, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._ended.is_set():
            raise OutOfTime
        self.start()
        if not self._ready:
            try:
                self._ready = self._exchange(None, _START_SECONDS)
            except WorkFailed as error:
                raise FlashtuneError(f"a worker process could not start: {error}") from None
        return self._exchange((function, arguments), seconds)

    def _exchange(self, request: Any, seconds: float) -> Any:
        assert self._running is not None
        process, connection, said = self._running
        deadline = time.monotonic() + seconds
        try:
            if request is not None:
                connection.send(request)
            while not connection.poll(0.1):
                if self._ended.is_set() or time.monotonic() >= deadline:
                    self.close()
                    raise OutOfTime if self._ended.is_set() else WorkFailed(f"hung: no result after {seconds:.0f} s")
            succeeded, result = connection.recv()
        except (EOFError, OSError):
            status = process.wait()
            said.seek(0)
            last_words = said.read().decode(errors="replace").strip().rpartition("\n")[2][-200:]
            self.close()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise WorkFailed(f"crashed: {cause}" + (f" ({last_words})" if last_words else "")) from None
        if not succeeded:
            if not self._survives_errors:  # a CUDA error poisons the whole process
                self.close()
            raise result if isinstance(result, HostError) else WorkFailed(f"failed: {result}")
        return result

    def close(self) -> None:
        if self._running is not None:
            (process, connection, said), self._running = self._running, None
            process.kill()
            process.wait()
            connection.close()
            said.close()


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def serve(descriptor: int, preload: str) -> None:
    import resource  # not on Windows, where workloads can still be listed

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    connection = Connection(descriptor)
    importlib.import_module(preload)
    connection.send((True, True))
    while True:  # until the parent kills it or goes
        function, arguments = connection.recv()
        try:
            connection.send((True, function(*arguments)))
        except Exception as error:  # a HostError ends the job, so that no candidate takes the blame
            connection.send((False, error if isinstance(error, HostError) else brief(error)))
