"""Puts the recorder around PyTorch's scaled_dot_product_attention.

Plain calls are watched from Python, and their backward passes through hooks on autograd's node. All others, such as
those of compiled graphs and of C++ code, are caught in the dispatcher by a *net* around the fused operators. The net
is slow, so it is taken down in a program that makes only plain calls.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from ..api.sdpa import read_arguments
from ..core.problem import Problem
from ..intercept import sdpa as hook
from ..intercept.dispatcher import Arguments, surround
from ..runtime import routes
from ..runtime.describe import problem_of
from .readers import mask_reader
from .recorder import Readers, Shape, Watch, never_raises, recorder

_PLAIN_CALLS = 48  # after so many with nothing caught, the net is taken down
_VIA = {
    "flash_attention": "sdpa fa2",
    "cudnn_attention": "sdpa cudnn",
    "efficient_attention": "sdpa efficient",
    "flash_attention_for_cpu": "sdpa cpu",
}
_MATH = "sdpa math"


class _Net(ExitStack):
    calls_left: float = 0  # before it is taken down
    thread = threading.local()  # `is_watched` says that the next fused operator belongs to a plain call

    def put_up(self, calls: float = inf) -> None:
        for stem, via in () if self.calls_left else _VIA.items():
            for suffix in ("", "_backward"):
                operator = getattr(torch.ops.aten, f"_scaled_dot_product_{stem}{suffix}").default
                surround(operator, functools.partial(self._catch, via, bool(suffix)), self)
        self.calls_left = calls

    def take_down(self) -> None:
        self.calls_left = 0
        self.close()

    def let_through(self, is_forward: bool) -> None:
        if is_forward and self.calls_left == 1:
            self.take_down()
        elif self.calls_left:
            self.calls_left -= is_forward
            self.thread.is_watched = True

    def _catch(self, via: str, backward: bool, arguments: Arguments, run: Callable[[], Any]) -> Any:
        if vars(self.thread).pop("is_watched", False):
            return run()
        self.calls_left, mask = inf, arguments.get("attn_mask", arguments.get("attn_bias"))
        tensors: Any = arguments["query"], arguments["key"], arguments["value"], *[mask] * (mask is not None)
        trains = backward or torch._C._any_requires_grad(*tensors)
        with _watch(_shape(tensors, arguments, via, backward, trains), tensors):
            return run()


_net = _Net()


def watch(undo: ExitStack) -> None:
    hook.join(_route, undo, innermost=True)
    multi_head = torch.ops.aten._native_multi_head_attention.default  # it calls SDPA from C++
    surround(multi_head, lambda _, run: (_net.put_up(), run())[1], undo)  # type: ignore[func-returns-value]
    _net.put_up(_PLAIN_CALLS)
    undo.callback(_net.take_down)


def _route(arguments: hook.Arguments, theirs: routes.Route) -> routes.Route:
    given, via = arguments.tensors, _VIA.get(arguments.backend(), _MATH)
    if not arguments.is_plain:
        _net.put_up()
        if via != _MATH or torch.jit.is_tracing():  # The math back end has no operator for the net to catch.
            return theirs
    trains = torch.is_grad_enabled() and torch._C._any_requires_grad(*given)
    forward = _shape(given, arguments.settings, via, False, trains)
    backward = _shape(given, arguments.settings, via, True, True) if trains else None

    def route(*tensors: Tensor) -> Any:
        with _watch(forward, tensors):
            if via != _MATH:
                _net.let_through(True)
            results = theirs(*tensors)
        if backward and results[0].grad_fn:
            _watch_backward(results[0].grad_fn, backward, via != _MATH)
        return results

    return route


def _watch_backward(node: Any, shape: Shape, is_fused: bool) -> None:
    """The math back end is made of many nodes, so its backward pass is counted but not timed."""
    while is_fused and "ScaledDotProduct" not in node.name():  # as when the head dim was padded
        node = node.next_functions[0][0]

    def before(_: Any) -> None:
        if is_fused and _net.calls_left:
            _net.let_through(False)
        if is_fused and shape.is_sampled:
            (watch := Watch(shape)).__enter__()
            after = torch._C._current_autograd_node().register_hook(lambda *_: (after.remove(), watch.__exit__())[1])  # type: ignore[attr-defined, func-returns-value]
        else:
            recorder.count(shape)

    node.register_prehook(before)


def _watch(shape: Shape | None, tensors: tuple[Tensor, ...]) -> Watch:
    if shape is None or len(tensors) < 4:
        return Watch(shape)
    return Watch(shape, lambda: Readers(mask=mask_reader(shape.problem, tensors[3])))


@never_raises
def _shape(tensors: tuple[Tensor, ...], settings: Arguments, via: str, backward: bool, trains: bool) -> Shape | None:
    """None for a call that does no work or has no one shape."""
    if tensors[0].is_meta or is_fake(tensors[0]) or not all(tensor.numel() for tensor in tensors):
        return None
    layouts = tuple((tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors)
    problem = _problem(layouts, float(settings.get("dropout_p", 0)), bool(settings.get("is_causal")), trains)
    return recorder.shape(replace(problem, pass_="backward") if backward else problem, via, tensors[0].device)


@functools.lru_cache(256)
def _problem(layouts: tuple[Any, ...], dropout: float, causal: bool, trains: bool) -> Problem:
    with _disable_current_modes():  # A tracer would record these operators.
        blanks = [torch.empty_strided(shape, strides, dtype=dtype, device="meta") for shape, strides, dtype in layouts]
        query, key, value, *mask = blanks
        tensors, options, _ = read_arguments(query, key, value, next(iter(mask), None), dropout, causal, None, True)
    return problem_of(tensors, options._replace(training=trains))
