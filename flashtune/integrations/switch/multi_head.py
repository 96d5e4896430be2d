"""Takes over the fused operator that nn.MultiheadAttention and nn.TransformerEncoder run in inference."""

from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...api.attend import attend
from ...intercept.dispatcher import intercept
from ...runtime.request import Options
from . import verdict

_KEY_PADDING = 1  # a `mask_type`


def install(undo: ExitStack) -> None:
    intercept(torch.ops.aten._native_multi_head_attention.default, _multi_head, undo)


def _refusal(given: dict[str, Any], x: Tensor, mask: Tensor | None) -> str | None:
    if given.get("need_weights", True):
        return "nn.MultiheadAttention was asked for its weights"
    attends_to_itself = x is given["key"] is given["value"]
    return None if attends_to_itself and x.numel() and (mask is None or not x.is_nested) else verdict.UNSUPPORTED


def _multi_head(given: dict[str, Any]) -> tuple[Tensor, None] | None:
    """A padded batch may arrive as a strided nested tensor, whose buffer is the packed batch."""
    x, mask, heads = given["query"], given.get("mask"), given["num_head"]
    if verdict.passed_on(verdict.early_refusal(x) or _refusal(given, x, mask), x):
        return None

    rows, extra, options = x, {}, Options()
    if x.is_nested:
        x, lengths = x.contiguous(), x._nested_tensor_size()[:, 0].tolist()
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(x.device, non_blocking=True)
        rows, extra = x.values().view(-1, given["embed_dim"]), dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), offsets)
        options = Options(max_seqlen_q=max(lengths), max_seqlen_k=max(lengths))
    elif mask is not None:  # whatever is not 0 hides its key
        extra = {"attn_mask": (mask[:, None, None] if given.get("mask_type") == _KEY_PADDING else mask) == 0}
    like_q = rows.unflatten(-1, (heads, -1))
    if verdict.passed_on(verdict.refusal(dict.fromkeys("qkv", like_q) | extra, options), x):
        return None

    qkv = linear(rows, given["qkv_weight"], given["qkv_bias"]).unflatten(-1, (3, heads, -1))
    out = linear(attend({"q": qkv} | extra, options)[0].flatten(-2), given["proj_weight"], given["proj_bias"])
    if x.is_nested:
        layout = x._nested_tensor_size(), x._nested_tensor_strides(), x._nested_tensor_storage_offsets()
        out = torch._nested_view_from_buffer(out.flatten(), *layout)
    return out, None
