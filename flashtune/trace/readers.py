"""Reads a sampled call on the device: its lengths, its shared pages, and whether its mask is causal or padding."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..core.problem import Problem

_MOST_SCORES, _SCORES_AT_ONCE = 2**28, 2**26  # of one sequence, and of the temporaries
_HIDDEN = -9000.0  # older models add -10000 in place of -inf


def length_reader(problem: Problem, tensors: dict[str, Tensor], appended: int = 0) -> Callable[[], Tensor] | None:
    """It gives (2, batch): the real queries and keys of each sequence."""

    def stacked(keys: Tensor) -> Tensor:
        keys = keys.clamp(0, problem.keys).expand(problem.batch)
        return torch.stack([torch.full_like(keys, problem.queries), keys])

    def packed() -> Tensor:
        keys = tensors["cache_seqlens"] if "cache_seqlens" in tensors else tensors["cu_seqlens_k"].diff()
        return torch.stack([tensors["cu_seqlens_q"].diff(), keys]).clamp(min=0)

    if problem.varlen:
        return packed
    if "cache_seqlens" in tensors:
        return lambda: stacked(tensors["cache_seqlens"] + appended)
    if problem.mask == "keys" and tensors["attn_mask"].dtype == torch.bool:
        shape = problem.batch, problem.heads, problem.queries, problem.keys
        return lambda: stacked(tensors["attn_mask"].expand(shape)[:, 0, 0].sum(-1))
    return None


def sharing_reader(problem: Problem, tensors: dict[str, Tensor], appended: int = 0) -> Callable[[], Tensor] | None:
    """It gives (batch + 1,): how many of the cache's pages are read by no sequence, by one, by two and so on.

    Only whole pages count, within a sequence's window and before its own queries.
    """
    lengths = length_reader(problem, tensors, appended)
    if lengths is None or "block_table" not in tensors:
        return None

    def read() -> Tensor:
        (queries, keys), table, pages = lengths(), tensors["block_table"], len(tensors["k"])
        context = (keys - queries)[:, None]
        ends = torch.arange(1, table.shape[1] + 1, device=table.device) * problem.page_size
        is_read = (ends <= context) & (queries[:, None] > 0) & (table >= 0)
        if problem.window[0] >= 0:
            is_read &= ends > context - problem.window[0]
        readers = _histogram(table.where(is_read, pages), pages + 1)[:pages]
        return _histogram(readers, problem.batch + 1)

    return read


def _histogram(values: Tensor, bins: int) -> Tensor:
    """`torch.bincount` would wait for the GPU."""
    values = values.flatten().clamp(max=bins - 1)
    return values.new_zeros(bins).index_add_(0, values, torch.ones_like(values))


def mask_reader(problem: Problem, mask: Tensor | None) -> Callable[[], Tensor] | None:
    """It gives (is causal, is padding, the real tokens of each sequence...). None for a mask that cannot be either."""
    if mask is None or mask.ndim > 4 or problem.pass_ != "forward" or problem.queries != problem.keys:
        return None
    is_watched = torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()  # a tracer would record the reading
    return None if is_watched or problem.keys**2 > _MOST_SCORES else partial(_read, problem, mask)


def _read(problem: Problem, mask: Tensor) -> Tensor:
    mask = mask.detach()[(None,) * (4 - mask.ndim)]
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    if mask.shape[1] > 1:
        return torch.zeros(2, dtype=torch.int64)
    parts = mask[:, 0].expand(-1, -1, problem.keys).split(max(_SCORES_AT_ONCE // problem.keys**2, 1))
    kinds, tokens = zip(*map(_read_sequences, parts), strict=True)
    return torch.cat([torch.stack(kinds).all(0), torch.cat(tokens).expand(problem.batch)])


def _read_sequences(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The row of a padding token may see real keys, itself, or everything: models differ, and none uses its result."""
    seen = mask if mask.dtype == torch.bool else mask == 0
    adds_nothing = (seen | (mask < _HIDDEN)).all() if mask.is_floating_point() else seen.new_ones(())
    last = seen[:, -1:]
    if seen.shape[1] == 1:
        return torch.stack([seen.new_zeros(()), adds_nothing]), last[:, 0].sum(-1)
    real = torch.where(last.any(-1, keepdim=True), last, seen.diagonal(0, 1, 2)[:, None])
    triangle = torch.ones_like(seen[0]).tril()
    strays = (seen & ~real & ~(triangle & triangle.T)).any(-1) & ~seen.all(-1)
    fits = [torch.where(real[:, 0], (seen == pattern).all(-1), ~strays).all() for pattern in (real & triangle, real)]
    return torch.stack(fits) & adds_nothing, real[:, 0].sum(-1)
