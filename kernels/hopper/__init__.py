"""Warp-specialised Gluon kernels for sm90: producer warps load by TMA, and consumer warp groups run WGMMA."""

from flashtune.core.device import Device
from flashtune.core.kernel import Kernel

PRIORITY = 2


def supports(device: Device) -> bool:
    return device.capability == 90


def kernels() -> list[Kernel]:
    from ..portable.topk.masked import Masked
    from .backward.plan import Backward
    from .decode.plan import Decode
    from .forward.plan import Forward
    from .latent import plan as latent
    from .mla.topk import PagedTopK

    topk = PagedTopK(), latent.Forward(), latent.Backward(), Masked(Forward()), Masked(Backward())
    return [Forward(), Backward(), Decode(), *topk]
