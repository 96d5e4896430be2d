"""Programmatic dependent launch: a short kernel gets onto the SMs while the one before it still runs."""

import triton
import triton.language as tl

from flashtune.core.device import Device

from .numerics import INTERPRETED


def can_overlap(device: Device) -> bool:
    return device.overlaps_launches and not INTERPRETED


@triton.jit
def wait_for_earlier_kernels(OVERLAPS: tl.constexpr) -> None:
    """Must come before any access to memory. It also lets the next kernel start, which waits in its turn."""
    if OVERLAPS:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 $0, 0;",
            "=r,~{memory}",
            [],
            tl.int32,
            is_pure=False,
            pack=1,
        )
