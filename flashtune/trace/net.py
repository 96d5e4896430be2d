"""Dispatcher hooks that are kept only while they catch something, since each costs a call some microseconds."""

import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from math import inf
from typing import Any

import torch

KEY = torch.DispatchKey.BackendSelect  # Every call passes it, after autograd and just before the device's kernel.


class Net:
    """`hook` registers one operator's hook under `KEY`, and leaves the way to undo that on the stack it is given."""

    def __init__(self, operators: Iterable[Any], hook: Callable[[Any, ExitStack], None]) -> None:
        self._operators, self._hook, self._lock = list(operators), hook, threading.RLock()
        self._hooks: ExitStack | None = None
        self._calls_left: float = 0
        # A thread may be inside a hook, waiting for the GIL, when another takes it down. So none is ever freed.
        self._kernels: list[Any] = []

    def put_up(self, calls: float = inf) -> None:
        """It stays up for at least so many calls of `count_down`."""
        with self._lock:
            self._calls_left = max(self._calls_left, calls)
            if self._hooks is None:
                self._hooks = ExitStack()
                for operator in self._operators:
                    self._hook(operator, self._hooks)
                    self._kernels.append(torch.library.get_kernel(operator, KEY.name))

    def count_down(self) -> None:
        if 0 < self._calls_left < inf:
            with self._lock:
                self._calls_left -= 1
                if self._calls_left <= 0:
                    self.take_down()

    def take_down(self) -> None:
        with self._lock:
            hooks, self._hooks, self._calls_left = self._hooks, None, 0
            if hooks is not None:
                hooks.close()
