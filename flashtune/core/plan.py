"""What a kernel asks to have launched. A plan is data: it can be compiled for any card, interpreted or run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

from .call import View
from .problem import ITEM_BYTES


@dataclass(frozen=True)
class Pointer:
    view: View
    aligned: bool = False  # the compiler may count on a 16-byte boundary


@dataclass(frozen=True)
class Stride:
    """A 64-bit integer, of which the compiler knows only that it is a multiple of `multiple`."""

    value: int
    multiple: int = 1


@dataclass(frozen=True)
class Constant:
    """A compile-time value inside a tuple argument."""

    value: Any


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor for tiles of `block` elements of `view`, which land in shared memory in `layout`."""

    view: View
    block: tuple[int, ...]
    layout: Any


class Launch(NamedTuple):
    """`arguments` holds the four classes above, None, ints and floats, and named tuples of those.

    Ints and floats are 32 bits wide and never specialised, so a new length does not recompile.
    """

    function: Any
    programs: int
    arguments: tuple[Any, ...]
    warps: int = 4
    stages: int = 1
    registers: int | None = None
    spare_shared: int = 0  # bytes of shared memory past those that the compiler lays out
    pdl: bool = False  # programmatic dependent launch: the function itself waits for the kernel before it
    ptxas_options: str | None = None
    rewrites: tuple[Callable[[str], str], ...] = ()  # from compiler/ptx.py; equal ones must compare equal
    label: str = ""  # the problem's, on the launches that hold a pass's main loop

    @property
    def name(self) -> str:
        """As profilers show it, such as flashtune_hopper_forward_bf16_d128_causal."""
        family = self.function.fn.__module__.partition(".kernels.")[2].partition(".")[0].removeprefix("common")
        role = self.function.fn.__name__.removesuffix("_kernel")
        return "_".join(filter(None, ["flashtune", family, self.label, "" if self.label.startswith(role) else role]))


# One int32 that is 0 when a launch starts. The launch must leave it at 0.
COUNTER = View.dense("counter", "int32", (1,))


@dataclass
class Plan:
    launches: list[Launch] = field(default_factory=list)
    scratch_bytes: int = 0
    fills_idle_sms: bool = False  # its main launch starts beside the kernel before it, and waits for that only to end

    def scratch(self, dtype: str, *shape: int) -> View:
        """Reserve uninitialised memory that lives for one call."""
        view = View.dense("scratch", dtype, shape, self.scratch_bytes)
        self.scratch_bytes += ceil_div(prod(shape) * ITEM_BYTES[dtype], 256) * 256
        return view

    def add(self, function: Any, programs: int, *arguments: Any, **options: Any) -> None:
        if programs > 0:
            self.launches.append(Launch(function, programs, arguments, **options))

    def around_main(self) -> tuple[list[Launch], list[Launch], list[Launch]]:
        """The launches before the main loop's, that one, and those after it."""
        main = next((place for place, launch in enumerate(self.launches) if launch.label), len(self.launches))
        return self.launches[:main], self.launches[main : main + 1], self.launches[main + 1 :]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def padded_dim(dim: int, least: int = 16) -> int:
    """The power of two that a tile needs to hold `dim` columns."""
    return max(least, 1 << (dim - 1).bit_length())
