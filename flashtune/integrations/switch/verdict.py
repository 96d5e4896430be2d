"""Whether the switch takes a call. A *refusal* is the reason why it does not."""

import functools
import os
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from ...api.explain import calls_of
from ...core.call import Call
from ...core.device import Device
from ...core.kernel import Kernel
from ...core.problem import Problem
from ...hardware.cards import card_for
from ...hardware.cuda import cuda_device
from ...runtime import passes
from ...runtime.describe import call_of
from ...runtime.request import Options, Tensors
from .tally import counts

TOO_SMALL = "too small to repay flashtune's host time"
UNSUPPORTED = "flashtune does not take these arguments"
_NO_FAST_KERNELS = "flashtune has no fast kernels for the {}"
_ON_THE_CPU = "the tensors are not on a GPU"
_REAL, _TRACED = (Tensor, torch.nn.Parameter), (FakeTensor, FunctionalTensor)
_FEWEST_ELEMENTS = 2**20  # of Q and K together
_FEWEST_US = 15  # of the forward pass, at the card's datasheet speed

# Triton's interpreter stands in for a GPU in tests, where speed does not matter.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_verdicts = passes.PreparedCalls()


def early_refusal(q: Tensor, k: Tensor) -> str | None:
    """What can be told at a glance. Tiny models come here for every layer, and it must cost them next to nothing."""
    if not INTERPRETED:
        if not q.is_cuda:
            return _ON_THE_CPU
        if type(q) is Tensor and type(k) is Tensor and q.numel() + k.numel() < _FEWEST_ELEMENTS:
            return TOO_SMALL
    if q.is_meta:
        return _ON_THE_CPU
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "it runs under torch.func or in forward mode"
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "the program is being exported"
    return "it runs inside context_parallel" if passes.in_context_parallel() else None


def refusal(tensors: Tensors, options: Options) -> str | None:
    if any(type(tensor) not in (*_REAL, *_TRACED) for tensor in tensors.values()):
        return "a tensor is of a subclass"
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values()):
        deterministic = torch.are_deterministic_algorithms_enabled()
        options = options._replace(training=True, deterministic=deterministic)
    options = Options._make(map(_example, options))
    layouts = tuple(
        (name, *(tuple(map(_example, sizes)) for sizes in (x.shape, x.stride())), x.dtype, x.device)
        for name, x in tensors.items()
    )
    if (key := (options, layouts)) not in _verdicts:
        _verdicts.keep(key, _judge(options, layouts))
    return _verdicts.get(key)


@functools.cache
def _card_refusal(where: torch.device) -> str | None:
    if where.type != "cuda":
        return None if INTERPRETED else _ON_THE_CPU
    device = cuda_device(where.index)
    return None if _fast_kernels(device, "forward") else _NO_FAST_KERNELS.format(device.name)


def card_refusal(where: torch.device) -> str | None:
    return _card_refusal(where)


card_refusal._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _fast_kernels(device: Device, pass_: str) -> list[Kernel]:
    from ...kernels.registry import kernels_for  # it loads Triton
    from ...runtime.dispatch import barred_families

    return [kernel for kernel in kernels_for(device, pass_) if kernel.family not in ("portable", *barred_families())]


def passed_on(reason: str | None, q: Tensor) -> bool:
    """Whether there is a reason. It counts the call, unless that is only being traced."""
    if reason and type(q) not in _TRACED:
        counts[reason] += 1
    return bool(reason)


def _example(value: Any) -> Any:
    """Symbolic sizes are judged by the example that they were traced with. Either verdict is right for any size."""
    return (value.node.hint or 1) if isinstance(value, (torch.SymInt, torch.SymFloat)) else value


def _judge(options: Options, layouts: tuple[Any, ...]) -> str | None:
    with _disable_current_modes():
        tensors = {n: torch.empty_strided(*layout, dtype=dtype, device="meta") for n, *layout, dtype, _ in layouts}
    try:
        calls = calls_of(tensors, options, None)[: 1 + options.training]
    except (TypeError, ValueError):
        return UNSUPPORTED
    problem, devices = calls[0].problem, {layout[-1] for layout in layouts}
    if problem.refusal() or len(devices) > 1:
        return UNSUPPORTED
    return None if INTERPRETED else _speed_refusal(calls, cuda_device(devices.pop().index))


def problem_refusal(problem: Problem, device: Device | None) -> str | None:
    """For one pass over contiguous tensors, on a card or on the CPU."""
    if device is None or problem.refusal():
        return UNSUPPORTED if device else _ON_THE_CPU
    elements = problem.batch * problem.head_dim * (problem.queries * problem.heads + problem.keys * problem.kv_heads)
    return TOO_SMALL if elements < _FEWEST_ELEMENTS else _speed_refusal([call_of(problem)], device)


def _speed_refusal(calls: list[Call], device: Device) -> str | None:
    problem, card, saved = calls[0].problem, card_for(device), 0.0
    if max(problem.flops / card.tflops / 1e6, problem.bytes_moved / card.bandwidth_gbs / 1e3) < _FEWEST_US:
        return TOO_SMALL
    for call in calls:
        if speedup := _measured_speedup(call, device):
            saved += call.problem.flops * (speedup - 1)
        elif reason := _fast_refusal(call, device):
            return reason
    return "PyTorch was faster when this was tuned" if saved < 0 else None


def _measured_speedup(call: Call, device: Device) -> float:
    """Over PyTorch, by the stored entry that the call would take; or 0."""
    from ...runtime.dispatch import able_kernels, fitting_matches

    if device.capability < 80:
        return 0.0
    able = [kernel.name for kernel in able_kernels(call, device)]
    entries = (match.entry for match in fitting_matches(call.problem, device))
    return next((e.pytorch_us / max(e.time_us, 0.01) for e in entries if e.choice.kernel in able), 0.0)


def _fast_refusal(call: Call, device: Device) -> str | None:
    """With no measurement, PyTorch is taken to be faster than the portable kernels, and slower than the rest."""
    reasons = {kernel.name: kernel.refusal(call, device) for kernel in _fast_kernels(device, call.problem.pass_)}
    if not reasons:
        return _NO_FAST_KERNELS.format(device.name)
    return "; ".join(f"not {name}: {reason}" for name, reason in reasons.items()) if all(reasons.values()) else None
