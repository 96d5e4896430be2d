"""flash-attn's Python interface, while the switch is on.

A real flash-attn is always found first, and only its attention functions are replaced. Without one, the mode says
who finds the package in flash_attn/stand_in/.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Literal

from ..flash_attn.finder import Finder
from ..flash_attn.modules import STAND_IN, is_stand_in, take_out_modules
from ..flash_attn.on_request import watch_configs, watch_models

Mode = Literal["auto", "all", "none"]
_INTERFACES = ("flash_attn.flash_attn_interface", "flash_attn_interface")


def offer(mode: Mode, undo: ExitStack, take_over: Callable[[str, Callable[[ExitStack], None]], None]) -> None:
    if mode == "none":
        return
    undo.callback(_withdraw)
    if mode == "all":
        sys.path.append(str(STAND_IN))
    else:
        finder = Finder()
        finder.install(undo)
        take_over("transformers.configuration_utils", partial(watch_configs, finder))
        take_over("transformers.modeling_utils", partial(watch_models, finder))
    for name in _INTERFACES:
        take_over(name, partial(_replace_if_real, name))


def _withdraw() -> None:
    sys.path[:] = [path for path in sys.path if path != str(STAND_IN)]
    take_out_modules()


def _replace_if_real(name: str, undo: ExitStack) -> None:
    if not is_stand_in(sys.modules[name]):
        from .real_flash_attn import replace_functions

        replace_functions(name, undo)
