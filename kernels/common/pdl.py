"""Programmatic dependent launch (PDL): a kernel gets onto the SMs while the one before it still runs."""

import triton
import triton.language as tl

from flashtune.core.device import Device

from .numerics import INTERPRETED


def has_pdl(device: Device) -> bool:
    return device.capability >= 90 and not INTERPRETED


@triton.jit
def _run(TEXT: tl.constexpr) -> None:
    """Instructions with no operands, which stay in order with every access to memory."""
    tl.inline_asm_elementwise(TEXT + " mov.u32 $0, 0;", "=r,~{memory}", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def launch_dependents(PDL: tl.constexpr = True) -> None:
    """Let the next kernel start, if that was launched with PDL. It then waits in its turn."""
    if PDL:
        _run("griddepcontrol.launch_dependents;")


@triton.jit
def wait_for_earlier_kernels(PDL: tl.constexpr = True) -> None:
    """Must come before any access to memory that they may touch. Then it lets the next kernel start."""
    if PDL:
        _run("griddepcontrol.wait; griddepcontrol.launch_dependents;")


@triton.jit
def start_beside_last_kernel() -> None:
    """In place of the wait, if that kernel writes nothing that this one touches. All before it have ended, since it
    waited for them; the fence drops what L1 holds from their time. One program must still wait before it ends.
    """
    _run("fence.acq_rel.gpu; griddepcontrol.launch_dependents;")
