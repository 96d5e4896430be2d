"""Takes over PyTorch's scaled_dot_product_attention, and behaves as the back end that PyTorch would have run."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends import cuda

from ...api.attend import attend, route_of
from ...api.sdpa import read_arguments
from ...hardware.cuda import cuda_device
from ...intercept import sdpa as hook
from ...intercept.sdpa import CUDNN, EFFICIENT, MATH
from ...runtime import passes
from ...runtime.request import Options, Tensors
from ...runtime.routes import Route
from . import second_derivatives, verdict
from .checkpointing import posing_as
from .multi_head import seeing_padding

# By back end, whether the output has its heads before its positions. With any other it is laid out like the query.
_HEADS_OUTER = {MATH: True, EFFICIENT: False}


class _Taken(NamedTuple):
    tensors: Tensors
    options: Options
    is_regular: bool  # the tensors are the caller's own
    backend: str


def install(undo: ExitStack) -> None:
    on_passing = cache(partial(second_derivatives.install, undo))
    hook.join(partial(seeing_padding, partial(_route, on_passing)), undo)


def asks_for_math() -> bool:
    """That is how a program asks for second derivatives, or for a reference. Older programs know nothing of cuDNN."""
    return not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled())


def _fails_in_forward_mode(arguments: hook.Arguments) -> bool:
    """Whether PyTorch's fused kernels would, for a tangent or a hidden gradient. Speed then does not matter."""
    tensors = arguments.tensors
    if not verdict.are_known(tensors) or passes.in_context_parallel():
        return False
    has_tangent = verdict.in_forward_mode(tensors)
    if not (has_tangent or verdict.jvp_hides_a_gradient(tensors)):
        return False
    has_kernels = tensors[0].is_cpu or (tensors[0].is_cuda and cuda_device(tensors[0].device.index).capability >= 80)
    if not has_kernels or (backend := arguments.backend()) in ("", MATH):
        return False
    # These two keep the LSE only for a gradient that they see. The flash kernels always do, and lack only a bias's.
    return has_tangent or backend in (EFFICIENT, CUDNN) or verdict.jvp_hides_a_gradient(tensors[3:])


def judge(arguments: hook.Arguments) -> str | _Taken:
    """A string is the reason to pass the call on."""
    is_needed = not arguments.is_plain and _fails_in_forward_mode(arguments)
    if refusal := not is_needed and verdict.early_refusal(*arguments.tensors):
        return refusal
    try:
        tensors, options, leading = read_arguments(*arguments.tensors, **arguments.settings)
    except (TypeError, ValueError):
        return verdict.UNSUPPORTED  # so that the error is PyTorch's own
    refusal = "" if is_needed else verdict.refusal(tensors, options)
    if refusal := refusal or _backend_refusal(arguments, backend := arguments.backend()):
        return refusal
    if backend in _HEADS_OUTER:
        options = options._replace(heads_outer=_HEADS_OUTER[backend], batch_place=0)
    return _Taken(tensors, options, leading is None, backend)


def _backend_refusal(arguments: hook.Arguments, backend: str) -> str:
    qkv, mask, settings = arguments.tensors[:3], arguments.tensors[3:], arguments.settings
    if not backend or (mask and mask[0].dtype not in (torch.bool, torch.float32, qkv[0].dtype)):
        return verdict.UNSUPPORTED
    if backend == MATH and asks_for_math():
        return "sdpa_kernel asks for the math back end"
    if backend == MATH and mask and settings["is_causal"]:
        return verdict.UNSUPPORTED
    if settings["dropout_p"] and not torch.is_inference_mode_enabled():
        with torch.enable_grad():  # As in `verdict.refusal`, the answer must not depend on what needs a gradient.
            trained = (x.detach().requires_grad_(not x.is_inference()) for x in qkv)
            if arguments.backend((*trained, *(x.detach() for x in mask))) == MATH:
                return "PyTorch would run its math back end, which has a second derivative under dropout"
    return ""


def _route(on_passing: Callable[[], None], arguments: hook.Arguments, theirs: Route) -> Route:
    given, taken = arguments.tensors, judge(arguments)
    if isinstance(taken, str):
        on_passing()
        if arguments.is_plain and verdict.is_hopeless(given[0]):
            hook.pass_on_all_like(given[0], taken)
        return partial(_passed_on, taken, theirs)
    tensors, options, is_regular, backend = taken
    route: Route = partial(_attend, arguments.settings, options, backend)
    trains = torch.is_grad_enabled() and torch._C._any_requires_grad(*given)
    if trains and backend == MATH and not options.dropout:
        return partial(_like_math, route, theirs)
    copies = trains and len(given) > 3 and _pytorch_copies(given[3], backend)
    if is_regular and arguments.is_plain:
        route = route_of(tensors | {"attn_mask": _copy(given[3])} if copies else tensors, options)
    return (lambda query, key, value, mask: route(query, key, value, _copy(mask))) if copies else route


def _passed_on(reason: str, theirs: Route, *given: Tensor) -> Any:
    verdict.passed_on(reason, given[0])
    return theirs(*given)


def _attend(settings: dict[str, Any], options: Options, backend: str, *given: Any) -> tuple[Tensor]:
    tensors, _, leading = read_arguments(*given, **settings)
    with posing_as(getattr(torch.ops.aten, f"_scaled_dot_product_{backend}").default, *given):
        out = attend(tensors, options)[0]
    return (out if leading is None else out.reshape(*leading, *out.shape[2:]),)


def _pytorch_copies(mask: Tensor, backend: str) -> bool:
    """Whether it saves a converted or a padded mask, so that the program is free to change its own."""
    return mask.dtype == torch.bool or (backend == EFFICIENT and any(stride % 16 for stride in mask.stride()[:-1]))


def _copy(tensor: Tensor) -> Tensor:
    """An axis that was expanded stays so."""
    if 0 not in tensor.stride() or tensor.requires_grad:
        return tensor.clone()
    return tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())].clone().expand_as(tensor)


def _like_math(ours: Route, theirs: Route, *given: Tensor) -> tuple[Tensor]:
    """The math back end saves neither its inputs nor its output, and it has a second derivative."""
    copies = [*map(_copy, given)]
    return (_TwiceDifferentiable.apply(theirs, ours(*copies)[0], *copies),)


class _TwiceDifferentiable(torch.autograd.Function):
    """The gradient goes on to flashtune's output, but under create_graph=True PyTorch computes it."""

    @staticmethod
    def forward(ctx: Any, theirs: Route, out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.theirs = theirs
        ctx.save_for_backward(*inputs)
        return out.clone()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return None, d_out, *[None] * len(inputs)
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        gradients = iter(torch.autograd.grad(ctx.theirs(*inputs)[0], wanted, d_out, create_graph=True))
        return None, None, *(next(gradients) if tensor.requires_grad else None for tensor in inputs)
