"""The passes in plain PyTorch, for CPU tensors. They take a slab of queries at a time, so memory stays linear."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import Sizes
from .describe import softmax_scale
from .request import Options, Tensors, canonical, unpack

_SLAB_SCORES = 2**24
_INF = float("inf")


class _Segment(NamedTuple):
    """Sequences of equal lengths: the whole batch, or one sequence."""

    numbers: slice
    q_at: tuple[slice, slice]  # batch entries and rows, in (batch, positions, heads, dim)
    k_at: tuple[slice | Tensor, slice | Tensor]
    keys: Tensor  # positions in the sequence
    shift: int


class _Slab(NamedTuple):
    """Some queries of a segment. Tensors are (batch, KV heads, group, queries or keys, ...)."""

    segment: _Segment
    q_at: tuple[slice, slice]
    rows: slice  # within the sequence
    q: Tensor
    k: Tensor
    v: Tensor
    scores: Tensor
    cap_slope: Tensor | float
    dropout: Tensor | float  # 0 or the rescale factor for each weight


def _bounds(offsets: Tensor, total: int) -> list[slice]:
    rows = offsets.clamp(0, total).tolist()
    return [slice(start, max(start, end)) for start, end in pairwise(rows)]


def _segments(tensors: Tensors, options: Options, sizes: Sizes) -> Iterator[_Segment]:
    q, k, _ = (canonical(tensor, options) for tensor in unpack(tensors))
    varlen, paged = "cu_seqlens_q" in tensors, "block_table" in tensors
    if varlen:
        q_rows = _bounds(tensors["cu_seqlens_q"], q.shape[1])
        k_rows = _bounds(tensors["cu_seqlens_k"], 2**31 - 1 if paged else k.shape[1])
    for numbers in [slice(n, n + 1) for n in range(sizes.batch)] if varlen or options.cached else [slice(None)]:
        n, rows, entry, start, length = numbers.start, slice(0, q.shape[1]), numbers, 0, sizes.keys
        if varlen:
            rows, entry, start, length = q_rows[n], slice(0, 1), k_rows[n].start, k_rows[n].stop - k_rows[n].start
        if "cache_seqlens" in tensors:
            length = max(int(tensors["cache_seqlens"][n]), 0) + options.appended
        length = min(length, sizes.keys) if paged or options.cached else length
        queries = rows.stop - rows.start
        shift = 0 if options.sdpa else length - queries
        begin = max(int(tensors["cache_leftpad"][n]), 0) if "cache_leftpad" in tensors else 0
        begin = max(begin, shift - options.left) if options.left >= 0 else begin
        end = min(length, queries + shift) if options.causal else length
        k_entry = int(tensors["cache_batch_idx"][n]) if "cache_batch_idx" in tensors else None
        if begin >= end or (k_entry is not None and not 0 <= k_entry < k.shape[0]):
            begin = end = 0
        keys = torch.arange(begin, end)
        k_at: tuple[slice | Tensor, slice | Tensor]
        if paged:
            pages = tensors["block_table"][n, keys // k.shape[1]].clamp(0, k.shape[0] - 1)
            k_at = pages[None], keys[None] % k.shape[1]
        else:
            k_at = (
                entry if k_entry is None or not end else slice(k_entry, k_entry + 1),
                slice(start + begin, start + end),
            )
        yield _Segment(numbers, (entry, rows), k_at, keys, shift)


def _grouped(tensor: Tensor, sizes: Sizes) -> Tensor:
    """(batch, heads, ...) as (batch, KV heads, group, ...)."""
    return tensor.unflatten(1, (sizes.kv_heads, -1 if tensor.numel() else tensor.shape[1] // sizes.kv_heads))


def _slabs(tensors: Tensors, options: Options, sizes: Sizes) -> Iterator[_Slab]:
    q, k, v = (canonical(tensor, options) for tensor in unpack(tensors))
    wide = torch.promote_types(q.dtype, torch.float32)
    generator = torch.Generator()
    if options.dropout:
        generator.manual_seed(hash(tuple(tensors["seed"].tolist())))
    mask = tensors.get("attn_mask")
    if mask is not None:
        mask = _grouped(mask.expand(sizes.batch, sizes.heads, sizes.queries, sizes.keys), sizes)

    def per_head(name: str, heads: int, numbers: slice) -> Tensor:
        return _grouped(tensors[name].to(wide).expand(sizes.batch, heads)[numbers], sizes)[..., None, None]

    for segment in _segments(tensors, options, sizes):
        keys, (entries, all_rows) = segment.keys, segment.q_at
        kv = [_grouped(tensor[segment.k_at].to(wide).transpose(1, 2), sizes) for tensor in (k, v)]
        for index, name in enumerate(("k_descale", "v_descale")):
            if name in tensors:
                kv[index] = kv[index] * per_head(name, sizes.kv_heads, segment.numbers)
        if mask is not None and (mask.shape[3] == 1 or mask.stride(3) == 0):  # padding may hold NaN
            shown = mask[:, :, :, 0, keys] if mask.dtype == torch.bool else mask[:, :, :, 0, keys] != -_INF
            kv = [tensor.where(shown.any(2, keepdim=True)[..., None], 0.0) for tensor in kv]
        step = max(16, _SLAB_SCORES // max(kv[0].shape[0] * sizes.heads * len(keys), 1))
        for start in range(all_rows.start, all_rows.stop, step):
            q_at = entries, slice(start, min(start + step, all_rows.stop))
            rows = slice(start - all_rows.start, q_at[1].stop - all_rows.start)
            q_slab = _grouped(q[q_at].to(wide).transpose(1, 2), sizes)
            scores = q_slab @ kv[0].mT * softmax_scale(options, sizes.head_dim)
            cap_slope: Tensor | float = 1.0
            if options.softcap:
                squashed = torch.tanh(scores / options.softcap)
                scores, cap_slope = squashed * options.softcap, 1 - squashed**2
            ahead = keys - (torch.arange(rows.start, rows.stop)[:, None] + segment.shift)
            if "alibi_slopes" in tensors:
                scores -= per_head("alibi_slopes", sizes.heads, segment.numbers) * ahead.abs()
            if mask is not None:
                part = mask[:, :, :, rows][..., keys]
                scores = scores.where(part, -_INF) if part.dtype == torch.bool else scores + part.to(wide)
            for distance, reach in ((-ahead, options.left), (ahead, 0 if options.causal else options.right)):
                if reach >= 0:
                    scores.masked_fill_(distance > reach, -_INF)
            dropout: Tensor | float = 1.0
            if options.dropout:
                kept = torch.rand(scores.shape, generator=generator, dtype=torch.float32) >= options.dropout
                dropout = kept.to(wide) * (1 / (1 - options.dropout) if options.dropout < 1 else 0.0)
            yield _Slab(segment, q_at, rows, q_slab, kv[0], kv[1], scores, cap_slope, dropout)


def _softmax(slab: _Slab, tensors: Tensors, sizes: Sizes) -> tuple[Tensor, Tensor]:
    """The weights and the log-sum-exp."""
    sinks = tensors.get("sinks", torch.tensor(-_INF)).to(slab.scores.dtype).expand(1, sizes.heads)
    sinks = _grouped(sinks, sizes)[..., None, None].expand(*slab.scores.shape[:-1], 1)
    logits = torch.cat([slab.scores, sinks], -1)
    lse = logits.logsumexp(-1, keepdim=True)
    return logits.softmax(-1)[..., :-1].where(lse != -_INF, 0.0), lse[..., 0]


def _row_values(tensor: Tensor, slab: _Slab) -> Tensor:
    """The slab's part of a ([batch,] heads, queries) tensor."""
    return (tensor if tensor.ndim == 3 else tensor[None])[slab.q_at[0], :, slab.q_at[1]]


def forward(options: Options, sizes: Sizes, tensors: Tensors) -> None:
    """The statistics are not needed here: the backward pass takes the softmax again."""
    out = canonical(tensors["out"].zero_(), options)
    if "statistics" in tensors:
        tensors["statistics"].zero_()
    if "lse" in tensors:
        tensors["lse"].copy_(tensors["sinks"].detach()[:, None] if "sinks" in tensors else torch.tensor(-_INF))
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for slab in _slabs(tensors, options, sizes):
            weights, lse = _softmax(slab, tensors, sizes)
            out[slab.q_at] = ((weights * slab.dropout) @ slab.v).flatten(1, 2).transpose(1, 2)
            if "lse" in tensors:
                _row_values(tensors["lse"], slab).copy_(lse.flatten(1, 2))


def backward(options: Options, sizes: Sizes, tensors: Tensors) -> None:
    delta = tensors["delta"].copy_(-tensors["d_lse"]) if "d_lse" in tensors else tensors["delta"].zero_()
    names = [name for name in ("d_q", "d_k", "d_v", "d_attn_mask") if name in tensors]
    sums = {name: torch.zeros_like(tensors[name], dtype=delta.dtype) for name in names}
    d_q, d_k, d_v = (canonical(t, options) for t in unpack({n[2:]: t for n, t in sums.items()}))
    scale = softmax_scale(options, sizes.head_dim)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for slab in _slabs(tensors, options, sizes):
            weights = _softmax(slab, tensors, sizes)[0]
            d_out = _grouped(canonical(tensors["d_out"], options)[slab.q_at].to(delta.dtype).transpose(1, 2), sizes)
            d_weights = d_out @ slab.v.mT * slab.dropout
            row_delta = _row_values(delta, slab).add_((weights * d_weights).sum(-1).flatten(1, 2))
            d_scores = weights * (d_weights - _grouped(row_delta, sizes)[..., None])
            if "d_attn_mask" in sums:
                _add_mask_gradient(sums["d_attn_mask"], d_scores.flatten(1, 2), slab)
            d_dots = d_scores * slab.cap_slope * scale
            d_q[slab.q_at] = (d_dots @ slab.k).flatten(1, 2).transpose(1, 2)
            d_k[slab.segment.k_at] += (d_dots.mT @ slab.q).sum(2).transpose(1, 2)
            d_v[slab.segment.k_at] += ((weights * slab.dropout).mT @ d_out).sum(2).transpose(1, 2)
    for name, total in sums.items():
        tensors[name].copy_(total)


def _add_mask_gradient(total: Tensor, d_scores: Tensor, slab: _Slab) -> None:
    total = total[(None,) * (4 - total.ndim)]
    total = total if total.shape[2] == 1 else total[:, :, slab.rows]
    if total.shape[3] == 1:
        total += d_scores.sum(3, keepdim=True).sum_to_size(total.shape)
    else:
        total.index_add_(3, slab.segment.keys, d_scores.sum_to_size(*total.shape[:3], d_scores.shape[3]))
