"""The mask object: a few numbers and vectors, which become a real mask for a model that needs one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...api.tracing import Traced
from ...cpu.formula import evaluate
from ...formulas.text import parse

_TENSORS = ("key_mask", "cache_lengths", "documents", "full")


@dataclass(eq=False)
class Pattern:
    """Stands in for a 4-D mask, from the model's mask function to its attention layers.

    Any use that a tensor allows gets the additive mask of eager attention. Every model accepts that form, whereas
    many expect a bool mask only if the implementation is named "sdpa".
    """

    shape: torch.Size  # (batch, 1, queries, keys)
    dtype: torch.dtype
    device: torch.device
    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    key_mask: Tensor | None = None  # bool, (batch, 1, 1, keys)
    used_keys: int | None = None  # if the rest of a static cache is still empty
    cache_lengths: Tensor | None = None  # the same, where it cannot be read without waiting for the GPU
    documents: Tensor | None = None  # offsets into the flattened batch
    function: Traced | None = None  # a mask_mod that overrides all the above
    full: Tensor | None = None  # a bool or additive mask that overrides all the above

    ndim = 4

    def dense(self) -> Tensor:
        """The additive mask. It is kept and attention follows it, since the model may write into it."""
        visible = self.visible() if self.full is None else self.full
        if visible.dtype == torch.bool:
            zero = torch.zeros((), dtype=self.dtype, device=self.device)
            visible = torch.where(visible, zero, torch.finfo(self.dtype).min)
        self.full = visible
        return visible

    def visible(self) -> Tensor:
        """The bool mask."""
        batch, _, queries, keys = self.shape
        if self.function is not None:
            return _evaluated(self.function, self.shape, self.device)
        used: Any = self.used_keys or keys
        if self.cache_lengths is not None:
            used = self.cache_lengths[:, None, None, None]
        positions = torch.arange(queries, device=self.device)[:, None] + (used - queries)
        columns = torch.arange(keys, device=self.device)
        left, right = self.window[0], 0 if self.causal else self.window[1]
        visible = torch.ones(self.shape, dtype=torch.bool, device=self.device)
        if left >= 0:
            visible &= columns >= positions - left
        if right >= 0:
            visible &= columns <= positions + right
        if self.documents is not None:
            tokens = torch.arange(batch * keys, device=self.device).view(batch, 1, 1, keys)
            document = torch.bucketize(tokens, self.documents, right=True)
            visible &= document == document.mT
        return visible if self.key_mask is None else visible & self.key_mask

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "Pattern":
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """As `Tensor.to`. accelerate calls it before each layer of a model that is split over devices."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if target.dtype != self.dtype:
            return self.dense().to(*args, **kwargs)
        if target.device == self.device:
            return self
        moved = {name: getattr(self, name).to(target.device) for name in _TENSORS if getattr(self, name) is not None}
        function = tree_map_only(Tensor, lambda tensor: tensor.to(target.device), self.function)
        return replace(self, device=target.device, function=function, **moved)

    def __getitem__(self, index: Any) -> Any:
        """The last queries alone, which Gemma 4 keeps for its shared KV layers, are still a pattern."""
        whole = slice(None)
        is_simple = self.full is None and self.documents is None and self.function is None
        if is_simple and isinstance(index, tuple) and len(index) == 4:
            rows = index[2]
            if all(isinstance(part, slice) for part in index) and index[0] == index[1] == index[3] == whole:
                if rows.stop is None and rows.step is None and isinstance(rows.start, int) and rows.start < 0:
                    batch, _, queries, keys = self.shape
                    return replace(self, shape=torch.Size((batch, 1, min(queries, -rows.start), keys)))
        return self.dense()[index]

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"the attention mask has no attribute {name!r}")
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = densify((args, kwargs or {}))
        return function(*args, **kwargs)


def _evaluated(function: Traced, shape: torch.Size, device: torch.device) -> Tensor:
    positions = (torch.arange(size, device=device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(shape))
    arguments, formula = dict(zip(("batch", "head", "query", "key"), positions, strict=True)), parse(function.text)
    values = evaluate([formula], arguments, dict(enumerate(function.tensors.values())), torch.float32)
    return values[formula].expand(shape)


def densify(values: Any) -> Any:
    """`values`, with a real mask in place of each pattern in its tuples, lists and dicts."""
    return tree_map_only(Pattern, Pattern.dense, values)


def _on_dense(name: str) -> Callable[..., Any]:
    return lambda pattern, *operands: getattr(pattern.dense(), name)(*densify(operands))


# Python looks operators up on the class, so they never reach `__getattr__`.
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "setitem", "iter", "array")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(Pattern, f"__{_name}__", _on_dense(f"__{_name}__"))
