"""Finds the shared prefixes of a paged batch in its block table, and lists the items that sharing.py describes.

Each sequence has a program, which compares its pages with those of the others that begin with the same page. That
one row of common lengths tells it its place when the sequences are sorted by their pages, and the members of each group
that it is in. So no program waits for another, and where no first page repeats the search ends after one load.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant, Plan

from . import split_kv
from .attention import Attention
from .drafts import depth_of
from .kv_layout import KVLayout, page_of
from .numerics import largest
from .pdl import launch_dependents, start_beside_last_kernel, wait_for_earlier_kernels
from .sequences import Batch, Sequence, find_sequence
from .sharing import COHORT, LEVELS, search_table
from .split_kv import SplitKV, blocks_of
from .tensors import Table, Vector, look_up, padded, vector_argument

WARPS, REGISTERS = 8, 96  # With no more, a decode program can start beside it.
ROWS, PAGES = tl.constexpr(64), tl.constexpr(128)  # the part of the block table that is compared in a step
LANES = tl.constexpr(32)
MOST_QUERIES = tl.constexpr(32)  # of a sequence that shares
GRAINS = 8  # Under a window, sequences share if their windows begin in the same part of so many of its length.
_NONE = tl.constexpr(2**31 - 1)


class Items(NamedTuple):
    """The items as a batch, in which each is a sequence. Its left pad and its length give its keys."""

    kv: KVLayout
    attention: Attention
    splits: SplitKV


class Candidate(NamedTuple):
    """What a sequence could share: whole pages that lie before all its queries and new tokens."""

    sequence: Sequence
    tokens: tl.tensor  # 0 if that is nothing
    first_key: tl.tensor
    first_page: tl.tensor  # the entry of the block table
    end: tl.tensor  # in pages


def plan_search(
    plan: Plan, call: Call, kv: KVLayout, attention: Attention, splits: SplitKV, pdl: bool
) -> tuple[Attention, Items | None]:
    """Returns the attention in which each sequence has only its own keys, and the items."""
    if splits.sharing is None:
        return attention, None
    problem, batch, variant, searched = call.problem, attention.batch, attention.variant, splits.sharing.searched
    count, block = problem.batch * LEVELS.value, splits.block.value
    own_begins, firsts, ends, leaders = (
        vector_argument(search_table(plan, call, searched, size)._replace(strides=(searched,)))
        for size in (problem.batch, count, count, count)
    )
    items = batch._replace(count=count, queries=1, window_right=None, cu_queries=None, cu_keys=None, appended=0)
    items = items._replace(left_pad=firsts, cache_lengths=ends, cache_rows=leaders, cache_size=batch.count, depths=None)
    grain, least = max(problem.window[0] // (GRAINS * block), 1) * block, split_kv.SHORT // 2
    tables = kv._replace(k=None, v=None, k_tail=None)  # type: ignore[arg-type]
    if kv.block_table and kv.block_table.column.value == 1:  # A step's addresses then take few registers.
        tables = tables._replace(block_table=kv.block_table._replace(column=Constant(1)))
    arguments = (
        tables,
        attention,
        splits,
        own_begins,
        firsts,
        ends,
        leaders,
        grain,
        least,
        *map(Constant, (pdl, pdl and call.beside_prefill)),
    )
    plan.add(search_kernel, problem.batch * searched, *arguments, warps=WARPS, registers=REGISTERS, pdl=pdl)

    def first_row(table: Table | None) -> Table | None:
        return table and table._replace(row=Constant(0))

    kv = kv._replace(**{name: first_row(getattr(kv, name)) for name in ("q_descale", "k_descale", "v_descale")})  # type: ignore[arg-type]
    variant = variant._replace(alibi_slopes=first_row(variant.alibi_slopes), draft=None, depths=None)
    item_splits = splits._replace(most_queries=1, prefill_cost=None, of_items=1)
    own = attention._replace(batch=batch._replace(own_begins=own_begins))
    return own, Items(kv, attention._replace(batch=items, variant=variant), item_splits)


@triton.jit
def _candidate(
    kv: KVLayout, batch: Batch, splits: SplitKV, number: tl.tensor, grain: tl.tensor, least: tl.tensor
) -> Candidate:
    """`number` may be a vector."""
    sequence, first_key = find_sequence(batch, tl.minimum(number, batch.count - 1)), number * 0
    if batch.window_left is not None or batch.left_pad is not None:
        first_key = (sequence.key_begin + grain - 1) // grain * grain
    is_listed = (number < batch.count) & (first_key < batch.keys)
    first_page = page_of(kv.block_table, number, first_key // kv.page_size, is_listed)
    end = tl.maximum(tl.minimum(sequence.shift, sequence.key_end - batch.appended), 0) // kv.page_size
    takes_part = is_listed & (blocks_of(splits, sequence) > 0) & (end * kv.page_size >= first_key + least)
    return Candidate(sequence, tl.where(takes_part, sequence.q.length, 0), first_key, first_page, end)


@triton.jit
def _is_as_first(table: Table | None, numbers: tl.tensor, columns: tl.tensor) -> tl.tensor:
    is_same = numbers == numbers
    if table is not None:
        for column in range(tl.where(table.row != 0, columns, 0)):
            is_same &= look_up(table, numbers, column) == look_up(table, 0, column)
    return is_same


@triton.jit
def _has_first_factors(kv: KVLayout, attention: Attention, numbers: tl.tensor) -> tl.tensor:
    """An item is computed with the descales and the slopes of the first sequence, so its members must have those."""
    batch = attention.batch
    numbers, kv_heads = tl.minimum(numbers, batch.count - 1), batch.heads // batch.group
    is_same = _is_as_first(kv.k_descale, numbers, kv_heads) & _is_as_first(kv.v_descale, numbers, kv_heads)
    is_same &= _is_as_first(kv.q_descale, numbers, kv_heads)
    return is_same & _is_as_first(attention.variant.alibi_slopes, numbers, batch.heads)


@triton.jit
def _compare(
    kv: KVLayout, own: Candidate, count: tl.tensor, numbers: tl.tensor, ends: tl.tensor, is_alike: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """For each sequence that `is_alike`: at which page it parts from this one, and whether it is sorted before it.

    Both go into one *code*, 2 × page + before, so that the first difference is the least code.
    """
    number, parts = own.sequence.number, tl.arange(0, COHORT // ROWS)[:, None]
    at_end = 2 * tl.minimum(ends, own.end) + ((ends < own.end) | ((ends == own.end) & (numbers < number))).to(tl.int32)
    codes = tl.reshape(tl.where(is_alike, at_end, 0), [COHORT // ROWS, ROWS])
    for part in range(tl.cdiv(count, ROWS)):
        code, start = tl.sum(tl.where(parts == part, codes, 0), 0), own.first_key // kv.page_size
        rows = tl.where(code > 0, number // COHORT * COHORT + part * ROWS + tl.arange(0, ROWS), number)[:, None]
        while start < largest(code) // 2:
            found, loaded = tl.full([ROWS, LANES], _NONE, tl.int32), ()
            for first in tl.static_range(0, PAGES, LANES):  # so that a row stays within one warp
                pages = tl.minimum(start + first + tl.arange(0, LANES), own.end - 1)[None, :]
                loaded += ((pages, page_of(kv.block_table, rows, pages, None)),)  # type: ignore[assignment]
            tl.debug_barrier()  # Nothing can be compared before it, so ptxas has all those loads in flight at once.
            for n in tl.static_range(len(loaded)):
                pages, theirs = loaded[n]  # type: ignore[var-annotated]
                ours = page_of(kv.block_table, number, pages, None)
                found = tl.minimum(found, tl.where(theirs != ours, 2 * pages + (theirs < ours).to(tl.int32), _NONE))
            first_found = tl.min(found, 1)
            code, start = tl.where(first_found // 2 < code // 2, first_found, code), start + PAGES
        codes = tl.where(parts == part, code[None, :], codes)
    codes = tl.reshape(codes, [COHORT])
    return codes // 2, codes % 2 != 0


@triton.jit
def _list_tokens(splits: SplitKV, batch: Batch, sequence: Sequence, rank: tl.tensor) -> None:
    """Also marks their levels as empty. The decode kernel fills in those that are not."""
    queries, levels = tl.arange(0, MOST_QUERIES), tl.arange(0, padded(LEVELS + 1))[None, :]
    at, valid = splits.sharing.tokens + 3 * (rank + queries), queries < sequence.q.length
    depths = queries if batch.depths is None else depth_of(batch.depths, sequence.number, queries, sequence.q.length)
    tl.store(at, queries * 0 + sequence.q.batch, valid)
    tl.store(at + 1, sequence.q.start + queries, valid)
    tl.store(at + 2, sequence.shift + depths, valid)
    links = (rank + queries[:, None]) * (LEVELS + 1) + levels
    tl.store(splits.sharing.links + 2 * links, links * 0, valid[:, None] & (levels <= LEVELS))


@triton.jit
def search_kernel(
    kv: KVLayout,
    attention: Attention,
    splits: SplitKV,
    own_begins: Vector,
    item_firsts: Vector,
    item_ends: Vector,
    item_leaders: Vector,
    grain: tl.tensor,
    least: tl.tensor,
    PDL: tl.constexpr,
    BESIDE_SURVEY: tl.constexpr,
) -> None:
    """A range of fewer than `least` keys is not worth an item, and goes with the next."""
    if BESIDE_SURVEY:
        start_beside_last_kernel()
    else:
        launch_dependents(PDL)
        wait_for_earlier_kernels(PDL)
    HAS_HEAD: tl.constexpr = attention.batch.window_left is not None or attention.batch.left_pad is not None
    batch, number, levels = attention.batch, tl.program_id(0), tl.arange(0, LEVELS)
    cohort = number // COHORT * COHORT
    numbers = cohort + tl.arange(0, COHORT)
    own, others = (
        _candidate(kv, batch, splits, number, grain, least),
        _candidate(kv, batch, splits, numbers, grain, least),
    )
    is_alike = (others.first_page == own.first_page) & (others.first_key == own.first_key) & (numbers != number)
    firsts, ends, first_tokens, counts = levels * 0, levels * 0, levels * 0, levels * 0
    begin, rank = number * 0, number * 0

    if (own.tokens > 0) & (largest(tl.where(is_alike, others.tokens, 0)) > 0):
        tokens = tl.where(_has_first_factors(kv, attention, numbers), others.tokens, 0)
        count = tl.minimum(batch.count - cohort, COHORT)
        has_room = tl.sum(tokens) <= count * splits.sharing.room
        is_alike &= (tokens > 0) & has_room & _has_first_factors(kv, attention, number)
        pages, is_before = _compare(kv, own, count, numbers, others.end, is_alike)
        is_before |= tl.where(
            others.first_key == own.first_key, others.first_page < own.first_page, others.first_key < own.first_key
        )
        rank = cohort * splits.sharing.room + tl.sum(tl.where(is_before, tokens, 0))
        common, low = pages * kv.page_size // splits.block * splits.block, own.first_key
        for level in range(1 if HAS_HEAD else 0, LEVELS):
            is_member = common >= low + least
            high = tl.min(tl.where(is_member, common, _NONE))
            if high != _NONE:
                offset = tl.sum(tl.where(is_member & is_before, tokens, 0))
                tile = tl.cdiv(offset, splits.sharing.tile_tokens) * splits.sharing.tile_tokens
                rest = tl.sum(tl.where(is_member, tokens, 0)) + own.tokens - tile
                leads = (levels == level) & (tile < offset + own.tokens)  # The next tile begins with one of its tokens.
                firsts, ends = tl.where(leads, low, firsts), tl.where(leads, high, ends)
                first_tokens = tl.where(leads, rank - offset + tile, first_tokens)
                counts = tl.where(leads, tl.minimum(rest, splits.sharing.tile_tokens), counts)
                low, begin = high, high
        if begin > 0:
            _list_tokens(splits, batch, own.sequence, rank)
            if HAS_HEAD:  # Its visible keys before the shared ones make an item of its own.
                firsts = tl.where(levels == 0, own.sequence.key_begin, firsts)
                ends = tl.where(levels == 0, own.first_key, ends)
                first_tokens, counts = (
                    tl.where(levels == 0, rank, first_tokens),
                    tl.where(levels == 0, own.tokens, counts),
                )

    places = number * LEVELS + levels
    tl.store(item_firsts.base + places, firsts)
    tl.store(item_ends.base + places, ends)
    tl.store(item_leaders.base + places, levels * 0 + number)
    tl.store(splits.sharing.items + 2 * places, first_tokens)
    tl.store(splits.sharing.items + 2 * places + 1, counts)
    tl.store(splits.sharing.led + number, tl.sum(tl.cdiv(ends - firsts, splits.block)))
    tl.store(splits.sharing.ranks + number, rank)
    tl.store(own_begins.base + number, begin)
    if BESIDE_SURVEY and number == 0:
        wait_for_earlier_kernels()
