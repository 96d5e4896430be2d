"""The gradient formula, for the operators and for plain eager calls, and the errors for what has no derivative."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import Function, _SingleLevelFunction

from ..core.errors import FlashtuneError
from ..runtime import passes
from ..runtime.request import DIFFERENTIABLE, SCORE_TENSORS, Options, Tensors, has_gradient
from . import operators
from .operators import APPEND, ATTENTION, BACKWARD, FLEX_ATTENTION, FLEX_BACKWARD, LIBRARY, Operator, define

Pass = Callable[[Tensors, Options], Tensors]

_USE_MATH = "Use torch.nn.functional.scaled_dot_product_attention under sdpa_kernel(SDPBackend.MATH)"
NO_SECOND_DERIVATIVE = f"flashtune has no second derivative (double backward). {_USE_MATH} for that."
NO_FORWARD_MODE = (
    f"flashtune has no forward-mode derivative (jvp, jacfwd, hessian). {_USE_MATH}, or for a first derivative "
    "reverse mode (grad, vjp, jacrev)."
)
NO_CACHE_GRADIENT = (
    "flashtune has no backward pass for flash_attn_with_kvcache, a paged cache or FP8. Use flash_attn_func, or "
    "flash_attn_varlen_func without block_table; or detach the inputs."
)
NO_INPUT_GRADIENT = "flashtune has no gradient for {}. Detach it, or use a bias in attn_mask, which has a gradient."


def _raise(_: Tensor, reason: str) -> Tensor:
    raise FlashtuneError(reason)


_REFUSE = define("refuse", "(Tensor gradient, str reason) -> Tensor", _raise, lambda like, _: like.new_empty(()))


class _ReverseMode(_SingleLevelFunction):
    """Under `torch.func` it records a node at one level only, as a built-in operator's autograd kernel does."""

    _compiled_autograd_key = staticmethod(Function._compiled_autograd_key)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise FlashtuneError(NO_FORWARD_MODE)


class _NoGradient(_ReverseMode):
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


class _Attention(_ReverseMode):
    @staticmethod
    def forward(ctx: Any, run: Pass, request: tuple[Tensors, Options], *_: Tensor) -> tuple[Tensor, Tensor | None]:
        tensors, options = request
        results = run(tensors, options)
        ctx.request = (*tensors, *results), options, run is passes.forward
        ctx.save_for_backward(*tensors.values(), *results.values())
        ctx.set_materialize_grads(False)
        return results["out"], results.get("lse")

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        (names, options, eager), needs = ctx.request, ctx.needs_input_grad
        if d_out is None and d_lse is None:
            return (None,) * len(needs)
        tensors = dict(zip(names, ctx.saved_tensors, strict=False))
        lse = tensors.pop("lse", None)
        incoming = {"d_out": torch.zeros_like(tensors["out"]) if d_out is None else d_out}
        if d_lse is not None and options.wants_lse:
            incoming["d_lse"] = d_lse
        tensors |= incoming
        if "attn_mask" in tensors and needs[2 + names.index("attn_mask")]:
            options = options._replace(mask_gradient=True)
        if options.score_mod:
            wanted = (n for n, name in enumerate(SCORE_TENSORS) if name in tensors and needs[2 + names.index(name)])
            options = options._replace(captured_gradients=sum(1 << n for n in wanted))
        # With gradients on (create_graph=True), the operator leaves a node that refuses to be differentiated.
        direct = eager and not torch.is_grad_enabled() and passes.is_plain(incoming)
        direct = direct and not any(map(is_legacy_batchedtensor, incoming.values()))  # from is_grads_batched=True
        results = (passes.backward if direct else operators.backward)(tensors, options)
        gradients: list[Tensor | None] = [None, None]
        for name, needed in zip(names, needs[2:], strict=False):
            if not needed:
                gradients.append(None)
            elif name == "sinks":
                gradients.append(_sinks_gradient(tensors, lse, results["delta"]))
            elif name in DIFFERENTIABLE:
                gradients.append(results["d_" + name])
            else:  # a placeholder, which only the refusing node from `with_gradient` receives
                gradients.append(results["delta"].sum().expand(tensors[name].shape))
        return tuple(gradients)


def _sinks_gradient(tensors: Tensors, lse: Tensor, delta: Tensor) -> Tensor:
    sinks = tensors["sinks"]
    if "cu_seqlens_q" in tensors:  # d_out may hold anything in rows that no sequence owns
        offsets, rows = tensors["cu_seqlens_q"], torch.arange(delta.shape[-1], device=delta.device)
        owned = (rows >= offsets[0]) & (rows < offsets[-1])
        delta = torch.where(owned, delta, -tensors["d_lse"] if "d_lse" in tensors else 0.0)
    probabilities = torch.where(lse == float("-inf"), 0.0, torch.exp(sinks[:, None] - lse))
    per_head = -(probabilities * delta).sum(-1)
    return (per_head.sum(0) if per_head.ndim == 2 else per_head).to(sinks.dtype)


without_gradient = _NoGradient.apply  # type: ignore[attr-defined]


def with_gradient(tensors: Tensors, options: Options, run: Pass) -> tuple[Tensor, Any]:
    """An input that has no gradient gets a node of its own, which raises only if that gradient is asked for."""
    options = tuple.__new__(Options, (*options[:-1], True))  # sets `training`, several times as fast as _replace
    if "sinks" in tensors:
        options = options._replace(wants_lse=True)
    inputs = tensors
    for name in tensors:
        if name not in DIFFERENTIABLE and (tensor := tensors[name]).requires_grad:
            inputs = inputs | {name: without_gradient(NO_INPUT_GRADIENT.format(name), tensor.detach, tensor)}
    return _Attention.apply(run, (tensors, options), *inputs.values())  # type: ignore[attr-defined]


def _redispatcher(operator: Operator, keys: Any) -> Callable[..., Any]:
    """The rest of a call, to run inside a Function. That turns gradients off, and outer transforms need them."""
    reverse, forward = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()

    def run(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.overload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def run_under_transforms(*arguments: Any) -> Any:
        with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):
            return run(*arguments)

    return run_under_transforms if torch._C._are_functorch_transforms_active() else run


def _wants_gradient(arguments: Any) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def _refusing_kernel(operator: Operator, reason: str, keys: Any, *arguments: Any) -> Any:
    run = partial(_redispatcher(operator, keys), *arguments)
    if not _wants_gradient(arguments) and forward_ad._current_level < 0:
        return run()
    inputs = [argument for argument in arguments if isinstance(argument, Tensor)]
    with enable_single_level_autograd_function():
        return without_gradient(reason, run, *inputs)


def _attention_kernel(operator: Operator, keys: Any, *arguments: Any) -> Any:
    """Only here is it known whether a gradient is wanted: vmap hides that, and a saved graph may be run either way."""
    if not _wants_gradient(arguments):
        return _refusing_kernel(operator, NO_FORWARD_MODE, keys, *arguments)
    tensors, asked = operator.unflatten(arguments)
    if not has_gradient(tensors, asked):
        return _refusing_kernel(operator, NO_CACHE_GRADIENT, keys, *arguments)
    redispatch = _redispatcher(operator, keys)
    results: Tensors = {}

    def run(tensors: Tensors, options: Options) -> Tensors:
        results.update(zip(operator.results, redispatch(*operator.flatten(tensors, options)), strict=True))
        return results

    with enable_single_level_autograd_function():
        out, lse = with_gradient(tensors, asked, run)
    nothing = partial(out.new_empty, 0)
    return out, lse if asked.wants_lse else nothing(), results["statistics"] if asked.training else nothing()


_register = partial(LIBRARY.impl, dispatch_key="Autograd", with_keyset=True)
for _forward, _backward in ((ATTENTION, BACKWARD), (FLEX_ATTENTION, FLEX_BACKWARD)):
    _register(_forward.overload, partial(_attention_kernel, _forward))
    _register(_backward.overload, partial(_refusing_kernel, _backward, NO_SECOND_DERIVATIVE))
_register(APPEND.overload, partial(_refusing_kernel, APPEND, NO_CACHE_GRADIENT))
