"""`mma.sync` on tiles that are cut into column chunks (tiles.py). An operand is in shared memory or in registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ...common.gluon_base import Smem
from .tiles import chunk_count, chunk_width


@gluon.constexpr_function
def mma_layout(row_warps: int, warps: int) -> gl.NVMMADistributedLayout:
    """Returns the layout of an accumulator with `row_warps` warps along its rows, and the others along its columns."""
    return gl.NVMMADistributedLayout([2, 0], [row_warps, warps // row_warps], [16, 8])


@gluon.constexpr_function
def squarest(rows: int, columns: int, warps: int) -> int:
    """Returns the `row_warps` that makes each warp's subtile most square, which reads least shared memory, or 0."""
    fitting = [n for n in (1, 2, 4, 8) if n <= min(warps, rows // 16) and warps // n <= columns // 8]
    return min(fitting, key=lambda n: rows // n + columns * n // warps, default=0)


def operand_bytes(rows: int, columns: int, depth: int, row_warps: int, warps: int, a_in_registers: bool = False) -> int:
    """Returns the bytes that all warps together read from shared memory for one MMA of those sizes."""
    return 2 * depth * (columns * row_warps + (0 if a_in_registers else rows * warps // row_warps))


@gluon.jit
def accumulator(ROWS: gl.constexpr, COLUMNS: gl.constexpr, ROW_WARPS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, mma_layout(ROW_WARPS, gl.num_warps()))


@gluon.jit
def accumulators(ROWS: gl.constexpr, DIM: gl.constexpr, ROW_WARPS: gl.constexpr) -> gl.tuple:
    found = ()
    for chunk in gl.static_range(chunk_count(DIM)):
        found += (accumulator(ROWS, chunk_width(DIM, chunk), ROW_WARPS),)  # type: ignore[assignment]
    return found


@gluon.jit
def load_operand(chunk: Smem, ROW_WARPS: gl.constexpr) -> gl.tensor:
    """Loads a chunk from shared memory into registers, as the A operand."""
    return chunk.load(gl.DotOperandLayout(0, mma_layout(ROW_WARPS, gl.num_warps()), 2))


@gluon.jit
def in_registers(tile: gl.tuple, ROW_WARPS: gl.constexpr) -> gl.tuple:
    return [load_operand(chunk, ROW_WARPS) for chunk in tile]


@gluon.jit
def as_operand(x: gl.tensor) -> gl.tensor:
    """Reinterprets an accumulator as the A operand. No data moves, provided that each warp holds whole rows."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, x.type.layout, 2), assert_trivial=True)


@gluon.jit
def accumulate(total: gl.tensor, a: gl.tensor, b: Smem) -> gl.tensor:
    return mma_v2(a, b.load(gl.DotOperandLayout(1, total.type.layout, 2)), total)


@gluon.jit
def mma_nt(a: gl.tuple, b: gl.tuple, ROW_WARPS: gl.constexpr) -> gl.tensor:
    """Returns A Bᵀ, which sums over the head dim."""
    total = accumulator(a[0].shape[0], b[0].shape[0], ROW_WARPS)
    for chunk in gl.static_range(len(b)):
        operand = a[chunk] if isinstance(a[chunk], gl.tensor) else load_operand(a[chunk], ROW_WARPS)
        total = accumulate(total, operand, b[chunk].permute((1, 0)))
    return total


@gluon.jit
def accumulate_chunks(totals: gl.tuple, a: gl.tensor, b: gl.tuple) -> gl.tuple:
    """Returns totals + A B, with one accumulator for each column chunk of B."""
    found = ()
    for chunk in gl.static_range(len(b)):
        found += (accumulate(totals[chunk], a, b[chunk]),)  # type: ignore[assignment]
    return found
