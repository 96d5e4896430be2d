"""Switches models to flashtune, and refuses those that would bypass it or come out wrong."""

import functools
import inspect
import traceback
from typing import Any, TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager

from ...core.errors import warn_once
from ...core.problem import MAX_HEAD_DIM
from . import sparse
from .attention import attention
from .layers import (
    computes_attention,
    mixes_tokens,
    own_layers,
    pools_tokens,
    selects_keys,
    tests_mask_type,
    uses_interface,
)
from .masks import make_mask
from .pattern import densify

Model = TypeVar("Model")

# A name that contains "flash" would go to transformers' loader for flash-attn.
NAME = "ftune"
_FUSED_FLAGS = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn", "_supports_attention_backend")
_OWN_ATTENTION = "it computes attention itself rather than through transformers' AttentionInterface"
_EAGER_ONLY = "it supports only eager attention, so it does something that a fused kernel is not told of"
_set_implementation = PreTrainedModel.set_attn_implementation


def _refusal(model: Any, reason: str) -> ValueError:
    return ValueError(f"flashtune cannot run {type(model).__name__}: {reason}. Keep its own attention implementation.")


def _parts(model: Any) -> list[Any]:
    """The transformers models in a module, outermost first."""
    members = model.modules() if isinstance(model, nn.Module) else ()
    return [module for module in members if isinstance(module, PreTrainedModel)]


def _switchable_layers(parts: list[Any]) -> list[Any]:
    return [layer for part in parts for layer in own_layers(part) if uses_interface(layer)]


def _head_dim(layer: nn.Module) -> int:
    return getattr(layer, "head_dim", None) or getattr(layer, "attention_head_size", 0)


def _check(parts: list[Any]) -> None:
    for part in parts:
        layers, vocabulary = list(own_layers(part)), getattr(part.config, "vocab_size", None)
        reads_text = any(isinstance(layer, nn.Embedding) and layer.num_embeddings == vocabulary for layer in layers)
        if not part._can_set_attn_implementation() or (reads_text and any(map(computes_attention, layers))):
            raise _refusal(part, _OWN_ATTENTION)
        if any(map(uses_interface, part.modules())) and not any(getattr(part, flag, False) for flag in _FUSED_FLAGS):
            raise _refusal(part, _EAGER_ONLY)
        if any(selects_keys(layer) and not sparse.is_supported(type(layer)) for layer in layers):
            raise _refusal(part, "its sparse attention picks keys by `indices`, in a way that flashtune does not know")
        if any(_head_dim(layer) > MAX_HEAD_DIM for layer in filter(uses_interface, layers)):
            raise _refusal(part, f"its heads have more than {MAX_HEAD_DIM} dims")
    if not _switchable_layers(parts):
        raise _refusal(parts[0], "it has no attention layer that transformers can switch")


def _pass_real_masks(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    return densify((args, kwargs))


def _adapt(parts: list[Any]) -> None:
    """Give each part of a switched model what it needs beyond the attention function."""
    switched = [getattr(layer, "config", None) for layer in _switchable_layers(parts)]
    pooled = any(map(pools_tokens, parts))
    for part in parts:
        layers: list[Any] = list(own_layers(part))
        own_attention = {type(layer).__name__ for layer in layers if computes_attention(layer)}
        for name in own_attention:
            warn_once(name, f"{name} computes attention itself; flashtune runs the model's other attention layers")
        if own_attention and part is not parts[0] and not any(part.config is config for config in switched):
            part.config._attn_implementation_internal = part.get_correct_attn_implementation(None)
        padding_leaks = pooled or any(map(mixes_tokens, layers))
        for layer in layers:
            if padding_leaks and uses_interface(layer):
                layer.flashtune_padding_leaks = True
            if tests_mask_type(layer) and _pass_real_masks not in layer._forward_pre_hooks.values():
                layer.register_forward_pre_hook(_pass_real_masks, with_kwargs=True)


def enable(model: Model) -> Model:
    """Make a transformers model use flashtune for its attention, in training and in `generate`. Returns it.

    `model` may also be a module that wraps or holds such models. Raises ValueError, and changes nothing, if its text
    layers would bypass flashtune, no call would reach flashtune, or the result would be wrong.
    """
    parts = _parts(model)
    if not parts:
        raise TypeError(f"enable takes a transformers model, not {type(model).__name__}")
    _check(parts)
    for part in parts:  # each by itself, since parts such as T5's stacks hold copies of the config
        _set_implementation(part, NAME)
    for layer in _switchable_layers(parts):
        if hasattr(layer, "config"):  # some, as in X-CLIP, hold a copy that no part knows of
            layer.config._attn_implementation_internal = NAME
    _adapt(parts)
    return model


def _check_and_adapt_switched(model: Any) -> None:
    """For a model whose parts transformers has switched by itself."""
    if parts := [part for part in _parts(model) if part.config._attn_implementation == NAME]:
        _check(parts)
        _adapt(parts)


def _is_nested(model: Any) -> bool:
    """Whether another model's constructor is building this one as a part."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__")
    builders = (frame.f_locals.get("self") for frame in frames)
    return any(isinstance(builder, PreTrainedModel) and builder is not model for builder in builders)


def register() -> None:
    """Add the name, and guard each way to ask for it: transformers accepts any registered name for any model."""
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, make_mask)
    sparse.install()
    sparse.judges.append(lambda layer, *_: layer.original.config._attn_implementation == NAME)
    accept, post_init = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    def check_and_accept(model: Any, requested_attention: Any, is_init_check: bool = False) -> str:
        if requested_attention == NAME and is_init_check:
            # Older models pick their layers' class from a table of transformers' own implementations.
            has_table = any(name.endswith("ATTENTION_CLASSES") for name in dir(inspect.getmodule(model)))
            if has_table or not model._can_set_attn_implementation():
                raise _refusal(model, _OWN_ATTENTION)
        return accept(model, requested_attention, is_init_check)

    def check_and_post_init(model: Any) -> None:
        if not _is_nested(model):  # a part without attention is no reason to refuse the whole
            _check_and_adapt_switched(model)
        post_init(model)

    def check_and_set(model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        if attn_implementation == NAME:
            enable(model)
        else:  # perhaps a name for each part
            _set_implementation(model, attn_implementation, *args, **kwargs)
            _check_and_adapt_switched(model)

    guards: dict[str, Any] = {
        "get_correct_attn_implementation": check_and_accept,
        "post_init": check_and_post_init,
        "set_attn_implementation": check_and_set,
    }
    for name, guard in guards.items():
        setattr(PreTrainedModel, name, functools.update_wrapper(guard, getattr(PreTrainedModel, name)))
    _keep_in_continuous_batching()


def _keep_in_continuous_batching() -> None:
    """Its manager would refuse the name, or switch the model to another."""
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switch_others(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(manager, model, *args, **kwargs)
        elif not model._supports_flash_attn:
            raise _refusal(model, "it needs an attention mask, and continuous batching would give it none")

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_others  # type: ignore[method-assign, assignment]
