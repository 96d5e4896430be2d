"""Python imports this at start-up in every process under `flashtune trace`, `run` or `bench`. It imports no torch."""

import atexit
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_WATCHES = {
    "torch": "watch_pytorch",
    "torch.nn.attention.flex_attention": "watch_flex_attention",
    "torch._inductor.compile_fx": "watch_inductor",
}
_FLASH_STYLE = (
    "torch.nn.attention.varlen",
    "flash_attn.flash_attn_interface",
    "flash_attn_interface",
    "flash_attn.cute.interface",
)


def _call(module: str, function: str, *arguments: str) -> None:
    try:
        if "flashtune" not in sys.modules and importlib.util.find_spec("flashtune") is None:  # another environment
            spec: Any = importlib.util.spec_from_file_location("flashtune", os.path.join(_PACKAGE, "__init__.py"))
            sys.modules["flashtune"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["flashtune"])
        getattr(importlib.import_module(module), function)(*arguments)
    except Exception as error:
        print(f"flashtune: cannot attach to process {os.getpid()}: {error!r}", file=sys.stderr)


def _load(path: str) -> Any:
    """By its path, since this process may have no flashtune, or another."""
    module = types.ModuleType(f"_flashtune_{os.path.basename(path)}")
    importlib.machinery.SourceFileLoader(module.__name__, f"{_PACKAGE}/{path}.py").exec_module(module)
    return module


def _give_way() -> None:
    """The user's own sitecustomize takes this module's place. If there is none, `site` expects the ImportError."""
    sys.path[:] = [path for path in sys.path if path != _HERE]
    del sys.modules["sitecustomize"]
    importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    _importing = _load("_importing")
    if "FLASHTUNE_TRACE_DIR" in os.environ:
        for _module, _watch in _WATCHES.items():
            _importing.when_imported(_module, functools.partial(_call, "flashtune.trace.hooks", _watch))
        for _module in _FLASH_STYLE:
            _action = functools.partial(_call, "flashtune.trace.hooks", "watch_flash_style", _module)
            _importing.when_imported(_module, _action)
    if "FLASHTUNE_RUN_DIR" in os.environ:
        _mode = os.environ.get("FLASHTUNE_RUN_FLASH_ATTN", "auto")
        _call("flashtune", "enable", _mode)
        atexit.register(_call, "flashtune.program.hint", "name_the_flag", _mode)
    if _folder := os.environ.get("FLASHTUNE_BENCH_DIR"):
        # The switch's own hook is the one to join, since its actions must come first.
        _hooks = sys.modules.get("flashtune._importing", _importing)
        _hooks.when_imported("torch", lambda: _load("program/clock").Clock(_folder).watch())
    _give_way()
