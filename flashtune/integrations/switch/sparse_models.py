"""Takes over the layers of transformers' models that pick their keys with an indexer. Configs stay as they are."""

import sys
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from ..._importing import when_imported
from ..transformers import sparse
from ..transformers.sparse.layers import INTERFACE, CompressedLayer, Overlay, SparseLayer
from . import verdict
from .deferred import can_bypass

_SHORT = "a sparse model's prompt is so short that dense attention is as fast"
_WORTHWHILE = 2  # times the keys that a query picks


def install(undo: ExitStack) -> None:
    sparse.install()
    sparse.judges.append(_takes)
    undo.callback(sparse.judges.remove, _takes)
    undo.callback(when_imported(sparse.modeling_module("deepseek_v4"), partial(_defer_windows, undo)))


def _can_take(config: Any, like: Tensor) -> bool:
    """Top-k attention has no dropout, and torch.compile would run the indexer densely anyway."""
    if torch.compiler.is_compiling() or config.attention_dropout or config.output_attentions or not can_bypass(like):
        return False
    is_half = like.element_size() == 2 or torch.is_autocast_enabled(like.device.type)
    return (is_half or verdict.INTERPRETED) and verdict.is_fast_in_every_pass(like.device)


def _takes(layer: SparseLayer, states: Tensor, given: dict[str, Any]) -> bool:
    config = layer.original.config
    if given.get("output_attentions"):
        return False
    if isinstance(layer, CompressedLayer):  # It is asked only if `_defer_windows` has made its mask.
        return bool(config._attn_implementation == "eager")
    is_stock = AttentionInterface._global_mapping["sdpa"].__module__.startswith("transformers.")
    if config._attn_implementation != "sdpa" or not is_stock or not _can_take(config, states):
        return False
    return not verdict.passed_on(_SHORT if 1 < states.shape[1] < _WORTHWHILE * layer.budget else "", states)


def _defer_windows(undo: ExitStack) -> None:
    """DeepSeek V4 has only eager attention. Its mask becomes a pattern, which gives the eager mask to any other use."""
    module: Any = sys.modules[sparse.modeling_module("deepseek_v4")]
    if not sparse.is_supported(module.DeepseekV4Attention):
        return
    theirs = module.create_sliding_window_causal_mask

    @wraps(theirs)
    def create(*args: Any, **given: Any) -> Any:
        config = given.get("config")
        if not args and config._attn_implementation == "eager" and _can_take(config, given["inputs_embeds"]):  # type: ignore[union-attr]
            given["config"] = Overlay(config, _attn_implementation=INTERFACE)
        return theirs(*args, **given)

    module.create_sliding_window_causal_mask = create
    undo.callback(setattr, module, "create_sliding_window_causal_mask", theirs)
