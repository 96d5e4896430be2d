"""The dropout mask: a pure function of seed, sequence, head, query and key, so it is regenerated and never stored.

One Philox-2x32 call gives 16 bits to each of the four elements {i, i + 8} × {j, j + 8}. A thread holds exactly such
a square of a tensor-core accumulator whichever way round the tile lies, so the compiler merges the four calls into one,
in the forward pass and in the transposed backward pass alike. For that, tiles must start on multiples of 16.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Pointer

ROUNDS = tl.constexpr(7)


class Dropout(NamedTuple):
    seed: Any  # three int32 from PyTorch's generator, on the device, so that a replayed graph draws anew
    threshold: Any  # 16-bit draws under this are dropped
    rescale: Any


class Stream(NamedTuple):
    """The random numbers of one head."""

    key: Any
    query_offset: Any
    key_offset: Any
    threshold: Any


def dropout_argument(call: Call) -> Dropout | None:
    rate = call.problem.dropout
    if not rate:
        return None
    return Dropout(
        Pointer(call.views["seed"]), min(round(rate * 2**16), 2**16 - 1), 1 / (1 - rate) if rate < 1 else 0.0
    )


@triton.jit
def open_stream(dropout: Dropout, flat_head: tl.tensor) -> Stream:
    """`flat_head` numbers the heads of the whole batch."""
    key = (tl.load(dropout.seed) ^ flat_head).to(tl.uint32, bitcast=True)
    query_offset = tl.load(dropout.seed + 1).to(tl.uint32, bitcast=True)
    key_offset = tl.load(dropout.seed + 2).to(tl.uint32, bitcast=True)
    return Stream(key, query_offset, key_offset, dropout.threshold.to(tl.uint32) << 16)


@triton.jit
def kept(
    stream: Stream, first_query: tl.tensor, queries: tl.tensor, first_key: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """Which elements survive. `queries` and `keys` count from the tile's corner and broadcast to the tile."""
    x = stream.query_offset + first_query.to(tl.uint32) + (queries & -9).to(tl.uint32)
    y = stream.key_offset + first_key.to(tl.uint32) + (keys & -9).to(tl.uint32)
    key = stream.key
    for _ in tl.static_range(ROUNDS):
        product = x.to(tl.uint64) * 0xD256D193
        x, y = (product >> 32).to(tl.uint32) ^ key ^ y, product.to(tl.uint32)
        key = tl.add(key, 0x9E3779B9, sanitize_overflow=False)
    word = tl.where((queries & 8) == 0, x, y)
    return tl.where((keys & 8) == 0, word, word << 16) >= stream.threshold
