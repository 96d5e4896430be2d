"""The gradient formula, for the operators and for plain eager calls, and the errors for what has no derivative."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import Function, _SingleLevelFunction

from ..core.errors import FlashtuneError
from ..runtime import passes, routes
from ..runtime.request import DIFFERENTIABLE, Options, Tensors, for_backward, has_gradient
from . import operators
from .operators import APPEND, ATTENTION, FLEX_ATTENTION, FLEX_BACKWARD, LIBRARY, Operator, define
from .sinks import delta_of, sinks_gradient
from .tangents import along, has_tangent, unpack_duals

USE_MATH = "Use torch.nn.functional.scaled_dot_product_attention under sdpa_kernel(SDPBackend.MATH)"
NO_SECOND_DERIVATIVE = (
    f"flashtune has no second derivative under a score_mod or a mask_mod, or in a ring. {USE_MATH} for that."
)
NO_FORWARD_MODE = (
    "flashtune has no forward-mode derivative of a cache, of FP8 or of a number such as the scale, or under a "
    f"score_mod or a mask_mod. {USE_MATH} for that."
)
NO_CACHE_GRADIENT = (
    "flashtune has no backward pass for flash_attn_with_kvcache, a paged cache or FP8. Use flash_attn_func, or "
    "flash_attn_varlen_func without block_table; or detach the inputs."
)
NO_INPUT_GRADIENT = "flashtune has no gradient for {}. Detach it, or use a bias in attn_mask, which has a gradient."


def _raise(_: Tensor, reason: str) -> Tensor:
    raise FlashtuneError(reason)


_REFUSE = define("refuse", "(Tensor gradient, str reason) -> Tensor", _raise, lambda like, _: like.new_empty(()))


class Node(_SingleLevelFunction):
    """Under `torch.func` it records a node at one level only, as a built-in operator's autograd kernel does."""

    _compiled_autograd_key = staticmethod(Function._compiled_autograd_key)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise FlashtuneError(NO_FORWARD_MODE)


class _NoGradient(Node):
    @staticmethod
    def forward(ctx: Any, reason: str, run: Callable[[], Any], *inputs: Tensor) -> Any:
        ctx.reason, ctx.shapes = reason, [tensor.shape for tensor in inputs]
        ctx.set_materialize_grads(False)
        return run()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [gradient.detach() for gradient in incoming if gradient is not None]
        if given and torch._guards.active_fake_mode() is None:
            raise FlashtuneError(ctx.reason)
        # torch.compile traces a backward pass that may never run, so there the error waits in the graph.
        needs = zip(ctx.needs_input_grad[2:], ctx.shapes, strict=True)
        refused = [_REFUSE(given[0], ctx.reason).expand(shape) if need and given else None for need, shape in needs]
        return None, None, *refused


@dataclass(frozen=True, eq=False)
class _Forward:
    """A forward pass in training. Those of plain tensors are kept, and key the routes of their backward passes."""

    run: routes.Route  # gives out, perhaps lse, and statistics
    names: tuple[str, ...]  # of its inputs, and then of those results
    options: Options
    is_plain: bool
    tangents: tuple[Tensor, ...] = ()  # of out and lse, if an input has one


class _Attention(Node):
    @staticmethod
    def forward(ctx: Any, forward: _Forward, *inputs: Tensor) -> Any:
        ctx.attention, results = forward, forward.run(*inputs)
        ctx.save_for_backward(*inputs, *results)
        ctx.set_materialize_grads(False)
        return (*results[:-1],)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        return ctx.attention.tangents

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        given = (*ctx.saved_tensors, *incoming)
        if route := routes.recall(ctx.attention, given):
            return route(*given)
        return _gradients(ctx.attention, ctx.needs_input_grad[1:], given)


def _gradients(forward: _Forward, needs: tuple[bool, ...], given: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
    """`given` are the saved tensors and the incoming gradients. The first result is for `forward` itself."""
    named = zip((*forward.names, "d_out", "d_lse"), given, strict=False)
    tensors = {name: tensor for name, tensor in named if tensor is not None}
    if "d_out" not in tensors and "d_lse" not in tensors:
        return (None,) * (1 + len(needs))
    wanted = [name if needed else None for name, needed in zip(forward.names, needs, strict=False)]
    lse, options = tensors.pop("lse", None), for_backward(forward.options, wanted)
    if "d_out" not in tensors:
        tensors["d_out"] = torch.zeros_like(tensors["out"])
    incoming = [tensors[name] for name in ("d_out", "d_lse") if name in tensors]
    # With gradients on (create_graph=True), the operator leaves a node for the second derivative.
    direct = forward.is_plain and not torch.is_grad_enabled() and routes.is_plain(incoming)
    if direct and lse is None and DIFFERENTIABLE.issuperset(filter(None, wanted)):
        bound = passes.Bound("backward", tensors, options)
        pick = itemgetter(-1, *(bound.results.index(f"d_{name}") if name else -1 for name in wanted))
        return routes.remember(forward, given, lambda *inputs: pick((*bound.run(*inputs), None)))(*given)
    results = (passes.backward if direct else operators.backward)(tensors, options)
    gradients: list[Tensor | None] = [None]
    for name in wanted:
        if name is None:
            gradients.append(None)
        elif name == "sinks":
            gradients.append(sinks_gradient(tensors, lse, results["delta"] if direct else delta_of(tensors, options)))
        elif name in DIFFERENTIABLE:
            gradients.append(results["d_" + name])
        else:  # a placeholder, which only the refusing node from `_applied` receives
            gradients.append(results["delta"].sum().expand(tensors[name].shape))
    return tuple(gradients)


without_gradient = _NoGradient.apply  # type: ignore[attr-defined]


def _in_training(tensors: Tensors, options: Options) -> Options:
    return options._replace(training=True, wants_lse=options.wants_lse or "sinks" in tensors)


def recording(tensors: Tensors, options: Options) -> routes.Route:
    """The route of a plain call that needs a gradient."""
    bound = passes.Bound("forward", tensors, options := _in_training(tensors, options))
    return _applied(_Forward(bound.run, (*tensors, *bound.results), options, True), tensors)


def _applied(forward: _Forward, tensors: Tensors) -> routes.Route:
    """An input that has no gradient gets a node of its own, which raises only if that gradient is asked for."""
    apply = partial(_Attention.apply, forward)  # type: ignore[attr-defined]
    refused = {name for name, tensor in tensors.items() if name not in DIFFERENTIABLE and tensor.requires_grad}

    def guarded(name: str, tensor: Tensor) -> Tensor:
        return without_gradient(NO_INPUT_GRADIENT.format(name), tensor.detach, tensor) if name in refused else tensor

    return (lambda *inputs: apply(*map(guarded, forward.names, inputs))) if refused else apply


def redispatcher(overload: Any, keys: Any) -> Callable[..., Any]:
    """The rest of a call, to run inside a Function. That turns gradients off, and outer transforms need them."""
    reverse, forward = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()

    def run(*arguments: Any, **named: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments, **named)

    def run_under_transforms(*arguments: Any, **named: Any) -> Any:
        with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):
            return run(*arguments, **named)

    return run_under_transforms if torch._C._are_functorch_transforms_active() else run


def wants_gradient(arguments: Any) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def _refusing_kernel(operator: Operator, reason: str, keys: Any, *arguments: Any) -> Any:
    run = partial(redispatcher(operator.overload, keys), *arguments)
    if not (wants_gradient(arguments) or has_tangent(arguments)):
        return run()
    inputs = [argument for argument in arguments if isinstance(argument, Tensor)]
    with enable_single_level_autograd_function():
        return without_gradient(reason, run, *inputs)


def _attention_kernel(operator: Operator, keys: Any, *arguments: Any) -> Any:
    """Only here is it known whether a derivative is wanted: vmap hides that, and a saved graph may run either way."""
    redispatch = redispatcher(operator.overload, keys)
    if not (wants_gradient(arguments) or has_tangent(arguments)):
        return redispatch(*arguments)
    tensors, asked = operator.unflatten(arguments)
    primals, tangents = unpack_duals(tensors)
    if not has_gradient(tensors, asked) or (tangents and operator is not ATTENTION):
        return _refusing_kernel(operator, NO_CACHE_GRADIENT, keys, *arguments)
    options = _in_training(tensors, asked)
    kept = ("out", "lse", "statistics") if options.wants_lse else ("out", "statistics")
    results = along(tangents, primals, options) if tangents else {}
    # The older vmap of torch.autograd.functional maps every result, but only the tangents may be.
    has_out = bool(tangents) and not torch._C._functorch.is_legacy_batchedtensor(results["out"])

    def run(*_: Tensor) -> list[Tensor]:
        if not has_out:
            results.update(zip(operator.results, redispatch(*operator.flatten(tensors, options)), strict=True))
        return [results[name] for name in kept]

    of_results = tuple(results[f"t_{name}"] for name in kept[:-1] if tangents)
    with enable_single_level_autograd_function():
        out, *lse = _applied(_Forward(run, (*tensors, *kept), options, False, of_results), tensors)(*tensors.values())
    nothing, statistics = partial(out.new_empty, 0), results["statistics"]
    results.clear()  # The node holds them through `run`, and would never be freed.
    return out, lse[0] if asked.wants_lse else nothing(), statistics if asked.training else nothing()


register = partial(LIBRARY.impl, dispatch_key="Autograd", with_keyset=True)
for _forward in (ATTENTION, FLEX_ATTENTION):
    register(_forward.overload, partial(_attention_kernel, _forward))
register(FLEX_BACKWARD.overload, partial(_refusing_kernel, FLEX_BACKWARD, NO_SECOND_DERIVATIVE))
register(APPEND.overload, partial(_refusing_kernel, APPEND, NO_CACHE_GRADIENT))
