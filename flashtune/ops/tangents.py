"""Takes the tangents out of dual tensors, and runs the JVP on them."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from ..core.errors import FlashtuneError
from ..runtime.request import WITH_TANGENTS, Options, Tensors
from .operators import JVP


class _Probe(_SingleLevelFunction):
    """PyTorch calls its `jvp` only if an input has a tangent. It runs no operator, so it leaves nothing in a trace."""

    @staticmethod
    def forward(ctx: Any, found: list[bool], *arguments: Any) -> None:
        ctx.found = found
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        ctx.found.append(True)


def has_tangent(arguments: Iterable[Any]) -> bool:
    """`forward_ad._current_level` cannot tell, since a compiled graph enters forward mode without setting it."""
    found: list[bool] = []
    with enable_single_level_autograd_function():
        _Probe.apply(found, *[one for one in arguments if isinstance(one, Tensor)])  # type: ignore[attr-defined]
    return bool(found)


def unpack_duals(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """The primals, and the tangents of those that have one. Under `torch.func` these are of the current level."""
    if not has_tangent(tensors.values()):
        return tensors, {}
    pairs = {name: forward_ad.unpack_dual(one, level=0) for name, one in tensors.items() if one.is_floating_point()}
    tangents = {name: tangent.to(primal.dtype) for name, (primal, tangent) in pairs.items() if tangent is not None}
    return tensors | {name: pairs[name].primal for name in tangents}, tangents


def along(tangents: Tensors, tensors: Tensors, options: Options) -> Tensors:
    """The request with these tangents of its inputs, and with all that the JVP gives for them."""
    for name in tangents.keys() - WITH_TANGENTS:
        raise FlashtuneError(f"flashtune has no forward-mode derivative for {name}. Detach it.")
    missing = [name for name in "qkv" if name in tensors and name not in tangents]
    zeros = {name: tensors[name].new_zeros(tensors[name].shape[-1]).expand_as(tensors[name]) for name in missing}
    request = {name: tensor for name, tensor in tensors.items() if not name.startswith("t_")}
    request |= {f"t_{name}": tangent for name, tangent in (zeros | tangents).items()}
    return request | JVP(request, options)
