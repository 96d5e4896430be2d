"""Finds the stored entries that best fit a problem."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from math import inf
from pathlib import Path
from typing import NamedTuple

from ..core.device import Device
from ..core.plan import padded_dim
from ..core.problem import Problem
from ..core.profile import Entry, Profile
from ..formulas.text import fingerprint
from ..hardware.cards import CARDS
from .files import BUNDLED, file_stem, readable_profiles, user_directory
from .nearest import Neighbours

# Every other feature changes the main loop, and with it the best config, so an entry must have the same ones.
# So does each score_mod.
_MINOR_FEATURES = {"causal", "window", "sinks", "varlen", "key-mask"}


class Match(NamedTuple):
    entry: Entry
    path: Path
    card: str  # the name of the one that the profile is for
    exact: bool


def installed_triton() -> str:
    try:
        import triton
    except ImportError:  # it is released for Linux only
        return ""
    return str(triton.__version__)


@functools.cache
def profiles_for(device: Device, directory: Path) -> list[tuple[Path, Profile]]:
    """The profiles in force, in the order they are searched. They are read once in a process.

    A card borrows those of cards with the same architecture and SRAM that were measured on a Triton closer to the
    installed one than its own bundled profile was. If nothing is measured, it borrows one profile of estimates.
    """

    def is_alike(other: Device) -> bool:
        return (other.capability, other.shared_per_block) == (device.capability, device.shared_per_block)

    # Not reading the bundled profiles of other architectures saves a first call some milliseconds.
    unlike = {BUNDLED / f"{file_stem(card.device.name)}.json" for card in CARDS.values() if not is_alike(card.device)}
    alike = [pair for pair in readable_profiles(directory, BUNDLED, without=unlike) if is_alike(pair[1].device)]
    own = [(path, profile) for path, profile in alike if profile.device.name == device.name]
    others = [(path, profile) for path, profile in alike if profile.device.name != device.name]
    others.sort(key=lambda pair: abs(pair[1].device.sms - device.sms))
    bundled_gap = min((_release_gap(profile) for path, profile in own if path.parent == BUNDLED), default=inf)
    borrowed = [(path, profile) for path, profile in others if _release_gap(profile) < bundled_gap]
    return own + (borrowed if borrowed or bundled_gap < inf else others[:1])


def _release_gap(profile: Profile) -> float:
    """From the installed Triton to the closest one that the profile was measured on."""
    triton = installed_triton()
    return min((entry.release_gap(triton) for entry in profile.entries if entry.measured), default=inf)


def _kind(problem: Problem) -> tuple[object, ...]:
    dims = (padded_dim(dim, 64) for dim in (problem.head_dim, problem.v_dim))
    features = frozenset(problem.features) - _MINOR_FEATURES
    sparsity = problem.topk.bit_length(), problem.topk_block
    return problem.pass_, problem.item_bytes, *dims, features, fingerprint(problem.score_mod), sparsity


@functools.cache
def _index(device: Device, directory: Path) -> dict[object, tuple[list[Match], Neighbours]]:
    """For each kind of problem, measured or not: its entries in the order that settles ties, and their search tree."""
    triton, groups = installed_triton(), defaultdict(list)
    profiles = profiles_for(device, directory)
    stored = [Match(entry, path, profile.device.name, False) for path, profile in profiles for entry in profile.entries]
    for match in sorted(stored, key=lambda match: match.entry.release_gap(triton)):
        groups[_kind(match.entry.problem), match.entry.measured].append(match)
    return {key: (group, Neighbours([match.entry.problem for match in group])) for key, group in groups.items()}


def matches(problem: Problem, device: Device) -> Iterator[Match]:
    """Measured before estimated; then the exact problem, then the nearest.

    Among equally near entries, that of the Triton closest to the installed one; then the user's before the bundled.
    """
    index, kind = _index(device, user_directory()), _kind(problem)
    for measured in (True, False):
        if (kind, measured) in index:
            group, neighbours = index[kind, measured]
            for number in neighbours.around(problem):
                yield group[number]._replace(exact=group[number].entry.problem == problem)


def pytorch_has_won(problem: Problem, device: Device) -> bool:
    """On any stored problem that `matches` may give for this one, whatever its lengths."""
    group, _ = _index(device, user_directory()).get((_kind(problem), True), ([], None))
    return any(0 < match.entry.pytorch_us < match.entry.time_us for match in group)


def forget() -> None:
    """Read the profiles again at the next lookup."""
    profiles_for.cache_clear()
    _index.cache_clear()
