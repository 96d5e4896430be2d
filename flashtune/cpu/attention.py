"""The passes in plain PyTorch, for CPU tensors. They take a block of queries at a time, so memory stays linear."""

from collections.abc import Iterator
from math import inf, log, nan
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.call import Call
from ..core.score_terms import MASK
from .append import draft_depths
from .functions import add_captured_gradients, apply_functions, finite_keys

_SCORES_IN_A_BLOCK = 2**24
_PER_SEQUENCE = ("cu_seqlens_q", "cache_seqlens", "cache_batch_idx", "cache_leftpad", "block_table")


class _Segment(NamedTuple):
    """Sequences of equal lengths: the whole batch, or one sequence."""

    numbers: slice
    q_at: tuple[slice, slice]  # batch entries and rows, in (batch, positions, heads, dim)
    k_at: tuple[slice | Tensor, slice | Tensor]
    keys: slice  # positions in the sequence
    shift: int  # from a query's row to its position
    stored: Tensor | None  # whether each key's page exists
    faulty: bool  # its metadata is bad, so its results are NaN


class QueryBlock(NamedTuple):
    """Some queries of a segment. Tensors are (batch, KV heads, group, queries or keys, ...)."""

    q_at: tuple[slice, slice]
    segment: _Segment
    scores_at: tuple[slice, ...]  # in (batch, heads, queries, keys)
    q: Tensor
    k: Tensor
    v: Tensor
    probabilities: Tensor
    row_max: Tensor
    log_sum: Tensor  # of the row's exp(score - row_max); -inf for an empty row
    derivative: Tensor | float  # of a score with respect to q·k
    curvature: Tensor | float  # its second derivative, which only the double backward is given
    dropout: Tensor | float  # 0 or the rescale factor for each probability


def view_of(call: Call, tensors: dict[str, Tensor], name: str) -> Tensor:
    """Q, K, V, the output or a gradient as (batch, positions, heads, dim)."""
    view = call.views[name]
    buffer = tensors[view.buffer]
    return buffer.as_strided(view.shape, view.strides, buffer.storage_offset() + view.offset // view.item_bytes)


def _ordered_offsets(call: Call, tensors: dict[str, Tensor]) -> dict[str, list[int]]:
    """The offsets into q and, unless it is paged, into k, as kernels/common/survey.py leaves them."""
    names = "q" if call.problem.page_size else "qk"
    rows = {name: tensors[f"cu_seqlens_{name}"].clamp(0, call.views[name].shape[1]) for name in names}
    falls = torch.stack([one.diff() < 0 for one in rows.values()])
    is_spare = falls.any(0).cumsum(0) > 0
    moves = torch.stack([rows["q"].diff() != 0, *falls[1:]])
    if (is_spare & moves & torch.stack([one[1:] > 0 for one in rows.values()])).any():
        return dict.fromkeys(names, [-1] + [2**31] * call.problem.batch)
    places = torch.arange(call.problem.batch + 1).clamp(max=int((~is_spare).sum()))
    return {name: tensors[f"cu_seqlens_{name}"][places].tolist() for name in names}


def _packed_rows(offsets: list[int], number: int, total: int) -> tuple[slice, bool]:
    """Gives one sequence's rows, and whether its offsets lie outside the tensor."""
    given = offsets[number : number + 2]
    inside = [min(max(offset, 0), total) for offset in given]
    return slice(*inside), inside != given


def _segments(call: Call, tensors: dict[str, Tensor]) -> Iterator[_Segment]:
    problem, q_length, (k_entries, k_length) = call.problem, call.views["q"].shape[1], call.views["k"].shape[:2]
    left, right = problem.window_size
    offsets = _ordered_offsets(call, tensors) if problem.varlen else {}
    alone = any(name in tensors for name in _PER_SEQUENCE) or (call.invariant and not problem.dropout)
    step = 1 if alone else problem.batch
    for n in range(0, problem.batch, step):
        numbers = entry = slice(n, n + step)
        rows, start, room, faulty = slice(0, q_length), 0, problem.keys, False
        if problem.varlen:
            entry, (rows, faulty) = slice(0, 1), _packed_rows(offsets["q"], n, q_length)
            faulty |= problem.pass_ == "decode" and rows.stop - rows.start > problem.queries
        if "k" in offsets:
            k_rows, is_outside = _packed_rows(offsets["k"], n, k_length)
            start, room, faulty = k_rows.start, k_rows.stop - k_rows.start, faulty or is_outside
        length = room
        if "cache_seqlens" in tensors:
            length = int(tensors["cache_seqlens"][n]) + call.appended
        elif problem.page_size and problem.varlen:
            length = int(tensors["cu_seqlens_k"][n + 1]) - int(tensors["cu_seqlens_k"][n])
        pad = int(tensors["cache_leftpad"][n]) if "cache_leftpad" in tensors else 0
        faulty |= not call.appended <= length <= room or pad < 0
        length, queries = min(max(length, 0), room), rows.stop - rows.start
        shift = 0 if call.top_left else length - queries
        begin = max(pad, 0, shift - left if left >= 0 else 0)
        end = min(length, queries + shift + right) if right >= 0 else length
        k_entry = entry
        if "cache_batch_idx" in tensors:
            row = int(tensors["cache_batch_idx"][n])
            faulty |= row >= k_entries or (row < 0 and call.appended > 0)
            k_entry, end = (slice(row, row + 1), end) if 0 <= row < k_entries else (slice(0, 1), 0)
        if begin >= end:
            begin = end = 0
        k_at: tuple[slice | Tensor, slice | Tensor]
        k_at, stored = (k_entry, slice(start + begin, start + end)), None
        if problem.page_size:
            table, keys = tensors["block_table"][n], torch.arange(begin, end)[None]
            new_keys = torch.arange(max(length - call.appended, 0), length)
            pages, new_pages = table[keys // k_length], table[new_keys // k_length]
            faulty |= bool((pages >= k_entries).any() or ((new_pages < 0) | (new_pages >= k_entries)).any())
            k_at, stored = (pages.clamp(0, k_entries - 1), keys % k_length), pages[0] >= 0
        yield _Segment(numbers, (entry, rows), k_at, slice(begin, end), shift, stored, faulty)


def grouped(tensor: Tensor, call: Call) -> Tensor:
    """(batch, heads, ...) as (batch, KV heads, group, ...)."""
    return tensor.unflatten(1, (call.problem.kv_heads, tensor.shape[1] // call.problem.kv_heads))


def load(call: Call, tensors: dict[str, Tensor], name: str, at: tuple[slice | Tensor, slice | Tensor]) -> Tensor:
    problem = call.problem
    has_long_sums = problem.dtype == "float32" and problem.pass_ == "decode" and problem.is_latent  # they lose digits
    wide = torch.float64 if problem.dtype == "float64" or has_long_sums else torch.float32
    return grouped(view_of(call, tensors, name)[at].to(wide).transpose(1, 2), call)


def _descaled(call: Call, tensors: dict[str, Tensor], name: str, segment: _Segment, loaded: Tensor) -> Tensor:
    if f"{name}_descale" not in tensors:
        return loaded
    descale = tensors[f"{name}_descale"].expand(call.problem.batch, call.problem.kv_heads)
    return loaded * descale[segment.numbers, :, None, None, None]


def keys_or_values(call: Call, tensors: dict[str, Tensor], name: str, segment: _Segment) -> Tensor:
    problem, loaded = call.problem, _descaled(call, tensors, name, segment, load(call, tensors, name, segment.k_at))
    mask = tensors.get(MASK.argument)
    if mask is not None and call.views["mask"].strides[1] == 0:  # all queries share it, and padding may hold NaN
        mask = MASK.block_of(mask, (segment.numbers, slice(None), slice(1), segment.keys))
        shown = (mask != -inf if mask.is_floating_point() else mask).expand(-1, problem.heads, -1, -1)
        loaded = loaded.where(grouped(shown, call).any(2, keepdim=True).mT, 0.0)
    return loaded if segment.stored is None else loaded.where(segment.stored[:, None], 0.0)


def _scores(
    call: Call, tensors: dict[str, Tensor], dots: Tensor, at: tuple[slice, ...], segment: _Segment
) -> tuple[Tensor, Tensor | float, Tensor | float]:
    """A block of scores, and their first and second derivative with respect to `dots`."""
    problem, (_, _, rows, keys) = call.problem, at
    tokens = torch.arange(keys.start, keys.stop) - segment.shift  # each key as the query that stands at it
    distance = by_place = tokens - torch.arange(rows.start, rows.stop)[:, None]
    if problem.draft:
        draft = tensors["draft_mask"].expand(problem.batch, problem.queries, problem.queries)[at[0], None]
        depths = draft_depths(draft)
        distance = depths[..., None, tokens.clamp(min=0)].where(tokens >= 0, tokens) - depths[..., rows, None]
    scores = dots * call.scale
    derivative: Tensor | float = call.scale
    curvature: Tensor | float = 0.0
    for term in problem.score_terms:
        value = term.block_of(tensors[term.argument], at) if term.axes else getattr(problem, term.name)
        if term.axes and value.is_floating_point():
            value = value.to(scores.dtype)
        if term.derivative:
            slope = term.derivative(scores, value, distance)
            if problem.pass_ == "double_backward":
                assert term.second_derivative, f"{term.name} has no second derivative"
                curvature = curvature * slope + derivative**2 * term.second_derivative(scores, value, distance)
            derivative = derivative * slope
        scores = term.apply(scores, value, distance)
    if problem.score_mod or problem.mask_mod:
        scores, slope = apply_functions(problem, tensors, scores, at)
        derivative = derivative * slope
    if problem.draft:
        scores.masked_fill_(~draft[:, :, rows, tokens.clamp(min=0)] & (tokens >= 0), -inf)
    if segment.stored is not None:
        scores.masked_fill_(~segment.stored, -inf)
    for beyond, size in zip((-distance, by_place), problem.window_size, strict=True):
        if size >= 0:
            scores.masked_fill_(beyond > size, -inf)
    return scores, derivative, curvature


def softmax_with_sinks(scores: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The probabilities, `row_max` and `log_sum`. `sinks` broadcast to one more column of `scores`."""
    logits = torch.cat([scores, sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)], -1)
    row_max = logits.amax(-1, keepdim=True).nan_to_num(nan, inf, 0.0)
    log_sum = (logits - row_max).logsumexp(-1, keepdim=True)
    return logits.softmax(-1)[..., :-1].where(log_sum != -inf, 0.0), row_max[..., 0], log_sum[..., 0]


def query_blocks(call: Call, tensors: dict[str, Tensor]) -> Iterator[QueryBlock]:
    problem, generator = call.problem, torch.Generator()
    sinks = tensors.get("sinks", torch.tensor([-inf]))[:, None, None]
    if problem.dropout:
        generator.manual_seed(hash(tuple(tensors["seed"].tolist())))
    for segment in _segments(call, tensors):
        entries, rows = segment.q_at
        scored, k, v = finite_keys(tensors, *(keys_or_values(call, tensors, name, segment) for name in "kv"))
        step = max(16, _SCORES_IN_A_BLOCK // max(k.shape[0] * problem.heads * k.shape[3], 1))
        for start in range(rows.start, rows.stop, step):
            end = min(start + step, rows.stop)
            q_at = entries, slice(start, end)
            at = segment.numbers, slice(None), slice(start - rows.start, end - rows.start), segment.keys
            q = _descaled(call, tensors, "q", segment, load(call, tensors, "q", q_at))
            scores, derivative, curvature = _scores(call, tensors, (q @ scored.mT).flatten(1, 2), at, segment)
            probabilities, row_max, log_sum = softmax_with_sinks(scores, sinks * nan if segment.faulty else sinks)
            probabilities = grouped(probabilities, call)
            dropout: Tensor | float = 1.0
            if problem.dropout:
                kept = torch.rand(probabilities.shape, generator=generator, dtype=torch.float32) >= problem.dropout
                dropout = kept.to(q.dtype) * (1 / (1 - problem.dropout) if problem.dropout < 1 else 0.0)
            softmax = probabilities, row_max, log_sum
            yield QueryBlock(q_at, segment, at, q, k, v, *softmax, derivative, curvature, dropout)


def per_row(tensor: Tensor, block: QueryBlock) -> Tensor:
    """The block's part of a ([batch,] heads, queries) tensor."""
    return (tensor if tensor.ndim == 3 else tensor[None])[block.q_at[0], :, block.q_at[1]]


def forward(call: Call, tensors: dict[str, Tensor]) -> None:
    """The statistics are as the kernels', but the row maxima are in nats."""
    out = view_of(call, tensors, "out").zero_()
    if "statistics" in tensors:
        tensors["statistics"][0], tensors["statistics"][1] = 0.0, inf
    if "lse" in tensors:
        tensors["lse"].copy_(tensors["sinks"][:, None] if "sinks" in tensors else torch.tensor(-inf))
    for block in query_blocks(call, tensors):
        result = ((block.probabilities * block.dropout) @ block.v).flatten(1, 2)
        out[block.q_at] = result.masked_fill_(block.log_sum.isnan()[..., None], nan).transpose(1, 2)  # with no keys too
        if "lse" in tensors:
            per_row(tensors["lse"], block).copy_(block.row_max + block.log_sum)
        if "statistics" in tensors:
            row_max, log2_sum = (per_row(part, block) for part in tensors["statistics"])
            row_max.copy_(block.row_max)
            log2_sum.copy_(block.log_sum.abs() / log(2))  # it is never negative, but for an empty row's -inf


def backward(call: Call, some_keys: bool, tensors: dict[str, Tensor]) -> None:
    """It takes the softmax again. Only with `some_keys` does it need the output and the statistics."""
    delta = tensors["delta"].copy_(-tensors["d_lse"]) if "d_lse" in tensors else tensors["delta"].zero_()
    d_q, d_k, d_v = (delta.new_zeros(call.views[name].shape) for name in "qkv")
    d_mask = delta.new_zeros(tensors["d_attn_mask"].shape) if "d_attn_mask" in tensors else None
    captured = [tensor.zero_() for name, tensor in tensors.items() if name.startswith("d_score_mod")]
    for block in query_blocks(call, tensors):
        d_out = load(call, tensors, "d_out", block.q_at)
        d_probabilities = d_out @ block.v.mT * block.dropout
        probabilities, terms = block.probabilities, block.probabilities * d_probabilities
        if some_keys:
            row_max, log2_sum = (per_row(part, block) for part in tensors["statistics"])
            share = (block.row_max - row_max + (block.log_sum - log2_sum * log(2))).exp()
            probabilities = probabilities * grouped(share, call)[..., None]
            terms = d_out * load(call, tensors, "out", block.q_at)
        row_delta = per_row(delta, block).add_(terms.sum(-1).flatten(1, 2))
        d_scores = (probabilities * (d_probabilities - grouped(row_delta, call)[..., None])).flatten(1, 2)
        if d_mask is not None:
            total = MASK.block_of(d_mask, block.scores_at)
            total += d_scores.sum_to_size(total.shape)
        if captured:
            given = (block.q @ block.k.mT).flatten(1, 2) * call.scale
            add_captured_gradients(call.problem, tensors, given, d_scores, block.scores_at)
        d_dots = grouped(d_scores * block.derivative, call)
        d_q[block.q_at] = (d_dots @ block.k).flatten(1, 2).transpose(1, 2)
        d_k[block.segment.k_at] += (d_dots.mT @ block.q).sum(2).transpose(1, 2)
        d_v[block.segment.k_at] += ((probabilities * block.dropout).mT @ d_out).sum(2).transpose(1, 2)
    for name, total in (("d_q", d_q), ("d_k", d_k), ("d_v", d_v)):
        view_of(call, tensors, name).copy_(total)
    if d_mask is not None:
        tensors["d_attn_mask"].copy_(d_mask)
