"""The rows of a decode kernel's tile, and their partial results: where those lie, and how they are added up."""

from typing import NamedTuple

import triton
import triton.language as tl

from .attention import Attention
from .numerics import INF
from .sequences import Batch, find_sequence, own_begin
from .sharing import LEVELS
from .softmax import Softmax, Statistics, exp_below, finish_softmax
from .split_kv import Segment, SplitKV, blocks_of, fixed_split_size, own_kv_head, own_split
from .tensors import Rows, Span, store_rows, zero_tile
from .variant import Variant


class TileRows(NamedTuple):
    """Each row is one head of one query. In an item, each has a span of its own."""

    queries: Span
    rows: tl.tensor  # within the span
    heads: tl.tensor
    positions: tl.tensor  # The row stands at this key plus the segment's shift.


@triton.jit
def _queries_and_heads(splits: SplitKV, batch: Batch, places: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`places` is an `arange` over the tile's rows, here and below."""
    packed = tl.program_id(0) % splits.row_tiles * places.shape[0] + places
    return packed // batch.group, own_kv_head(splits) * batch.group + packed % batch.group


@triton.jit
def _tokens_of_item(splits: SplitKV, segment: Segment, queries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's token, and whether it has one."""
    item = splits.sharing.items + 2 * segment.sequence.number
    return tl.load(item) + queries, queries < tl.load(item + 1)


@triton.jit
def rows_of(splits: SplitKV, batch: Batch, segment: Segment, places: tl.tensor) -> TileRows:
    queries, heads = _queries_and_heads(splits, batch, places)
    if splits.of_items is None:
        found = TileRows(segment.queries, queries, heads, queries)
    else:
        tokens, valid = _tokens_of_item(splits, segment, queries)
        at = splits.sharing.tokens + 3 * tokens
        span = Span(tl.load(at, valid, 0), tl.load(at + 1, valid, 0), valid.to(tl.int32))
        found = TileRows(span, queries * 0, heads, tl.load(at + 2, valid, 0) - segment.sequence.shift)
    return found


@triton.jit
def _slots(splits: SplitKV, batch: Batch, segment: Segment, queries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's slot, and its link if it gives a token's first result on a level, or else -1.

    Split s writes result 2s + 1 for a sequence's first keys, and else 2s.
    """
    number, is_first, links = segment.sequence.number, segment.first == 0, queries * 0 - 1
    if splits.of_items is not None:
        slots = splits.sharing.split_slots + own_split(splits) * splits.sharing.tile_tokens + queries
        links = tl.where(is_first, _tokens_of_item(splits, segment, queries)[0] * (LEVELS + 1) + number % LEVELS, -1)
    elif splits.fixed_splits is None:
        slots = (2 * own_split(splits) + is_first.to(tl.int32)) * splits.queries + queries
    else:
        place = segment.first // fixed_split_size(splits, blocks_of(splits, segment.sequence))
        slots = (number * splits.fixed_splits + place) * splits.queries + queries
    if batch.own_begins is not None:
        is_first &= own_begin(batch, number) != 0
        tokens = tl.load(splits.sharing.ranks + number, is_first, 0) + queries
        links = tl.where(is_first, tokens * (LEVELS + 1) + LEVELS, -1)
    if splits.sharing is not None:
        slots = tl.where(links < 0, slots, splits.sharing.token_slots + links)
    return slots, links


@triton.jit
def partial_index(splits: SplitKV, batch: Batch, segment: Segment, places: tl.tensor) -> tl.tensor:
    """Returns where the rows' partial results lie in `outs`."""
    queries, heads = _queries_and_heads(splits, batch, places)
    return _slots(splits, batch, segment, queries)[0].to(tl.int64) * batch.heads + heads


@triton.jit
def store_partial_statistics(
    splits: SplitKV, batch: Batch, segment: Segment, state: Softmax, places: tl.tensor
) -> tl.tensor:
    """Stores the rows' maximum and sum for the combine kernel, and returns their `partial_index`."""
    index, own = partial_index(splits, batch, segment, places), rows_of(splits, batch, segment, places)
    valid = own.rows < own.queries.length
    tl.store(splits.statistics + 2 * index, state.row_max, valid)
    tl.store(splits.statistics + 2 * index + 1, state.row_sum, valid)
    if splits.sharing is not None:
        queries = _queries_and_heads(splits, batch, places)[0]
        links = _slots(splits, batch, segment, queries)[1]
        second = (own_split(splits) + 1) * 2 * splits.queries + queries
        if splits.of_items is not None:
            second = splits.sharing.split_slots + (own_split(splits) + 1) * splits.sharing.tile_tokens + queries
        valid &= (links >= 0) & (own.heads == 0)
        tl.store(splits.sharing.links + 2 * links, queries * 0 + segment.later + 1, valid)
        tl.store(splits.sharing.links + 2 * links + 1, second, valid)
    return index


@triton.jit
def no_partials(out: Rows, ROWS: tl.constexpr) -> Softmax:
    return Softmax(tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32), zero_tile(out, ROWS))


@triton.jit
def add_partials(
    state: Softmax, attention: Attention, splits: SplitKV, slots: tl.tensor, heads: tl.tensor, present: tl.tensor
) -> Softmax:
    """`slots` and `present` broadcast to [rows, results]. In that order, Triton gives each warp whole rows."""
    WIDTH: tl.constexpr = state.out.shape[1]
    index = slots.to(tl.int64) * attention.batch.heads + heads[:, None]
    maxima = tl.load(splits.statistics + 2 * index, present, -INF)
    sums = tl.load(splits.statistics + 2 * index + 1, present, 0.0)
    outs = tl.load(splits.outs + index[:, :, None] * WIDTH + tl.arange(0, WIDTH), present[:, :, None], 0.0)
    return joined(state, attention.variant, Softmax(maxima, sums, outs))


@triton.jit
def joined(state: Softmax, variant: Variant, results: Softmax) -> Softmax:
    """`results` has an axis more than `state`, after that of the rows.

    The products are FMAs, so that none is fused into a sum across lanes. Each lane would then have a total of its own.
    """
    maxima, sums, outs = results
    row_max = tl.maximum(state.row_max, tl.max(maxima, 1))
    rescale, factors = exp_below(variant, state.row_max, row_max), exp_below(variant, maxima, row_max[:, None])
    total = state.out * rescale[:, None] + tl.sum(tl.fma(outs, factors[:, :, None], 0.0), 1)
    return Softmax(row_max, state.row_sum * rescale + tl.sum(tl.fma(sums, factors, 0.0), 1), total)


@triton.jit
def _linked_slots(splits: SplitKV, token: tl.tensor, results: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the slots of a token's partial results, counted through all its levels, and how many it has.

    The links are read as scalars. After a reduction over them, Triton would pass the results through shared memory.
    """
    slots, total = results * 0, token * 0
    for level in tl.static_range(LEVELS + 1):
        link, step = token * (LEVELS + 1) + level, results - total
        count, second = tl.load(splits.sharing.links + 2 * link), tl.load(splits.sharing.links + 2 * link + 1)
        later = second + (step - 1) * (splits.sharing.tile_tokens if level < LEVELS else 2 * splits.queries)
        slots = tl.where(step < 0, slots, tl.where(step == 0, splits.sharing.token_slots + link, later))
        total += count
    return slots, total


@triton.jit
def join_shared(
    out: Rows,
    statistics: Statistics,
    attention: Attention,
    splits: SplitKV,
    program: tl.tensor,
    programs: tl.tensor,
    HEADS: tl.constexpr,
    RESULTS: tl.constexpr,
) -> None:
    """Adds up the levels of the sequences that share a prefix, for some heads of one token at a time."""
    batch, parts = attention.batch, tl.cdiv(attention.batch.heads, HEADS)
    for unit in range(program, batch.count * parts, programs):
        number, heads = unit // parts, unit % parts * HEADS + tl.arange(0, HEADS)
        queries, rank = find_sequence(batch, number).q, tl.load(splits.sharing.ranks + number)
        for query in range(tl.where(own_begin(batch, number) != 0, queries.length, 0)):
            state, start, total = no_partials(out, HEADS), query * 0, query * 0 + 1
            while start < total:
                results = start + tl.arange(0, RESULTS)[None, :]
                slots, total = _linked_slots(splits, rank + query, results)
                state = add_partials(
                    state, attention, splits, slots, heads, (results < total) & (heads < batch.heads)[:, None]
                )
                start += RESULTS
            rows, heads_in_range = (
                tl.where(heads < batch.heads, query, queries.length),
                tl.minimum(heads, batch.heads - 1),
            )
            factor = finish_softmax(statistics, attention, state, queries, rows, heads_in_range)
            store_rows(out, queries, rows, heads, state.out * factor[:, None])
