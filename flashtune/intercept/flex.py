"""Reads a call of the higher-order operators behind PyTorch's flex_attention, which eager and compiled calls reach."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from ..api.flex import WHOLE
from ..api.replay import replay
from ..api.tracing import Traced
from ..runtime.request import BLOCK_LISTS, Tensors

# By operator, the places among its arguments of the score_mod and of the BlockMask.
PLACES = {"flex_attention": (3, 4), "flex_attention_backward": (7, 9)}


class FlexCall(NamedTuple):
    qkv: Any
    score_mod: Callable[[], Traced]  # this and the next trace the function, and raise if flashtune cannot run it
    mask_mod: Callable[[], Traced] | None
    block_lists: Tensors
    block_size: tuple[int, int]
    scale: float
    kernel_options: dict[str, Any]


def read(operator: str, args: Sequence[Any]) -> FlexCall:
    """The operator has a `BlockMask` as a tuple: two lengths, its lists, and at the end its block size and function."""
    (score_at, mask_at), device = PLACES[operator], args[0].device
    block_mask, scale, wishes, *captured = args[mask_at:]
    score_tensors, mask_tensors = [*captured, (), ()][:2]
    *_, block_q, block_k, mask_mod = block_mask
    score = partial(replay, args[score_at], "score_mod", score_tensors, device)
    if block_q == WHOLE:
        return FlexCall(args[:3], score, None, {}, (0, 0), scale, wishes)
    lists = {name: one for name, one in zip(BLOCK_LISTS, block_mask[2:], strict=False) if one is not None}
    mask = partial(replay, mask_mod, "mask_mod", mask_tensors, device)
    return FlexCall(args[:3], score, mask, lists, (int(block_q), int(block_k)), scale, wishes)


def surround(operator: Any, key: torch.DispatchKey, around: Callable[..., Any], undo: ExitStack) -> None:
    """`around` gets the kernel that would have run, and then the arguments."""
    kernels = operator.py_kernels
    undo.callback(operator._dispatch_cache.clear)
    if key in kernels:
        undo.callback(kernels.__setitem__, key, kernels[key])
        kernels[key] = partial(around, kernels[key])
    else:  # a device's key, which the composite kernel serves
        undo.callback(kernels.pop, key)
        kernels[key] = partial(around, lambda *args: kernels[torch.DispatchKey.CompositeExplicitAutograd](*args))
    operator._dispatch_cache.clear()
