"""Launches through Triton's own launcher, for a Triton whose calling convention flashtune does not know.

It is slower on the host, and knows nothing of how arguments become parameters.
"""

import contextvars
import copy
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import triton

from ..core.plan import Constant, Launch, Pointer, Stride, TensorMap
from .driver import Context
from .signature import leaves, map_leaves

if TYPE_CHECKING:
    from .binary import Binary


def can_launch(launch: Launch) -> bool:
    """Triton's launcher runs the cubin as compiled, in the shared memory laid out for it.

    On 3.6 it takes no TMA descriptor inside a tuple. PDL is only lost, which is harmless.
    """
    uses_tma = any(isinstance(leaf, TensorMap) for _, leaf in leaves(launch.arguments))
    return not (launch.rewrites or launch.spare_shared or uses_tma)


def _value(addresses: Mapping[str, int], leaf: Any) -> Any:
    if isinstance(leaf, Pointer):
        return addresses[leaf.view.buffer] + leaf.view.offset
    return leaf.value if isinstance(leaf, (Stride, Constant)) else leaf


def _allocate(size: int, alignment: int, stream: int | None) -> Any:
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cuda")


def launch_with_triton(
    launch: Launch, binary: "Binary", addresses: Mapping[str, int], context: Context, stream: int
) -> None:
    """`context` must be current. Triton loads a kernel only once, so each context has a copy."""
    kernel = context.loaded.get(binary) or context.loaded.setdefault(binary, copy.copy(binary.triton_kernel))
    arguments = map_leaves(partial(_value, addresses), launch.arguments)
    scope = contextvars.copy_context()  # the program's own allocator stays as it is
    scope.run(triton.set_allocator, _allocate)
    scope.run(kernel[launch.programs, 1, 1], *arguments, stream=stream)
