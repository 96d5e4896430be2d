"""Whether the switch takes a call. A *refusal* is the reason why it does not, and is empty if it does."""

import functools
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from ...core.call import Call
from ...core.counts import counts
from ...core.device import Device
from ...core.kernel import Kernel
from ...core.plan import padded_dim
from ...core.problem import PASSES, Problem
from ...hardware.cuda import cuda_device
from ...ops.tangents import has_tangent
from ...runtime import passes
from ...runtime.describe import call_of, calls_of
from ...runtime.request import Options, Tensors
from ...runtime.shape_class import Layout, Shaped

UNSUPPORTED = "flashtune does not take these arguments"
_NO_FAST_KERNELS = "flashtune has no fast kernels for the {}"
_ON_THE_CPU = "the tensors are not on a GPU"
_TRACED = FakeTensor, FunctionalTensor
_KNOWN = {Tensor, torch.nn.Parameter, *_TRACED}  # classes
_MARGIN = 1.1  # by so much must PyTorch have won on another shape, for that to count against this one
_FEW_QUERIES, _USUAL_CACHE = 16, 4096  # Calls with so few queries are judged as if they had so many keys.

# Triton's interpreter stands in for a GPU in tests, where speed does not matter.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def are_known(tensors: Iterable[Tensor]) -> bool:
    return _KNOWN.issuperset(map(type, tensors))


def in_forward_mode(tensors: Iterable[Tensor]) -> bool:
    """Whether a tangent may reach the call. Under `torch.func`, an inner transform hides those of the outer ones."""
    levels = _functorch.get_interpreter_stack() or []
    return any(level.key() == _functorch.TransformType.Jvp for level in levels[:-1]) or has_tangent(tensors)


def jvp_hides_a_gradient(tensors: Iterable[Tensor]) -> bool:
    """Inside `torch.func.jvp`, PyTorch's SDPA does not see that a tensor needs one."""
    level = _functorch.peek_interpreter_stack()
    is_in_jvp = level is not None and level.key() == _functorch.TransformType.Jvp
    return is_in_jvp and torch.is_grad_enabled() and any(map(_requires_grad_at_any_level, tensors))


def _requires_grad_at_any_level(tensor: Tensor) -> bool:
    while not tensor.requires_grad and _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def early_refusal(*tensors: Tensor) -> str:
    """What can be told before the call is read."""
    if not (tensors[0].is_cuda or (INTERPRETED and tensors[0].is_cpu)):
        return _ON_THE_CPU
    if not _KNOWN.issuperset(map(type, tensors)):
        return "a tensor is of a subclass"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "it runs under torch.func or in forward mode"
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "the program is being exported"
    return "it runs inside context_parallel" if passes.in_context_parallel() else ""


def refusal(tensors: Tensors, options: Options, against_pytorch: bool = True) -> str:
    """Stored times are compared only `against_pytorch`, since they are beside PyTorch's.

    A checkpoint may run a call without gradients and again with them, and counts on the same dropout mask. So a call
    with dropout is always judged as in training.
    """
    trains = torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors.values())
    if trains or options.training or options.dropout > 0:
        deterministic = options.deterministic or torch.are_deterministic_algorithms_enabled()
        options = options._replace(training=True, deterministic=deterministic)
    classes = {*map(type, tensors.values())}
    if not classes <= _KNOWN:
        return UNSUPPORTED
    if classes.isdisjoint(_TRACED) and all(map(torch._C._has_storage, tensors.values())):
        return Shaped(tensors, options).derive(_judge, passes.active.classes, against_pytorch)
    if any(tensor.layout != torch.strided for tensor in tensors.values()):
        return UNSUPPORTED
    layouts = {
        name: Layout((*map(_example, x.shape),), (*map(_example, x.stride()),), x.dtype, x.device, 16 * (name == "v"))
        for name, x in tensors.items()
    }
    return _judge(layouts, Options._make(map(_example, options)), against_pytorch)


def passed_on(reason: str | None, q: Tensor) -> bool:
    """Whether there is a reason. It counts the call, unless that is only being traced."""
    if reason and type(q) not in _TRACED:
        counts[reason] += 1
    return bool(reason)


def is_hopeless(q: Tensor) -> bool:
    """Whether every call with this dtype, device and head dim is refused."""
    if not q.is_cuda or not q.ndim:
        return q.ndim > 0 and not INTERPRETED
    return _is_hopeless(cuda_device(q.device.index), q.element_size(), padded_dim(q.size(-1), 64), passes.active)


@functools.lru_cache(64)
def _is_hopeless(device: Device, item_bytes: int, dim: int, _: passes.Policy) -> bool:
    from ...runtime.dispatch import stored_entries

    measured = (entry.problem for entry in stored_entries(device) if entry.measured)
    is_measured = any((one.item_bytes, padded_dim(one.head_dim, 64)) == (item_bytes, dim) for one in measured)
    return not is_measured and (item_bytes != 2 or not _fast_kernels(device, "forward"))


def is_fast_in_every_pass(where: torch.device) -> bool:
    """For code that Dynamo traces, which cannot follow `refusal`."""
    return INTERPRETED or (where.type == "cuda" and all(_fast_kernels(cuda_device(where.index), one) for one in PASSES))


is_fast_in_every_pass._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _fast_kernels(device: Device, pass_: str) -> list[Kernel]:
    from ...kernels.registry import kernels_for  # it loads Triton
    from ...runtime.dispatch import barred_families

    return [kernel for kernel in kernels_for(device, pass_) if kernel.family not in ("portable", *barred_families())]


def _example(value: Any) -> Any:
    """Symbolic sizes are judged by the example that they were traced with. Either verdict is right for any size."""
    return (value.node.hint or 1) if isinstance(value, (torch.SymInt, torch.SymFloat)) else value


def _judge(layouts: Any, options: Options, against_pytorch: bool) -> str:
    try:
        calls = [call for call in calls_of(layouts, options) if options.training or call.problem.pass_ != "backward"]
    except (TypeError, ValueError):
        return UNSUPPORTED
    if calls[0].problem.refusal():
        return UNSUPPORTED
    return "" if INTERPRETED else _speed_refusal(calls, cuda_device(layouts["q"].device.index), against_pytorch)


def problem_refusal(problem: Problem, device: Device | None) -> str:
    """For one pass over contiguous tensors, on a card or on the CPU."""
    if device is None or problem.refusal():
        return UNSUPPORTED if device else _ON_THE_CPU
    return _speed_refusal([call_of(problem)], device, True)


def _speed_refusal(calls: list[Call], device: Device, against_pytorch: bool) -> str:
    from ...store.lookup import pytorch_has_won  # it loads pydantic

    calls, saved, loss = [*map(_at_a_usual_cache_length, calls)], 0.0, ""
    if not any(_fast_refusal(call, device) or pytorch_has_won(call.problem, device) for call in calls):
        return ""  # with no lookup, each of whose branches would have to be recorded for new lengths
    for call in calls:
        speedup, source = _measured_speedup(call, device) if against_pytorch else (0.0, "")
        if speedup:
            saved += (speedup - 1) * (2.5 if call.problem.pass_ == "backward" else 1)  # by its share of the FLOPs
            loss = f"PyTorch was faster by {1 / speedup - 1:.0%} when `tune` timed {source}" if speedup < 1 else loss
        elif reason := _fast_refusal(call, device):
            return reason
    return loss if saved < 0 else ""


def _at_a_usual_cache_length(call: Call) -> Call:
    """All steps over a growing cache get one verdict, so that a generation does not change kernels halfway."""
    problem = call.problem
    is_a_step = problem.queries == 1 or (0 < problem.queries <= _FEW_QUERIES and problem.keys > problem.queries)
    if not is_a_step or "row_max" in call.views or problem.step:
        return call
    return replace(call, problem=replace(problem, keys=_USUAL_CACHE).routed(True, call.top_left, call.invariant))


def _measured_speedup(call: Call, device: Device) -> tuple[float, str]:
    """Over PyTorch, by the stored entry that the call would take, or else 0; and that entry's problem in words."""
    from ...runtime.dispatch import able_kernels, fitting_matches

    if device.capability >= 80:
        able = [kernel.name for kernel in able_kernels(call, device)]
        for match in fitting_matches(call.problem, device):
            if (entry := match.entry).choice.kernel in able:
                speedup = entry.pytorch_us / max(entry.time_us, 0.01)
                if match.exact:
                    return speedup, str(entry.problem)
                return 1.0 if 1 / _MARGIN < speedup < 1 else speedup, f"the nearest shape, {entry.problem}"
    return 0.0, ""


def _fast_refusal(call: Call, device: Device) -> str:
    """With no measurement, PyTorch is taken to be faster than the portable kernels, and slower than most others."""
    kernels = _fast_kernels(device, call.problem.pass_)
    reasons = {kernel.name: kernel.refusal(call, device) or kernel.lag(call.problem, device) for kernel in kernels}
    if not reasons:
        return _NO_FAST_KERNELS.format(device.name)
    return "; ".join(f"not {name}: {reason}" for name, reason in reasons.items()) if all(reasons.values()) else ""
