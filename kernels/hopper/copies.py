"""Lets several warp groups run one copy of a role's code.

Triton compiles a role once for each warp group, and the copies crowd each other out of the instruction cache. So a
kernel is compiled with one computing warp group, and its PTX is then changed to start with more. Each of them takes
itself for warps 0 to 3, and has a barrier of its own. Only `own_group` tells them apart.

All that comes before the roles split runs once in each group, so it must do no harm when repeated.
"""

import re
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .primitives import uniform

_FIRST_BARRIER = 6  # Triton takes those under it, and `take_turn` those from 10
# What Triton is told of a thread's registers: the mean, and those of the other roles. The rewrite sets the real ones.
COMPILED_REGISTERS, COMPILED_OTHER_REGISTERS = 168, gl.constexpr(88)


class Copies(NamedTuple):
    """For a kernel whose first role has four warps, and whose other roles have at most four together."""

    groups: int
    registers: int  # of a computing thread
    other_registers: int

    def __call__(self, ptx: str) -> str:
        added = 128 * (self.groups - 1)
        at_launch = (self.groups * self.registers + self.other_registers) // (self.groups + 1)

        def share_out(found: re.Match[str]) -> str:
            if int(found[1]) > COMPILED_REGISTERS:
                return f"setmaxnreg.inc.sync.aligned.u32 {self.registers};"
            return f"setmaxnreg.dec.sync.aligned.u32 {self.other_registers};"

        thread = (
            r"{ .reg .pred computes; .reg .b32 id; mov.u32 id, %tid.x;"
            rf" setp.lt.u32 computes, id, {added}; sub.u32 \1, id, {added}; @computes and.b32 \1, id, 127; }}"
        )
        barrier = (  # the shuffle keeps ptxas from working it out anew at each use
            ".reg .b32 own_barrier; mov.u32 own_barrier, %tid.x; shr.u32 own_barrier, own_barrier, 7;"
            f" add.u32 own_barrier, own_barrier, {_FIRST_BARRIER};"
            " shfl.sync.idx.b32 own_barrier, own_barrier, 0, 31, -1;"
        )
        # Triton also puts one between two waits for an mbarrier, which need none.
        ptx = re.sub(r"\bbar\.sync\s+0, 128;(?=(?:\s|//.*|\{|\.reg .*|\w+:)*mbarrier\.try_wait)", "", ptx)
        for pattern, replacement in (
            (r"\.reqntid 256\b", f".reqntid {256 + added}"),
            (r"\.maxnreg \d+([^{]*\{)", rf".maxnreg {at_launch}\1 {barrier}"),
            (r"setmaxnreg\.\w+\.sync\.aligned\.u32\s+(\d+);", share_out),
            (r"mov\.u32\s+(%r\d+), %tid\.x;", thread),
            (r"\bbar(?:rier)?\.sync(?:\.aligned)?\s+0, 128;", "bar.sync own_barrier, 128;"),
        ):
            ptx, count = re.subn(pattern, replacement, ptx)  # type: ignore[call-overload]
            if not count:
                raise RuntimeError(f"the PTX has no {pattern}")
        if re.search(r"\bbar(?:rier)?\.(?!warp)[\w.]+\s+0\b", ptx):
            raise RuntimeError("the PTX has a barrier of an unknown form")
        return ptx


@gluon.jit
def own_group() -> gl.tensor:
    TEXT: gl.constexpr = "{ .reg .b32 id; mov.u32 id, %tid.x; shr.u32 $0, id, 7; }"
    return uniform(gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, is_pure=True, pack=1))
