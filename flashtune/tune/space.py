"""The candidates for a problem, most promising first."""

from itertools import islice
from typing import Any, NamedTuple

from ..core.call import Call
from ..core.device import Device
from ..core.kernel import Choice, Kernel
from ..core.problem import Problem
from ..hardware.cards import card_for
from ..runtime.describe import call_of
from ..runtime.dispatch import able_kernels, fitting_matches, in_default_order
from .cost import estimate_us

_MAX_CANDIDATES = 7
_NEIGHBOURS = 3
# Of the best estimate. The model tells two kernels apart better than two configs of one.
_WORTH_TRYING = {"same kernel": 2.0, "other kernel": 1.2}


class Candidate(NamedTuple):
    kernel: Kernel
    call: Call
    config: Any

    @property
    def choice(self) -> Choice:
        return Choice.of(self.kernel, self.config)

    def estimate_us(self, device: Device, spill_bytes: int = 0) -> float:
        problem = self.call.problem
        return estimate_us(problem, self.kernel.footprint(problem, self.config), card_for(device), spill_bytes)


def all_candidates(problem: Problem, device: Device) -> list[Candidate]:
    """In the order that an untuned call tries them: the first that fits the card is its default."""
    call = call_of(problem)
    kernels = in_default_order(able_kernels(call, device), problem, device)
    return [Candidate(kernel, call, config) for kernel in kernels for config in kernel.configs(call.problem, device)]


def _proven(candidates: list[Candidate], device: Device) -> list[int]:
    places = {candidate.choice: place for place, candidate in enumerate(candidates)}
    nearest = (match.entry for match in islice(fitting_matches(candidates[0].call.problem, device), _NEIGHBOURS))
    return [places[entry.choice] for entry in nearest if entry.measured and entry.choice in places]


def shortlist(candidates: list[Candidate], device: Device) -> list[Candidate]:
    """The default, the winners of the nearest measured problems, and then those that the model gives a chance.

    The model knows the Ampere kernels only from emulation, so there the portable default always has one.
    """
    estimates = [candidate.estimate_us(device) for candidate in candidates]
    kinds = ["same kernel" if candidate.kernel is candidates[0].kernel else "other kernel" for candidate in candidates]
    promising = (n for n in range(1, len(candidates)) if estimates[n] <= _WORTH_TRYING[kinds[n]] * min(estimates))
    order = sorted(promising, key=lambda n: (kinds[n] == "other kernel", estimates[n]))
    chosen = list(dict.fromkeys([0, *_proven(candidates, device), *order]))[:_MAX_CANDIDATES]
    if candidates[0].kernel.family == "ampere" and "other kernel" in kinds:
        chosen.append(kinds.index("other kernel"))
    return [candidates[n] for n in dict.fromkeys(chosen)]
