"""Takes over PyTorch's scaled_dot_product_attention, as an operator: so it does not matter who holds the function."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.backends import cuda

from ...api.sdpa import read_arguments, scaled_dot_product_attention
from ..dispatcher import register
from . import verdict

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_pytorch = partial(_OPERATOR._op_dk, torch.DispatchKey.CompositeImplicitAutograd)


def only_math_is_allowed() -> bool:
    """That is how a program asks for second derivatives, or for a reference."""
    return not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())


def sdpa_refusal(args: Any, kwargs: dict[str, Any]) -> str | None:
    q, k = (*args, *(kwargs[name] for name in ("query", "key") if name in kwargs))[:2]
    return verdict.early_refusal(q, k) or _late_refusal(args, kwargs)


def _late_refusal(args: Any, kwargs: dict[str, Any]) -> str | None:
    if only_math_is_allowed():
        return "sdpa_kernel allows only the math back end"
    try:
        tensors, options, _ = read_arguments(*args, **kwargs)
    except (TypeError, ValueError):
        return verdict.UNSUPPORTED  # so that the error is PyTorch's own
    return verdict.refusal(tensors, options)


def _kernel(*args: Any, **kwargs: Any) -> torch.Tensor:
    if verdict.passed_on(verdict.early_refusal(args[0], args[1]) or _late_refusal(args, kwargs), args[0]):
        return _pytorch(*args, **kwargs)
    return scaled_dot_product_attention(*args, **kwargs)


def install(undo: ExitStack) -> None:
    for key in ("AutogradCUDA", "CUDA", "AutogradCPU", "CPU"):  # inference mode skips the autograd keys
        register(_OPERATOR, _kernel, key, undo)
