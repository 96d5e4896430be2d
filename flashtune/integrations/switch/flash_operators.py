"""Takes over operators whose forward and backward passes meet only in flash-attn's LSE.

The switch takes those of `varlen_attn`. The provider "flashtune" takes those behind SDPA's flash back end.
"""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ...intercept.dispatcher import Arguments, intercept
from ...intercept.flash_style import read, read_saved
from ...runtime import passes
from ..flash_attn import low_level
from . import verdict


def install(undo: ExitStack) -> None:
    intercept(torch.ops.torch_attn._varlen_attn.default, _varlen_forward, undo)
    intercept(torch.ops.torch_attn._varlen_attn_backward.default, _varlen_backward, undo)


def provide() -> Any:
    """The program has asked for flashtune by name, so no call is passed on for its speed."""
    undo = ExitStack()
    intercept(torch.ops.aten._flash_attention_forward.default, partial(_on_the_kernels, _flash_forward), undo)
    intercept(torch.ops.aten._flash_attention_backward.default, partial(_on_the_kernels, _backward), undo)
    return SimpleNamespace(remove=undo.close)


def _refusal(given: Arguments, training: bool) -> str | None:
    if given.get("num_splits"):  # the verdict depends on the batch, so the bits would too
        return "it asks for the same bits in any batch"
    tensors, options = read(given)
    return verdict.early_refusal(*tensors.values()) or verdict.refusal(tensors, options._replace(training=training))


def _like(model: Tensor, result: Tensor) -> Tensor:
    """Compiled code counts on the strides that `empty_like` gives."""
    if model.shape != result.shape or torch.empty_like(model, device="meta").stride() == result.stride():
        return result
    return torch.empty_like(model).copy_(result)


def _forward(given: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    tensors, options = read(given)
    out, lse, state = low_level.forward(tensors, options._replace(deterministic=bool(given.get("num_splits"))))
    return _like(given["query"], out), lse, state.view(torch.uint64)


def _backward(given: Arguments) -> tuple[Tensor, ...]:
    results = low_level.backward(*read(given), *read_saved(given))
    return tuple(_like(given[theirs], results[f"d_{theirs[0]}"]) for theirs in ("query", "key", "value"))


def _varlen_forward(given: Arguments) -> tuple[Tensor, ...] | None:
    return None if verdict.passed_on(_refusal(given, False), given["query"]) else _forward(given)


def _varlen_backward(given: Arguments) -> tuple[Tensor, ...] | None:
    return None if _refusal(given, True) else _backward(given)


def _on_the_kernels(run: Any, given: Arguments) -> tuple[Tensor, ...] | None:
    return run(given) if passes.uses_kernels(given["query"]) and not given["query"].is_meta else None


def _flash_forward(given: Arguments) -> tuple[Tensor, ...]:
    low_level.refuse({"return_debug_mask": given.get("return_debug_mask")})
    if given.get("cum_seq_q") is None:
        low_level.refuse({name: given.get(name) for name in ("seqused_k", "block_table")})
    query = given["query"]
    return *_forward(given), query.new_empty((), dtype=torch.uint64), query.new_empty(0)
