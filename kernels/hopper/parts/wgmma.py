"""WGMMA's accumulators and register operands, and what is done to them between two WGMMAs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...common.gluon_base import Smem, indices
from ...common.numerics import split_columns

MMA_ROWS = gl.constexpr(64)  # rows of a WGMMA, and so of one warp group's accumulator


@gluon.constexpr_function
def mma_layout(columns: int, operands: gl.dtype = gl.float16) -> gl.NVMMADistributedLayout:
    """The registers that hold one warp group's [64, columns] accumulator."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // operands.primitive_bitwidth])


@gluon.jit
def accumulator(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([MMA_ROWS, COLUMNS], gl.float32, mma_layout(COLUMNS))


@gluon.jit
def start_mma(a: Smem, b: Smem) -> gl.tensor:
    """Start A B, into a new accumulator. `a` may also be in registers."""
    COLUMNS: gl.constexpr = b.shape[1]
    total = gl.zeros([MMA_ROWS, COLUMNS], gl.float32, mma_layout(COLUMNS, b.dtype))
    return warpgroup_mma(a, b, total, use_acc=False, is_async=True)


@gluon.jit
def diagonals(x: gl.tensor, offset: gl.tensor) -> gl.tensor:
    """`offset` + row - column for an accumulator, as one value for each thread plus constants.

    A thread's two rows lie on nearly the same diagonals, so a function of these is then worked out half as often.
    """
    rows, columns = indices(x)
    of_thread = offset + (rows & ~8)[:, None] - (columns & 6)[None, :]
    return of_thread + ((rows & 8)[:, None] - (columns & ~6)[None, :])


@gluon.jit
def as_operand(x: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """Reinterprets `x` as the A operand of a WGMMA with `COLUMNS` columns. No data moves."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, mma_layout(COLUMNS), 2))


@gluon.constexpr_function
def _for_pairs(text: str, dtype: gl.dtype) -> str:
    return text.format("bf16x2" if dtype == gl.bfloat16 else "f16x2")


@gluon.jit
def pack(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round `x`, and put each pair into the first of its two words. The second is never read, and takes no register.

    A 16-bit tensor that is carried round a loop would be split and packed again, at two instructions a pair.
    """
    TEXT: gl.constexpr = _for_pairs("cvt.rn.{}.f32 $0, $3, $2;", dtype)
    return gl.inline_asm_elementwise(TEXT, "=r,=r,r,r", [x], dtype=gl.int32, is_pure=True, pack=2)


@gluon.jit
def unpack(packed: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [packed], dtype=dtype.value, is_pure=True, pack=2)


@gluon.jit
def widen(packed: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Unpacks to fp32. The assembly is impure, so the compiler cannot do it earlier and hold twice the registers."""
    BF16: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    FP16: gl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    TEXT: gl.constexpr = BF16 if dtype == gl.bfloat16 else FP16
    return gl.inline_asm_elementwise(TEXT, "=&r,=r,r,r", [packed], dtype=gl.float32, is_pure=False, pack=2)


@gluon.jit
def halves(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Cuts an accumulator into its left and its right columns. No data moves."""
    HALF: gl.constexpr = x.shape[1] // 2
    left, right = split_columns(x)
    left = gl.convert_layout(left, mma_layout(HALF), assert_trivial=True)
    return left, gl.convert_layout(right, mma_layout(HALF), assert_trivial=True)


@gluon.jit
def add_halves(packed: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Adds the right half of the columns to the left half, in 16 bits and still packed."""
    left, right = halves(packed)
    TEXT: gl.constexpr = _for_pairs("add.rn.{} $0, $2, $4;", dtype)
    return gl.inline_asm_elementwise(TEXT, "=r,=r,r,r,r,r", [left, right], dtype=gl.int32, is_pure=False, pack=2)


@gluon.jit
def round_positive(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """`maximum(x, 0).to(dtype)`, at the cost of the rounding alone."""
    TEXT: gl.constexpr = _for_pairs("cvt.rn.relu.{}.f32 $0, $2, $1;", dtype)
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [x], dtype=dtype.value, is_pure=True, pack=2)


@gluon.jit
def keep_where(x: gl.tensor, keep: gl.tensor) -> gl.tensor:
    """`where(keep, x, 0)` on pairs of 16-bit values."""
    TEXT: gl.constexpr = (
        "{ .reg .pred a, b; .reg .b32 pair; setp.eq.b32 a, $2, 0; setp.eq.b32 b, $3, 0; mov.b32 pair, $1;"
        " @a and.b32 pair, pair, 0xffff0000; @b and.b32 pair, pair, 0xffff; mov.b32 $0, pair; }"
    )
    return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [x, keep.to(gl.int32)], dtype=x.dtype, is_pure=True, pack=2)


@gluon.jit
def scale_rows(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return x * gl.convert_layout(factor, gl.SliceLayout(1, x.type.layout))[:, None]


@gluon.constexpr_function
def _scale_unless_ones(count: int) -> str:
    """Returns PTX for `count` results, values and factors. Factors 0 and 2 are those of a thread's two rows."""
    products = " ".join(f"mul.f32 ${n}, ${n}, ${2 * count + n};" for n in range(count))
    return (
        f"{{ .reg .pred p; setp.neu.f32 p, ${2 * count}, 1.0; setp.neu.or.f32 p, ${2 * count + 2}, 1.0, p;"
        f" vote.sync.any.pred p, p, -1; @!p bra.uni done; {products} done: }}"
    )


@gluon.constexpr_function
def _float_operands(count: int) -> str:
    """Ties each result to its value. Else LLVM may copy an accumulator between two WGMMAs, and ptxas serialises all."""
    return ",".join(["=&f"] * count + [str(n) for n in range(count)] + ["f"] * count)


@gluon.jit
def conditional_rescale(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    """Does what `scale_rows` does, but a warp whose factors are all 1 branches past the multiplications."""
    COUNT: gl.constexpr = 2 * x.shape[1] // gl.num_warps()
    operands = [x, gl.convert_layout(factor, gl.SliceLayout(1, x.type.layout))[:, None]]
    return gl.inline_asm_elementwise(_scale_unless_ones(COUNT), _float_operands(COUNT), operands, x.dtype, False, COUNT)


@gluon.jit
def pin(x: gl.tensor) -> gl.tensor:
    """Keeps the compiler from computing the fp32 tensor `x` any later than here."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], dtype=gl.float32, is_pure=False, pack=1)
