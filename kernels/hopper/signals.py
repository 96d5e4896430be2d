"""Barriers on which each warp arrives by itself.

Triton lets one thread arrive for a whole warp group, and synchronises the group before and after. That stalls the
inner loops four times a step. These barriers lie in spare bytes at the end of shared memory, which Triton knows
nothing of. They have fixed numbers, which each kernel hands out.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

SPARE_BYTES = 256
NEVER_SIGNALLED = gl.constexpr(SPARE_BYTES // 8 - 1)  # a wait for its phase 1 passes at once


@gluon.constexpr_function
def _on_barrier(instructions: str) -> str:
    """Barrier $1 is the $1th from the end, at `place`."""
    return (
        "{ .reg .pred p; .reg .b32 place, size; mov.u32 place, global_smem; mov.u32 size, %dynamic_smem_size;"
        f" add.u32 place, place, size; mad.lo.s32 place, $1, -8, place; {instructions} mov.u32 $0, 0; }}"
    )


@gluon.jit
def _run(INSTRUCTIONS: gl.constexpr, number: gl.tensor, value: gl.tensor) -> None:
    operands = [gl.to_tensor(number), gl.to_tensor(value)]
    gl.inline_asm_elementwise(_on_barrier(INSTRUCTIONS), "=r,r,r,~{memory}", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def open_signals(FIRST: gl.constexpr, COUNT: gl.constexpr, WARPS: gl.constexpr) -> None:
    """A phase ends when `WARPS` warps have signalled. Call it before the roles split."""
    TEXT: gl.constexpr = "mov.u32 size, %tid.x; setp.eq.u32 p, size, 0; @p mbarrier.init.shared.b64 [place+-8], $2;"
    for number in gl.static_range(FIRST, FIRST + COUNT):
        _run(TEXT, number, WARPS)


@gluon.jit
def signal(number: gl.tensor) -> None:
    _run("elect.sync _|p, -1; @p mbarrier.arrive.shared.b64 _, [place+-8];", number, 0)


@gluon.jit
def wait_for_signal(number: gl.tensor, phase: gl.tensor) -> None:
    _run("again: mbarrier.try_wait.parity.shared.b64 p, [place+-8], $2; @!p bra.uni again;", number, phase)
