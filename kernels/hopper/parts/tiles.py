"""Tiles as wide as their head dim, although Gluon's shapes are powers of two.

In shared memory a tile is made of *swizzle atoms* of 64 columns. A WGMMA takes one *column chunk* at a time: the whole
tile if its width is a power of two, and else one atom, so a head dim of 80 is multiplied as 64 and 16. A matrix in
several chunks is a tuple, in shared memory and in registers alike.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from flashtune.core.plan import padded_dim

from ...common.gluon_base import Smem
from .wgmma import accumulator, as_operand, halves, mma_layout, start_mma

ATOM = gl.constexpr(64)  # columns of a swizzle atom: 128 bytes of 16-bit values


def covered_dim(dim: int) -> int:
    """Rounds a head dim up to the columns that the WGMMAs cover. Dims that round alike share their binaries."""
    whole = (dim - 1) // ATOM.value * ATOM.value
    return 256 if dim > 192 else whole + padded_dim(dim - whole)


@triton.constexpr_function
def tile_width(dim: int) -> int:
    """Returns the columns that a head dim takes in shared memory, which are whole atoms."""
    return -(-dim // ATOM.value) * ATOM.value


@triton.constexpr_function
def box_width(dim: int) -> int:
    """Returns the columns of one TMA copy and its buffer: the whole tile if that is a power of two, else one atom."""
    return tile_width(dim) if tile_width(dim).bit_count() == 1 else ATOM.value


@triton.constexpr_function
def chunk_count(dim: int) -> int:
    return 1 if dim.bit_count() == 1 else tile_width(dim) // ATOM.value


@triton.constexpr_function
def chunk_width(dim: int, chunk: int) -> int:
    """Returns the columns of a chunk. Of several, each begins on an atom, and only the last may be under 64 wide."""
    return dim if chunk_count(dim) == 1 else min(dim - chunk * ATOM.value, ATOM.value)


@gluon.jit
def matrix(buffer: Smem) -> Smem:
    """Views a TMA buffer, which has five axes, as [rows, columns]."""
    return buffer.reshape([buffer.shape[2] * buffer.shape[3], buffer.shape[4]])


@gluon.jit
def columns_of(buffers: Smem, index: gl.tensor, DIM: gl.constexpr, FIRST: gl.constexpr, COUNT: gl.constexpr) -> Smem:
    """Returns `COUNT` columns from `FIRST` on of tile `index`, in buffers whose tiles have `DIM` columns."""
    BOX_WIDTH: gl.constexpr = buffers.shape[5]
    box = matrix(buffers.index(index * ((DIM + BOX_WIDTH - 1) // BOX_WIDTH) + FIRST // BOX_WIDTH))
    if COUNT < BOX_WIDTH:
        box = box.slice(FIRST % BOX_WIDTH, COUNT, dim=1)
    return box


@gluon.jit
def chunks_of(buffers: Smem, index: gl.tensor, DIM: gl.constexpr) -> gl.tuple:
    found = ()
    for chunk in gl.static_range(chunk_count(DIM)):
        found += (columns_of(buffers, index, DIM, chunk * ATOM, chunk_width(DIM, chunk)),)  # type: ignore[assignment]
    return found


@gluon.jit
def in_registers(chunks: gl.tuple, ROWS_OF_B: gl.constexpr) -> gl.tuple:
    """Loads a tile into registers, as the A operand of `start_mma_nt`."""
    IN_A_REGISTER: gl.constexpr = 32 // chunks[0].dtype.primitive_bitwidth
    return [chunk.load(gl.DotOperandLayout(0, mma_layout(ROWS_OF_B, chunk.dtype), IN_A_REGISTER)) for chunk in chunks]


@gluon.jit
def accumulators(DIM: gl.constexpr) -> gl.tuple:
    found = ()
    for chunk in gl.static_range(chunk_count(DIM)):
        found += (accumulator(chunk_width(DIM, chunk)),)  # type: ignore[assignment]
    return found


@gluon.jit
def start_mma_nt(a: gl.tuple, b: gl.tuple) -> gl.tensor:
    """Starts A Bᵀ, summed over the head dim. Each chunk is one WGMMA to wait for, here and in `start_accumulate`."""
    total = start_mma(a[0], b[0].permute((1, 0)))
    for chunk in gl.static_range(1, len(b)):
        total = warpgroup_mma(a[chunk], b[chunk].permute((1, 0)), total, is_async=True)
    return total


@gluon.jit
def start_accumulate(totals: gl.tuple, a: gl.tensor, b: gl.tuple) -> gl.tuple:
    """Starts totals + A B. It returns the accumulators and then A, whose registers must stay live until the wait."""
    running = ()
    for chunk in gl.static_range(len(b)):
        operand = as_operand(a, b[chunk].shape[1])
        running += (warpgroup_mma(operand, b[chunk], totals[chunk], is_async=True),)  # type: ignore[assignment]
    return running + (operand,)


@gluon.jit
def wait_accumulate(LATER: gl.constexpr, running: gl.tuple) -> gl.tuple:
    """Waits for the totals that `start_accumulate` began. `LATER` counts the WGMMAs that were started after it."""
    return warpgroup_mma_wait(LATER, deps=running)[: len(running) - 1]


@gluon.jit
def in_atoms(chunks: gl.tuple) -> gl.tuple:
    """Cuts accumulators of up to 128 columns into chunks of at most one atom."""
    return halves(chunks[0]) if chunks[0].shape[1] > ATOM else chunks
