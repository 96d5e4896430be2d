"""The interface between a kernel and everything that chooses, tunes or launches one."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from .call import Call
from .device import Device
from .plan import Plan
from .problem import Problem


class Footprint(NamedTuple):
    """What the tuner's cost model needs to know of a config."""

    block_outer: int  # rows of the result that a program works on
    block_inner: int  # rows of the other side that it takes in one step
    warps: int
    stages: int
    shared_bytes: int
    peak_share: float  # The share of the datasheet's FLOP rate that the kernel reaches with ideal tiles.
    programs_per_sm: int = 1  # when decoding
    operand_bytes: float = 0.0  # that pass between shared memory and registers in a step, where the layouts are known
    registers: int = 255  # of a thread
    flops: float = 0.0  # this and the next are of the whole call, for a kernel whose work depends on its config
    l2_bytes: float = 0.0


class Kernel(ABC):
    """One pass of one family. Its configs are frozen dataclasses of ints, bools and strings."""

    family: str
    pass_: str  # a problem's `operation`
    leads = False  # It suits a layout that no problem describes, so it comes before all profiles and families.

    @property
    def name(self) -> str:
        return f"{self.family}.{self.pass_}"

    def refusal(self, call: Call, device: Device) -> str | None:
        """Why this kernel cannot run `call`, or None if it can."""
        return None

    def drawback(self, problem: Problem, device: Device) -> str | None:
        """Why a later kernel should be faster. This one then runs only if a profile chooses it, or no other can."""
        return None

    def lag(self, problem: Problem, device: Device) -> str | None:
        """Why PyTorch's own kernel should be faster. The switch then passes the call on, unless it was measured."""
        return None

    @abstractmethod
    def configs(self, problem: Problem, device: Device) -> list[Any]:
        """The configs that should fit the card, best guess first. No other config is ever launched.

        Dispatch also asks for those of a problem that the kernel refuses.
        """

    @abstractmethod
    def footprint(self, problem: Problem, config: Any) -> Footprint: ...

    @abstractmethod
    def plan(self, call: Call, config: Any, device: Device) -> Plan:
        """The launches that carry out `call`."""


class Choice(NamedTuple):
    """A kernel's name and a config for it, as plain data."""

    kernel: str
    settings: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, kernel: Kernel, config: Any) -> "Choice":
        return cls.from_dict(kernel.name, vars(config))

    @classmethod
    def from_dict(cls, kernel: str, settings: dict[str, Any]) -> "Choice":
        return cls(kernel, tuple(sorted(settings.items())))

    def __str__(self) -> str:
        return " ".join([self.kernel, *(f"{name}={value}" for name, value in self.settings)])
