"""Times GPU work on the device, with rivals taking turns so that clock drift hits all alike."""

import random
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from statistics import median
from typing import NamedTuple, TypeVar

import torch

Name = TypeVar("Name", bound=Hashable)
Work = Callable[[], object]

_SPIN_CYCLES_PER_US = 2000
_MOST_CALLS = 200  # well within the driver's launch queue
_MOST_IDLE = 0.01  # of a burst's time


class Timing(NamedTuple):
    microseconds: float  # the median
    noise: float  # the median absolute deviation, as a share of the median


class Graphed:
    """Several calls captured in one CUDA graph. It is timed per call."""

    def __init__(self, calls: Sequence[Work]) -> None:
        self.count, self._calls, self._graph = len(calls), calls, torch.cuda.CUDAGraph()
        calls[0]()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            calls[0]()  # some libraries set up a workspace for each stream
            self._graph.capture_begin()
            try:
                for call in calls:
                    call()
            finally:
                self._graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

    def __call__(self) -> None:
        self._graph.replay()


def _spin_us(count: int, host_us: float) -> float:
    return 200 + 1.5 * host_us * count


def _burst(work: Work, count: int, host_us: float) -> tuple[float, float]:
    """Device and host microseconds of one call. The calls queue up behind a spin, so the host's time stays out."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(_SPIN_CYCLES_PER_US * _spin_us(count, host_us)))
    start.record()
    began = time.perf_counter()
    for _ in range(count):
        work()
    host_us = (time.perf_counter() - began) * 1e6 / count
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / count, host_us


def _sample(work: Work, count: int, host_us: float) -> float:
    """Device microseconds of one call. A burst that the GPU may have waited for is repeated behind a longer spin."""
    device_us, queued_us = _burst(work, count, host_us)
    if queued_us - _spin_us(count, host_us) / count > _MOST_IDLE * device_us:
        device_us, _ = _burst(work, count, queued_us)
    return device_us


def race(
    rivals: Mapping[Name, Work], rounds: int = 7, burst_ms: float = 6.0, rest_s: float = 0.02
) -> dict[Name, Timing]:
    """The rest between bursts keeps the card under its power cap, which would otherwise favour whoever goes first."""
    pace = {}
    for name, work in rivals.items():
        work()
        device_us, host_us = _burst(work, 2, 300)
        pace[name] = min(max(2, round(burst_ms * 1e3 / device_us)), _MOST_CALLS), min(host_us, 2000)
    samples: dict[Name, list[float]] = {name: [] for name in rivals}
    order = random.Random()
    for _ in range(rounds):
        for name in order.sample(list(rivals), len(rivals)):
            time.sleep(rest_s)
            samples[name].append(_sample(rivals[name], *pace[name]) / getattr(rivals[name], "count", 1))
    medians = {name: median(times) for name, times in samples.items()}
    return {name: Timing(us, median(abs(one - us) for one in samples[name]) / us) for name, us in medians.items()}
