"""Cuts the scores between two ranks' shards into blocks that are each one ordinary call."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

import torch

from ..runtime.request import Options, Tensors
from ._shards import chunks_of

_NO_LIMIT = 2**62


class Block(NamedTuple):
    queries: slice  # rows of the shard
    keys: slice  # rows of the visiting shard
    first_query: int  # in the whole sequence
    first_key: int
    left: int  # the window, as that call must be told it
    right: int
    offsets: list[int] | None  # of the documents in it, if there are several


class Pattern(NamedTuple):
    """Which keys the queries of the whole sequence see. `queries` and `keys` are the lengths of a chunk."""

    size: int
    queries: int
    keys: int
    options: Options
    offsets: list[int] | None

    def blocks(self, rank: int, visitor: int) -> Iterator[Block]:
        """For the queries of `rank` and the keys of `visitor`."""
        q_chunks, k_chunks = (enumerate(chunks_of("ring", holder, self.size)) for holder in (rank, visitor))
        for (q_place, q_chunk), (k_place, k_chunk) in product(q_chunks, k_chunks):
            if block := self._block(q_chunk, k_chunk, q_place, k_place):
                yield block

    def _block(self, q_chunk: int, k_chunk: int, q_place: int, k_place: int) -> Block | None:
        """Queries that see nothing and keys that none sees are cut off. Then both sides of its window are 0 or more."""
        shift = 2 * self.size * (self.keys - self.queries)  # from a query's row to its position
        left, right = self.options.left, 0 if self.options.causal else self.options.right
        left, right = (_NO_LIMIT if size < 0 else size for size in (left, right))
        q_begin, k_begin = q_chunk * self.queries + shift, k_chunk * self.keys
        q_end, k_end = q_begin + self.queries, k_begin + self.keys
        low, high, inner = self._documents(min(q_chunk, k_chunk), max(q_chunk, k_chunk))
        q_begin, q_end, k_begin, k_end = max(q_begin, low), min(q_end, high), max(k_begin, low), min(k_end, high)
        q_begin, k_begin = max(q_begin, k_begin - right), max(k_begin, q_begin - left)
        q_end, k_end = min(q_end, k_end + left), min(k_end, q_end + right)
        queries, keys, gap = q_end - q_begin, k_end - k_begin, q_end - k_end
        if queries <= 0 or keys <= 0:
            return None
        q_row, k_row = q_begin - shift - (q_chunk - q_place) * self.queries, k_begin - (k_chunk - k_place) * self.keys
        return Block(
            slice(q_row, q_row + queries),
            slice(k_row, k_row + keys),
            q_begin - shift,
            k_begin,
            left - gap if left - gap < keys - 1 else -1,
            right + gap if right + gap < queries - 1 else -1,
            [0, *(offset - q_begin for offset in inner), queries] if inner else None,
        )

    def _documents(self, early: int, late: int) -> tuple[int, int, list[int]]:
        """The positions of the documents that reach into both chunks, and the boundaries between those documents.

        Documents are contiguous, so only one can reach into two different chunks.
        """
        if self.offsets is None:
            return -_NO_LIMIT, _NO_LIMIT, []
        first = max(bisect_right(self.offsets, late * self.keys) - 1, 0)
        last = min(bisect_left(self.offsets, (early + 1) * self.keys), len(self.offsets) - 1)
        return self.offsets[first], self.offsets[last] if last > first else 0, self.offsets[first + 1 : last]


def packed(tensors: Tensors, options: Options, offsets: list[int]) -> tuple[Tensors, Options]:
    """A request with a batch of 1, as the packed batch of the documents in it."""
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32).to(tensors["q"].device, non_blocking=True)
    changed = {name: tensors[name][0] for name in "qkv"} | dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), cu_seqlens)
    if "alibi_slopes" in tensors:
        changed["alibi_slopes"] = tensors["alibi_slopes"].flatten()
    longest = max((end - start for start, end in pairwise(offsets)), default=0)
    return tensors | changed, options._replace(max_seqlen_q=longest, max_seqlen_k=longest)
