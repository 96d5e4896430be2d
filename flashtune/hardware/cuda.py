"""What CUDA says of a card. NVML cannot report shared memory, L2 or the SM count."""

import functools
from typing import Any

import torch

from ..core.device import Device


@functools.cache
def cuda_device(index: int) -> Device:
    properties: Any = torch.cuda.get_device_properties(index)
    return Device(
        name=properties.name,
        capability=10 * properties.major + properties.minor,
        sms=properties.multi_processor_count,
        shared_per_sm=properties.shared_memory_per_multiprocessor,
        shared_per_block=properties.shared_memory_per_block_optin,
        l2_bytes=properties.L2_cache_size,
        memory_bytes=properties.total_memory,
    )


def device_count() -> int:
    return torch.cuda.device_count() if torch.version.cuda and torch.cuda.is_available() else 0


def uuid_of(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)
