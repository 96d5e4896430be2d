"""Runs an indexer's own code, but leaves its scores unbuilt, and answers its `topk` with `topk_indices`.

The code is followed step by step: q · k, relu, the sum over the heads, the candidates, the top-k. A step that is not
known here gets real tensors, so the indexer then runs as it was written.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ....api.topk import topk_indices

_OPERATORS = "mul rmul truediv add radd sub rsub neg or ror and rand invert eq ne lt le gt ge getitem matmul".split()


@dataclass(frozen=True, eq=False)
class _Unbuilt:
    """A tensor that is computed only if a step needs its values."""

    build: Callable[[], Tensor]

    def follow(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], build: Callable[[], Any]) -> Any:
        """The result of a step that has this among its arguments, or None if the step is not known."""
        return None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            return getattr(self.build(), name)
        return lambda *args, **kwargs: _step(getattr(Tensor, name), (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _step(function, args, kwargs or {})


def _step(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def build() -> Any:
        real_args, real_kwargs = tree_map_only(_Unbuilt, lambda unbuilt: unbuilt.build(), (args, kwargs))
        return function(*real_args, **real_kwargs)

    first = next((one for one in args if isinstance(one, _Unbuilt)), None)
    result = None if first is None else first.follow(function.__name__.strip("_"), args, kwargs, build)
    return build() if result is None else result


def _operator(name: str) -> Callable[..., Any]:
    return lambda *args: _step(getattr(Tensor, name), args, {})


for _name in _OPERATORS:
    setattr(_Unbuilt, f"__{_name}__", _operator(f"__{_name}__"))


@dataclass(frozen=True, eq=False)
class _Outside(_Unbuilt):
    """The bool mask of the keys before `first`, or from `end` on. Both are (batch, queries, 1)."""

    first: Tensor | None = None
    end: Tensor | None = None

    def follow(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], build: Callable[[], Any]) -> Any:
        other = args[-1]
        if name == "or" and isinstance(other, _Outside) and self.end is None and other.first is None:
            return _Outside(build, self.first, other.end)
        return None


@dataclass(frozen=True, eq=False)
class _TopScores(_Unbuilt):
    """The scores of the chosen keys, which an indexer only compares with -inf to find the places left over."""

    indices: Tensor

    def follow(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], build: Callable[[], Any]) -> Any:
        return self.indices < 0 if name == "eq" and type(args[1]) is float and args[1] == -inf else None


@dataclass(frozen=True, eq=False)
class _Scores(_Unbuilt):
    """(batch, queries, heads, keys) until the heads are summed. A positive factor changes no choice, and is dropped."""

    q: Tensor
    k: Tensor
    stage: str = "dots"  # then "rectified", perhaps "weighted" or "one head", and "summed"
    weights: Tensor | None = None
    outside: _Outside | None = None

    @property
    def shape(self) -> torch.Size:
        heads = [] if self.stage == "summed" else [1 if self.stage == "one head" else self.q.shape[2]]
        return torch.Size([*self.q.shape[:2], *heads, self.k.shape[1]])

    @property
    def device(self) -> torch.device:
        return self.q.device

    def follow(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], build: Callable[[], Any]) -> Any:
        others, (batch, queries, heads, _) = [one for one in (*args, *kwargs.values()) if one is not self], self.q.shape
        only, stage = others[0] if len(others) == 1 else None, self.stage
        shape, number = only.shape if isinstance(only, Tensor) else None, only if type(only) in (int, float) else None
        if name in ("mul", "rmul", "truediv") and number is not None and 0 < number < inf:
            return replace(self, build=build)
        if name == "relu" and stage == "dots":
            return replace(self, build=build, stage="rectified")
        if name == "mul" and stage == "rectified" and shape == (batch, queries, heads, 1):
            return replace(self, build=build, stage="weighted", weights=only.squeeze(3))  # type: ignore[union-attr]
        if name == "matmul" and stage == "rectified" and args[0] is only and shape == (batch, queries, 1, heads):
            return replace(self, build=build, stage="one head", weights=only.squeeze(2))  # type: ignore[union-attr]
        is_sum = name == "sum" and stage in ("rectified", "weighted")
        if number in (2, -2) and (is_sum or (name == "squeeze" and stage == "one head")):
            return replace(self, build=build, stage="summed")
        if stage != "summed" or len(others) != 2 or type(others[1]) not in (int, float):
            return None
        if name == "masked_fill" and isinstance(others[0], _Outside) and others[1] == -inf and self.outside is None:
            return replace(self, build=build, outside=others[0])
        return self._top(others[0]) if name == "topk" and others[1] == -1 and others[0] > 0 else None

    def _top(self, count: int) -> tuple[_TopScores, Tensor]:
        rows, outside = self.q.shape[:2], self.outside or _Outside(self.build)
        limits = ((outside.first, 0), (outside.end, self.k.shape[1]))
        ends = [self.q.new_full((1,), default, dtype=torch.long) if end is None else end for end, default in limits]
        key_range = torch.cat([end.expand(*rows, 1) for end in ends], -1).int()
        weights = self.q.new_ones(()).expand(self.q.shape[:3]) if self.weights is None else self.weights
        indices = topk_indices(self.q, self.k, weights, count, key_range=key_range).long()
        places = indices.clamp(min=0)
        return _TopScores(lambda: self.build().gather(-1, places).masked_fill(indices < 0, -inf), indices), places


class _UnbuiltScores(TorchFunctionMode):
    """Finds where the scores and the mask of the candidates begin."""

    def __init__(self) -> None:
        super().__init__()
        self._widened: list[tuple[Tensor, torch.dtype]] = []
        self._scores: _Scores | None = None
        self._keys: Tensor | None = None  # their positions

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", "").strip("_"), kwargs or {}
        if len(args) == 2 and not kwargs and isinstance(args[0], Tensor) and isinstance(args[1], Tensor):
            left, right = args
            if name == "matmul" and left.ndim == right.ndim == 4 and right.shape[:2] == (len(left), 1):
                self._scores = _Scores(lambda: function(left, right), *self._narrowed(left, right))
                return self._scores
            if name in ("lt", "ge") and left is self._keys and right.ndim == 3 and right.shape[2] == 1:
                if not right.is_floating_point():
                    return _Outside(lambda: function(left, right), *((right, None) if name == "lt" else (None, right)))
        result = function(*args, **kwargs)
        if name == "float" and isinstance(result, Tensor):
            self._widened.append((result, args[0].dtype))
        elif name == "arange" and self._scores is not None and args == self._scores.shape[-1:]:
            self._keys = result
        return result

    def _narrowed(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Q and K in the 16 bits that they were widened from, which is exact, and six times as fast to multiply."""
        sources = {wide.untyped_storage()._cdata: dtype for wide, dtype in self._widened}
        dtype = torch.promote_types(*(sources.get(one.untyped_storage()._cdata, one.dtype) for one in (q, k)))
        self._widened.clear()
        return q.detach().to(dtype), k.detach()[:, 0].mT.to(dtype).contiguous()


def run_indexer(indexer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch.compile cannot follow unbuilt tensors, so it gets the indexer as it is."""
    if torch.compiler.is_compiling():
        return indexer(*args, **kwargs)
    with _UnbuiltScores():
        return indexer(*args, **kwargs)
