"""Finds the line of the traced program that made a call."""

import functools
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .summary import OWN, TORCH_NN

_PLUMBING = {"torch", "flashtune", "flash_attn", "flash_attn_interface", "contextlib", "einops", "opt_einsum"}
_LIBRARY_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_HOOKS = ("torch.", "einops.", "flashtune.trace.", "flashtune.intercept.")
_TORCH_NN = ("torch.nn.modules.activation", "torch.nn.modules.transformer")
_LIBRARIES = ("transformers", "timm", "diffusers")  # even when they are run from a checkout


class Site(NamedTuple):
    line: str  # the innermost of the user's own files, or else of a library's
    caller: str  # who made the call: `OWN`, `TORCH_NN` or a library's name
    callers_line: str


@functools.cache
def _file(path: str, module: str) -> tuple[str, bool]:
    """A file's short name, or "" for PyTorch's, flashtune's and generated code; and whether it is the user's own."""
    is_generated = path.startswith("<") and module != "__main__"
    for folder in _LIBRARY_FOLDERS:
        if folder in path:
            return "" if module.partition(".")[0] in _PLUMBING else path.rpartition(folder)[2], False
    if is_generated or module.partition(".")[0] in _PLUMBING or path.startswith(_STANDARD_LIBRARY):
        return "", False
    return path.removeprefix(os.getcwd() + os.sep), True


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def call_site() -> Site:
    """Autograd's threads have none, and get empty strings."""
    caller = callers_line = ""
    for frame in _frames():
        name, is_own = _file(frame.f_code.co_filename, module := _module(frame))
        line, package = f"{name}:{frame.f_lineno}" if name else "", module.partition(".")[0]
        if not caller and module in _TORCH_NN:
            caller = TORCH_NN
        elif not caller and name:
            caller, callers_line = OWN if is_own and package not in _LIBRARIES else package, line
        callers_line = callers_line or line
        if is_own:
            return Site(line, caller, callers_line)
    return Site(callers_line, caller, callers_line)


def calling_instruction() -> tuple[CodeType, int] | None:
    """The innermost one outside PyTorch and the hooks, or None if that is flashtune's own."""
    frame = next(frame for frame in _frames() if not _module(frame).startswith(_HOOKS))
    return None if _module(frame).startswith("flashtune.") else (frame.f_code, frame.f_lasti)


def is_under_jit_trace() -> bool:
    """`torch.jit.is_tracing` will not do, since the tracer is paused while a kernel runs."""
    return any(_module(frame) == "torch.jit._trace" for frame in _frames())


def multi_head_arguments() -> dict[str, Any]:
    """Those of the nn.MultiheadAttention that is running, if one is."""
    frames = (frame for frame in _frames() if frame.f_code.co_name == "multi_head_attention_forward")
    return next((dict(frame.f_locals) for frame in frames), {})
