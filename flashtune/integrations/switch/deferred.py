"""Masks that are built only if something reads them. Until then, attention can follow a cheaper description."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.callback import CallbackArgs, CallbackTrigger, callback_handler
from torch.nn import functional
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ...api.attend import is_captured
from ...intercept.sdpa import is_pytorchs
from ...runtime.routes import hidden_from_dynamo
from . import verdict

_PROPERTIES = "shape ndim dtype device layout is_cuda is_cpu is_meta is_nested is_sparse requires_grad grad_fn".split()
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.requires_grad.__set__),  # type: ignore[attr-defined]
    *(Tensor.is_floating_point, torch.is_floating_point),
}
_sources = WeakIdKeyDictionary()  # of the deferred masks that are alive, and of those that have become plain tensors
_has_met_dynamo = False


class Source:
    """A mask's description, and its values once they have been read."""

    def __init__(self, description: Any, build: Callable[[], Tensor]) -> None:
        self.description, self._build = description, build
        self.values: Tensor | None = None
        self._followers: set[int] = set()
        self._version = 0

    def read(self) -> Tensor:
        if self.values is None:
            with _disable_current_modes():  # The values outlive the tracer or the checkpoint that reads them first.
                self.values = self._build()
            self._version = 0 if self.values.is_inference() else self.values._version
        return self.values

    def holds_for(self, layer: object) -> bool:
        """Whether a layer is to follow the description.

        Whoever has read the mask may have changed it, or may hand a checkpoint a copy, so later layers take the values.
        But a checkpoint must repeat a layer as it ran before, so a layer that followed the description keeps to it.
        """
        if self.values is None:
            self._followers.add(id(layer))
            return True
        return id(layer) in self._followers and not self.values.is_inference() and self.values._version == self._version


class Deferred(Tensor):
    """A tensor that knows its shape, dtype and device. Any other use builds its values, and works on those."""

    source: Source

    @classmethod
    def of(cls, source: Source, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Any:
        mask: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.source = _sources[mask] = source
        if _become_plain not in callback_handler.start_callbacks:  # `torch.compiler.reset` drops it
            callback_handler.register_start_callback(_become_plain)
        return mask

    @classmethod
    @hidden_from_dynamo
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        if isinstance(mask := args[0] if args else None, Deferred) and _keeps(function, mask, args[1:], kwargs or {}):
            return mask
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    @hidden_from_dynamo
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """TorchScript and C++ code come here directly."""
        args, kwargs = tree_map_only(Deferred, lambda mask: mask.source.read(), (args, kwargs or {}))
        return function(*args, **kwargs)


def _keeps(function: Any, mask: Deferred, args: Any, kwargs: Any) -> bool:
    """Whether the call gives the mask as it is. Checkpoints, accelerate and `generate` make such calls."""
    if function is Tensor.to and not any(isinstance(other, Deferred) for other in (*args, *kwargs.values())):
        blank = torch.empty(0, dtype=mask.dtype, device=mask.device)
        return blank.to(*args, **kwargs) is blank
    return function in (Tensor.detach, Tensor.contiguous) and not kwargs


def source_of(mask: Tensor) -> Source | None:
    return mask.source if isinstance(mask, Deferred) else _sources.get(mask) if _has_met_dynamo else None


def can_bypass(like: Tensor) -> bool:
    """Whether attention on such a tensor would reach the switch, with nothing in between that expects to see it."""
    if verdict.early_refusal(like) or type(like) is not Tensor:
        return False
    if torch._C._is_torch_function_mode_enabled():
        if not all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack()):
            return False
    return is_pytorchs(functional.scaled_dot_product_attention) and torch._C._get_mem_efficient_sdp_enabled()


def can_defer(like: Tensor) -> bool:
    """For a model with this dtype and device. A CUDA graph must read the mask itself, which is refilled for replays."""
    if _has_met_dynamo or not can_bypass(like) or is_captured(like):
        return False
    is_half = like.element_size() == 2 or torch.is_autocast_enabled(like.device.type)
    return (is_half or verdict.INTERPRETED) and verdict.is_fast_in_every_pass(like.device)


def _become_plain(compilation: CallbackArgs) -> None:
    """Dynamo cannot trace a deferred mask. Those that are alive turn into plain tensors, and no more are made."""
    global _has_met_dynamo
    if compilation.callback_trigger == CallbackTrigger.DYNAMO:
        for mask, source in [item for item in _sources.items() if isinstance(item[0], Deferred)]:
            _has_met_dynamo, other = True, source.read().detach()
            # `torch.utils.swap_tensors` refuses a tensor that autograd has saved. Autograd gets `other` from now on.
            mask.__class__, other.__class__ = Tensor, type(mask)
            mask.__dict__, other.__dict__ = {}, vars(mask)
            torch._C._swap_tensor_impl(mask, other)
            _sources[other] = source


def install(undo: ExitStack) -> None:
    global _has_met_dynamo
    _has_met_dynamo = False
