"""The hot path: a call that was seen before goes straight to its *route*, a function that takes only the tensors.

A route holds for the settings in its key, for tensors of the same layouts, and for the same state of PyTorch.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from ..core.problem import LATENT_DIMS

Route = Callable[..., Any]
Kept = TypeVar("Kept")
Function = TypeVar("Function", bound=Route)

_FEWEST_KEPT, _MOST_KEPT, _MOST_OF_A_KEY = 512, 4096, 16
_PLAIN_CLASSES = (Tensor, torch.nn.Parameter)
_EXPORTING = torch.DispatchKey.PreDispatch
# In one C++ call, this compares tensors' classes, dtypes, devices, sizes, strides, requires_grad and dispatch keys.
# The keys include this thread's, so it also notices autocast, inference mode, dispatch modes, tracers and torch.func.
_guard: Any = partial(_C._dynamo.guards.TensorGuards, dynamic_dims_sizes=None, dynamic_dims_strides=None)
matmul_precision = partial(_C._get_fp32_precision_getter, "cuda", "matmul")


class Recent(OrderedDict[Any, list[Any]]):
    """A few values for each key, the newest first. It grows only when a key that was evicted comes back.

    A growing heap makes Python's garbage collector walk all of it, which takes tenths of a second. So under
    ever-changing lengths one key goes out for each that comes in.
    """

    def __init__(self, most_of_a_key: int = _MOST_OF_A_KEY) -> None:
        super().__init__()
        self._others, self._evicted = most_of_a_key - 1, deque[int](maxlen=_MOST_KEPT)

    def keep(self, key: Hashable, value: Any) -> None:
        others = self.get(key, [])
        if not others and len(self) >= _FEWEST_KEPT and (len(self) >= _MOST_KEPT or hash(key) not in self._evicted):
            self._evicted.append(hash(self.popitem(last=False)[0]))
        self[key] = [value, *others[: self._others]]


known = Recent()  # those of the policy in force


def hidden_from_dynamo(function: Function) -> Function:
    """Keeps torch.compile out of a function and all that it calls, as `torch.compiler.disable` does at a cost."""
    frames: Any = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_plain(tensors: Iterable[Any]) -> bool:
    """Whether nothing needs to see a custom op, so that the call can have a route."""
    if (
        torch.compiler.is_compiling()
        or _C._len_torch_dispatch_stack()
        or _C._is_tracing()
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (_C._is_torch_function_mode_enabled() and _C._dispatch_tls_is_dispatch_key_included(_EXPORTING))
    ):
        return False
    for tensor in tensors:
        # Sparse tensors have no storage, and neither have those that a vmap or another transform has wrapped.
        if type(tensor) not in _PLAIN_CLASSES or not _C._has_storage(tensor) or tensor.is_nested or tensor.is_meta:
            return False
        if tensor.is_neg() or tensor._is_zerotensor() or torch._is_functional_tensor(tensor):
            return False
    return True


def is_constant(settings: Iterable[Any]) -> bool:
    """Whether they can be a key. A tensor cannot, since it hashes by its identity and its value may change."""
    return all(value is None or isinstance(value, (bool, float, Real)) for value in settings)


def _full_key(key: Hashable, tensors: Sequence[Tensor]) -> Hashable:
    """With the state that the guard does not see, and two shapes, so that few routes share a key."""
    return (
        key,
        tensors[0].shape,
        tensors[-1].shape,
        _C.is_grad_enabled(),
        _C._is_any_autocast_enabled() and (torch.get_autocast_dtype("cuda"), torch.get_autocast_dtype("cpu")),
        _C._get_deterministic_algorithms() and 1 + _C._get_deterministic_algorithms_warn_only(),
        forward_ad._current_level,
        functional.scaled_dot_product_attention,  # `context_parallel` replaces it
    )


def recall(key: Hashable, tensors: Sequence[Any]) -> Any:
    """What was remembered, which is usually a route; or None."""
    if is_dynamo_compiling() or type(tensors[0]) not in _PLAIN_CLASSES:
        return None
    try:
        candidates = known.get(_full_key(key, tensors), ())
    except (AttributeError, RuntimeError, TypeError):  # what is no dense tensor has no shape, and a list has no hash
        return None
    for fits, misaligned, route in candidates:
        if fits(*tensors):
            found = 0
            for tensor in tensors:
                found += found + (tensor.data_ptr() & 15 != 0)
            if found == misaligned:
                return route
    return None


def remember(key: Hashable, tensors: Sequence[Tensor], route: Kept) -> Kept:
    """The key must settle how many tensors there are, and hold nothing that can change."""
    misaligned, latents = 0, []
    for tensor in tensors:
        misaligned += misaligned + (tensor.data_ptr() & 15 != 0)
        if tensor.ndim and tensor.shape[-1] in LATENT_DIMS:
            latents.append(tensor.dtype)
    # One guard refuses a tensor that it is given twice.
    fits = _guard(*tensors).check if len({*map(id, tensors)}) == len(tensors) else _each_fits(tensors)
    if tensors[0].dtype is torch.float32:
        fits = _and_unchanged(fits, lambda _: matmul_precision(), tensors)
    if len(latents) > len({*latents}):  # MLA's V may be a view of its K
        fits = _and_unchanged(fits, _first_at_each_address, tensors)
    known.keep(_full_key(key, tensors), (fits, misaligned, route))
    return route


def of_any_length(tensor: Tensor) -> Callable[[Any], bool]:
    """A guard that leaves out the strides, and all sizes but the last."""
    free = [None] * tensor.ndim
    return _guard(tensor, dynamic_dims_sizes=[[*free[1:], tensor.size(-1)]], dynamic_dims_strides=[free]).check


def _each_fits(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    guards = [_guard(tensor) for tensor in tensors]
    return lambda *given: all(map(type(guards[0]).check, guards, given))


def _and_unchanged(fits: Callable[..., bool], read: Callable[[Any], Any], tensors: Sequence[Tensor]) -> Any:
    seen = read(tensors)
    return lambda *given: fits(*given) and read(given) == seen


def _first_at_each_address(tensors: Sequence[Tensor]) -> list[int]:
    addresses = [*map(Tensor.data_ptr, tensors)]
    return [*map(addresses.index, addresses)]
