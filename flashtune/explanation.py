"""Says what a call would run, without running it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .api.flash_attn import flash_attn_func
from .api.sdpa import scaled_dot_product_attention
from .core.problem import DERIVATIVE_PASSES
from .integrations.switch.sdpa import judge
from .intercept import sdpa as hook
from .ops import topk
from .ops.operators import APPEND, ATTENTION, FLEX_ATTENTION
from .runtime import passes
from .runtime.describe import call_of, calls_of, layouts_of, problem_of
from .runtime.request import Options, Tensors, for_backward, has_gradient


@dataclass(frozen=True)
class PassExplanation:
    problem: str
    kernel: str
    config: dict[str, Any]
    source: str  # "exact", "nearest" or "default"
    profile: str | None  # the file that the config came from
    tuned_for: str | None  # the problem of that entry
    estimated: bool
    stale: bool
    passed_over: dict[str, str]  # why each kernel that is usually faster was not taken

    def __str__(self) -> str:
        lines = [self.problem, f"  kernel   {self.kernel}"]
        if self.config:
            lines.append("  config   " + " ".join(f"{name}={value}" for name, value in self.config.items()))
        if self.profile is not None:
            kind = "exact entry" if self.source == "exact" else f"nearest entry, {self.tuned_for}"
            notes = ", ".join([kind, "estimated" if self.estimated else "measured", *["stale"] * self.stale])
            lines.append(f"  profile  {self.profile} ({notes})")
        elif self.config:
            lines.append("  profile  none fits; this is the default for the card")
        return "\n".join([*lines, *(f"  not {name}: {reason}" for name, reason in self.passed_over.items())])


@dataclass(frozen=True, repr=False)
class Explanation:
    device: str
    passes: dict[str, PassExplanation]  # by "forward", "decode", "backward", "jvp" and "double_backward"

    def __repr__(self) -> str:
        return "\n".join([f"on {self.device}", *map(str, self.passes.values())])


def explain(*args: Any, derivatives: bool = False, **kwargs: Any) -> Explanation:
    """Say which kernel and config each pass of a call would use, from which profile, and what was passed over.

    Takes the arguments of `flash_attn_func`, or another flashtune function followed by its arguments. Nothing is
    launched, written or drawn from the random generator, but kernels may be compiled. Print the result.

    With PyTorch's `scaled_dot_product_attention` as the function, it says what happens under the switch. With
    `derivatives=True` it adds the passes of forward mode and of second derivatives.
    """
    function, args = (args[0], args[1:]) if args and callable(args[0]) else (flash_attn_func, args)
    switched = hook.is_pytorchs(function)
    tensors, options = request_of(scaled_dot_product_attention if switched else function, *args, **kwargs)
    q = tensors["q"]
    reasons = {} if passes.uses_kernels(q) else {"the GPU kernels": f"the tensors are on the {q.device.type}"}
    if switched:
        verdict = judge(hook.arguments_of(*args, **kwargs))
        reasons = {"flashtune": verdict} if isinstance(verdict, str) else {}
    if reasons:
        problem = problem_of(tensors, options, "forward")
        plain = PassExplanation(str(problem), passes.PLAIN_PYTORCH, {}, "default", None, None, False, False, reasons)
        return Explanation(q.device.type, {"forward": plain})

    from .runtime.dispatch import device_of, select

    device, policy, explained = device_of(q.device), passes.active, {}
    options = for_backward(options, [name for name, tensor in tensors.items() if tensor.requires_grad])
    calls = calls_of(tensors, options, policy.forced_pass(options))
    for pass_ in DERIVATIVE_PASSES if derivatives else ():
        problem = problem_of(tensors, options, pass_)
        if has_gradient(tensors, options) and not problem.violation(q.is_cuda):
            calls.append(call_of(problem, layouts_of(tensors), options))
    for call in calls:
        selection = select(call, device, policy.forced.get(call.problem.operation), policy.use_profiles)
        explained[call.problem.pass_] = PassExplanation(str(call.problem), **selection.described())
    return Explanation(device.name, explained)


def request_of_operator(func: Any, args: Any) -> tuple[Tensors, Options] | None:
    """For a dispatch mode. None if `func` is not one of flashtune's attention operators."""
    for operator in (ATTENTION, FLEX_ATTENTION):
        if func is operator.overload:
            return operator.unflatten(args)
    return topk.REQUESTS[func](*args) if func in topk.REQUESTS else None


class _Reached(Exception):
    """Carries the request out of the public function."""


class _Interceptor(TorchDispatchMode):
    """Stops a public function at the attention operator, and keeps it from having any effect before that."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if request := request_of_operator(func, args):
            raise _Reached(request)
        if func is APPEND.overload:
            return APPEND.fake(*args)
        if func.overloadpacket is torch.ops.aten.randint:
            return torch.empty(args[-1], dtype=kwargs["dtype"], device=kwargs["device"])
        return func(*args, **(kwargs or {}))


def request_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Tensors, Options]:
    try:
        with _Interceptor():
            function(*args, **kwargs)
    except _Reached as reached:
        return reached.args[0]
    raise TypeError(f"explain takes a flashtune attention function, not {function!r}")
