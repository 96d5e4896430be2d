"""Tiles as wide as their head dim, although Gluon's shapes are powers of two.

In shared memory a tile has one to four panels of 64 columns. A WGMMA takes a *run* of columns at a time, so a head dim
of 80 is multiplied as 64 and 16. A matrix in several runs is a tuple, in shared memory and in registers alike.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from flashtune.core.plan import padded_dim

from ...common.gluon_base import Smem
from .wgmma import accumulator, as_operand, mma_layout, start_mma

PANEL = gl.constexpr(64)  # columns of a 16-bit tile that share a 128-byte swizzle


def covered_dim(dim: int) -> int:
    """The columns that are multiplied for a head dim. Dims that give the same share their binaries."""
    whole = (dim - 1) // PANEL.value * PANEL.value
    return 256 if dim > 192 else whole + padded_dim(dim - whole)


@triton.constexpr_function
def tile_width(dim: int) -> int:
    """The columns that it takes in shared memory."""
    return -(-dim // PANEL.value) * PANEL.value


@triton.constexpr_function
def strip_width(dim: int) -> int:
    """The columns of one buffer, and so of one TMA copy. Three panels take three, and nine take nine."""
    return tile_width(dim) if tile_width(dim).bit_count() == 1 else PANEL.value


@triton.constexpr_function
def run_count(dim: int) -> int:
    return 1 if dim.bit_count() == 1 else tile_width(dim) // PANEL.value


@triton.constexpr_function
def run_width(dim: int, run: int) -> int:
    """Run `run` begins where that panel does."""
    return dim if run_count(dim) == 1 else min(dim - run * PANEL.value, PANEL.value)


@gluon.jit
def matrix(buffer: Smem) -> Smem:
    """A TMA buffer as [rows, columns]."""
    return buffer.reshape([buffer.shape[2] * buffer.shape[3], buffer.shape[4]])


@gluon.jit
def columns_of(buffers: Smem, index: gl.tensor, DIM: gl.constexpr, FIRST: gl.constexpr, COUNT: gl.constexpr) -> Smem:
    """Of tile `index`."""
    STRIP: gl.constexpr = buffers.shape[5]
    strip = matrix(buffers.index(index * ((DIM + STRIP - 1) // STRIP) + FIRST // STRIP))
    if COUNT < STRIP:
        strip = strip.slice(FIRST % STRIP, COUNT, dim=1)
    return strip


@gluon.jit
def runs_of(buffers: Smem, index: gl.tensor, DIM: gl.constexpr) -> gl.tuple:
    found = ()
    for run in gl.static_range(run_count(DIM)):
        found += (columns_of(buffers, index, DIM, run * PANEL, run_width(DIM, run)),)  # type: ignore[assignment]
    return found


@gluon.jit
def rows_of(runs: gl.tuple, FIRST: gl.constexpr, COUNT: gl.constexpr) -> gl.tuple:
    return [run.slice(FIRST, COUNT) for run in runs]


@gluon.jit
def in_registers(runs: gl.tuple, ROWS_OF_B: gl.constexpr) -> gl.tuple:
    """As the A operand of `start_dot_rows`."""
    IN_A_REGISTER: gl.constexpr = 32 // runs[0].dtype.primitive_bitwidth
    return [run.load(gl.DotOperandLayout(0, mma_layout(ROWS_OF_B, run.dtype), IN_A_REGISTER)) for run in runs]


@gluon.jit
def accumulators(DIM: gl.constexpr) -> gl.tuple:
    found = ()
    for run in gl.static_range(run_count(DIM)):
        found += (accumulator(run_width(DIM, run)),)  # type: ignore[assignment]
    return found


@gluon.jit
def start_dot_rows(a: gl.tuple, b: gl.tuple) -> gl.tensor:
    """Start A Bᵀ, which sums over the head dim. Each run is one WGMMA to wait for, here and in `start_adding`."""
    total = start_mma(a[0], b[0].permute((1, 0)))
    for run in gl.static_range(1, len(b)):
        total = warpgroup_mma(a[run], b[run].permute((1, 0)), total, is_async=True)
    return total


@gluon.jit
def start_adding(totals: gl.tuple, a: gl.tensor, b: gl.tuple) -> gl.tuple:
    """Start totals + A B, with A in registers. The last of the results is A, whose registers are in use."""
    running = ()
    for run in gl.static_range(len(b)):
        operand = as_operand(a, b[run].shape[1])
        running += (warpgroup_mma(operand, b[run], totals[run], is_async=True),)  # type: ignore[assignment]
    return running + (operand,)


@gluon.jit
def wait_for_sums(LATER: gl.constexpr, running: gl.tuple) -> gl.tuple:
    """The totals that `start_adding` began, after which `LATER` WGMMAs were started."""
    return warpgroup_mma_wait(LATER, deps=running)[: len(running) - 1]


@gluon.jit
def halves(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The left and the right columns of an accumulator. No data moves."""
    HALF: gl.constexpr = x.shape[1] // 2
    left, right = gl.split(x.reshape([x.shape[0], 2, HALF]).permute((0, 2, 1)))
    left = gl.convert_layout(left, mma_layout(HALF), assert_trivial=True)
    return left, gl.convert_layout(right, mma_layout(HALF), assert_trivial=True)


@gluon.jit
def in_panels(runs: gl.tuple) -> gl.tuple:
    """Accumulators of up to 128 columns, with a run for each panel."""
    return halves(runs[0]) if runs[0].shape[1] > PANEL else runs
