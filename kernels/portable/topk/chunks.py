"""Tiles whose rows are cut into column chunks, so that a head dim of 576 costs 512 + 64 columns and not 1,024.

A tile is a tuple of chunks. All but the last are `WIDTH` wide. If V is K's first columns, it is K's first chunks.
"""

import triton
import triton.language as tl

from flashtune.core.plan import ceil_div, padded_dim
from flashtune.core.problem import Problem

from ...common.matmul import MmaMode, matmul, uses_limbs
from ...common.numerics import round_to
from ...common.tensors import Rows, elements, load_columns, padded, store_columns


def chunk_width(problem: Problem) -> int:
    """A row's chunks share its address. The narrower they are, the fewer rows' addresses a thread has to work out."""
    widest = max(problem.head_dim, problem.v_dim)
    if problem.dtype == "float32":  # one chain of 512 FMAs would round too much
        return padded_dim(widest) if uses_limbs(problem) else 64
    if problem.pass_ == "backward" and (problem.is_wide or problem.topk_block >= 64):
        return 128  # Two warp groups share each chunk of a gradient, which must fit the registers that are left.
    return 1 << (widest.bit_length() - 1) if problem.is_wide else 64


def tile_columns(problem: Problem) -> tuple[int, int]:
    """The columns that a tile of Q or K takes, padding included, and those of a tile of V."""
    width = chunk_width(problem)

    def columns(dim: int) -> int:
        whole = (ceil_div(dim, width) - 1) * width
        return whole + padded_dim(dim - whole)

    return columns(problem.head_dim), columns(problem.v_dim)


@triton.constexpr_function
def chunk_count(dim: int, width: int) -> int:
    return -(-dim // width)


@triton.constexpr_function
def _width_of(dim: int, width: int, number: int) -> int:
    return padded(min(width, dim - number * width))


@triton.jit
def load_chunks(tensor: Rows, starts: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    chunks: tl.tuple = ()
    for n in tl.static_range(chunk_count(tensor.dim, WIDTH)):
        chunks += (load_columns(tensor, starts, valid, n * WIDTH, _width_of(tensor.dim, WIDTH, n)),)
    return chunks


@triton.jit
def store_chunks(tensor: Rows, starts: tl.tensor, valid: tl.tensor, chunks: tl.tuple, WIDTH: tl.constexpr) -> None:
    for n in tl.static_range(len(chunks)):
        store_columns(tensor, starts, valid, n * WIDTH, chunks[n])


@triton.jit
def add_chunk(
    sums: Rows, starts: tl.tensor, valid: tl.tensor, chunk: tl.tensor, WIDTH: tl.constexpr, NUMBER: tl.constexpr
) -> None:
    """Adds one chunk to fp32 sums that other programs add to as well."""
    at, exists = elements(sums, starts, valid, NUMBER * WIDTH, _width_of(sums.dim, WIDTH, NUMBER))
    tl.atomic_add(at, chunk, exists, sem="relaxed")


@triton.jit
def zero_chunks(tensor: Rows, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    chunks: tl.tuple = ()
    for n in tl.static_range(chunk_count(tensor.dim, WIDTH)):
        chunks += (tl.zeros([ROWS, _width_of(tensor.dim, WIDTH, n)], tl.float32),)
    return chunks


@triton.jit
def scaled(chunks: tl.tuple, factor: tl.tensor) -> tl.tuple:
    result: tl.tuple = ()
    for n in tl.static_range(len(chunks)):
        result += (chunks[n] * factor,)
    return result


@triton.jit
def product(
    mma: MmaMode, a: tl.tensor, b: tl.tensor, total: tl.tensor | None, SWAP: tl.constexpr, NEAREST: tl.constexpr = False
) -> tl.tensor:
    """`total + a @ b`. A WGMMA has 64 rows, so under `SWAP` a flat `a` becomes its second operand (swap-AB)."""
    if SWAP:
        result = tl.trans(matmul(mma, tl.trans(b), tl.trans(a), None if total is None else tl.trans(total), True))
    else:
        result = matmul(mma, a, b, total, NEAREST=NEAREST)
    return result


@triton.jit
def row_products(mma: MmaMode, a: tl.tuple, b: tl.tuple, COUNT: tl.constexpr, MIRRORED: tl.constexpr) -> tl.tensor:
    """A Bᵀ over the first `COUNT` chunks. If `MIRRORED`, it has the bits of the transpose of B Aᵀ."""
    total = matmul(mma, a[0], tl.trans(b[0]), None, MIRRORED)
    for n in tl.static_range(1, COUNT):
        if a[n].dtype == tl.float32:  # an FMA, since Triton would fold a plain addition back into the chain
            total = tl.fma(matmul(mma, a[n], tl.trans(b[n]), None, MIRRORED), 1.0, total)
        else:
            total = matmul(mma, a[n], tl.trans(b[n]), total, MIRRORED)
    return total


@triton.jit
def accumulate(
    mma: MmaMode, weights: tl.tensor, b: tl.tuple, totals: tl.tuple, SWAP: tl.constexpr, NEAREST: tl.constexpr = False
) -> tl.tuple:
    """`totals + weights @ b`, over as many chunks as `totals` has."""
    weights = round_to(weights, b[0].dtype)
    result: tl.tuple = ()
    for n in tl.static_range(len(totals)):
        result += (product(mma, weights, b[n], totals[n], SWAP, NEAREST),)
    return result
