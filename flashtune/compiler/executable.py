"""A plan made ready to run on a GPU."""

import threading
from collections.abc import Callable, Sequence
from operator import add, itemgetter
from typing import Any

import torch
import triton

from ..core.device import Device, EmulatedDevice
from ..core.errors import FlashtuneError, warn_once
from ..core.plan import COUNTER, Plan, Pointer
from .binary import Binary
from .compile import compile_launch
from .driver import check, is_capturing, libcuda, open_gpu
from .fallback import launch_with_triton
from .launcher import ParameterBlock
from .resources import with_true_occupancy
from .signature import leaves

Launcher = Callable[[Sequence[torch.Tensor]], None]  # takes the buffers in their order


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
    if isinstance(device, EmulatedDevice):
        return [with_true_occupancy(*pair, device) for pair in zip(plan.launches, binaries, strict=True)]
    return binaries


class Executable:
    """A plan's loaded binaries and parameter block. All layouts that give the same launches share one."""

    def __init__(self, plan: Plan, binaries: Sequence[Binary], buffers: Sequence[str], where: torch.device) -> None:
        """`buffers` names the tensors that a launch will be given, "scratch" included if the plan has any."""
        self._where, self._index, self._gpu = where, where.index, open_gpu(where.index)
        self._block, self._lock = ParameterBlock(plan.launches, binaries), threading.Lock()
        self._launches = list(zip(plan.launches, binaries, self._block.launches, strict=True))
        self._buffers = (*buffers, COUNTER.buffer)
        pointers = (leaf for launch in plan.launches for _, leaf in leaves(launch.arguments))
        self._counts = any(isinstance(leaf, Pointer) and leaf.view.buffer == COUNTER.buffer for leaf in pointers)
        # The spare places make it give a tuple however few views there are.
        self._of_views = itemgetter(*(self._buffers.index(view.buffer) for view in self._block.views), 0, 0)
        self.layout = tuple(view.offset for view in self._block.views), tuple(self._block.numbers)

    def bind(self, offsets: tuple[int, ...], numbers: tuple[Any, ...]) -> Launcher:
        """Takes the plan's own `layout`, or the values that it has at other sizes."""
        block, cuda, packed = self._block, libcuda(), b""

        def launch(tensors: Sequence[torch.Tensor]) -> None:
            """In the current context, as PyTorch's own kernels do: a green context's stream 0 is not the primary's."""
            nonlocal packed
            if not (context := self._gpu.current_context()):
                with self._gpu:
                    return self.bind(offsets, numbers)(tensors)
            stream = torch._C._cuda_getCurrentRawStream(self._index)
            addresses = [tensor.data_ptr() for tensor in tensors]
            if self._counts:
                # Launches on one stream run in turn and can share a counter. A graph may be replayed on any stream.
                own = torch.zeros(1, dtype=torch.int32, device=self._where) if stream and is_capturing(stream) else None
                addresses.append(context.counter(stream) if own is None else own.data_ptr())
            with self._lock:
                block.pack_addresses(block.addresses, 0, *map(add, self._of_views(addresses), offsets))
                if packed:
                    block.memory[:] = packed
                    for descriptor, address in block.descriptors:
                        if status := cuda.cuTensorMapReplaceAddress(descriptor, address):
                            check(status, "moving a TMA descriptor")
                else:
                    block.pack_numbers(block.memory, 0, *numbers)
                    for encoding in block.encodings:
                        if status := cuda.cuTensorMapEncodeTiled(*encoding):
                            check(status, "encoding a TMA descriptor")
                    packed = bytes(block.memory)
                for planned, binary, ready in self._launches:
                    if ready is None:
                        named = dict(zip(self._buffers, addresses, strict=False))
                        launch_with_triton(planned, binary, named, context, stream)
                        continue
                    config, ready.stream.value = ready.config, stream
                    function = context.loaded.get(binary) or context.load(binary)
                    if status := cuda.cuLaunchKernelEx(config, function, ready.places, None):
                        check(status, f"launching {binary.name}")

        return launch


def make_executable(
    plan: Plan, device: Device, where: torch.device, binaries: list[Binary] | None = None
) -> Callable[[dict[str, torch.Tensor]], None]:
    """For one layout. The result takes the plan's buffers by name."""
    if not plan.launches:
        return lambda tensors: None
    views = (getattr(leaf, "view", COUNTER) for launch in plan.launches for _, leaf in leaves(launch.arguments))
    buffers = sorted({view.buffer for view in views} - {COUNTER.buffer})
    executable = Executable(plan, binaries or compile_plan(plan, device), buffers, where)
    launch = executable.bind(*executable.layout)
    return lambda tensors: launch([tensors[name] for name in buffers])
