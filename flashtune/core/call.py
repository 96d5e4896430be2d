"""One call as a kernel sees it: the problem, and where its tensors lie. Addresses come only at launch."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from .problem import ITEM_BYTES, LATENT_DIMS, Problem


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

    def select(self, axis: int, index: int) -> "View":
        axis %= len(self.shape)
        step = index * self.strides[axis] * self.item_bytes
        shape, strides = (values[:axis] + values[axis + 1 :] for values in (self.shape, self.strides))
        return View(self.buffer, self.dtype, shape, strides, self.offset + step, self.aligned and step % 16 == 0)

    def columns(self, first: int, end: int) -> "View":
        step = first * self.strides[-1] * self.item_bytes
        shape, aligned = (*self.shape[:-1], end - first), self.aligned and step % 16 == 0
        return self._replace(shape=shape, offset=self.offset + step, aligned=aligned)

    def expand(self, shape: tuple[int, ...]) -> "View":
        """Broadcast to `shape`."""
        added = len(shape) - len(self.shape)
        axes = zip(self.shape, self.strides, shape[added:], strict=True)
        strides = (stride if size == wanted else 0 for size, stride, wanted in axes)
        return self._replace(shape=shape, strides=(0,) * added + tuple(strides))

    def without_idle_strides(self) -> "View":
        """An outer axis of size 1 gets stride 0, so that its stride cannot spoil the alignment."""
        outer = (0 if size == 1 else stride for size, stride in zip(self.shape[:-1], self.strides, strict=False))
        return self._replace(strides=(*outer, *self.strides[-1:]))


@dataclass(frozen=True)
class Call:
    """`views` holds the tensors that are present, inputs and outputs, by name.

    q, k, v, out and their gradients are (batch, positions, heads, dim). A packed batch has a batch axis of 1, and
    a paged cache is (pages, page_size, heads, dim). A score term's tensor goes by its argument's name, broadcast to
    its axes. docs/kernels.md lists the other names.
    """

    problem: Problem
    views: Mapping[str, View]
    scale: float
    top_left: bool = False  # query 0 stands at key 0, rather than the last query at the last key
    appended: int = 0  # keys to add to each of `cache_seqlens`
    splits: int = 0  # the caller's wish for the number of KV splits; 0 leaves it to the config
    key_splits: int = 0  # of a forward pass, whose results then have a batch entry for each split of each sequence
    each_query: bool = False  # Each query of q is a sequence of the problem, with keys of its own.
    invariant: bool = False  # a sequence's results must have the same bits in any batch
    beside_prefill: bool = False  # a decode pass that leaves longer sequences, and rows of none, to a forward pass
    shares_sms: bool = False  # and that pass runs meanwhile, on the SMs that this one leaves idle
    tf32: bool = False  # PyTorch's settings allow fp32 operands to be rounded to TF32

    @property
    def has_values_in_keys(self) -> bool:
        """Whether V is K's first 512 columns, as in MLA's cache."""
        k, v = self.views["k"], self.views["v"]
        return self.problem.v_dim == LATENT_DIMS[1] and (v.buffer, v.offset) == (k.buffer, k.offset)
