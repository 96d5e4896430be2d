"""The derivatives of the backward pass, of the JVP and of the double backward.

Let J be the Jacobian of attention at its inputs x, and H(g) the Hessian of g · out. Three passes give every rule, since
each is linear in its g and its u, and H is symmetric:

    pass              gives     gradient by x, for a cotangent c    by g    by u
    backward          Jᵀ g      H(g) c                              J c
    JVP               J u       H(c) u                                      Jᵀ c
    double backward   H(g) u    none                                none    H(g) c

A pass also takes what earlier passes left, such as `out`. Those get no gradient, since the rules are total in x.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function

from ..core.errors import FlashtuneError
from ..runtime.request import WITH_TANGENTS, Options, Tensors, for_backward
from .autograd import NO_INPUT_GRADIENT, USE_MATH, Node, redispatcher, register, wants_gradient, without_gradient
from .operators import BACKWARD, DOUBLE_BACKWARD, JVP, TANGENTS, Operator
from .sinks import delta_of, sinks_gradient, sinks_gradient_tangent
from .tangents import along, unpack_duals

NO_THIRD_DERIVATIVE = f"flashtune has no third derivative. {USE_MATH} for that."
NO_SECOND_TANGENT = (
    f"flashtune has no forward-mode derivative of a tangent, as in jacfwd(jacfwd). Use jacfwd(jacrev) or "
    f"jacrev(jacfwd), which give the same. {USE_MATH} otherwise."
)
_INCOMING, _LEFT_BEFORE = ("d_out", "d_lse"), ("out", "statistics", "t_out", "t_lse")

# It takes a pass's tensors and options, the cotangents of its results, and the names of the gradients to give.
Rule = Callable[[Tensors, Options, Tensors, Collection[str]], Tensors]


def _with_incoming(tensors: Tensors, d_out: Tensor | None, d_lse: Tensor | None) -> Tensors:
    request = {name: tensor for name, tensor in tensors.items() if name not in _INCOMING}
    request["d_out"] = torch.zeros_like(tensors["out"]) if d_out is None else d_out
    return request if d_lse is None else request | {"d_lse": d_lse}


def _gradients(operator: Operator, tensors: Tensors, options: Options, wanted: Collection[str]) -> Tensors:
    """Jᵀ g from the backward pass, or H(g) u from the double backward, for the inputs among `wanted`."""
    found, of_kernels = {}, [name for name in WITH_TANGENTS if name in wanted and name != "sinks"]
    if of_kernels:
        results = operator(tensors, for_backward(options, wanted))
        found = {name: results[f"d_{name}"] for name in of_kernels}
    if "sinks" in wanted and operator is BACKWARD:
        found["sinks"] = sinks_gradient(tensors, tensors["lse"], delta_of(tensors, options))
    elif "sinks" in wanted:
        found["sinks"] = sinks_gradient_tangent(tensors, options)
    return found


def _renamed(tensors: Tensors, old: str, new: str) -> Tensors:
    return {new + name.removeprefix(old): tensor for name, tensor in tensors.items()}


def _primals_of(wanted: Collection[str]) -> list[str]:
    return [name for name in WITH_TANGENTS if f"t_{name}" in wanted]


def _sum(first: Tensors, second: Tensors) -> Tensors:
    return first | {name: first[name] + tensor if name in first else tensor for name, tensor in second.items()}


def backward_rule(tensors: Tensors, options: Options, incoming: Tensors, wanted: Collection[str]) -> Tensors:
    request = along(_renamed(incoming, "d_", ""), tensors, options)
    return _gradients(DOUBLE_BACKWARD, request, options, wanted) | {
        "d_out": request["t_out"],
        "d_lse": request["t_lse"],
    }


def _jvp_rule(tensors: Tensors, options: Options, incoming: Tensors, wanted: Collection[str]) -> Tensors:
    found: Tensors = {}
    if "t_out" in incoming or "t_lse" in incoming:
        request = _with_incoming(tensors, incoming.get("t_out"), incoming.get("t_lse"))
        found = _gradients(DOUBLE_BACKWARD, request, options, wanted)
        found |= _renamed(_gradients(BACKWARD, request, options, _primals_of(wanted)), "", "t_")
    if "out" in incoming or "lse" in incoming:
        request = _with_incoming(tensors, incoming.get("out"), incoming.get("lse"))
        found = _sum(found, _gradients(BACKWARD, request, options, wanted))
    return found


def _double_backward_rule(tensors: Tensors, options: Options, incoming: Tensors, wanted: Collection[str]) -> Tensors:
    if not _primals_of(wanted):
        return {}
    request = along(_renamed(incoming, "d_", ""), tensors, options)
    return _renamed(_gradients(DOUBLE_BACKWARD, request, options, _primals_of(wanted)), "", "t_")


def backward_tangents(tensors: Tensors, options: Options, tangents: Tensors) -> Tensors:
    """Forward mode through the backward pass: H(g) x′ + Jᵀ g′."""
    wanted = [name for name in "qkv" if name in tensors] + ["attn_mask"] * options.mask_gradient
    found, of_inputs = {}, {name: one for name, one in tangents.items() if name not in (*_INCOMING, *_LEFT_BEFORE)}
    if of_inputs:
        found = _gradients(DOUBLE_BACKWARD, along(of_inputs, tensors, options), options, wanted)
    if "d_out" in tangents or "d_lse" in tangents or not found:
        request = _with_incoming(tensors, tangents.get("d_out"), tangents.get("d_lse"))
        found = _sum(found, _gradients(BACKWARD, request, options, wanted))
    return _renamed(found, "", "d_")


class _Pass(NamedTuple):
    operator: Operator
    rule: Rule
    differentiable: tuple[str, ...]  # of its inputs
    kept: tuple[str, ...] = ()  # the results that its rule reads


class _Derivative(Node):
    """`guards` stand for the inputs that have no gradient. Each leads to a node that raises if it is ever run."""

    @staticmethod
    def forward(ctx: Any, pass_: _Pass, options: Options, names: Any, run: Any, tangents: Any, *inputs: Tensor) -> Any:
        results = dict(zip(pass_.operator.results, run(), strict=True))
        ctx.pass_, ctx.options, ctx.names, ctx.tangents = pass_, options, names, tangents
        ctx.save_for_backward(*(results[name] for name in pass_.kept), *inputs)
        constant = {"statistics", "delta"} | (set() if options.mask_gradient else {"d_attn_mask"})
        blank = {f"d_{name}" for name in "kv" if name not in names}  # the gradients of a packed input are all in one
        ctx.mark_non_differentiable(*(one for name, one in results.items() if name in constant | blank))
        ctx.set_materialize_grads(False)
        return (*results.values(),)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        return (*(ctx.tangents.pop(name, None) for name in ctx.pass_.operator.results),)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        pass_, needs = ctx.pass_, ctx.needs_input_grad[5:]
        incoming = {name: one for name, one in zip(pass_.operator.results, cotangents, strict=True) if one is not None}
        if not incoming:
            return (None,) * (5 + len(needs))
        tensors = dict(zip((*pass_.kept, *ctx.names), ctx.saved_tensors, strict=False))
        wanted = [name for name, need in zip(ctx.names, needs, strict=False) if need and name in pass_.differentiable]
        found = pass_.rule(tensors, ctx.options, incoming, wanted)
        placeholders = [next(iter(incoming.values())).sum() for _ in needs[len(ctx.names) :]]
        return *(None,) * 5, *(found.get(name) if name in wanted else None for name in ctx.names), *placeholders


def _guards(pass_: _Pass, tensors: Tensors) -> list[Tensor]:
    refused = {name: one for name, one in tensors.items() if name not in (*pass_.differentiable, *_LEFT_BEFORE)}
    reason = NO_THIRD_DERIVATIVE if pass_.operator is DOUBLE_BACKWARD else NO_INPUT_GRADIENT
    needing = ((name, one) for name, one in refused.items() if one.requires_grad and torch.is_grad_enabled())
    return [without_gradient(reason.format(name), partial(one.new_zeros, ()), one) for name, one in needing]


def _kernel(pass_: _Pass, keys: Any, *arguments: Any) -> Any:
    operator = pass_.operator
    run, (tensors, options) = partial(redispatcher(operator.overload, keys), *arguments), operator.unflatten(arguments)
    primals, tangents = unpack_duals(tensors)
    if not (tangents or wants_gradient(arguments)):
        return run()
    if tangents and operator is not BACKWARD:
        raise FlashtuneError(NO_SECOND_TANGENT if operator is JVP else NO_THIRD_DERIVATIVE)
    of_results = backward_tangents(primals, options, tangents) if tangents else {}
    with enable_single_level_autograd_function():
        inputs = *tensors.values(), *_guards(pass_, tensors)
        return _Derivative.apply(pass_, options, (*tensors,), run, of_results, *inputs)  # type: ignore[attr-defined]


for _pass in (
    _Pass(BACKWARD, backward_rule, (*WITH_TANGENTS, *_INCOMING)),
    _Pass(JVP, _jvp_rule, (*WITH_TANGENTS, *TANGENTS), tuple(JVP.results)),
    _Pass(DOUBLE_BACKWARD, _double_backward_rule, TANGENTS),
):
    register(_pass.operator.overload, partial(_kernel, _pass))
