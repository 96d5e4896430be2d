"""Takes over PyTorch's flex_attention."""

from collections.abc import Callable
from contextlib import ExitStack
from math import log
from typing import Any

import torch
from torch._higher_order_ops.flex_attention import flex_attention
from torch._subclasses.fake_tensor import is_fake

from ...api.attend import attend
from ...api.flex import read_qkv
from ...api.flex_request import request_of
from ...core.errors import brief
from ...intercept.flex import FlexCall, read, surround
from ...runtime.request import Options, Tensors
from . import verdict
from .checkpointing import posing_as


def install(undo: ExitStack) -> None:
    surround(flex_attention, torch.DispatchKey.Autograd, _kernel, undo)
    for key in (torch.DispatchKey.CUDA, torch.DispatchKey.CPU):
        surround(flex_attention, key, _kernel_without_autograd, undo)


def _request(call: FlexCall) -> tuple[Tensors, Options]:
    q, k, v = call.qkv
    lists = call.block_lists if is_fake(q) else {}  # Uncompiled, PyTorch follows the mask_mod and never reads them.
    tensors = read_qkv(q, k, v, enable_gqa=True) | {name: one.int() for name, one in lists.items()}
    settings = float(call.scale), *call.block_size, True, False
    return request_of(call.score_mod(), call.mask_mod and call.mask_mod(), tensors, settings)


def _kernel(pytorch: Callable[..., Any], *args: Any) -> Any:
    call = read("flex_attention", args)
    refusal, wishes, q = verdict.early_refusal(*call.qkv), call.kernel_options, args[0]
    # That back end's LSE has another base. And flashtune's output cannot follow a query whose rows are strided.
    if wishes.get("OUTPUT_MAX") or wishes.get("BACKEND") == "FLASH" or q.stride(-1) != 1:
        refusal = refusal or verdict.UNSUPPORTED
    if not refusal:
        try:
            tensors, options = _request(call)
            refusal = verdict.refusal(tensors, options)
        except Exception as error:  # a function may do anything that PyTorch allows
            refusal = f"{verdict.UNSUPPORTED}: {brief(error)}"
    if verdict.passed_on(refusal, q):
        return pytorch(*args)
    with posing_as(flex_attention, *args):
        out, lse = attend(tensors, options)
    return out, lse / log(2), torch.empty_like(lse)


def _kernel_without_autograd(pytorch: Callable[..., Any], *args: Any) -> Any:
    """A call in inference mode skips autograd. Any other has been passed on already."""
    skipped = torch.is_inference_mode_enabled() or all(tensor.is_inference() for tensor in args[:3])
    return _kernel(pytorch, *args) if skipped else pytorch(*args)
