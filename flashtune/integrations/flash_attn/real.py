"""Replaces the attention functions of a real flash-attn."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch

import flashtune

from ..switch import verdict
from . import version_3
from .low_level import NotTakenError


def replace_functions(interface: str, undo: ExitStack) -> None:
    """`flash_attn` itself has copies of its interface's functions, or is about to take them."""
    module, ours = sys.modules[interface], flashtune if "." in interface else version_3
    for name in [name for name in flashtune.__all__ if name.startswith("flash_attn")]:
        if hasattr(module, name) and hasattr(ours, name):
            theirs = getattr(module, name)
            either = _either(getattr(ours, name), theirs)
            _swap(interface, name, theirs, either)
            undo.callback(_swap, interface, name, either, theirs)


def _swap(interface: str, name: str, old: object, new: object) -> None:
    for module in map(sys.modules.get, {interface, interface.partition(".")[0]}):
        if getattr(module, name, None) is old:
            setattr(module, name, new)


def _either(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(theirs)
    def attention(*args: Any, **kwargs: Any) -> Any:
        q = args[0] if args else kwargs.get("q", kwargs.get("qkv"))
        if not isinstance(q, torch.Tensor):
            return theirs(*args, **kwargs)
        if not (reason := verdict.card_refusal(q.device)):
            try:
                return ours(*args, **kwargs)
            except (NotTakenError, TypeError, ValueError):  # each is raised before anything is written
                reason = verdict.UNSUPPORTED
        if not torch.compiler.is_compiling():
            verdict.passed_on(reason, q)
        return theirs(*args, **kwargs)

    return attention
