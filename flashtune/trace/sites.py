"""Finds the line of the traced program that made a call."""

import functools
import os
import sys
from types import FrameType

_PLUMBING = {"torch", "flashtune", "flash_attn", "flash_attn_interface", "contextlib"}
_LIBRARY_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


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


def call_site() -> str:
    """The innermost line of the user's own files, or else of a library's. Autograd's threads have neither."""
    frame: FrameType | None = sys._getframe(1)
    in_a_library = ""
    while frame is not None:
        name, is_own = _file(frame.f_code.co_filename, frame.f_globals.get("__name__") or "")
        if is_own:
            return f"{name}:{frame.f_lineno}"
        if name and not in_a_library:
            in_a_library = f"{name}:{frame.f_lineno}"
        frame = frame.f_back
    return in_a_library
