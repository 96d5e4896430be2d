"""Runs code once another package has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any


class _ImportHook:
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[], object]]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not self.actions.get(name) or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            while module.__name__ == name and self.actions[name]:  # A loader may serve many modules.
                self.actions[name].pop(0)()

        spec.loader.exec_module = execute_and_act
        return spec


_hook = _ImportHook()


def when_imported(name: str, action: Callable[[], object]) -> Callable[[], None]:
    """Returns a function that cancels the action, if it has not run yet."""
    waiting = _hook.actions.setdefault(name, [])
    if name in sys.modules:
        action()
    else:
        waiting.append(action)
        if _hook not in sys.meta_path:
            sys.meta_path.insert(0, _hook)
    return lambda: waiting.remove(action) if action in waiting else None
