"""diffusers copies a mask for each head. That copy is deferred, and SDPA gets the one mask that all heads share."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from ...intercept.sdpa import is_pytorchs
from ...runtime.routes import hidden_from_dynamo
from .deferred import Deferred, Source, can_defer

_CLASSES = {"attention": "AttentionModuleMixin", "attention_processor": "Attention"}  # by module
_METHOD = "prepare_attention_mask"


def install(undo: ExitStack) -> None:
    """It runs after each of the two modules is imported."""
    for module, name in _CLASSES.items():
        layer = getattr(sys.modules.get(f"diffusers.models.{module}"), name, None)
        if (theirs := getattr(layer, _METHOD, None)) and not hasattr(theirs, "__wrapped__"):
            setattr(layer, _METHOD, _deferring(theirs))
            undo.callback(setattr, layer, _METHOD, theirs)


def _deferring(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(theirs)
    def prepare(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kwargs or len(args) != 3:
            return theirs(layer, *args, **kwargs)
        return _deferred(theirs, layer, *args)

    return prepare


@hidden_from_dynamo
def _deferred(theirs: Callable[..., Any], layer: Any, mask: Any, keys: int, batch: int) -> Any:
    is_shared = type(mask) is Tensor and mask.ndim == 3 and mask.shape[::2] == (batch, keys) and layer.heads > 1
    if not is_shared or mask.requires_grad or not can_defer(next(layer.parameters(), mask).data):
        return theirs(layer, mask, keys, batch)
    if torch.is_grad_enabled():  # The program may refill its own before the backward pass.
        mask = mask.clone()
    source = Source(mask[:, None], partial(theirs, layer, mask, keys, batch))
    return _Repeated.of(source, (batch * layer.heads, *mask.shape[1:]), mask.dtype, mask.device)


class _Repeated(Deferred):
    """(batch × heads, queries or 1, keys)"""

    @hidden_from_dynamo
    def view(self, *shape: Any, **kwargs: Any) -> Tensor:
        shared = self.source.description
        batch, _, rows, keys = shared.shape
        heads = len(self) // batch
        if kwargs or shape not in ((batch, heads, -1, keys), (batch, heads, rows, keys)):
            return self.source.read().view(*shape, **kwargs)
        whole, shape = self.source, (batch, heads, rows, keys)
        return _ByHead.of(Source(whole, lambda: whole.read().view(shape)), shape, shared.dtype, shared.device)


class _ByHead(Deferred):
    """(batch, heads, queries or 1, keys). Its description is the source of the mask that it is a view of."""

    @classmethod
    @hidden_from_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_pytorchs(function):
            return super().__torch_function__(function, types, args, kwargs)
        return function(*map(_shared, args), **{name: _shared(value) for name, value in (kwargs or {}).items()})


def _shared(argument: Any) -> Any:
    if not isinstance(argument, _ByHead):
        return argument
    whole = argument.source.description
    return whole.description if whole.values is None else argument.source.read()
