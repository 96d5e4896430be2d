"""Warp-specialised Gluon kernels for sm90: TMA loads and asynchronous tensor-core products."""

from flashtune.core.device import Device
from flashtune.core.kernel import Kernel

PRIORITY = 1


def supports(device: Device) -> bool:
    return device.capability == 90


def kernels() -> list[Kernel]:
    from .backward_plan import Backward
    from .decode_plan import Decode
    from .forward_plan import Forward

    return [Forward(), Backward(), Decode()]
