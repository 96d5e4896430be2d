"""mbarriers on which each warp arrives by itself, and their allocator.

With Triton's own, one thread arrives for a whole warp group, which is synchronised before and after. That stalls a
main loop four times a step. These lie in spare bytes at the end of shared memory, which Triton knows nothing of.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .compat import aggregate
from .warps import uniform

SPARE_BYTES = 256
_FLAG = gl.constexpr(-8)  # The last eight of them hold a flag, for the kernels that need one.
_INIT = gl.constexpr("mov.u32 id, %tid.x; setp.eq.u32 p, id, 0; @p mbarrier.init.shared.b64 [at+{}], $3;")
_ARRIVE = gl.constexpr("elect.sync _|p, -1; @p mbarrier.arrive.shared.b64 _, [at+{}];")
_ARRIVE_IF = gl.constexpr("elect.sync _|p, -1; setp.ne.and.b32 p, $3, 0, p; @p mbarrier.arrive.shared.b64 _, [at+{}];")
_WAIT = gl.constexpr("again: mbarrier.try_wait.parity.shared.b64 p, [at+{}], $3; @!p bra.uni again;")
_SET_IF = gl.constexpr("setp.ne.b32 p, $3, 0; @p st.volatile.shared.b32 [at+{}], 1;")
_CLEAR = gl.constexpr("st.volatile.shared.b32 [at+{}], 0;")


@gluon.constexpr_function
def _block(text: str, offset: int) -> str:
    """Wraps PTX, with the offset as an immediate. An operand would be hoisted out of loops, at a register each."""
    return f"{{ .reg .pred p; .reg .b32 at, id; mad.lo.s32 at, $2, 8, $1; {text.format(offset)} mov.u32 $0, 0; }}"


@aggregate
class Barriers:
    """`count` mbarriers, the first at `offset` bytes from `base`, which is the end of shared memory."""

    base: gl.tensor
    offset: gl.constexpr
    count: gl.constexpr

    @gluon.jit
    def run(self, TEXT: gl.constexpr, index: gl.tensor, value: gl.tensor) -> None:
        operands = [self.base, gl.to_tensor(index), gl.to_tensor(value)]
        gl.inline_asm_elementwise(_block(TEXT, self.offset), "=r,r,r,r,~{memory}", operands, gl.int32, False, 1)

    @gluon.jit
    def arrive(self, index: gl.tensor = 0) -> None:
        self.run(_ARRIVE, index, 0)

    @gluon.jit
    def arrive_if(self, condition: gl.tensor, index: gl.tensor = 0) -> None:
        """Arrives under a predicate. A branch would cut the main loop into two basic blocks."""
        self.run(_ARRIVE_IF, index, condition.to(gl.int32))

    @gluon.jit
    def wait(self, phase: gl.tensor, index: gl.tensor = 0) -> None:
        """Waits until the phase of that parity is over. On a new barrier a wait for parity 1 passes at once."""
        self.run(_WAIT, index, phase)

    @gluon.jit
    def clear_flag(self) -> None:
        """A program has one flag, which any of its `Barriers` reaches. It is cleared before the roles split."""
        Barriers(self.base, _FLAG, self.count).run(_CLEAR, 0, 0)

    @gluon.jit
    def set_flag_if(self, condition: gl.tensor) -> None:
        """Any lane's `condition` sets it. Whoever waits for a later arrival of this warp then finds it set."""
        lanes = condition.to(gl.int32)
        Barriers(self.base + lanes * 0, _FLAG, self.count).run(_SET_IF, lanes * 0, lanes)

    @gluon.jit
    def flag(self) -> gl.tensor:
        """Warps may read it at different times, so no branch on it may hold a barrier."""
        TEXT: gl.constexpr = "ld.volatile.shared.b32 $0, [$1];"
        return gl.inline_asm_elementwise(TEXT, "=r,r,~{memory}", [self.base + _FLAG], gl.int32, False, 1)


@gluon.constexpr_function
def _offset(wanted: tuple[tuple[int, int], ...], request: int) -> int:
    sizes = [8 * int(count) for count, _ in wanted]
    if sum(sizes) > SPARE_BYTES + _FLAG.value:
        raise ValueError(f"the mbarriers need {sum(sizes)} bytes, of {SPARE_BYTES + _FLAG.value}")
    return sum(sizes[:request]) - SPARE_BYTES


@gluon.jit
def allocate_barriers(wanted: gl.tuple) -> tuple[Barriers, ...]:
    """Returns `Barriers` for each (count, warps that arrive). A kernel calls this once, before its roles split."""
    TEXT: gl.constexpr = (
        "{ .reg .b32 size; mov.u32 size, %dynamic_smem_size; mov.u32 $0, global_smem; add.u32 $0, $0, size; }"
    )
    # Behind a shuffle, ptxas keeps the address in a register. Otherwise it works it out at each use, which is slow.
    base, found = uniform(gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, is_pure=True, pack=1)), ()
    for request in gl.static_range(len(wanted)):
        barriers = Barriers(base, _offset(wanted, request), gl.constexpr(wanted[request][0]))
        for index in gl.static_range(barriers.count):
            barriers.run(_INIT, index, wanted[request][1])
        found += (barriers,)  # type: ignore[assignment]
    return found
