"""Lets a config file name the attention implementation "ftune", in a program that never imports `flashtune.hf`."""

import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from transformers.modeling_utils import PreTrainedModel


def install(undo: ExitStack) -> None:
    for name in ("get_correct_attn_implementation", "set_attn_implementation"):
        theirs = getattr(PreTrainedModel, name)
        setattr(PreTrainedModel, name, ours := _importing_first(name, theirs))
        undo.callback(_give_back, name, ours, theirs)


def _importing_first(name: str, theirs: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(theirs)
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        if "flashtune.hf" in sys.modules or "'ftune'" not in str((args, kwargs)):
            return theirs(model, *args, **kwargs)
        importlib.import_module("flashtune.hf")
        return getattr(PreTrainedModel, name)(model, *args, **kwargs)  # now behind that module's checks

    return method


def _give_back(name: str, ours: Any, theirs: Any) -> None:
    """`flashtune.hf` may have wrapped the method since, and its checks must stay."""
    if getattr(PreTrainedModel, name) is ours:
        setattr(PreTrainedModel, name, theirs)
