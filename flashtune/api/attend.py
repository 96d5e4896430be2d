"""Where all public functions meet: autocast, the dropout seed, and the way to the passes."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import Proxy, _symbolic_trace
from torch.utils._pytree import tree_leaves

from ..ops import autograd, operators
from ..runtime import passes, routes
from ..runtime.checks import check_out
from ..runtime.request import APPENDED, Options, Tensors, caller_name, has_fp8_keys, has_gradient
from .subclasses import CAUSAL_BIAS, DISTRIBUTED, kind_of, without_causal_bias

Function = TypeVar("Function", bound=Callable[..., Any])
Pass = Callable[[Tensors, Options], Tensors]
_SEED, _SEED_RANGE = (3,), (-(2**31), 2**31 - 1)  # the shape of a dropout seed, and its values
_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


def public(function: Function) -> Function:
    """Make `function` one node of a `torch.fx.symbolic_trace` graph, under its public name."""

    @wraps(function)
    def traceable(*args: Any, **kwargs: Any) -> Any:
        if _symbolic_trace.CURRENT_PATCHER is not None:
            for argument in tree_leaves((args, kwargs)):
                if isinstance(argument, Proxy):
                    return argument.tracer.create_proxy("call_function", traceable, args, kwargs)
        return function(*args, **kwargs)

    traceable.__module__ = "flashtune"
    # torch.compile limits the recompilations of a code object, so each function gets its own.
    traceable.__code__ = traceable.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return cast(Function, traceable)


def is_traced() -> bool:
    """Whether the call is being recorded or transformed, so that a tensor's value cannot be taken as a constant."""
    return torch.compiler.is_compiling() or torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def is_captured(like: Tensor) -> bool:
    """Whether a CUDA graph is being captured, so that no value of a mask or a length can be read or relied on."""
    return like.is_cuda and torch.cuda.is_current_stream_capturing()


def number(name: str, value: Any, tensors: Tensors) -> float:
    """If it requires a gradient, q comes to depend on it through a node that raises when that gradient is asked for."""
    if type(value) is float:
        return value
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not isinstance(value, Tensor):
        return float(value)
    if (value.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(value).tangent is not None:
        advice = "Multiply the queries by it, or detach it" if "scale" in name else "Detach it"
        reason = f"flashtune has no gradient for {name}. {advice}."
        if is_traced() and not torch.compiler.is_dynamo_compiling():  # torch.compile breaks its graph here instead
            raise TypeError(reason)
        tensors["q"] = tensors["q"] + autograd.without_gradient(reason, partial(torch.zeros, ()), value)
    return float(value.detach())


def attend(tensors: Tensors, options: Options) -> tuple[Tensor, Any]:
    """The output, and the LSE if `options` wants it."""
    key, inputs = (options, *tensors), (*tensors.values(),)
    if (route := routes.recall(key, inputs)) is None:
        if not routes.is_plain(inputs):
            return _through_operators(tensors, options)
        route = routes.remember(key, inputs, route_of(tensors, options))
    results = route(*inputs)
    return results[0], results[1] if options.wants_lse else None


def route_of(tensors: Tensors, options: Options) -> routes.Route:
    """For plain tensors. The route gives the output first, and then the LSE if that is wanted."""
    names, casts = (*tensors,), autocast_dtypes(tensors, options)

    def by_name(step: Callable[[Tensors, Options], Any]) -> routes.Route:
        return lambda *inputs: step(dict(zip(names, inputs, strict=True)), options)

    if casts:
        return by_name(lambda given, options: attend(_cast_and_seeded(given, options, casts), options))
    if options.dropout > 0 and "seed" not in tensors:
        blank = partial(passes.allocate, [(_SEED, (1,), torch.int32)], tensors["q"].device)
        seeded = route_of(tensors | {"seed": blank()[0]}, options)
        return lambda *inputs: seeded(*inputs, blank()[0].random_(*_SEED_RANGE))  # `draw_seed`'s values, but sooner
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors.values()):
        if has_gradient(tensors, options):
            return autograd.recording(tensors, options)
        return by_name(_refusing_gradients)
    if "new_k" in tensors or "out" in tensors:
        return by_name(_run_directly)
    return passes.Bound("forward", tensors, options).run


def _through_operators(tensors: Tensors, options: Options) -> tuple[Tensor, Any]:
    """For a call that is being traced or transformed, or that has a tensor subclass."""
    kinds = [kind_of(caller_name(name, tensors, options), tensor) for name, tensor in tensors.items()]
    tensors = _cast_and_seeded(tensors, options, autocast_dtypes(tensors, options))
    if CAUSAL_BIAS in kinds:
        tensors, causal = without_causal_bias(tensors, options)
        out, lse = attend(tensors, causal)
        return (out if causal.sdpa == options.sdpa else out.transpose(1, 2)), lse
    if DISTRIBUTED in kinds:
        from ..ops.sharding import Sharding

        sharding = Sharding(tensors, options)
        return sharding.distributed(*attend(sharding.local_tensors(), options))
    return _run(operators.APPEND, operators.forward, tensors, options)


def attend_into(out: Tensor, tensors: Tensors, options: Options) -> tuple[Tensor, Any]:
    """`attend`, with the output in `out`. The kernels write it themselves, unless it is strided or is an input."""
    given = tensors | {"out": out}
    plain = routes.is_plain(given.values())
    for name, tensor in () if plain else given.items():
        kind_of(caller_name(name, tensors, options), tensor)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given.values()):
        raise ValueError("a call with out= has no gradient, but an input requires one; call it under torch.no_grad()")
    if plain and out.is_contiguous() and not any(_is_alias_of(out, tensor) for tensor in tensors.values()):
        results = attend(given, options)
        torch.autograd.graph.increment_version(out)
        return results
    result, lse = attend(tensors, options)
    check_out(out, result.shape, result.dtype, result.device)
    return out.copy_(result), lse


def _run(append: Pass, forward: Pass, tensors: Tensors, options: Options) -> tuple[Tensor, Any]:
    if "new_k" in tensors:
        q, rotated_q = tensors["q"], append(tensors, options).get("rotated_q")
        if rotated_q is not None and "rotary_cos" in tensors:
            q = rotated_q
        elif rotated_q is not None and rotated_q.requires_grad and not q.requires_grad:
            q = q + rotated_q.sum()  # it is empty, but lets a backward pass reach the append, which refuses
        tensors = {name: tensor for name, tensor in tensors.items() if name not in APPENDED}
        tensors["q"] = q
    results = forward(tensors, options)
    return results["out"] if "out" in results else tensors["out"], results.get("lse")


_run_directly = partial(_run, passes.append, passes.forward)


def _refusing_gradients(tensors: Tensors, options: Options) -> Any:
    run = partial(_run_directly, tensors, options)
    return autograd.without_gradient(autograd.NO_CACHE_GRADIENT, run, *tensors.values())


def _cast_and_seeded(tensors: Tensors, options: Options, casts: dict[str, torch.dtype]) -> Tensors:
    tensors = tensors | {name: tensors[name].to(dtype) for name, dtype in casts.items()}
    if options.dropout > 0 and "seed" not in tensors:
        tensors["seed"] = draw_seed(tensors["q"])
    return tensors


def draw_seed(q: Tensor) -> Tensor:
    return torch.randint(*_SEED_RANGE, _SEED, dtype=torch.int32, device=q.device)


def autocast(tensors: Tensors, options: Options) -> None:
    tensors |= {name: tensors[name].to(dtype) for name, dtype in autocast_dtypes(tensors, options).items()}


def autocast_dtypes(tensors: Tensors, options: Options) -> dict[str, torch.dtype]:
    """The tensors that autocast converts, and to what."""
    if not torch._C._is_any_autocast_enabled():
        return {}
    q = tensors["q"]
    kind = "cuda" if q.is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind) or q.dtype in (torch.float64, torch.float8_e4m3fn):
        return {}
    dtype = torch.get_autocast_dtype(kind)
    cached = options.cached or has_fp8_keys(tensors, options)
    names = [name for name in (("q", "new_k", "new_v") if cached else ("q", "k", "v")) if name in tensors]
    if cached:  # a cache is never copied, so the rest takes its dtype
        dtype = dtype if tensors["k"].element_size() == 1 else tensors["k"].dtype
    elif not options.sdpa and q.dtype != torch.float32 and all(tensors[name].dtype == q.dtype for name in names):
        return {}  # flash-attn leaves 16-bit inputs of one dtype as they are. PyTorch casts all.
    return {name: dtype for name in names if tensors[name].is_floating_point() and tensors[name].dtype != dtype}
