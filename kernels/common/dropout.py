"""The dropout mask: a pure function of seed, sequence, head, query and key, so it is regenerated and never stored.

One Philox-2x32 call gives 16 bits to each of the four elements {i, i + 8} × {j, j + 8}. A thread holds exactly such
a square of an MMA accumulator whichever way round the tile lies, so the compiler merges the four calls into one,
in the forward pass and in the transposed backward pass alike. For that, blocks must start on multiples of 16.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Pointer

from .sequences import Batch, Sequence

ROUNDS = tl.constexpr(7)


class Dropout(NamedTuple):
    seed: tl.tensor  # three int32 from PyTorch's generator, on the device, so that a replayed graph draws anew
    threshold: tl.tensor  # 16-bit draws under this are dropped
    gain: tl.tensor  # 1 / (1 - rate), by which the kept elements are scaled


class Philox(NamedTuple):
    """The random numbers of one head of one sequence."""

    key: tl.tensor
    query_offset: tl.tensor
    key_offset: tl.tensor
    threshold: tl.tensor


def dropout_argument(call: Call) -> Dropout | None:
    if not (rate := call.problem.dropout):
        return None
    threshold = min(round(rate * 2**16), 2**16 - 1)
    return Dropout(Pointer(call.views["seed"]), threshold, 1 / (1 - rate) if rate < 1 else 0.0)


@triton.jit
def seed_philox(dropout: Dropout | None, batch: Batch, sequence: Sequence, head: tl.tensor) -> Philox:
    """Without dropout the result is a placeholder, since a tuple that a function returns cannot hold None."""
    philox = head
    if dropout is not None:
        key = (tl.load(dropout.seed) ^ (sequence.number * batch.heads + head)).to(tl.uint32, bitcast=True)
        query_offset = tl.load(dropout.seed + 1).to(tl.uint32, bitcast=True)
        key_offset = tl.load(dropout.seed + 2).to(tl.uint32, bitcast=True)
        philox = Philox(key, query_offset, key_offset, dropout.threshold.to(tl.uint32) << 16)
    return philox


@triton.jit
def kept(
    philox: Philox, first_query: tl.tensor, queries: tl.tensor, first_key: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """Which elements survive. `queries` and `keys` count from the block's start and broadcast to the tile."""
    x = philox.query_offset + first_query.to(tl.uint32) + (queries & -9).to(tl.uint32)
    y = philox.key_offset + first_key.to(tl.uint32) + (keys & -9).to(tl.uint32)
    key = philox.key
    for _ in tl.static_range(ROUNDS):
        product = x.to(tl.uint64) * 0xD256D193
        x, y = (product >> 32).to(tl.uint32) ^ key ^ y, product.to(tl.uint32)
        key = tl.add(key, 0x9E3779B9, sanitize_overflow=False)
    word = tl.where((queries & 8) == 0, x, y)
    return tl.where((keys & 8) == 0, word, word << 16) >= philox.threshold


@triton.jit
def with_gain(dropout: Dropout | None, x: tl.tensor) -> tl.tensor:
    """Scales by 1 / (1 - rate). Callers do that once to an accumulator, which is cheaper than to every block of P."""
    return x if dropout is None else x * dropout.gain
