"""Compiles candidates on all cores, each kernel once. The binaries reach the timing process through Triton's cache."""

import os
import threading
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from ..compiler.compile import compile_launch
from ..compiler.resources import resources_of
from ..compiler.signature import variant_of
from ..core.call import Call
from ..core.device import Device
from ..core.kernel import Kernel
from ..worker import Worker

_COMPILE_SECONDS = 180
_MAX_WORKERS = 32
_NICENESS = 10  # if the timing process has to wait for a core, its launches come late and count as GPU time


class Build(NamedTuple):
    """What the compiler made of a launch, or the worst of a candidate's launches."""

    refusal: str | None
    spill_bytes: int


def _build(kernel: Kernel, call: Call, config: Any, device: Device, index: int) -> Build:
    launch = kernel.plan(call, config, device).launches[index]
    binary = compile_launch(launch, device.capability, device.runs_on)
    return Build(binary.refusal(device), resources_of(launch, binary).spill_bytes)


class Builder:
    """Each of its threads has a worker process. Closing it sets `ended`, so that no build is waited for."""

    def __init__(self, ended: threading.Event) -> None:
        cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # ranks share a machine's
        self._threads = ThreadPoolExecutor(max(1, min(cores, _MAX_WORKERS)))
        self._workers: dict[int, Worker] = defaultdict(
            lambda: Worker(__name__, ended, survives_errors=True, niceness=_NICENESS)
        )
        self._started: dict[Any, Future[Build]] = {}
        self._lock = threading.Lock()
        self._ended = ended

    def _run(self, *job: Any) -> Build:
        return self._workers[threading.get_ident()].call(_COMPILE_SECONDS, _build, *job)

    def submit(self, kernel: Kernel, call: Call, config: Any, device: Device) -> list[Future[Build]]:
        futures = []
        for index, launch in enumerate(kernel.plan(call, config, device).launches):
            key = variant_of(launch), device.capability, device.runs_on
            with self._lock:
                if key not in self._started:
                    self._started[key] = self._threads.submit(self._run, kernel, call, config, device, index)
            futures.append(self._started[key])
        return futures

    def build(self, kernel: Kernel, call: Call, config: Any, device: Device) -> Build:
        """Waits. Raises what `Worker.call` does."""
        builds = [future.result() for future in self.submit(kernel, call, config, device)]
        refusal = next((build.refusal for build in builds if build.refusal), None)
        return Build(refusal, max((build.spill_bytes for build in builds), default=0))

    def close(self) -> None:
        self._ended.set()
        self._threads.shutdown()
        for worker in self._workers.values():
            worker.close()
