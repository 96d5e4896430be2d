"""Finds the stored entries that best fit a problem."""

import functools
from collections.abc import Iterator
from math import log2
from pathlib import Path
from typing import NamedTuple

from ..core.device import Device
from ..core.plan import padded_dim
from ..core.problem import Problem
from ..core.profile import Entry, Profile
from .files import BUNDLED, readable_profiles, user_directory

# Past this, an entry says less about a problem than the default does.
_FARTHEST = 8.0
# These change the inner loop, and with it the best config, so an entry without the same ones does not count.
_DECISIVE = {"dropout", "softcap", "alibi", "dense-mask", "paged", "fp8", "deterministic"}


class Match(NamedTuple):
    entry: Entry
    path: Path
    exact: bool


@functools.cache
def profiles_for(device: Device, directory: Path) -> list[tuple[Path, Profile]]:
    """The profiles in force, in the order they are searched. They are read once in a process.

    A card with no measured bundled profile also borrows one of a card with the same architecture and SRAM.
    """
    found = [pair for folder in (directory, BUNDLED) for pair in readable_profiles(folder)]
    alike = [
        (path, profile)
        for path, profile in found
        if (profile.device.capability, profile.device.shared_per_block) == (device.capability, device.shared_per_block)
    ]
    own = [(path, profile) for path, profile in alike if profile.device.name == device.name]
    if any(path.parent == BUNDLED and _has_measurements(profile) for path, profile in own):
        return own
    others = (pair for pair in alike if pair not in own)
    return (
        own
        + sorted(others, key=lambda pair: (not _has_measurements(pair[1]), abs(pair[1].device.sms - device.sms)))[:1]
    )


def _has_measurements(profile: Profile) -> bool:
    return any(entry.measured for entry in profile.entries)


def _kind(problem: Problem) -> tuple[object, ...]:
    dims = (padded_dim(dim, 64) for dim in (problem.head_dim, problem.v_dim))
    return problem.pass_, problem.item_bytes, *dims, frozenset(problem.features) & _DECISIVE


@functools.cache
def _index(device: Device, directory: Path) -> dict[tuple[object, ...], list[tuple[int, Path, Entry]]]:
    index: dict[tuple[object, ...], list[tuple[int, Path, Entry]]] = {}
    for rank, (path, profile) in enumerate(profiles_for(device, directory)):
        for entry in profile.entries:
            index.setdefault(_kind(entry.problem), []).append((rank, path, entry))
    return index


@functools.lru_cache(4096)
def _coordinates(problem: Problem) -> tuple[float, ...]:
    """What decides the best config: the length of the inner loop, the number of tiles, and the sharing of K and V."""
    swept = problem.keys if problem.window[0] < 0 else min(problem.keys, 2 * problem.window[0] + 1)
    rows = problem.queries * problem.group
    if problem.pass_ == "decode":
        sizes = problem.batch * problem.kv_heads * swept, problem.kv_heads**0.5, max(rows, 16) ** 2, problem.batch**0.25
    else:
        # Once there are many waves of tiles, more change nothing.
        heads = problem.kv_heads if problem.pass_ == "backward" else problem.heads
        sizes = (
            swept,
            min(problem.batch * heads * problem.queries, 2**17),
            min(problem.queries, 256),
            problem.group**0.25,
        )
    return tuple(log2(max(size, 1)) for size in sizes)


def distance(a: Problem, b: Problem) -> float:
    """Between two problems of one kind. A factor of two in length counts 1."""
    sizes = sum(abs(x - y) for x, y in zip(_coordinates(a), _coordinates(b), strict=True))
    features = set(a.features) ^ set(b.features)
    causal = 1.5 * ("causal" in features and a.pass_ != "decode")
    return sizes + causal + 0.5 * len(features) + (a.dtype != b.dtype) + 0.25 * (a.head_dim != b.head_dim)


def matches(problem: Problem, device: Device) -> Iterator[Match]:
    """Measured before estimated; then the exact problem, the user's before the bundled; then the nearest."""
    scored = [
        (not entry.measured, entry.problem != problem, gap, rank, index, path, entry)
        for index, (rank, path, entry) in enumerate(_index(device, user_directory()).get(_kind(problem), ()))
        if (gap := distance(problem, entry.problem)) <= _FARTHEST
    ]
    for _, inexact, *_, path, entry in sorted(scored):
        yield Match(entry, path, not inexact)


def forget() -> None:
    """Read the profiles again at the next lookup."""
    profiles_for.cache_clear()
    _index.cache_clear()
