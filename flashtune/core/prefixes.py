"""Prefixes that the sequences of a paged batch share, as nested groups of neighbours."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

# For each level, the outermost first: the sequences in a group, and the keys that they share after the outer levels'.
Prefixes = tuple[tuple[int, int], ...]


class SharedPages(NamedTuple):
    """The pages that `sequence` takes from the block table's row of `owner`."""

    sequence: int
    owner: int
    columns: range


def prefixes_text(prefixes: Prefixes) -> str:
    return " + ".join("{} x {}".format(*level) for level in prefixes)


def nested_groups(prefixes: Prefixes, batch: int) -> Iterator[list[range]]:
    """The groups of each level. They divide those of the level before, in each of which the last may be smaller."""
    groups = [range(batch)]
    for size, _ in prefixes:
        groups = [outer[first : first + size] for outer in groups for first in range(0, len(outer), size)]
        yield groups


def shared_pages(prefixes: Prefixes, lengths: Sequence[tuple[int, int]], page_size: int) -> Iterator[SharedPages]:
    """`lengths` are each sequence's queries and keys. It shares only whole pages that lie before its own queries."""
    room = [(keys - queries) // page_size for queries, keys in lengths]
    shared_keys = 0
    for (_, keys), groups in zip(prefixes, nested_groups(prefixes, len(lengths)), strict=True):
        first, shared_keys = shared_keys // page_size, shared_keys + keys
        for group in groups:
            owner = max(group, key=room.__getitem__)
            for sequence in group:
                columns = range(first, min(shared_keys // page_size, room[sequence]))
                if columns and sequence != owner:
                    yield SharedPages(sequence, owner, columns)
