"""What the tuner found for one card."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from .device import Device
from .kernel import Choice
from .problem import Problem


@functools.cache
def minor_release(version: str) -> tuple[int, int]:
    """(3, 8) for "3.8.1+git0abc", and (0, 0) for what is no version."""
    numbers = re.match(r"(\d{1,4})\.(\d{1,4})", version)
    return (int(numbers[1]), int(numbers[2])) if numbers else (0, 0)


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
    pytorch_us: float = 0.0  # of PyTorch's own attention, if that was measured
    trials: tuple[tuple[str, float], ...] = ()  # each candidate that was timed or ranked, the fastest first

    def release_gap(self, triton: str) -> float:
        """Minor releases from the entry's Triton to `triton`. Of two equally far, the later counts as closer."""
        (major, minor), (other_major, other_minor) = minor_release(self.triton), minor_release(triton)
        ahead = 100 * (major - other_major) + minor - other_minor
        return ahead - 0.5 if ahead > 0 else -ahead


@dataclass(frozen=True)
class Profile:
    device: Device
    entries: tuple[Entry, ...] = ()

    def merged(self, entries: Iterable[Entry]) -> "Profile":
        """One entry for each problem and minor release of Triton: a measurement beats an estimate, then the later."""
        best: dict[object, Entry] = {}
        for entry in (*self.entries, *entries):
            key = entry.problem, minor_release(entry.triton)
            held = best.get(key)
            if held is None or (entry.measured, entry.tuned_at) >= (held.measured, held.tuned_at):
                best[key] = entry
        return Profile(self.device, tuple(best.values()))

    def preferred(self, triton: str) -> list[Entry]:
        """For each problem, the entry that a call takes on this version of Triton."""
        best: dict[Problem, Entry] = {}
        for entry in sorted(self.entries, key=lambda entry: (not entry.measured, entry.release_gap(triton))):
            best.setdefault(entry.problem, entry)
        return list(best.values())
