"""The one hook into PyTorch's scaled_dot_product_attention.

Where no one holds PyTorch's function yet, a Python function takes its place. Otherwise the hook goes into the
dispatcher, where every holder meets it, but which costs each call some microseconds more.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from ..core.counts import counts
from ..runtime import routes
from ..runtime.routes import Route
from .dispatcher import register

_NAME = "scaled_dot_product_attention"
_SETTINGS = ("dropout_p", "is_causal", "scale", "enable_gqa")
_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_CHOICE = torch.ops.aten._fused_sdp_choice.default
# PyTorch's back ends in the order of `SDPBackend`, each as its operator is named after `_scaled_dot_product_`.
MATH, FLASH, EFFICIENT, CUDNN = "attention_math", "flash_attention", "efficient_attention", "cudnn_attention"
_ON_A_GPU, _ON_THE_CPU = dict(enumerate((MATH, FLASH, EFFICIENT, CUDNN))), {0: MATH, 1: f"{FLASH}_for_cpu"}


class Arguments:
    """Those of one call. `tensors` are the query, the key, the value and perhaps the mask."""

    def __init__(self, tensors: tuple[Any, ...], settings: tuple[Any, ...]) -> None:
        self.tensors, self.settings = tensors, dict(zip(_SETTINGS, settings[1:], strict=True))
        self.is_plain = routes.is_plain(tensors)

    def backend(self, tensors: tuple[Tensor, ...] = ()) -> str:
        """The one that PyTorch would run, on the call's tensors or on others. It is empty if PyTorch would raise."""
        tensors = tensors or self.tensors
        key = torch.DispatchKey.CUDA if tensors[0].is_cuda else torch.DispatchKey.CPU
        # Going straight to the device's kernel, as PyTorch does, keeps the question from tracers and fake tensors.
        choose: Any = torch._fused_sdp_choice if self.is_plain else partial(_CHOICE._op_dk, key)
        try:
            return (_ON_A_GPU if tensors[0].is_cuda else _ON_THE_CPU).get(choose(*tensors, **self.settings), "")
        except (IndexError, RuntimeError, TypeError):
            return ""


# Given a call and the route that it would otherwise take, a client gives a route. A route gives the output first.
Client = Callable[[Arguments, Route], Route]
_clients: tuple[Client, ...] = ()
_hook = ExitStack()
_passed_on: tuple[tuple[Callable[[Any], bool], str], ...] = ()  # checks of the query, each with its reason
_MOST_PASSED_ON = 4  # Every other call pays for each of them.


def pass_on_all_like(query: Tensor, reason: str) -> None:
    """While there is one client, calls with such a query go to PyTorch at a glance, whatever their lengths."""
    global _passed_on
    if len(_clients) == 1:
        _passed_on = (routes.of_any_length(query), reason), *_passed_on[: _MOST_PASSED_ON - 1]


def _split(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[tuple[Tensor, ...], tuple[Any, ...]]:
    tensors = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    return tensors, (attn_mask is None, dropout_p, is_causal, scale, enable_gqa)


def arguments_of(*args: Any, **kwargs: Any) -> Arguments:
    """As the clients would get them."""
    tensors, settings = _split(*args, **kwargs)
    return Arguments(_cast(tensors, _autocast_dtypes(tensors)), settings)


def _hooked(pytorch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @routes.hidden_from_dynamo
    def attention(*args: Any, **kwargs: Any) -> Tensor:
        for fits, reason in _passed_on:
            if args and fits(args[0]) and forward_ad._current_level < 0:
                counts[reason] += 1
                return pytorch(*args, **kwargs)
        try:
            tensors, settings = _split(*args, **kwargs)
        except TypeError:  # PyTorch says what is wrong
            tensors = None
        # PyTorch's function hands a subclass or a mode this one, which they may then call again.
        if tensors is None or not _clients or _C._has_torch_function(tensors):
            return pytorch(*args, **kwargs)
        allowed = _C._get_flash_sdp_enabled(), _C._get_mem_efficient_sdp_enabled(), _C._get_cudnn_sdp_enabled()
        key = id(pytorch), _clients, settings, allowed, _C._get_math_sdp_enabled(), *_C._get_sdp_priority_order()
        if (route := routes.recall(key, tensors)) is None:
            route = _route(pytorch, arguments := Arguments(tensors, settings))
            if arguments.is_plain and routes.is_constant(settings):
                routes.remember(key, tensors, route)
        return route(*tensors)[0]

    return attention


def _route(pytorch: Callable[..., Tensor], arguments: Arguments) -> Route:
    tensors, settings = arguments.tensors, arguments.settings

    def route(*given: Tensor) -> tuple[Tensor]:
        return (pytorch(*given, **settings),)

    if not (arguments.is_plain or all(isinstance(tensor, Tensor) and not tensor.is_nested for tensor in tensors)):
        return route
    if _C._is_any_autocast_enabled() and any(casts := _autocast_dtypes(tensors)):
        return _casting_first(pytorch, casts, (len(tensors) == 3, *settings.values()))
    for client in _clients:
        route = client(arguments, route)  # type: ignore[assignment]
    return route


def _casting_first(pytorch: Callable[..., Tensor], casts: list[torch.dtype | None], settings: tuple[Any, ...]) -> Route:
    """The copies have the same layouts at every call, so they need no guard of their own."""
    then: Route | None = None

    def route(*given: Tensor) -> Any:
        nonlocal then
        cast = _cast(given, casts)
        then = then or _route(pytorch, Arguments(cast, settings))
        return then(*cast)

    return route


def _autocast_dtypes(tensors: tuple[Tensor, ...]) -> list[torch.dtype | None]:
    """What autocast would convert each tensor to, if anything. In place of PyTorch's function, this comes before it."""
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(kind):
        return [None] * len(tensors)
    kept = torch.float64, (dtype := torch.get_autocast_dtype(kind))
    return [dtype if x.is_floating_point() and x.dtype not in kept and x.device.type == kind else None for x in tensors]


def _cast(tensors: tuple[Tensor, ...], dtypes: list[torch.dtype | None]) -> tuple[Tensor, ...]:
    return tuple(tensor.to(dtype) if dtype else tensor for tensor, dtype in zip(tensors, dtypes, strict=True))


def join(client: Client, undo: ExitStack, innermost: bool = False) -> None:
    """The innermost client sees only the calls that the others leave to PyTorch."""
    is_first = not _clients
    _set_clients((client, *_clients) if innermost else (*_clients, client))
    if is_first:
        _install()
    undo.callback(lambda: _set_clients(tuple(other for other in _clients if other is not client)))


def _set_clients(clients: tuple[Client, ...]) -> None:
    global _clients, _passed_on
    _clients, _passed_on = clients, ()
    routes.known.clear()  # They hold both functions, and must not count as holders.
    if not clients:
        _hook.close()


def _install() -> None:
    """Code that holds a function may compare another with it, so one that is held is never replaced."""
    if functional.scaled_dot_product_attention is _pytorch and sys.getrefcount(_pytorch) <= _PYTORCH_REFERENCES:
        _put_in_place(_stand_in)
        torch.jit._builtins._register_builtin(_stand_in, f"aten::{_NAME}")
    if functional.scaled_dot_product_attention is _stand_in:
        _hook.callback(_withdraw)
    else:
        composite = _hooked(partial(_OPERATOR._op_dk, torch.DispatchKey.CompositeImplicitAutograd))
        for key in ("AutogradCUDA", "CUDA", "AutogradCPU", "CPU"):  # inference mode skips the autograd keys
            register(_OPERATOR, composite, key, _hook)


def _withdraw() -> None:
    if functional.scaled_dot_product_attention is _stand_in and sys.getrefcount(_stand_in) <= _STAND_IN_REFERENCES:
        _put_in_place(_pytorch)


def _put_in_place(function: Callable[..., Tensor]) -> None:
    for module in (functional, _C._nn):
        setattr(module, _NAME, function)


def is_pytorchs(function: object) -> bool:
    return function is _pytorch or function is _stand_in


_held_elsewhere = sys.getrefcount(getattr(_C._nn, _NAME)) - 4  # by neither module, nor `_add_docstr`, nor this line
_pytorch = getattr(_C._nn, _NAME)
_stand_in = wraps(_pytorch)(_hooked(_pytorch))
_PYTORCH_REFERENCES = sys.getrefcount(_pytorch) - _held_elsewhere
_STAND_IN_REFERENCES = sys.getrefcount(_stand_in) + 2  # with those of the two modules
