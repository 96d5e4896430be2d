"""Takes the derivatives that the JVP and the double backward serve, of any implementation of attention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .inputs import Inputs

Implementation = Callable[[Inputs], Tensor]


def _jvp(attend: Implementation, inputs: Inputs) -> dict[str, Tensor]:
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(inputs.tensors[name], one) for name, one in inputs.tangents.items()}
        out, t_out = forward_ad.unpack_dual(attend(replace(inputs, tensors=inputs.tensors | duals)))
    assert t_out is not None, "it gives no tangent"
    return {"out": out, "t_out": t_out}


def _first_derivatives(attend: Implementation, inputs: Inputs) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """The output, its gradient as a leaf, and the gradients of the inputs that have tangents."""
    out, d_out = attend(inputs), inputs.d_out.detach().requires_grad_()
    return out, d_out, torch.autograd.grad(out, [inputs.tensors[n] for n in inputs.tangents], d_out, create_graph=True)


def derivatives_of(attend: Implementation, inputs: Inputs) -> dict[str, Tensor]:
    """The output and its tangent. A double backward takes the tangents as cotangents, and also gives each d_<name>."""
    if inputs.problem.pass_ == "jvp":
        return _jvp(attend, inputs)
    (out, d_out, first), leaves = _first_derivatives(attend, inputs), inputs.leaves
    t_out, *second = torch.autograd.grad(first, [d_out, *leaves.values()], [*inputs.tangents.values()])
    return {"out": out.detach(), "t_out": t_out} | {f"d_{n}": one for n, one in zip(leaves, second, strict=True)}


def penalty_step(attend: Implementation, inputs: Inputs) -> None:
    """All passes of a training step whose loss has a term in the output and a penalty on the gradients."""
    out, d_out, first = _first_derivatives(attend, inputs)
    torch.autograd.grad([out, *first], [d_out, *inputs.leaves.values()], [inputs.d_out, *inputs.tangents.values()])


def derivative_work(attend: Implementation, inputs: Inputs, whole_step: bool) -> Callable[[], object]:
    """Unless it is timed as a `whole_step`, a double backward is timed with only the JVP that it needs."""
    if inputs.problem.pass_ == "jvp":
        return partial(_jvp, attend, inputs)
    if whole_step:
        return partial(penalty_step, attend, inputs)
    _, d_out, first = _first_derivatives(attend, inputs)
    leaves, cotangents = [d_out, *inputs.leaves.values()], [*inputs.tangents.values()]
    return partial(torch.autograd.grad, first, leaves, cotangents, retain_graph=True)
