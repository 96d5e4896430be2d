"""What NVML says of a card. Any query may be unsupported, and then gives None."""

import functools
from dataclasses import dataclass
from typing import Any

# The power cap (0x4) is normal under load, and is not among these.
_SLOWDOWNS = {0x8: "a hardware slowdown", 0x20 | 0x40: "thermal throttling", 0x80: "the power brake"}


@dataclass(frozen=True)
class Readings:
    memory_bytes: int | None = None
    bus_bits: int | None = None
    memory_clock_mhz: int | None = None
    sm_clock_mhz: int | None = None
    power_limit_w: float | None = None

    @property
    def bandwidth_gbs(self) -> float | None:
        if not self.bus_bits or not self.memory_clock_mhz:
            return None
        return 2 * self.memory_clock_mhz * self.bus_bits / 8 / 1e3


@functools.cache
def _library() -> Any:
    """The module, or why there is none."""
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception as error:
        return str(error)
    return pynvml


def failure() -> str | None:
    return _library() if isinstance(_library(), str) else None


def _ask(query: str, *arguments: Any) -> Any:
    if failure() or None in arguments:
        return None
    try:
        answer = getattr(_library(), f"nvml{query}")(*arguments)
    except Exception:
        return None
    return answer.decode(errors="replace") if isinstance(answer, bytes) else answer


def driver_version() -> str | None:
    return _ask("SystemGetDriverVersion")


def _handles() -> list[Any]:
    """The handles of all cards, whether CUDA shows them or not."""
    return [_ask("DeviceGetHandleByIndex", index) for index in range(_ask("DeviceGetCount") or 0)]


def card_names() -> list[str]:
    return [_ask("DeviceGetName", handle) or "an unnamed card" for handle in _handles()]


def capabilities() -> list[int]:
    """The compute capability of each card, such as 90."""
    answers = (_ask("DeviceGetCudaComputeCapability", handle) for handle in _handles())
    return [10 * major + minor for major, minor in filter(None, answers)]


def busy_shares() -> dict[str, float]:
    """By UUID: the share of the last moments in which any kernel ran."""
    answers = ((_ask("DeviceGetUUID", handle), _ask("DeviceGetUtilizationRates", handle)) for handle in _handles())
    return {uuid.removeprefix("GPU-"): rates.gpu / 100 for uuid, rates in answers if uuid and rates is not None}


def _handle(uuid: str) -> Any:
    """NVML numbers cards its own way, so they are matched by UUID."""
    return _ask("DeviceGetHandleByUUID", f"GPU-{uuid}")


def readings(uuid: str) -> Readings:
    handle = _handle(uuid)
    memory, milliwatts = _ask("DeviceGetMemoryInfo", handle), _ask("DeviceGetPowerManagementLimit", handle)
    return Readings(
        memory_bytes=memory and memory.total,
        bus_bits=_ask("DeviceGetMemoryBusWidth", handle),
        memory_clock_mhz=_ask("DeviceGetMaxClockInfo", handle, 2),
        sm_clock_mhz=_ask("DeviceGetMaxClockInfo", handle, 1),
        power_limit_w=milliwatts and milliwatts / 1e3,
    )


def disturbances(uuid: str) -> list[str]:
    """What would spoil the timings of this process, which must be using the card.

    Processes are counted rather than named, since in a container their ids may be the host's.
    """
    handle = _handle(uuid)
    reasons = _ask("DeviceGetCurrentClocksThrottleReasons", handle) or 0
    found = [f"{cause} is slowing the GPU" for bits, cause in _SLOWDOWNS.items() if reasons & bits]
    if len(_ask("DeviceGetComputeRunningProcesses", handle) or ()) > 1:
        found.append("another process is using the GPU")
    return found
