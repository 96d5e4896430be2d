"""What `FlopCounterMode` counts. As for PyTorch's own attention, masks and windows take nothing off."""

from functools import partial
from typing import Any

import torch

from ..runtime.checks import check
from .operators import ATTENTION, BACKWARD, FLEX_ATTENTION, FLEX_BACKWARD, Operator


def _flops(operator: Operator, *arguments: Any, out_val: Any = None) -> int:
    tensors, options = operator.unflatten(arguments)
    sizes = check(tensors, options)
    scores = sizes.batch * sizes.queries * sizes.keys
    offsets = tensors.get("cu_seqlens_q")
    if offsets is not None and type(offsets) is torch.Tensor and not offsets.is_meta:
        keys = tensors["cache_seqlens"] if "cache_seqlens" in tensors else tensors["cu_seqlens_k"].diff()
        scores = int((offsets.diff().long() * keys).sum())
    # Forward: S and O. Backward: S, dQ and dK over the head dim, and dP and dV over the V dim.
    depth = sizes.head_dim + sizes.v_dim if operator.pass_ == "forward" else 3 * sizes.head_dim + 2 * sizes.v_dim
    return 2 * scores * sizes.heads * depth


def register() -> None:
    from torch.utils.flop_counter import register_flop_formula

    for operator in (ATTENTION, BACKWARD, FLEX_ATTENTION, FLEX_BACKWARD):
        register_flop_formula(operator.overload.overloadpacket, get_raw=True)(partial(_flops, operator))
