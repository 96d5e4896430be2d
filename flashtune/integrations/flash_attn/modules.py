"""Where the stand-in's files lie, and which of the loaded modules come from them."""

import functools
import sys
from pathlib import Path
from types import ModuleType

STAND_IN = Path(__file__).resolve().parent / "stand_in"


def is_stand_in(module: object) -> bool:
    return str(getattr(module, "__file__", "")).startswith(str(STAND_IN))


def take_out_modules() -> dict[str, ModuleType]:
    ours = {name: module for name in _module_names() if (module := sys.modules.get(name)) and is_stand_in(module)}
    for name in ours:
        sys.modules.pop(name, None)
    return ours


@functools.cache
def _module_names() -> list[str]:
    files = (file.relative_to(STAND_IN).with_suffix("") for file in STAND_IN.rglob("*.py"))
    return [".".join(file.parts).removesuffix(".__init__") for file in files]
