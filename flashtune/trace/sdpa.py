"""Puts the recorder around PyTorch's scaled_dot_product_attention.

Plain calls are watched from Python, and their backward passes through hooks on autograd's node. All others, such as
those of compiled graphs and of C++ code, are caught in the dispatcher by a net around the fused operators. The net is
taken down in a program that makes only plain calls, and goes up again before anything that may make others.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from ..api.sdpa import read_arguments
from ..integrations.switch.sdpa import asks_for_math
from ..intercept import sdpa as hook
from ..intercept.dispatcher import Arguments, surround
from ..runtime import routes
from ..runtime.describe import problem_of
from .net import Net
from .readers import mask_reader
from .recorder import Readers, Shape, Watch, before_backward, never_raises, recorder

_PLAIN_CALLS = 48  # after so many with nothing caught, the net is taken down
_VIA = {
    "flash_attention": "sdpa fa2",
    "cudnn_attention": "sdpa cudnn",
    "efficient_attention": "sdpa efficient",
    "flash_attention_for_cpu": "sdpa cpu",
}
_MATH = "sdpa math"
_FUSED = {
    getattr(torch.ops.aten, f"_scaled_dot_product_{stem}{suffix}").default: (via, bool(suffix))
    for stem, via in _VIA.items()
    for suffix in ("", "_backward")
}
# Each is first called when a program runs, or is about to run, a graph that calls SDPA with no Python in between.
_GRAPH_ENTRIES = (
    (torch._C.ScriptFunction, "__call__"),
    (torch._C.ScriptMethod, "__call__"),
    (torch.export.ExportedProgram, "module"),
)


class _Plain(threading.local):
    is_running = False


# The net lets a plain call through, since it is counted already. Its autograd node has this mark in its metadata.
_plain, _MARK = _Plain(), "flashtune trace"


def _catch(via: str, backward: bool, arguments: Arguments, run: Callable[[], Any]) -> Any:
    node: Any = torch._C._current_autograd_node() if backward else None
    if _plain.is_running or (node is not None and _MARK in node.metadata):
        return run()
    _net.put_up()
    mask = arguments.get("attn_mask", arguments.get("attn_bias"))
    tensors: Any = arguments["query"], arguments["key"], arguments["value"], *[mask] * (mask is not None)
    trains = backward or torch._C._any_requires_grad(*tensors)
    with _watch(_shape(tensors, arguments, via, backward, trains), tensors):
        return run()


_net = Net(_FUSED, lambda operator, undo: surround(operator, functools.partial(_catch, *_FUSED[operator]), undo))


def watch(undo: ExitStack) -> None:
    hook.join(_route, undo, innermost=True)
    surround(torch.ops.aten._native_multi_head_attention.default, _multi_head, undo)
    for owner, name in _GRAPH_ENTRIES:
        _put_up_before(owner, name, undo)
    _net.put_up(_PLAIN_CALLS)
    undo.callback(_net.take_down)


def _multi_head(_: Arguments, run: Callable[[], Any]) -> Any:
    """This operator calls SDPA from C++."""
    _net.put_up()
    return run()


def _put_up_before(owner: type, name: str, undo: ExitStack) -> None:
    """The method is replaced only until its first call."""
    method = vars(owner)[name]

    @routes.hidden_from_dynamo
    def first_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        setattr(owner, name, method)
        _net.put_up()
        return getattr(self, name)(*args, **kwargs)

    undo.callback(setattr, owner, name, method)
    setattr(owner, name, functools.wraps(getattr(owner, name))(first_call))


def _route(arguments: hook.Arguments, theirs: routes.Route) -> routes.Route:
    given, via = arguments.tensors, _VIA.get(arguments.backend(), _MATH)
    if not arguments.is_plain:
        _net.put_up()
        if via != _MATH or torch.jit.is_tracing():  # The math back end has no operator for the net to catch.
            return theirs
    trains = torch.is_grad_enabled() and torch._C._any_requires_grad(*given)
    forward = _shape(given, arguments.settings, via, False, trains)
    backward = _shape(given, arguments.settings, via, True, True) if trains else None
    if forward and via == _MATH and asks_for_math():
        recorder.note_math(forward)

    def route(*tensors: Tensor) -> Any:
        _net.count_down()
        _plain.is_running = True
        try:
            with _watch(forward, tensors):
                results = theirs(*tensors)
        finally:
            _plain.is_running = False
        if backward and results[0].grad_fn:
            _watch_backward(results[0].grad_fn, backward, via != _MATH)
        return results

    return route


@never_raises
def _watch_backward(node: Any, shape: Shape, is_fused: bool) -> None:
    """The math back end is made of many nodes, so its backward pass is counted but not timed."""
    while is_fused and "ScaledDotProduct" not in node.name():  # as when the head dim was padded
        node = node.next_functions[0][0]
    node.metadata[_MARK] = True
    node.register_prehook(functools.partial(before_backward, shape, is_fused))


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
    dropout, causal = float(settings.get("dropout_p", 0)), bool(settings.get("is_causal"))
    return _shape_of(layouts, dropout, causal, trains, via, backward, tensors[0].device)


@functools.lru_cache(256)
def _shape_of(
    layouts: tuple[Any, ...], dropout: float, causal: bool, trains: bool, via: str, backward: bool, where: torch.device
) -> Shape | None:
    with _disable_current_modes():  # A tracer would record these operators.
        blanks = [torch.empty_strided(shape, strides, dtype=dtype, device="meta") for shape, strides, dtype in layouts]
        query, key, value, *mask = blanks
        tensors, options, _ = read_arguments(query, key, value, next(iter(mask), None), dropout, causal, None, True)
    problem = problem_of(tensors, options._replace(training=trains))
    return recorder.shape(replace(problem, pass_="backward") if backward else problem, via, where)
