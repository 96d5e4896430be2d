"""Which tokens each rank holds."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ._group import Group

# A shard does not show which tokens it holds, so `check_order` goes by these notes of a group's members and a strategy.
_Order = tuple[tuple[int, ...], str]
_of_storages: WeakKeyDictionary[Any, _Order] = WeakKeyDictionary()
_since_last_check: dict[_Order, None] = {}


def chunks_of(strategy: str, rank: int, size: int) -> tuple[int, ...]:
    """The numbers of the equal chunks that a rank holds.

    On a ring an early chunk goes with a late one (a zigzag), so that under a causal mask all ranks have equal work.
    """
    if strategy not in ("ring", "ulysses"):
        raise ValueError(f"strategy is {strategy!r}; expected 'ring' or 'ulysses'")
    return (rank, 2 * size - 1 - rank) if strategy == "ring" else (rank,)


def chunk_length(name: str, length: int, chunks: int) -> int:
    if length % chunks:
        advice = "pad the whole sequence to a multiple of the ranks, or for a ring of twice the ranks"
        raise ValueError(f"{name} has length {length}, which does not divide into {chunks} equal chunks; {advice}")
    return length // chunks


def note_order(x: Tensor, ranks: Group, strategy: str) -> None:
    if not torch.compiler.is_compiling() and torch._C._has_storage(x):
        _of_storages[x.untyped_storage()] = ranks.members, strategy


def check_order(name: str, x: Tensor, ranks: Group, strategy: str) -> None:
    """Raises if `x` is a shard for another strategy.

    Most tensors are computed from shards, as q is from tokens. Those are judged by the shards that the program still
    holds or has just taken. If there are none, it cuts its own.
    """
    own = _of_storages.get(x.untyped_storage()) if torch._C._has_storage(x) else None
    orders = [own] if own else [*_of_storages.values(), *_since_last_check]
    _since_last_check.clear()
    taken = {used for members, used in orders if members == ranks.members}
    if taken and strategy not in taken and ranks.size > 1:
        raise ValueError(
            f"strategy is {strategy!r}, but {name} comes from shards for {taken.pop()!r}, which hold other tokens; "
            "pass the same strategy to shard, attention and unshard"
        )


def shard(x: Tensor, dim: int = 1, *, group: Any = None, strategy: str = "ring") -> Tensor:
    """This rank's share of `x` along `dim`. Shard tokens, labels and position ids alike."""
    ranks = Group(group)
    chunks = chunks_of(strategy, ranks.rank, ranks.size)
    length = chunk_length(f"axis {dim}", x.size(dim), len(chunks) * ranks.size)
    share = torch.cat([x.narrow(dim, chunk * length, length) for chunk in chunks], dim)
    _since_last_check[ranks.members, strategy] = None
    note_order(share, ranks, strategy)
    return share


@torch._disable_dynamo
def unshard(x: Tensor, dim: int = 1, *, group: Any = None, strategy: str = "ring") -> Tensor:
    """The whole tensor on every rank, from each rank's shard.

    A shard's gradient is its part of this rank's gradient of the whole, which is right if all ranks take the same loss.
    """
    ranks = Group(group)
    with ranks.agreeing(x) as alike:
        length = chunk_length(f"axis {dim}", x.size(dim), len(chunks_of(strategy, 0, ranks.size)))
        check_order("x", x, ranks, strategy)
        alike |= {"the shape": tuple(x.shape), "the dtype": x.dtype, "dim": dim % x.ndim, "strategy": strategy}
    shards = ranks.all_gather(x)
    shards[ranks.rank] = x
    chunks = {
        chunk: held.narrow(dim, place * length, length)
        for rank, held in enumerate(shards)
        for place, chunk in enumerate(chunks_of(strategy, rank, ranks.size))
    }
    return torch.cat([chunks[chunk] for chunk in sorted(chunks)], dim)
