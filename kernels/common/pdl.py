"""Programmatic dependent launch (PDL): a kernel gets onto the SMs while the one before it still runs."""

import triton
import triton.language as tl

from flashtune.core.device import Device

from .numerics import INTERPRETED


def has_pdl(device: Device) -> bool:
    return device.capability >= 90 and not INTERPRETED


@triton.jit
def _run(TEXT: tl.constexpr) -> None:
    """Emits PTX that has no operands. The memory clobber keeps it in order with every load and store."""
    tl.inline_asm_elementwise(TEXT + " mov.u32 $0, 0;", "=r,~{memory}", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def launch_dependents(PDL: tl.constexpr = True) -> None:
    """Lets the next kernel start, if that was launched with PDL. It must still wait before it touches memory."""
    if PDL:
        _run("griddepcontrol.launch_dependents;")


@triton.jit
def wait_for_earlier_kernels(PDL: tl.constexpr = True) -> None:
    """Waits for them to end, then lets the next kernel start. Call it before any access to memory that they touch."""
    if PDL:
        _run("griddepcontrol.wait; griddepcontrol.launch_dependents;")


@triton.jit
def start_beside_last_kernel() -> None:
    """Replaces the wait, if the last kernel writes nothing that this one touches. One program must wait in the end.

    All earlier kernels have ended, since the last one waited for them. The fence drops what L1 holds from their time.
    """
    _run("fence.acq_rel.gpu; griddepcontrol.launch_dependents;")
