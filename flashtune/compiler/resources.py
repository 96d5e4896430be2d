"""What a compiled kernel takes of an SM."""

import re
import subprocess
import tempfile
from dataclasses import replace
from typing import NamedTuple

import triton

from ..core.device import Device, EmulatedDevice
from ..core.plan import Launch, ceil_div
from .binary import Binary

_PARTITIONS, _REGISTERS_PER_PARTITION = 4, 2**14  # of an SM. A warp's registers all lie in one.
_RESERVED_SHARED = 1024  # bytes, for each block
_SHARED_UNIT = 128  # bytes, in which an SM hands out its shared memory
_MOST_BLOCKS = {86: 16, 87: 16, 89: 24, 120: 24}  # on an SM; 32 at the other compute capabilities

_padded: dict[tuple[Binary, EmulatedDevice], Binary] = {}


class Resources(NamedTuple):
    threads: int
    registers: int  # of a thread, at the launch
    spill_bytes: int  # a thread's stack
    shared_bytes: int

    def blocks_per_sm(self, device: Device) -> int:
        most_threads = 2048 if device.capability in (80, 90, 100) else 1536
        warps = _PARTITIONS * (_REGISTERS_PER_PARTITION // (32 * ceil_div(self.registers, 8) * 8))
        shared = ceil_div(self.shared_bytes, _SHARED_UNIT) * _SHARED_UNIT + _RESERVED_SHARED
        limits = most_threads // self.threads, 32 * warps // self.threads, device.shared_per_sm // shared
        return min(*limits, _MOST_BLOCKS.get(device.capability, 32))

    def padding_on(self, device: EmulatedDevice) -> int:
        """The unused shared memory with which an SM of the host holds as many blocks as one of the card does."""
        host = replace(device, capability=device.host_capability, shared_per_sm=device.host_shared_per_sm)
        blocks = self.blocks_per_sm(device)
        if self.blocks_per_sm(host) <= blocks:
            return 0
        return host.shared_per_sm // blocks // _SHARED_UNIT * _SHARED_UNIT - _RESERVED_SHARED - self.shared_bytes


def resources_of(launch: Launch, binary: Binary) -> Resources:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    return Resources(binary.abi.threads if binary.abi else 32 * launch.warps, registers, stack, binary.shared_bytes)


def with_true_occupancy(launch: Launch, binary: Binary, device: EmulatedDevice) -> Binary:
    """Gives the same object each time, since that is how a loaded binary is found again."""
    if (key := (binary, device)) not in _padded:
        _padded.setdefault(key, replace(binary, padding_bytes=resources_of(launch, binary).padding_on(device)))
    return _padded[key]
