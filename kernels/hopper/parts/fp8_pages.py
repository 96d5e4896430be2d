"""A block of FP8 pages lands in the first half of its slot as 16-bit pairs, and a warp widens it there."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ...common.gluon_base import sync_warps
from .compat import reinterpret
from .pipeline import Pipeline
from .tiles import ATOM

WORDS = gl.constexpr(ATOM.value // 2)  # 32-bit words in a row of a swizzle atom
_BY_ROW = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [1, 1], [0, 1]))  # free of bank conflicts under the swizzle


@gluon.jit
def widen_block(landed: Pipeline, wide: Pipeline) -> Pipeline:
    """`landed` and `wide` share all but their full barriers. Returns `wide`, advanced."""
    landed.in_step_with(wide).wait()
    _widen_in_place(wide)
    fence_async_shared()
    sync_warps()
    mbarrier.arrive(wide.full_barrier())
    return wide.advance()


@gluon.constexpr_function
def _four_at_a_time(dtype: gl.dtype) -> str:
    to_bf16 = " mov.b32 {{a, b}}, ${0}; cvt.f32.f16 x, a; cvt.f32.f16 y, b; cvt.rn.bf16x2.f32 ${0}, y, x;"
    rest = to_bf16.format(0) + to_bf16.format(1) if dtype == gl.bfloat16 else ""
    to_fp16 = "mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b;"
    return f"{{ .reg .b16 a, b; .reg .f32 x, y; {to_fp16}{rest} }}"


@gluon.jit
def _widen_in_place(pipeline: Pipeline) -> None:
    """Widens a few rows at a time, and reads them all before it writes any, since the result overwrites the input."""
    ATOMS: gl.constexpr = pipeline.buffers.shape[0] // pipeline.empty.count * pipeline.buffers.shape[5] // ATOM
    ROWS: gl.constexpr = 16 if ATOMS <= 2 else 8
    ROW_GROUPS: gl.constexpr = pipeline.buffers.shape[4] // ROWS
    SHAPE: gl.constexpr = [pipeline.empty.count * ATOMS * ROW_GROUPS, ROWS, WORDS]
    TEXT: gl.constexpr = _four_at_a_time(pipeline.buffers.dtype)
    row_groups = reinterpret(pipeline.buffers, gl.int32, SHAPE, gl.NVMMASharedLayout(128, 32))
    first = pipeline.slot() * (ATOMS * ROW_GROUPS)
    for row_group in range(first, first + ROW_GROUPS):
        narrow = ()
        for atom in gl.static_range(ATOMS):
            pairs = row_groups.index(row_group + atom // 2 * ROW_GROUPS)
            half = pairs.slice(atom % 2 * (WORDS // 2), WORDS // 2, dim=1)
            narrow += (half.load(_BY_ROW),)  # type: ignore[assignment]
        sync_warps()
        for atom in gl.static_range(ATOMS):
            left, right = gl.inline_asm_elementwise(TEXT, "=r,=r,r", [narrow[atom]], (gl.int32, gl.int32), True, 1)
            row_groups.index(row_group + atom * ROW_GROUPS).store(gl.join(left, right).reshape([ROWS, WORDS]))
