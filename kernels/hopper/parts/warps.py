"""Values that all lanes of a warp share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def in_every_thread(size: int, warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([size], [32], [warps], [0])


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """The shuffle tells ptxas that all lanes agree, so it keeps what follows from `value` in uniform registers."""
    TEXT: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return gl.inline_asm_elementwise(TEXT, "=r,r", [value], gl.int32, is_pure=False, pack=1)


@gluon.jit
def own_warp_group() -> gl.tensor:
    """Reads the warp group from the thread's index, so it is right also in code that `ReplicateConsumer` shares."""
    TEXT: gl.constexpr = "{ .reg .b32 id; mov.u32 id, %tid.x; shr.u32 $0, id, 7; }"
    return uniform(gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, is_pure=True, pack=1))


@gluon.jit
def sync_warp_group(GROUP: gl.constexpr) -> None:
    """Syncs a warp group on a named barrier that Triton does not use, and that `drop_group_syncs` leaves alone."""
    TEXT: gl.constexpr = "barrier.cta.sync.aligned $1, 128; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(TEXT, "=r,r,~{memory}", [gl.to_tensor(15 - GROUP)], gl.int32, is_pure=False, pack=1)


@gluon.jit
def own_warp() -> gl.tensor:
    TEXT: gl.constexpr = "{ .reg .b32 id; mov.u32 id, %tid.x; shr.u32 $0, id, 5; }"
    return gl.inline_asm_elementwise(TEXT, "=r", [], gl.int32, is_pure=True, pack=1)
