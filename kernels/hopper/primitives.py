"""Hopper instructions, spelled so that they compile on Triton 3.6 to 3.9."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma

from .signals import NEVER_SIGNALLED, wait_for_signal

GROUP_ROWS = gl.constexpr(64)  # rows of one warp group's product


@builtin
def _reduce_add(descriptor: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    add = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(add, descriptor.handle, coordinates, source.handle)


tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_add = getattr(tma, "async_atomic_add", _reduce_add)
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier  # the warps of one role


@builtin
def reinterpret(buffer: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    method = getattr(buffer, "reinterpret", None) or buffer._reinterpret
    return method(dtype, shape, layout, _semantic=_semantic)


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    """The registers that hold one warp group's [64, columns] product."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def as_operand(x: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """`x` as the left side of a product with `COLUMNS` columns. No data moves."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, product_layout(COLUMNS), 2))


@gluon.jit
def pack(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round `x`, and put each pair into the first of its two words. The second is never read, and takes no register.

    A 16-bit tensor that is carried round a loop is split and packed again, at two instructions a pair.
    """
    TEXT: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $3, $2;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $3, $2;"
    return gl.inline_asm_elementwise(TEXT, "=r,=r,r,r", [x], dtype=gl.int32, is_pure=True, pack=2)


@gluon.jit
def unpack(packed: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [packed], dtype=dtype.value, is_pure=True, pack=2)


@gluon.jit
def widen(packed: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Packed values as fp32, here and not earlier."""
    BF16: gl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
    FP16: gl.constexpr = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
    TEXT: gl.constexpr = BF16 if dtype == gl.bfloat16 else FP16
    return gl.inline_asm_elementwise(TEXT, "=&r,=r,r,r", [packed], dtype=gl.float32, is_pure=False, pack=2)


@gluon.jit
def round_positive(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """`maximum(x, 0).to(dtype)`, at the cost of the rounding alone."""
    TEXT: gl.constexpr = "cvt.rn.relu." + ("bf16x2" if dtype == gl.bfloat16 else "f16x2") + ".f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r", [x], dtype=dtype.value, is_pure=True, pack=2)


@gluon.jit
def keep_where(x: gl.tensor, keep: gl.tensor) -> gl.tensor:
    """`where(keep, x, 0)` on pairs of 16-bit values."""
    TEXT: gl.constexpr = (
        "{ .reg .pred a, b; .reg .b32 pair; setp.eq.b32 a, $2, 0; setp.eq.b32 b, $3, 0; mov.b32 pair, $1;"
        " @a and.b32 pair, pair, 0xffff0000; @b and.b32 pair, pair, 0xffff; mov.b32 $0, pair; }"
    )
    return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [x, keep.to(gl.int32)], dtype=x.dtype, is_pure=True, pack=2)


@gluon.constexpr_function
def _scale_unless_ones(count: int) -> str:
    """For `count` results, values and factors. A thread's values 0 and 2 lie in its two rows."""
    copies = " ".join(f"mov.b32 ${n}, ${count + n};" for n in range(count))
    products = " ".join(f"mul.f32 ${n}, ${n}, ${2 * count + n};" for n in range(count))
    return (
        f"{{ .reg .pred p; {copies} setp.neu.f32 p, ${2 * count}, 1.0; setp.neu.or.f32 p, ${2 * count + 2}, 1.0, p;"
        f" vote.sync.any.pred p, p, -1; @!p bra.uni done; {products} done: }}"
    )


@gluon.constexpr_function
def _float_operands(count: int) -> str:
    return ",".join(["=&f"] * count + ["f"] * 2 * count)


@gluon.jit
def seldom_scale_rows(x: gl.tensor, factor: gl.tensor) -> gl.tensor:
    """Multiply each row of a product by its factor. A warp whose factors are all 1 skips that."""
    COUNT: gl.constexpr = x.shape[1] // 2
    operands = [x, gl.convert_layout(factor, gl.SliceLayout(1, x.type.layout))[:, None]]
    return gl.inline_asm_elementwise(_scale_unless_ones(COUNT), _float_operands(COUNT), operands, x.dtype, False, COUNT)


@gluon.jit
def ptx(TEXT: gl.constexpr) -> None:
    gl.inline_asm_elementwise(TEXT + " mov.u32 $0, 0;", "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def take_turn(group: gl.tensor) -> None:
    """Wait until another warp group passes the turn to `group`."""
    gl.inline_asm_elementwise("bar.sync $1, 256; mov.u32 $0, 0;", "=r,r", [10 + group], gl.int32, False, 1)


@gluon.jit
def pass_turn(group: gl.tensor, GROUPS: gl.constexpr) -> None:
    """From `group` to the next."""
    following = gl.where(group == GROUPS - 1, 10, 11 + group)
    gl.inline_asm_elementwise("bar.arrive $1, 256; mov.u32 $0, 0;", "=r,r", [following], gl.int32, False, 1)


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """The shuffle tells ptxas that all lanes agree, so it keeps what follows from `value` in uniform registers."""
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def pin(x: gl.tensor) -> gl.tensor:
    """Keep the compiler from computing `x` any later than here."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], dtype=gl.float32, is_pure=False, pack=1)


@gluon.jit
def pin_pairs(x: gl.tensor) -> gl.tensor:
    """`pin` for 16-bit values."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], dtype=x.dtype, is_pure=False, pack=2)


@gluon.jit
def finish_first(x: gl.tensor) -> gl.tensor:
    """Compute `x` before the next wait for a product.

    ptxas hoists that wait above independent arithmetic, which ends the overlap of softmax and tensor cores.
    It does not hoist across the branch of a barrier wait, so wait on a barrier that has passed.
    """
    x = pin(x)
    wait_for_signal(NEVER_SIGNALLED, 1)
    return x
