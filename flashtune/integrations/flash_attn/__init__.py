"""flash-attn's Python interface, while the switch is on.

The folder stand_in/ goes to the end of `sys.path`. So a real flash-attn is found first, and only its attention
functions are replaced.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

STAND_IN = str(Path(__file__).resolve().parent / "stand_in")
_INTERFACES = ("flash_attn.flash_attn_interface", "flash_attn_interface")


def offer(undo: ExitStack, take_over: Callable[[str, Callable[[ExitStack], None]], None]) -> None:
    sys.path.append(STAND_IN)
    undo.callback(_withdraw)
    for name in _INTERFACES:
        take_over(name, partial(_replace_if_real, name))


def _is_stand_in(module: object) -> bool:
    return str(getattr(module, "__file__", "")).startswith(STAND_IN)


def _withdraw() -> None:
    sys.path[:] = [path for path in sys.path if path != STAND_IN]
    for name in [name for name in sys.modules if name.startswith("flash_attn") and _is_stand_in(sys.modules[name])]:
        del sys.modules[name]


def _replace_if_real(name: str, undo: ExitStack) -> None:
    if not _is_stand_in(sys.modules[name]):
        from .real import replace_functions

        replace_functions(name, undo)
