"""Replaces the attention functions of a real flash-attn."""

import fnmatch
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch

from ...api import flash_attn as version_2
from ...intercept.flash_style import read
from ..flash_attn import version_3
from ..flash_attn.low_level import NotTakenError
from . import verdict


def replace_functions(interface: str, undo: ExitStack) -> None:
    """`flash_attn` itself has copies of its interface's functions, or is about to take them."""
    module, ours = sys.modules[interface], version_2 if "." in interface else version_3
    for name in [*fnmatch.filter(vars(ours), "flash_attn_*func"), "flash_attn_with_kvcache"]:
        if (theirs := getattr(module, name, None)) and _returns_the_same(theirs):
            either = _either(getattr(ours, name), theirs)
            _swap(interface, name, theirs, either)
            undo.callback(_swap, interface, name, either, theirs)


def _returns_the_same(theirs: Callable[..., Any]) -> bool:
    """Early releases of FlashAttention-3 have no argument to ask for the LSE, and always return it."""
    return not {"return_attn_probs", "return_softmax_lse"}.isdisjoint(inspect.signature(theirs).parameters)


def _swap(interface: str, name: str, old: object, new: object) -> None:
    for module in map(sys.modules.get, {interface, interface.partition(".")[0]}):
        if getattr(module, name, None) is old:
            setattr(module, name, new)


def _either(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    names = [*inspect.signature(theirs).parameters]

    @wraps(theirs)
    def attention(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)  # by name, since the order differs between releases
        if not isinstance(q := given.get("q", given.get("qkv")), torch.Tensor):
            return theirs(*args, **kwargs)
        is_compiling = torch.compiler.is_dynamo_compiling()
        try:
            if is_compiling:
                reason = "" if verdict.is_fast_in_every_pass(q.device) else verdict.UNSUPPORTED
            else:
                tensors, options = read(given)
                reason = verdict.early_refusal(*tensors.values()) or verdict.refusal(tensors, options, False)
            if not reason:
                return ours(**given)
        except (NotTakenError, TypeError, ValueError):  # each is raised before anything is written
            reason = verdict.UNSUPPORTED
        if not is_compiling:
            verdict.passed_on(reason, q)
        return theirs(*args, **kwargs)

    return attention
