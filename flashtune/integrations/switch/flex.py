"""Takes over PyTorch's flex_attention, at the operator that both eager and compiled calls reach."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from math import log
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention

from ...api.attend import attend
from ...api.flex import WHOLE, read_qkv, request_of
from ...api.replay import replay
from ...core.errors import brief
from ...runtime.request import BLOCK_LISTS, Options, Tensors
from . import verdict


def _request(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Any, block_mask: Any, scale: float, wishes: Any, *captured: Any
) -> tuple[Tensors, Options]:
    """The operator has a `BlockMask` as a tuple: two lengths, its lists, and at the end its block size and function."""
    score_tensors, mask_tensors = (*captured, (), ())[:2]
    (*_, block_q, block_k, mask_mod), tensors = block_mask, read_qkv(q, k, v, enable_gqa=True)
    score, mask = replay(score_mod, "score_mod", score_tensors, q.device), None
    if block_q == WHOLE:
        block_q = block_k = 0
    else:
        mask = replay(mask_mod, "mask_mod", mask_tensors, q.device)
        tensors |= {name: one.int() for name, one in zip(BLOCK_LISTS, block_mask[2:], strict=False) if one is not None}
    return request_of(score, mask, tensors, (float(scale), int(block_q), int(block_k), True, False))


def _kernel(pytorch: Callable[..., Any], *args: Any) -> Any:
    q, k, wishes = args[0], args[1], args[6]
    refusal = verdict.early_refusal(q, k)
    if wishes.get("OUTPUT_MAX") or wishes.get("BACKEND") == "FLASH":  # that back end's LSE has another base
        refusal = refusal or verdict.UNSUPPORTED
    if not refusal:
        try:
            tensors, options = _request(*args)
            refusal = verdict.refusal(tensors, options)
        except Exception as error:  # a function may do anything that PyTorch allows
            refusal = f"{verdict.UNSUPPORTED}: {brief(error)}"
    if verdict.passed_on(refusal, q):
        return pytorch(*args)
    out, lse = attend(tensors, options)
    return out, lse / log(2), torch.empty_like(lse)


def install(undo: ExitStack) -> None:
    """A call that skips autograd, as in inference mode, stays with PyTorch."""
    kernels, key = flex_attention.py_kernels, torch.DispatchKey.Autograd
    undo.callback(flex_attention._dispatch_cache.clear)
    undo.callback(kernels.__setitem__, key, kernels[key])
    kernels[key] = partial(_kernel, kernels[key])
    flex_attention._dispatch_cache.clear()
