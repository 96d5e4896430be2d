"""What the tuner found for one card."""

from collections.abc import Iterable
from dataclasses import dataclass

from .device import Device
from .kernel import Choice
from .problem import Problem


@dataclass(frozen=True)
class Entry:
    """Each entry has its own versions, since a profile grows over many runs."""

    problem: Problem
    choice: Choice
    time_us: float
    untuned_us: float
    measured: bool  # or else estimated by the cost model
    torch: str
    triton: str
    source_hash: str
    tuned_at: str  # ISO 8601, in UTC
    exhaustive: bool = False
    rejected: tuple[str, ...] = ()  # each candidate that was dropped, and why


@dataclass(frozen=True)
class Profile:
    device: Device
    entries: tuple[Entry, ...] = ()

    def merged(self, entries: Iterable[Entry]) -> "Profile":
        """One entry for each problem: a measured one beats an estimate, and otherwise the later wins."""
        best: dict[Problem, Entry] = {}
        for entry in (*self.entries, *entries):
            held = best.get(entry.problem)
            if held is None or (entry.measured, entry.tuned_at) >= (held.measured, held.tuned_at):
                best[entry.problem] = entry
        return Profile(self.device, tuple(best.values()))
