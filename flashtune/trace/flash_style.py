"""Puts the recorder around functions with flash-attn's arguments: its three versions', and PyTorch's varlen_attn."""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..intercept.flash_style import read
from ..runtime import routes
from ..runtime.describe import problem_of
from .readers import length_reader, sharing_reader
from .recorder import Readers, Watch, never_raises, recorder

_PASSES = ("_flash_attn_forward", "_flash_attn_backward")
_VARLEN_PASSES = ("_flash_attn_varlen_forward", "_flash_attn_varlen_backward")
# By module: its name among bench's peers, and the functions that its every call passes through once.
_INTERFACES = {
    "torch.nn.attention.varlen": ("torch-varlen", ("_varlen_attn", "_varlen_attn_out", "_varlen_attn_backward")),
    "flash_attn.flash_attn_interface": ("flash-attn-2", (*_PASSES, *_VARLEN_PASSES, "flash_attn_with_kvcache")),
    "flash_attn_interface": ("fa3", _PASSES),
    "flash_attn.cute.interface": ("fa4", ("_flash_attn_fwd", "_flash_attn_bwd")),
}


@never_raises
def _watch(via: str, backward: bool, arguments: dict[str, Any]) -> Watch | None:
    tensors, options = read(arguments)
    options = options._replace(training=backward or tensors["q"].requires_grad)
    key, inputs = (via, backward, options, *tensors), (*tensors.values(),)
    if (known := routes.recall(key, inputs)) is None:
        problem = problem_of(tensors, options, "backward" if backward else None)
        if not (problem.batch and problem.queries and problem.keys):
            return None
        known = routes.remember(key, inputs, recorder.shape(problem, via, inputs[0].device))
    posed = known.problem
    return Watch(known, lambda: Readers(length_reader(posed, tensors), sharing=sharing_reader(posed, tensors)))


def _watched(via: str, function: Callable[..., Any], declared: Callable[..., Any]) -> Any:
    names, backward = [*inspect.signature(declared).parameters], declared.__name__.endswith(("backward", "bwd"))

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        with _watch(via, backward, dict(zip(names, args, strict=False), **kwargs)) or Watch(None):
            return function(*args, **kwargs)

    return watched


def watch(interface: str) -> None:
    """A custom op's kernels are wrapped, so compiled code is seen too, and a call that the switch takes is not."""
    module, (via, names) = sys.modules[interface], _INTERFACES[interface]
    if Path(__file__).parents[1] in Path(module.__file__ or "").parents:  # the stand-in
        return
    for name, function in list(vars(module).items()):
        if name not in names:
            continue
        if kernels := getattr(function, "_backend_fns", None):
            kernels |= {key: _watched(via, kernel, function._init_fn) for key, kernel in kernels.items()}
        else:
            setattr(module, name, _watched(via, function, function))
