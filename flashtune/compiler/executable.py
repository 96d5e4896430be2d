"""A plan made ready to run on a GPU."""

from collections.abc import Callable
from functools import partial

import torch
import triton

from ..core.device import Device
from ..core.errors import FlashtuneError, warn_once
from ..core.plan import COUNTER, Launch, Plan, Pointer
from .compile import Binary, compile_launch
from .driver import Context, is_capturing, open_gpu
from .fallback import launch_with_triton
from .launcher import PackedLaunch
from .signature import leaves

Executable = Callable[[dict[str, torch.Tensor]], None]


class UnusableError(FlashtuneError):
    """A compiled kernel cannot run, as when it needs more than the card can give. Another config or kernel may."""


def compile_plan(plan: Plan, device: Device) -> list[Binary]:
    binaries = [compile_launch(launch, device.capability, device.runs_on) for launch in plan.launches]
    for binary in binaries:
        if binary.abi is None:
            cause = f"flashtune does not know Triton {triton.__version__}'s calling convention"
            effect = (
                "so it uses Triton's slower launcher, and the portable kernels where the faster ones cannot use that"
            )
            warn_once("calling convention", f"{cause}, {effect}. Upgrade flashtune, or install an earlier Triton.")
        if refusal := binary.refusal(device):
            raise UnusableError(refusal)
    return binaries


def _bind(launch: Launch, binary: Binary) -> Callable[[dict[str, int], Context, int], None]:
    return PackedLaunch(launch, binary, binary.abi) if binary.abi else partial(launch_with_triton, launch, binary)


def make_executable(
    plan: Plan, device: Device, where: torch.device, binaries: list[Binary] | None = None
) -> Executable:
    """The result takes every buffer by name, "scratch" included if the plan has any."""
    index, gpu = where.index, open_gpu(where.index)
    launches = [_bind(*pair) for pair in zip(plan.launches, binaries or compile_plan(plan, device), strict=True)]
    counts = any(leaf == Pointer(COUNTER) for launch in plan.launches for _, leaf in leaves(launch.arguments))
    current_stream = torch._C._cuda_getCurrentRawStream

    def launch_all(tensors: dict[str, torch.Tensor], context: Context) -> None:
        stream = current_stream(index)
        addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        if counts:
            # Launches on one stream run in turn and can share a counter. A graph may be replayed on any stream.
            own = torch.zeros(1, dtype=torch.int32, device=where) if is_capturing(stream) else None
            addresses["counter"] = context.counter(stream) if own is None else own.data_ptr()
        for launch in launches:
            launch(addresses, context, stream)

    def run(tensors: dict[str, torch.Tensor]) -> None:
        """In the current context, as PyTorch's own kernels do: a green context's stream 0 is not the primary's."""
        if context := gpu.current_context():
            return launch_all(tensors, context)
        with gpu:
            launch_all(tensors, gpu.primary)

    return run
