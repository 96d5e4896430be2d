"""Runs the attention layers of models that pick their keys with an indexer, with no dense mask or score.

A layer's own `forward` runs, with a stand-in from layers.py as its `self`. Nothing is stored on a model.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from ...._importing import when_imported
from ..masks import make_mask
from .layers import INTERFACE, BlockLayer, CompressedLayer, LatentLayer, SparseLayer, TokenLayer

# By the folder of a model in transformers: the class of its attention layers, and their stand-in.
_FAMILIES: dict[str, tuple[str, type[SparseLayer]]] = {
    "deepseek_v32": ("DeepseekV32Attention", LatentLayer),
    "glm_moe_dsa": ("GlmMoeDsaAttention", LatentLayer),
    "mistral_large4": ("MistralLarge4TextAttention", LatentLayer),
    "deepseek_v4": ("DeepseekV4Attention", CompressedLayer),
    "qwen4": ("Qwen4TextAttention", TokenLayer),
    "qwen4_exp": ("Qwen4ExpTextAttention", TokenLayer),
    "qwen4_moe": ("Qwen4MoeTextAttention", TokenLayer),
    "minimax_m3_vl": ("MiniMaxM3VLAttention", BlockLayer),
}
# Each says whether flashtune is to run a call of a layer, given its stand-in, hidden states and keywords.
judges: list[Callable[[SparseLayer, Tensor, dict[str, Any]], bool]] = []


def modeling_module(folder: str) -> str:
    return f"transformers.models.{folder}.modeling_{folder}"


def is_supported(kind: Any) -> bool:
    return hasattr(kind.forward, "flashtune_stand_in")


@functools.cache
def install() -> None:
    """Earlier releases of transformers, which build their masks before the indexer runs, are left as they are."""
    if hasattr(masking_utils, "build_attention_mask_from_topk") and hasattr(masking_utils, "create_compression_mask"):
        AttentionInterface.register(INTERFACE, _attend)
        AttentionMaskInterface.register(INTERFACE, make_mask)
        for folder in _FAMILIES:
            when_imported(modeling_module(folder), functools.partial(_wrap, folder))


def _attend(layer: SparseLayer, query: Tensor, key: Tensor, value: Any, _: Any, **more: Any) -> tuple[Tensor, None]:
    if more.get("dropout"):
        raise ValueError("flashtune's top-k attention has no dropout; set the config's attention_dropout to 0")
    v: Any = None if value is None else value.transpose(1, 2)  # A latent comes with no V.
    return layer.attend(query.transpose(1, 2), key.transpose(1, 2), v, more), None


def _wrap(folder: str) -> None:
    name, stand_in = _FAMILIES[folder]
    if (kind := getattr(sys.modules[modeling_module(folder)], name, None)) is None:
        return
    theirs = kind.forward

    @functools.wraps(theirs)
    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if judges:
            ours, states = stand_in(layer), args[0] if args else kwargs.get("hidden_states")
            if isinstance(states, Tensor) and (changed := ours.arguments(kwargs)) is not None:
                for judge in judges:
                    if judge(ours, states, kwargs):
                        return theirs(ours, *args, **changed)
        return theirs(layer, *args, **kwargs)

    forward.flashtune_stand_in = stand_in  # type: ignore[attr-defined]
    kind.forward = forward
