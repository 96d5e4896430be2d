"""What `FlopCounterMode` counts. As for PyTorch's own attention, masks and windows take nothing off."""

from functools import partial
from typing import Any

import torch

from ..runtime.checks import check
from .operators import ATTENTION_PASSES, Operator

# Each pass's MMAs over the head dim and over the V dim. The backward pass has S, dQ and dK, and then dP and dV.
_MMAS = {"forward": (1, 1), "backward": (3, 2), "jvp": (3, 3), "double_backward": (7, 3)}


def _flops(operator: Operator, *arguments: Any, out_val: Any = None) -> int:
    tensors, options = operator.unflatten(arguments)
    sizes = check(tensors, options)
    scores = sizes.batch * sizes.queries * sizes.keys
    offsets = tensors.get("cu_seqlens_q")
    if offsets is not None and type(offsets) is torch.Tensor and not offsets.is_meta:
        keys = tensors["cache_seqlens"] if "cache_seqlens" in tensors else tensors["cu_seqlens_k"].diff()
        scores = int((offsets.diff().long() * keys).sum())
    over_head_dim, over_v_dim = _MMAS[operator.pass_]
    return 2 * scores * sizes.heads * (over_head_dim * sizes.head_dim + over_v_dim * sizes.v_dim)


def register() -> None:
    from torch.utils.flop_counter import register_flop_formula

    for operator in ATTENTION_PASSES:
        register_flop_formula(operator.overload.overloadpacket, get_raw=True)(partial(_flops, operator))
