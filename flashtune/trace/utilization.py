"""How busy each GPU is while the program runs, as NVML tells the process that waits for it."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ..hardware import nvml

_TICK_S = 0.1


def tick_of(when: float) -> int:
    return int(when / _TICK_S)


class Utilization(dict[tuple[str, int], float]):
    """The share of each tick in which some kernel ran, by the GPU's UUID and the tick."""

    def busy_us(self, ticks: Iterable[tuple[str, int]]) -> float | None:
        """None where NVML does not say, as on a MIG slice."""
        shares = [self[tick] for tick in ticks if tick in self]
        return 1e6 * _TICK_S * sum(shares) if any(shares) else None


@contextmanager
def sampling() -> Iterator[Utilization]:
    found, ended = Utilization(), threading.Event()

    def sample() -> None:
        last = tick_of(time.time())
        while not ended.wait(_TICK_S) and (shares := nvml.busy_shares()):
            ticks = range(last + 1, (last := tick_of(time.time())) + 1)
            found.update({(uuid, tick): share for uuid, share in shares.items() for tick in ticks})

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield found
    finally:
        ended.set()
        thread.join()
