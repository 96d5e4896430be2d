"""How calls choose their kernels. Only the tuner, the benchmark and the tests ever change it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..core.kernel import Choice


@dataclass(frozen=True, eq=False)
class Policy:
    forced: Mapping[str, Choice] = field(default_factory=dict)  # by pass; a call that it does not fit fails
    family: str | None = None  # consider no other kernels
    use_profiles: bool = True
    poison: bool = False  # fill results and scratch with NaN first, so that an unwritten element shows
    prepared: dict[Any, Any] = field(default_factory=dict)  # calls seen so far, ready to launch


active = Policy()


@contextmanager
def using(policy: Policy) -> Iterator[None]:
    """For the whole process, since autograd runs the backward pass on a thread of its own."""
    global active
    before, active = active, policy
    try:
        yield
    finally:
        active = before
