"""Gluon kernels for cards with `mma.sync` and `cp.async` but no WGMMA: Ampere, Ada and the consumer Blackwells."""

from flashtune.core.device import Device
from flashtune.core.kernel import Kernel

PRIORITY = 1


def supports(device: Device) -> bool:
    return device.capability // 10 in (8, 12)


def kernels() -> list[Kernel]:
    from ..portable.topk.masked import Masked
    from .backward.plan import Backward
    from .forward.plan import Forward

    return [Forward(), Backward(), Masked(Forward()), Masked(Backward())]
