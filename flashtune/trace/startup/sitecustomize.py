"""Python imports this at start-up in every process that `flashtune trace` runs. It waits for torch to be imported."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


def _hook(name: str) -> None:
    try:
        if "flashtune" not in sys.modules and importlib.util.find_spec("flashtune") is None:  # another environment
            spec: Any = importlib.util.spec_from_file_location("flashtune", os.path.join(_PACKAGE, "__init__.py"))
            sys.modules["flashtune"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["flashtune"])
        getattr(importlib.import_module("flashtune.trace.hooks"), name)()
    except Exception as error:
        print(f"flashtune trace: cannot watch process {os.getpid()}: {error!r}", file=sys.stderr)


def _run_the_shadowed_sitecustomize() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != _HERE])
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    # By its path, since this process may have no flashtune, or another.
    _importing: Any = types.ModuleType("_flashtune_importing")
    importlib.machinery.SourceFileLoader(_importing.__name__, f"{_PACKAGE}/_importing.py").exec_module(_importing)
    _importing.when_imported("torch", lambda: _hook("watch_pytorch"))
    _importing.when_imported("flashtune.runtime.passes", lambda: _hook("watch_flashtune"))
    _importing.when_imported("torch.nn.attention.flex_attention", lambda: _hook("watch_flex_attention"))
    _importing.when_imported("torch._inductor.compile_fx", lambda: _hook("watch_inductor"))
    _run_the_shadowed_sitecustomize()
