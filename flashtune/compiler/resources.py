"""What a compiled kernel takes of an SM."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

from ..core.device import Device
from ..core.plan import Launch, ceil_div
from .binary import Binary

_REGISTERS_PER_SM = 2**16
_RESERVED_SHARED = 1024  # bytes, for each block


class Resources(NamedTuple):
    threads: int
    registers: int  # of a thread, at the launch
    spill_bytes: int  # a thread's stack
    shared_bytes: int

    def blocks_per_sm(self, device: Device) -> int:
        most_threads = 2048 if device.capability in (80, 90, 100) else 1536
        registers = self.threads * ceil_div(self.registers, 8) * 8
        by_shared = device.shared_per_sm // (self.shared_bytes + _RESERVED_SHARED)
        return min(most_threads // self.threads, _REGISTERS_PER_SM // registers, by_shared)


def resources_of(launch: Launch, binary: Binary) -> Resources:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return Resources(binary.abi.threads if binary.abi else 32 * launch.warps, registers, stack, binary.shared_bytes)
