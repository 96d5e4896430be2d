"""Python imports this at start-up in every process that `flashtune trace` runs. It waits for torch to be imported."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))
_HOOKS = {"torch": "watch_pytorch", "flashtune.runtime.passes": "watch_flashtune"}


def _hook(name: str) -> None:
    try:
        if "flashtune" not in sys.modules and importlib.util.find_spec("flashtune") is None:  # another environment
            spec: Any = importlib.util.spec_from_file_location("flashtune", os.path.join(_PACKAGE, "__init__.py"))
            sys.modules["flashtune"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["flashtune"])
        getattr(importlib.import_module("flashtune.trace.hooks"), name)()
    except Exception as error:
        print(f"flashtune trace: cannot watch process {os.getpid()}: {error!r}", file=sys.stderr)


class _Watcher:
    """Runs a hook right after a module's own code."""

    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _HOOKS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_hook(module: Any) -> None:
                execute(module)
                if name in _HOOKS:
                    _hook(_HOOKS.pop(name))

            spec.loader.exec_module = execute_and_hook
        return spec


def _run_the_shadowed_sitecustomize() -> None:
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != _HERE])
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Watcher())
    _run_the_shadowed_sitecustomize()
