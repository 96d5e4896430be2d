"""What the families that are written in Gluon share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from flashtune.core.call import Call, View
from flashtune.core.plan import Constant
from flashtune.core.problem import Problem

from .numerics import INTERPRETED

Smem = gl.shared_memory_descriptor
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier  # syncs the CTA, or under warp specialisation one role
start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # the name in Triton 3.6


@builtin
def reinterpret(buffer: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    method = getattr(buffer, "reinterpret", None) or buffer._reinterpret
    return method(dtype, shape, layout, _semantic=_semantic)


@dataclass(frozen=True)
class Tiling:
    """The base of a dataclass with all that a kernel knows at compile time."""

    __triton_builtin__ = True  # lets a jitted function name it in an annotation

    def argument(self) -> Constant:
        return Constant(replace(self, **{name: gl.constexpr(value) for name, value in vars(self).items()}))


@gluon.jit
def indices(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Returns the row and the column indices of `x`, each in the layout of that axis, so that no data has to move."""
    rows = gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))
    return rows, gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))


def common_refusal(problem: Problem, largest_dim: int = 256) -> str | None:
    if INTERPRETED:
        return "Triton's interpreter does not run Gluon"
    if problem.dtype == "float32":
        return "it takes only float16 and bfloat16"
    if max(problem.head_dim, problem.v_dim) > largest_dim:
        return f"it takes head dims up to {largest_dim}"
    return None


def rows_refusal(call: Call, names: tuple[str, ...], engine: str, takes_strides: Callable[[View], bool]) -> str | None:
    """Says why a copy `engine`, which moves 16 bytes at a time, cannot move these tensors, if so."""
    for name in names:
        view = call.views[name]
        if 0 in view.shape or not call.problem.keys:
            return "there is nothing to read"
        if not view.rows_aligned or view.shape[-1] * view.item_bytes % 16:
            return f"{engine} needs the rows of {name} to be contiguous, and to start and end on 16-byte boundaries"
        if not takes_strides(view):
            return f"{engine} cannot follow the strides of {name}, {view.strides}"
    return None
