"""Switches models to flashtune, and refuses those that would bypass it or come out wrong."""

import functools
import inspect
from typing import Any, TypeVar

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ._attention import attention
from ._masks import make_mask

Model = TypeVar("Model")

# A name that contains "flash" would go to transformers' loader for flash-attn.
NAME = "ftune"
_FUSED_FLAGS = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn", "_supports_attention_backend")


def _refusal(model: Any, reason: str) -> ValueError:
    return ValueError(f"flashtune cannot run {type(model).__name__}: {reason}. Keep its own attention implementation.")


def _check_class(model: Any) -> None:
    if not model._can_set_attn_implementation():
        raise _refusal(model, "it computes attention itself rather than through transformers' AttentionInterface")
    if _has_attention(model) and not any(getattr(model, flag, False) for flag in _FUSED_FLAGS):
        raise _refusal(
            model, "it supports only eager attention, so it does something that a fused kernel is not told of"
        )


def _has_attention(model: Any) -> bool:
    """Whether the file that defines the model, or one of its bases, looks attention functions up."""
    modules = (inspect.getmodule(kind) for kind in type(model).__mro__ if kind is not PreTrainedModel)
    return any(hasattr(module, "ALL_ATTENTION_FUNCTIONS") for module in modules)


def enable(model: Model) -> Model:
    """Make a transformers model use flashtune for all its attention, in training and in `generate`. Returns it.

    `model` may also be a module that wraps or holds such models. Raises ValueError, and changes nothing, if a part
    would bypass flashtune or give a wrong result.
    """
    members = model.modules() if hasattr(model, "modules") else ()
    parts: list[Any] = [module for module in members if isinstance(module, PreTrainedModel)]
    if not parts:
        raise TypeError(f"enable takes a transformers model, not {type(model).__name__}")
    for part in parts:
        _check_class(part)
    if not any(map(_has_attention, parts)):
        raise _refusal(parts[0], "it has no attention layer that transformers can switch")
    for part in parts:  # each by itself, since parts such as T5's stacks hold copies of the config
        part.set_attn_implementation(NAME)
    return model


def register() -> None:
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, make_mask)
    # When a model is loaded, transformers accepts any registered name without asking whether the model will use it.
    accept = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(accept)
    def check_and_accept(model: Any, requested_attention: Any, *args: Any, **kwargs: Any) -> str:
        if requested_attention == NAME:
            _check_class(model)
        return accept(model, requested_attention, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = check_and_accept  # type: ignore[method-assign, assignment]
