"""The cache append in plain PyTorch, for CPU tensors."""

import torch
from torch import Tensor

from ..core.call import Call
from .rotation import rotate_at


def append(call: Call, length: int, interleaved: bool, tensors: dict[str, Tensor]) -> None:
    """`length` is that of every sequence, unless there are `cache_seqlens`."""
    q, cache = tensors["q"], tensors["k"]
    batch, table = q.shape[0], tensors.get("block_table")
    capacity = cache.shape[1] * (1 if table is None else table.shape[1])
    given = tensors.get("cache_seqlens", torch.tensor(length)).expand(batch).long()[:, None]
    lengths, fits = given.clamp(0, capacity), (given >= 0) & (given + call.appended <= capacity)
    positions = lengths + torch.arange(call.appended)
    wide = torch.promote_types(q.dtype, torch.float32)
    new = {"k": tensors["new_k"].to(wide), "v": tensors["new_v"].to(wide)}
    if "rotary_cos" in tensors:
        queries, advances = q.shape[1], call.problem.window_size != (-1, -1)
        k_positions, q_positions = positions.clone(), lengths + torch.arange(queries) * advances
        if call.problem.draft:  # its tokens are the queries, and the last keys
            depths = draft_depths(tensors["draft_mask"].expand(batch, queries, queries))
            q_positions, shared = lengths + call.appended - queries + depths, min(queries, call.appended)
            k_positions[:, call.appended - shared :] = q_positions[:, queries - shared :]
        rotary = tensors["rotary_cos"], tensors["rotary_sin"], interleaved
        new["k"] = rotate_at(new["k"], k_positions.clamp(min=0), *rotary)
        tensors["rotated_q"].copy_(rotate_at(q, q_positions.clamp(min=0), *rotary))

    entries, rows = tensors.get("cache_batch_idx", torch.arange(batch)).long()[:, None].expand_as(positions), positions
    if table is not None and capacity:
        entries = table.gather(1, positions.clamp(max=capacity - 1) // cache.shape[1]).long()
        rows = positions % cache.shape[1]
    inside = fits & (entries >= 0) & (entries < cache.shape[0])
    for name, values in new.items():
        if f"{name}_descale" in tensors:
            values = values / tensors[f"{name}_descale"].expand(batch, cache.shape[2])[:, None, :, None]
        if cache.dtype == torch.float8_e4m3fn:
            values = values.clamp(-torch.finfo(cache.dtype).max, torch.finfo(cache.dtype).max)
        tensors[name][entries[inside], rows[inside]] = values[inside].to(cache.dtype)


def draft_depths(draft: Tensor) -> Tensor:
    """A token's ancestors are the others that it sees. Of two that see each other, the earlier one is the ancestor."""
    return (draft & ~draft.mT.triu()).sum(-1)
