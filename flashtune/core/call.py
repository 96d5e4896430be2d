"""One call as a kernel sees it: the problem, and where its tensors lie. Addresses come only at launch."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from .problem import ITEM_BYTES, Problem


class View(NamedTuple):
    """A strided tensor that starts `offset` bytes into the buffer called `buffer`."""

    buffer: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    offset: int = 0
    aligned: bool = True  # the first element lies on a 16-byte boundary

    @classmethod
    def dense(cls, buffer: str, dtype: str, shape: tuple[int, ...], offset: int = 0) -> "View":
        return cls(buffer, dtype, shape, tuple(prod(shape[axis + 1 :]) for axis in range(len(shape))), offset)

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def rows_aligned(self) -> bool:
        """Whether every row is contiguous and starts on a 16-byte boundary, as wide loads and TMA need."""
        outer = zip(self.shape[:-1], self.strides[:-1], strict=True)
        steps_aligned = all(size == 1 or stride * self.item_bytes % 16 == 0 for size, stride in outer)
        return self.aligned and self.strides[-1] == 1 and steps_aligned

    def permute(self, *axes: int) -> "View":
        return self._replace(shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))


@dataclass(frozen=True)
class Call:
    """`views` holds the tensors that are present, inputs and outputs, by name.

    q, k, v, out and their gradients are (batch, positions, heads, dim). A packed batch has a batch axis of 1, and
    a paged cache is (pages, page_size, heads, dim). docs/kernels.md lists the other names.
    """

    problem: Problem
    views: Mapping[str, View]
    scale: float
    top_left: bool = False  # query 0 stands at key 0, rather than the last query at the last key
    appended: int = 0  # keys to add to each of `cache_seqlens`
    splits: int = 0  # the caller's wish for the number of decode splits; 0 leaves it to the config
