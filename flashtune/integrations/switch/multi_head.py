"""nn.MultiheadAttention and nn.Transformer*: their fused operator for inference, and their padding masks."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, multi_head_attention_forward

from ...api.attend import attend
from ...intercept.dispatcher import intercept
from ...intercept.sdpa import Arguments, arguments_of
from ...runtime.request import Options
from ...runtime.routes import Route
from . import verdict

_KEY_PADDING = 1  # a `mask_type`
_MOST_FRAMES = 10  # between a route and the function that called SDPA


def install(undo: ExitStack) -> None:
    intercept(torch.ops.aten._native_multi_head_attention.default, _multi_head, undo)


def _refusal(given: dict[str, Any], x: Tensor, mask: Tensor | None) -> str | None:
    if given["need_weights"]:
        return "nn.MultiheadAttention was asked for its weights"
    attends_to_itself = x is given["key"] is given["value"]
    return None if attends_to_itself and x.numel() and (mask is None or not x.is_nested) else verdict.UNSUPPORTED


def _multi_head(given: dict[str, Any]) -> tuple[Tensor, None] | None:
    """A padded batch may arrive as a strided nested tensor, whose buffer is the packed batch."""
    x, mask, heads = given["query"], given["mask"], given["num_head"]
    if verdict.passed_on(verdict.early_refusal(x) or _refusal(given, x, mask), x):
        return None

    rows, extra, options = x, {}, Options()
    if x.is_nested:
        x, lengths = x.contiguous(), x._nested_tensor_size()[:, 0].tolist()
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(x.device, non_blocking=True)
        rows, extra = x.values().view(-1, given["embed_dim"]), dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), offsets)
        options = Options(max_seqlen_q=max(lengths), max_seqlen_k=max(lengths))
    elif mask is not None:  # whatever is not 0 hides its key
        mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]  # without its expanded axes
        extra = {"attn_mask": (mask[:, None, None] if given["mask_type"] == _KEY_PADDING else mask) == 0}
    like_q = rows.unflatten(-1, (heads, -1))
    if verdict.passed_on(verdict.refusal(dict.fromkeys("qkv", like_q) | extra, options), x):
        return None

    qkv = linear(rows, given["qkv_weight"], given["qkv_bias"]).unflatten(-1, (3, heads, -1))
    out = linear(attend({"q": qkv} | extra, options)[0].flatten(-2), given["proj_weight"], given["proj_bias"])
    if x.is_nested:
        layout = x._nested_tensor_size(), x._nested_tensor_strides(), x._nested_tensor_storage_offsets()
        out = torch._nested_view_from_buffer(out.flatten(), *layout)
    return out, None


def seeing_padding(choose: Callable[[Arguments, Route], Route], arguments: Arguments, theirs: Route) -> Route:
    """`choose`, for SDPA. Off its fused path, torch.nn copies a padding mask for each head, and one copy will do.

    Any other mask of torch.nn's has a row for each query. Another caller's heads may really differ.
    """
    (query, *_, mask), settings, chosen = arguments.tensors, arguments.settings, dict[bool, Route]()
    has_one_row = len(arguments.tensors) == mask.ndim == query.ndim == 4 and mask.size(2) == 1 < query.size(2)
    if not has_one_row or mask.size(1) == 1 or mask.stride(1) == 0 or verdict.early_refusal(query):
        return choose(arguments, theirs)

    def route(*given: Tensor) -> Any:
        if is_padding := _is_called_by_torch_nn():
            given = *given[:3], given[3].narrow(1, 0, 1)
        if is_padding not in chosen:
            chosen[is_padding] = choose(arguments_of(*given, **settings), theirs)
        return chosen[is_padding](*given)

    return route


def _is_called_by_torch_nn() -> bool:
    frame: Any = sys._getframe(2)
    for _ in range(_MOST_FRAMES):
        if frame is None or frame.f_code is multi_head_attention_forward.__code__:
            return frame is not None
        frame = frame.f_back
    return False
