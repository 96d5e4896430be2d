"""The scheduler for decoding: split-KV, balanced as in Stream-K.

The query heads of a group form the rows of one tile, so K and V are read once for all of them. The key blocks of the
whole batch are laid end to end and cut into equal splits, one for each program of a KV head. Splits are cut on the
device from the real lengths, so an uneven or mostly empty cache keeps every SM busy, under a CUDA graph too.

Those cuts depend on the whole batch. For batch invariance each sequence is cut into *fixed splits* by its own length
instead, and a program takes the fixed splits that begin in its share of the blocks.

Every role of every decode kernel walks its split in the same way, one sequence's segment at a time:

    split = find_split(splits, batch, count_work(splits, batch, numbers), own_split(splits), numbers)
    while has_work(batch, split):
        segment, split = next_segment(splits, batch, split, numbers)

`numbers` is `arange(SEQUENCES)`. The items of shared prefixes (sharing.py) are split and walked in the same way.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant, Plan, Pointer, ceil_div, padded_dim
from flashtune.core.problem import Problem

from .blocks import visible_keys
from .faults import check_pages
from .kv_layout import KVLayout
from .numerics import largest
from .sequences import FAULTY, Batch, Sequence, find_sequence, own_begin
from .sharing import LEVELS, Sharing, may_share, plan_sharing
from .tensors import Span

SEQUENCES = tl.constexpr(128)  # lengths read in one step
SHORT = 512  # keys. Up to here, splitting saves less than the launch of the combine kernel costs.
SEARCHED = 2**26  # bytes. A batch with room for fewer is not searched for shared prefixes, which L2 would hold anyway.
INVARIANT_SPLITS = 8  # fixed splits of a long sequence, unless the caller gives a number
# Prefill of this many queries takes an SM as long as decoding the same keys. It is safer to guess too high, since
# prefill takes over the SMs once decoding ends, but not the other way round.
QUERIES_PER_READ = 256


class SplitKV(NamedTuple):
    """How the keys are split. A split leaves at most two partial results: of its first and of its last sequence."""

    count: tl.tensor
    unsplit: tl.tensor  # 1 if each split is one whole sequence, which leaves no partial results
    programs_each: tl.tensor  # programs of one split: one for each tile of rows of each KV head
    row_tiles: tl.tensor
    queries: tl.tensor
    block: tl.constexpr
    statistics: tl.tensor  # (slots, heads, 2): maximum and sum. A partial result has a slot for each query.
    outs: tl.tensor  # (slots, heads, padded dim), not normalised
    most_queries: tl.tensor | None  # a packed sequence with more is left to the forward pass, or else stays NaN
    fixed_splits: tl.tensor | None  # the most that a sequence is cut into; each leaves a partial result
    least_blocks: tl.tensor | None  # the length of the shortest fixed split
    prefill_cost: tl.tensor | None = None  # the time of one score of the forward pass, in decoded blocks
    sharing: Sharing = None  # type: ignore[assignment]
    of_items: tl.tensor | None = None  # set if the batch is that of the items


class Work(NamedTuple):
    """A batch's key blocks. Those *beside* stand for the forward pass's work, and lie past a walk's end."""

    first_counts: tl.tensor  # of each of the first `SEQUENCES`
    own: tl.tensor
    beside_own: tl.tensor
    shared: tl.tensor  # of the items
    beside_items: tl.tensor


class Split(NamedTuple):
    """Blocks [begin, end) of the batch. The walk stands at sequence `number`, which has `before` blocks before it."""

    begin: tl.tensor
    end: tl.tensor
    number: tl.tensor
    before: tl.tensor


class Segment(NamedTuple):
    """The key blocks [first, end) of one sequence, which lie in one split. Block 0 starts at its `key_begin`."""

    sequence: Sequence
    queries: Span  # no more than the caller said there would be
    first: tl.tensor
    end: tl.tensor
    whole: tl.tensor  # whether it gives the sequence's final result. An item never does, whatever this says.
    later: tl.tensor  # the splits that go on with the sequence


def plan_splits(plan: Plan, call: Call, rows: int, block: int, programs: int, item_rows: int) -> SplitKV:
    """Plans tiles of `rows` queries by `block` keys, on at most `programs` programs unless no sequence is split.

    The kernel takes the items of shared prefixes in tiles of `item_rows`.
    """
    problem, fixed_splits, least_blocks, sharing = call.problem, None, None, None
    row_tiles, blocks = ceil_div(problem.queries * problem.group, rows), max(ceil_div(problem.keys, block), 1)
    programs_each, count = problem.kv_heads * row_tiles, problem.batch
    if not (unsplit := call.splits == 1 or (problem.keys <= SHORT and not call.invariant)):
        if call.invariant:
            fixed_splits = min(call.splits or INVARIANT_SPLITS, blocks)
            least_blocks = 1 if call.splits else SHORT // block
        count = max(1, min(programs // programs_each, problem.batch * (fixed_splits or blocks)))
    slots = (problem.batch * fixed_splits if fixed_splits else 2 * count) * problem.queries
    if may_share(call, item_rows):
        key_bytes = problem.kv_heads * (problem.head_dim + problem.v_dim * (not call.has_values_in_keys))
        is_large = problem.batch * problem.keys * key_bytes * problem.kv_item_bytes >= SEARCHED
        searched = not unsplit and problem.batch > 1 and is_large
        sharing, slots = plan_sharing(plan, call, item_rows, count, slots, searched)
    statistics = outs = call.views["out"]._replace(dtype="float32")  # never touched
    if not unsplit:
        statistics, outs = (plan.scratch("float32", slots, problem.heads, n) for n in (2, padded_dim(problem.v_dim)))
    tiling = programs_each, row_tiles, problem.queries, Constant(block)
    most_queries = problem.queries if problem.varlen else None
    results = Pointer(statistics), Pointer(outs, aligned=True)
    return SplitKV(count, int(unsplit), *tiling, *results, most_queries, fixed_splits, least_blocks, sharing=sharing)  # type: ignore[arg-type]


def even_programs(problem: Problem, rows: int, most: int, idle: float, idle_if_uncut: float) -> int:
    """Gives each sequence as many of the `most` programs, if no more than the given share then idles.

    Equal sequences are then cut least, or not at all. Unequal ones are balanced as ever.
    """
    one_each = problem.batch * problem.kv_heads * ceil_div(problem.queries * problem.group, rows)
    even = most // one_each * one_each
    return even if even >= (1 - (idle_if_uncut if even == one_each else idle)) * most else most


def leaving_sms_to_prefill(splits: SplitKV, call: Call, fills_sms: bool) -> SplitKV:
    """The forward pass's work counts as blocks past the batch's end, so the last splits are empty and free their SMs.

    That works only if one program `fills_sms`. Decoding is bound by memory, which half the SMs can keep busy.
    """
    if not call.beside_prefill:
        return splits
    cost = call.problem.heads / (splits.programs_each * splits.block.value * QUERIES_PER_READ)
    return splits._replace(prefill_cost=cost if call.shares_sms and fills_sms else 0.0)


@triton.jit
def own_split(splits: SplitKV) -> tl.tensor:
    return tl.program_id(0) // splits.programs_each


@triton.jit
def own_kv_head(splits: SplitKV) -> tl.tensor:
    return tl.program_id(0) % splits.programs_each // splits.row_tiles


@triton.jit
def blocks_of(splits: SplitKV, sequence: Sequence) -> tl.tensor:
    """A sequence with no keys counts one block, so that some program writes its zeros."""
    count = (sequence.key_end - sequence.key_begin + splits.block - 1) // splits.block
    if splits.of_items is None:
        count = tl.maximum(count, 1)
    if splits.most_queries is not None:
        count = tl.where((sequence.q.length > 0) & (sequence.q.length <= splits.most_queries), count, 0)
    return count


@triton.jit
def fixed_split_size(splits: SplitKV, blocks: tl.tensor) -> tl.tensor:
    return tl.maximum((blocks + splits.fixed_splits - 1) // splits.fixed_splits, tl.maximum(splits.least_blocks, 1))


@triton.jit
def _block_counts(splits: SplitKV, batch: Batch, numbers: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.where(numbers < end, blocks_of(splits, find_sequence(batch, tl.minimum(numbers, batch.count - 1))), 0)


_add = tl.standard._sum_combine  # with any other function, Triton's interpreter adds element by element


@triton.jit
def _total(x: tl.tensor) -> tl.tensor:
    """`tl.sum`, in a form that Gluon can call too."""
    return tl.reduce(x, 0, _add)


@triton.jit
def blocks_before(splits: SplitKV, batch: Batch, number: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """Counts the key blocks of the sequences before `number`."""
    before = number * 0
    for first in range(0, number, SEQUENCES):
        before += _total(_block_counts(splits, batch, first + numbers, number))
    return before


@triton.jit
def _prefill_blocks(splits: SplitKV, batch: Batch, sequence: Sequence, is_prefill: tl.tensor) -> tl.tensor:
    """Estimates the forward pass's work in blocks. An integer sum lets all roles and kernels find the same splits."""
    queries = tl.where(is_prefill, sequence.q.length, 0)
    begin, end = visible_keys(batch, sequence, queries // 2)
    cost = queries.to(tl.float32) * tl.maximum(end - begin, 0).to(tl.float32) * splits.prefill_cost
    return _total(tl.minimum(cost, 2.0**23).to(tl.int32))


@triton.jit
def _led_blocks(splits: SplitKV, sequences: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    return tl.load(splits.sharing.led + numbers, numbers < sequences * splits.sharing.searched, 0)


@triton.jit
def shared_blocks(splits: SplitKV, sequences: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """Counts the key blocks of all items."""
    blocks = sequences * 0
    for first in range(0, sequences * splits.sharing.searched, SEQUENCES):
        blocks += _total(_led_blocks(splits, sequences, first + numbers))
    return blocks


@triton.jit
def _is_one_sequence_each(splits: SplitKV, batch: Batch) -> tl.tensor:
    return (splits.unsplit != 0) | (batch.count == 1)


@triton.jit
def count_work(splits: SplitKV, batch: Batch, numbers: tl.tensor) -> Work:
    """No key is loaded before this ends, and its code is cold. So it reads each length once, with all loads together.

    A small prefill has few tiles, which are part empty and may be long, and one that starts late ends the step late.
    So it counts several times over, up to a quarter of the SMs, which decoding can spare. It is divided between the
    two walks, so that both leave it the same SMs.
    """
    counts, own, shared, prefill = numbers * 0, batch.count * 0, batch.count * 0, batch.count * 0
    steps = tl.where(_is_one_sequence_each(splits, batch), 0, (batch.count + SEQUENCES - 1) // SEQUENCES)
    for step in range(steps):
        some = (steps - 1 - step) * SEQUENCES + numbers
        sequence = find_sequence(batch, tl.minimum(some, batch.count - 1))
        led = None if batch.own_begins is None else _led_blocks(splits, batch.count, some)
        counts = tl.where(some < batch.count, blocks_of(splits, sequence), 0)
        own += _total(counts)
        if led is not None:
            shared += _total(led)
        if splits.prefill_cost is not None:
            prefill += _prefill_blocks(splits, batch, sequence, (some < batch.count) & (counts == 0))
            prefill = tl.minimum(prefill, 2**29)
    beside_items = shared * 0
    if splits.prefill_cost is not None:
        prefill = tl.maximum(prefill, 4 * tl.minimum(prefill, (own + shared) // 12))
        if shared > 0:
            beside_items = (prefill.to(tl.float32) * (shared.to(tl.float32) / (own + shared))).to(tl.int32)
    return Work(counts, own, prefill - beside_items, shared, beside_items)


@triton.jit
def _passed(counts: tl.tensor, blocks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many of these sequences end within so many blocks, and the blocks that those have."""
    is_passed = tl.associative_scan(counts, 0, _add) <= blocks
    return _total(is_passed.to(tl.int32)), _total(tl.where(is_passed, counts, 0))


@triton.jit
def find_split(splits: SplitKV, batch: Batch, work: Work, index: tl.tensor, numbers: tl.tensor) -> Split:
    number, before, total = index * 0, index * 0, work.own
    if _is_one_sequence_each(splits, batch):
        number = index * splits.unsplit
        total = blocks_of(splits, find_sequence(batch, number))
        size = total if splits.unsplit != 0 else (total + splits.count - 1) // splits.count
        begin = (index - number) * size
        number += (begin >= total).to(tl.int32)
    else:
        size = (total + work.beside_own + splits.count - 1) // splits.count
        begin = index * size
        number, before = _passed(work.first_counts, begin)
        passed = number + 0
        while (passed == SEQUENCES) & (number < batch.count):
            passed, blocks = _passed(_block_counts(splits, batch, number + numbers, batch.count), begin - before)
            number, before = number + passed, before + blocks
    end = begin + size if splits.most_queries is None else tl.minimum(begin + size, total)
    return Split(begin, end, number, before)


@triton.jit
def find_item_split(splits: SplitKV, items: Batch, shared: tl.tensor, beside: tl.tensor, numbers: tl.tensor) -> Split:
    """This program's split of the items, which have `shared` blocks. It first finds the sequence that leads there."""
    size, sequences = (shared + beside + splits.count - 1) // splits.count, items.cache_size
    begin = own_split(splits) * size
    leader, before, passed = size * 0, size * 0, size * 0 + SEQUENCES
    while (passed == SEQUENCES) & (leader < sequences):
        passed, blocks = _passed(_led_blocks(splits, sequences, leader + numbers), begin - before)
        leader, before = leader + passed, before + blocks
    passed, blocks = _passed(_block_counts(splits, items, leader * LEVELS + numbers, items.count), begin - before)
    return Split(begin, tl.minimum(begin + size, shared), leader * LEVELS + passed, before + blocks)


@triton.jit
def has_work(batch: Batch, split: Split) -> tl.tensor:
    return (split.number < batch.count) & (split.before < split.end)


@triton.jit
def next_segment(splits: SplitKV, batch: Batch, split: Split, numbers: tl.tensor) -> tuple[Segment, Split]:
    """The split's next segment, and what is left of the split."""
    sequence = find_sequence(batch, split.number)
    count = blocks_of(splits, sequence)
    first, end = tl.maximum(split.begin - split.before, 0), tl.minimum(split.end - split.before, count)
    queries = tl.minimum(sequence.q.length, splits.queries)
    begin, number, before = split.begin, split.number + 1, split.before + count
    if splits.most_queries is not None:
        number = _next_with_blocks(splits, batch, number, before < split.end, numbers)
    if splits.fixed_splits is not None:
        size = fixed_split_size(splits, count)
        first = (first + size - 1) // size * size
        queries, end = tl.where(first < end, queries, 0), tl.where(first < end, tl.minimum(first + size, count), first)
        if end < tl.minimum(split.end - split.before, count):
            begin, number, before = split.before + end, split.number, split.before
    whole = end - first == count
    if batch.own_begins is not None:
        whole &= own_begin(batch, sequence.number) == 0
    later = tl.maximum(split.before + count - split.begin - 1, 0) // tl.maximum(split.end - split.begin, 1)
    segment = Segment(sequence, Span(sequence.q.batch, sequence.q.start, queries), first, end, whole, later)
    return segment, Split(begin, split.end, number, before)


@triton.jit
def checked(
    splits: SplitKV, kv: KVLayout, batch: Batch, segment: Segment, end: tl.tensor, places: tl.tensor
) -> Segment:
    """Marks the holes and the faults of the segment's pages before block `end`. `places` is as in faults.py.

    The combine kernel spreads a NaN to the whole row.
    """
    old = segment.sequence
    holes, faulty = old.holes, old.faulty
    if kv.block_table is not None:
        end = tl.minimum(old.key_begin + end * splits.block, old.key_end)
        holes = check_pages(kv, batch, old, old.key_begin + segment.first * splits.block, end, places)
        faulty |= holes == FAULTY
    sequence = Sequence(old.number, old.q, old.k, old.key_begin, old.key_end, old.shift, holes, faulty)
    return Segment(sequence, segment.queries, segment.first, segment.end, segment.whole, segment.later)


@triton.jit
def _next_with_blocks(
    splits: SplitKV, batch: Batch, number: tl.tensor, is_needed: tl.tensor, numbers: tl.tensor
) -> tl.tensor:
    while is_needed & (number < batch.count) & (blocks_of(splits, find_sequence(batch, number)) == 0):
        has_blocks = _block_counts(splits, batch, number + numbers, batch.count) > 0
        number += SEQUENCES - largest(tl.where(has_blocks, SEQUENCES - numbers, 0))
    return number
