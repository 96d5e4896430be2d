"""Programmatic dependent launch: a short kernel gets onto the SMs while the one before it still runs."""

import triton
import triton.language as tl

from flashtune.core.device import Device

from .numerics import INTERPRETED


def can_overlap(device: Device) -> bool:
    return device.overlaps_launches and not INTERPRETED


@triton.jit
def _control(INSTRUCTION: tl.constexpr) -> None:
    tl.inline_asm_elementwise(INSTRUCTION + " mov.u32 $0, 0;", "=r,~{memory}", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def let_next_kernel_start(OVERLAPS: tl.constexpr) -> None:
    """Only one that was launched to overlap does, and it waits in its turn."""
    if OVERLAPS:
        _control("griddepcontrol.launch_dependents;")


@triton.jit
def wait_for_earlier_kernels(OVERLAPS: tl.constexpr) -> None:
    """Must come before any access to memory that they may touch. Then it lets the next kernel start."""
    if OVERLAPS:
        _control("griddepcontrol.wait; griddepcontrol.launch_dependents;")
