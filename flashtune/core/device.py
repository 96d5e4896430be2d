"""A GPU as plain data, so that tests and `tune --target` can describe any card."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    name: str
    capability: int  # 90 for compute capability 9.0
    sms: int
    shared_per_sm: int  # bytes, as are the three below
    shared_per_block: int
    l2_bytes: int
    memory_bytes: int

    @property
    def has_fp8(self) -> bool:
        """Whether the card converts e4m3 in hardware."""
        return self.capability >= 89

    @property
    def runs_on(self) -> int:
        """The compute capability that its binaries are assembled for."""
        return self.capability


@dataclass(frozen=True)
class EmulatedDevice(Device):
    """Another card's instructions, shared memory and occupancy, on the SMs of the card at hand."""

    host_capability: int
    host_shared_per_sm: int

    @property
    def runs_on(self) -> int:
        return self.host_capability
