"""Triton kernels for sm80 and later. They take every problem."""

from flashtune.core.device import Device
from flashtune.core.kernel import Kernel

PRIORITY = 0


def supports(device: Device) -> bool:
    return device.capability >= 80


def kernels() -> list[Kernel]:
    from .backward import Backward
    from .decode import Decode
    from .derivative_plans import DoubleBackward, Jvp
    from .forward_plan import Forward
    from .shared_bias import plan as shared_bias
    from .topk import backward_plan, forward_plan, indexer_plan

    of_topk = forward_plan.Forward(), backward_plan.Backward(), indexer_plan.Indexer()
    return [
        Forward(),
        Backward(),
        Decode(),
        Jvp(),
        DoubleBackward(),
        *of_topk,
        shared_bias.Forward(),
        shared_bias.Backward(),
    ]
