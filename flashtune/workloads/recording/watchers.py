"""Sees attention calls among the operators that a model runs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...core.problem import Problem
from ...explanation import request_of_operator
from ...runtime.describe import problem_of
from ..model_config import BATCH
from .weightless import without_values

aten = torch.ops.aten
_MASKING = (aten.add, aten.add_, aten.where, aten.masked_fill, aten.masked_fill_)


class FusedWatcher(TorchDispatchMode):
    """Notes the problem of each call of flashtune's operator."""

    def __init__(self) -> None:
        super().__init__()
        self.problems: list[Problem] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if request := request_of_operator(func, args):
            tensors, options = request
            tensors = {name: without_values(tensor) for name, tensor in tensors.items()}
            self.problems.append(problem_of(tensors, options, "forward"))
        return result


class UnfusedWatcher(FusedWatcher):
    """Also finds attention that a model computes itself: a batched matmul, masks, a softmax, and a second matmul."""

    def __init__(self) -> None:
        super().__init__()
        self._scores: tuple[int, ...] = ()  # the last batched matmul's (batch × heads, queries, keys, head dim)
        self._masks: list[Tensor] = []
        self._biased = False
        self._pending: Problem | None = None  # between the softmax and the second matmul

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = func.overloadpacket
        if operator in (aten.bmm, aten.baddbmm):
            self._matmul(args[-2].shape, args[-1].shape)
        elif operator in _MASKING and self._scores:
            self._masking([arg for arg in args if isinstance(arg, Tensor) and arg.shape[-2:] == self._scores[1:3]])
        elif operator in (aten._softmax, aten._safe_softmax) and self._scores:
            self._softmax(args[0].shape)
        elif operator is aten.bernoulli_ and self._pending:
            self._pending = replace(self._pending, dropout=round(1 - args[1], 6))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _matmul(self, left: torch.Size, right: torch.Size) -> None:
        if self._pending and left[2] == self._pending.keys:
            self.problems.append(replace(self._pending, v_dim=right[2]))
        self._scores, self._pending = (left[0], left[1], right[2], left[2]), None
        self._masks, self._biased = [], False

    def _masking(self, operands: list[Tensor]) -> None:
        self._masks += [operand for operand in operands if not operand.is_meta]
        self._biased |= sum(operand.is_meta for operand in operands if operand.is_floating_point()) > 1

    def _softmax(self, shape: torch.Size) -> None:
        count, queries, keys, dim = self._scores
        if shape[-2:] != (queries, keys) or shape.numel() != count * queries * keys:
            return
        heads = shape[-3] if len(shape) > 3 else max(count // BATCH, 1)
        problem = Problem("forward", "float32", count // heads, heads, heads, queries, keys, dim, dim)
        self._pending = replace(problem, window=self._window(queries, keys), mask="dense" if self._biased else "none")

    def _window(self, queries: int, keys: int) -> tuple[int, int]:
        """The last query shows the window's size to the left, and the first one its size to the right."""
        if queries not in (1, keys):
            return -1, -1
        rows = [mask.flatten(0, -2) for mask in self._masks]
        left = min((_visible(row[-1].flip(0)) for row in rows), default=keys)
        right = min((_visible(row[0]) for row in rows), default=keys) if queries > 1 else 1
        return left - 1 if left < keys else -1, right - 1 if right < keys else -1


def _visible(row: Tensor) -> int:
    """How many keys a query sees, its own being the first. True hides a key in some models and shows it in others."""
    shown = row > -1e3 if row.is_floating_point() else row
    return int((shown == shown[0]).sum())
