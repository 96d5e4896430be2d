"""The combine kernel of split-KV: it joins the partial softmaxes of a sequence that several programs worked on."""

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant, Plan, ceil_div, padded_dim

from .attention import Attention
from .faults import OFFSETS, check_order
from .numerics import INF, nan_if
from .partials import add_partials, join_shared, no_partials
from .pdl import launch_dependents, wait_for_earlier_kernels
from .sequences import Batch, Sequence, boundary, find_sequence, lse_index, own_begin
from .softmax import Statistics, finish_softmax, statistics_argument
from .split_kv import (
    SEQUENCES,
    SplitKV,
    blocks_before,
    blocks_of,
    count_work,
    find_split,
    fixed_split_size,
    shared_blocks,
)
from .tensors import Rows, Span, rows_argument, store_rows, zero_tile

ELEMENTS = 8192  # elements of partial results that a program loads in one step
REGISTERS = 208  # for each thread. With no more, a program fits on an SM beside one of the Hopper decode kernel.
ROWS_TOGETHER, ROWS_OF_A_STEP = 8, 128  # One more step in each program takes as long as so many programs of one row.
MOST_COMBINERS = 256  # With more, they would not all have found their work by the time that the decode kernel ends.
MOST_JOINERS = 512  # programs for the sequences that share a prefix
FILLED_ROWS, MOST_FILLERS = tl.constexpr(8), 128  # rows that a filler writes in a step, and the most fillers


def plan_combine(plan: Plan, call: Call, attention: Attention, splits: SplitKV, pdl: bool) -> None:
    """Launches programs for each sequence or for each border between two splits, whichever are fewer.

    With few rows, a program takes one row and many partial results in a step. With many, it takes several rows.
    A packed batch gets further programs, the *fillers*, for the rows that the decode kernel does not write.
    """
    problem, width = call.problem, padded_dim(call.problem.v_dim)
    places = 0 if splits.unsplit else problem.batch if splits.fixed_splits else min(problem.batch, splits.count - 1)
    rows, is_searched = problem.queries * problem.heads, splits.sharing and splits.sharing.searched
    results_together = ELEMENTS // (ROWS_TOGETHER * width)
    steps = ceil_div(splits.count, (places or 1) * results_together)
    has_many_rows = places * rows > ROWS_OF_A_STEP * (2 + steps)
    block = ROWS_TOGETHER if splits.fixed_splits or call.beside_prefill or has_many_rows else 1
    heads = ROWS_TOGETHER if width <= 128 else ROWS_TOGETHER // 2
    tiling = map(Constant, (block, min(32, ELEMENTS // (block * width)), heads, ELEMENTS // (heads * width), pdl))
    joiners = min(problem.batch * ceil_div(problem.heads, heads), MOST_JOINERS) if is_searched else 0
    most = MOST_COMBINERS * (2 if problem.is_wide else 1)  # wide rows take longer to load than to find
    each = max(min(ceil_div(rows, block), most // (places or 1)), ceil_div(problem.heads, block))
    combiners, all_rows = places * each, attention.batch.queries * problem.heads
    fillers = min(ceil_div(all_rows, FILLED_ROWS.value), MOST_FILLERS) if problem.varlen else 0
    results = rows_argument(call.views["out"]), statistics_argument(call)
    arguments = *results, attention, splits, fillers, combiners, each, int(call.beside_prefill), *tiling
    plan.add(combine_kernel, max(combiners, joiners) + fillers, *arguments, registers=REGISTERS, pdl=pdl)


@triton.jit
def _splits_of(splits: SplitKV, batch: Batch, place: tl.tensor) -> tuple[Sequence, tl.tensor, tl.tensor]:
    """Returns a place's sequence, and its first and last split. They are equal if this place has nothing to combine."""
    numbers = tl.arange(0, SEQUENCES)
    border = find_split(splits, batch, count_work(splits, batch, numbers), place + 1, numbers)
    by_sequence, size = batch.count < splits.count, tl.maximum(border.begin // (place + 1), 1)
    number, before = tl.minimum(border.number, batch.count - 1), border.before
    if by_sequence:
        number, before = place, blocks_before(splits, batch, place, numbers)
    sequence = find_sequence(batch, number)
    first, last = before // size, (before + blocks_of(splits, sequence) - 1) // size
    return sequence, first, tl.where(by_sequence | ((first == place) & (border.number < batch.count)), last, first)


@triton.jit
def _fixed_splits_of(splits: SplitKV, batch: Batch, number: tl.tensor) -> tuple[Sequence, tl.tensor, tl.tensor]:
    """Returns a sequence that has fixed splits, and the numbers of its first and its last partial result."""
    sequence, first = find_sequence(batch, number), number * splits.fixed_splits
    count = blocks_of(splits, sequence)
    return sequence, first, first + (count - 1) // fixed_split_size(splits, count)


@triton.jit
def combine_kernel(
    out: Rows,
    statistics: Statistics,
    attention: Attention,
    splits: SplitKV,
    fillers: tl.tensor,
    combiners: tl.tensor,
    each: tl.tensor,
    beside_prefill: tl.tensor,
    ROWS: tl.constexpr,
    RESULTS: tl.constexpr,
    HEADS: tl.constexpr,
    JOINED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program combines some rows of one sequence, where a row is one head of one query.

    It finds out which while the decode kernel still runs. The lengths are final by then, since that kernel lets this
    one start only after its own wait. All programs then go on to the sequences that share a prefix, if any do.
    """
    launch_dependents(PDL)
    batch, program = attention.batch, tl.program_id(0)
    if batch.cu_queries is not None:  # The fillers come first, so that they are done before the decode kernel is.
        count, disordered = check_order(batch, tl.arange(0, OFFSETS))
        if (program < fillers) | disordered:
            if not disordered and beside_prefill == 0:
                _fill_skipped_rows(out, statistics, splits, batch, count, program, fillers)
            if disordered | (program == tl.num_programs(0) - 1):
                wait_for_earlier_kernels(PDL)
            if disordered & (program < fillers):
                _fill(out, statistics, batch, Span(count * 0, count * 0, batch.queries), program, fillers, True)
            return
        program -= fillers
    shared = 0 if splits.sharing is None else shared_blocks(splits, batch.count, tl.arange(0, SEQUENCES))
    if splits.sharing is None or program < combiners:
        _combine(out, statistics, attention, splits, program // each, program % each, each, ROWS, RESULTS, PDL)
    if (program == 0) | (shared > 0):  # this kernel must not end before the decode kernel
        wait_for_earlier_kernels(PDL)
    if splits.sharing is not None and shared > 0:
        join_shared(out, statistics, attention, splits, program, tl.num_programs(0) - fillers, HEADS, JOINED)


@triton.jit
def _combine(
    out: Rows,
    statistics: Statistics,
    attention: Attention,
    splits: SplitKV,
    place: tl.tensor,
    program: tl.tensor,
    programs: tl.tensor,
    ROWS: tl.constexpr,
    RESULTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For one of the place's `programs`."""
    batch = attention.batch
    if splits.fixed_splits is None:
        sequence, first, last = _splits_of(splits, batch, place)
    else:
        sequence, first, last = _fixed_splits_of(splits, batch, place)
    queries = Span(sequence.q.batch, sequence.q.start, tl.minimum(sequence.q.length, splits.queries))
    needed = (first < last) & (program * ROWS < queries.length * batch.heads)
    if splits.sharing is not None:
        needed &= own_begin(batch, sequence.number) == 0
    if needed:
        wait_for_earlier_kernels(PDL)
    for first_row in range(program * ROWS, tl.where(needed, queries.length * batch.heads, 0), programs * ROWS):
        rows, heads = (first_row + tl.arange(0, ROWS)) // batch.heads, (first_row + tl.arange(0, ROWS)) % batch.heads
        state = no_partials(out, ROWS)
        for start in range(first, last + 1, RESULTS):
            split = start + tl.arange(0, RESULTS)[None, :]
            result = 2 * split + (split == first).to(tl.int32) if splits.fixed_splits is None else split
            present = (split <= last) & (rows < queries.length)[:, None]
            state = add_partials(state, attention, splits, result * splits.queries + rows[:, None], heads, present)
        factor = finish_softmax(statistics, attention, state, queries, rows, heads)
        store_rows(out, queries, rows, heads, state.out * factor[:, None])


@triton.jit
def _fill_skipped_rows(
    out: Rows,
    statistics: Statistics,
    splits: SplitKV,
    batch: Batch,
    count: tl.tensor,
    filler: tl.tensor,
    fillers: tl.tensor,
) -> None:
    """Rows that none of the `count` sequences owns become empty, and a sequence past `max_seqlen_q` becomes NaN."""
    zero = count * 0
    begin, end = (
        boundary(batch, batch.cu_queries, zero, batch.queries),
        boundary(batch, batch.cu_queries, count, batch.queries),
    )
    _fill(out, statistics, batch, Span(zero, zero, begin), filler, fillers, False)
    _fill(out, statistics, batch, Span(zero, end, batch.queries - end), filler, fillers, False)
    for number in range(filler, count, fillers):
        queries = find_sequence(batch, zero + number).q
        if queries.length > splits.queries:
            _fill(out, statistics, batch, queries, zero, zero + 1, True)


@triton.jit
def _fill(
    out: Rows, statistics: Statistics, batch: Batch, span: Span, first: tl.tensor, step: tl.tensor, NAN: tl.constexpr
) -> None:
    """Writes NaN, or the results of an empty row, into every `step`th group of the span's rows."""
    for start in range(first * FILLED_ROWS, span.length * batch.heads, step * FILLED_ROWS):
        places = start + tl.arange(0, FILLED_ROWS)
        rows, heads = places // batch.heads, places % batch.heads
        store_rows(out, span, rows, heads, nan_if(NAN, zero_tile(out, FILLED_ROWS)))
        wanted = (rows < span.length) & (statistics.wants_lse != 0)
        tl.store(
            statistics.lse + lse_index(batch, span, rows, heads),
            nan_if(NAN, tl.full([FILLED_ROWS], -INF, tl.float32)),
            wanted,
        )
