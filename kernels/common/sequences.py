"""Where each sequence of a batch lies, and which of its keys exist.

Every length and index that comes from a tensor is clamped here, so no value in one can send a kernel out of bounds.
A sequence whose numbers needed that is marked as faulty: see faults.py.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant, Plan

from .drafts import plan_depths
from .key_spans import plan_key_spans
from .numerics import clamp
from .tensors import Span, Table, Vector, vector_argument

# The states of a sequence's pages other than 0: some are negative, or the sequence is faulty.
HOLES, FAULTY = tl.constexpr(1), tl.constexpr(2)
SPLIT_UNIT = tl.constexpr(128)  # A split of the keys is made of whole blocks, of any kernel.


class Batch(NamedTuple):
    """The lengths of a call."""

    count: tl.tensor
    heads: tl.tensor
    group: tl.tensor  # query heads for each KV head
    queries: tl.tensor  # rows of the q tensor: of all sequences together, if packed
    keys: tl.tensor  # rows of the k tensor; for a cache, its capacity
    window_left: tl.tensor | None
    window_right: tl.tensor | None  # 0 is causal
    top_left: tl.tensor
    cu_queries: Vector | None
    cu_keys: Vector | None
    cache_lengths: Vector | None
    left_pad: Vector | None
    cache_rows: Vector | None
    cache_size: tl.tensor  # entries in the cache's batch axis
    appended: tl.tensor
    key_spans: Vector | None  # from a key mask: see key_spans.py
    paged: tl.tensor | None
    key_alignment: tl.constexpr  # key blocks start on a multiple of this
    depths: Table | None  # the depth of each token of a draft: see drafts.py
    key_splits: tl.tensor | None = None  # for a forward pass: see key_splits.py
    each_query: tl.tensor | None = None  # set if each is a sequence of its own
    page_states: Vector | None = None  # for a forward pass: see survey.py
    own_begins: Vector | None = None  # where its own keys begin, or 0: see sharing.py. With stride 0, none shares.
    bypass_l1: tl.tensor | None = None  # for reads while an earlier kernel may still write the lengths


class Sequence(NamedTuple):
    """One sequence. Queries and keys are numbered from its own start."""

    number: tl.tensor  # its place in the batch
    q: Span  # in q, out and their gradients
    k: Span  # in k, v and their gradients
    key_begin: tl.tensor  # no query sees a key outside [key_begin, key_end), and such keys may hold NaN
    key_end: tl.tensor
    shift: tl.tensor  # query i stands at key i + shift
    holes: tl.tensor  # whether a key mask or a negative page hides keys inside that range, so every block is partial
    faulty: tl.tensor  # whether its metadata is bad, so that its results must be NaN


def batch_argument(call: Call, plan: Plan) -> Batch:
    problem, views = call.problem, call.views
    left, right = (None if size < 0 else size for size in problem.window_size)
    spans = plan_key_spans(plan, views["mask"], problem) if problem.mask == "keys" else None
    return Batch(
        count=problem.batch,
        heads=problem.heads,
        group=problem.group,
        queries=views["q"].shape[1],
        keys=views["k"].shape[1] if problem.varlen and not problem.page_size else problem.keys,
        window_left=left,
        window_right=right,
        top_left=int(call.top_left),
        cu_queries=vector_argument(views.get("cu_seqlens_q")),
        cu_keys=vector_argument(views.get("cu_seqlens_k")),
        cache_lengths=vector_argument(views.get("cache_seqlens")),
        left_pad=vector_argument(views.get("cache_leftpad")),
        cache_rows=vector_argument(views.get("cache_batch_idx")),
        cache_size=views["k"].shape[0],
        appended=call.appended,
        key_spans=vector_argument(spans),
        paged=1 if problem.page_size else None,
        key_alignment=Constant(2**30 if problem.has_block_lists else 16 if problem.dropout else 1),
        depths=plan_depths(plan, call),
        key_splits=call.key_splits or None,
        each_query=1 if call.each_query else None,
    )


@triton.jit
def element(vector: Vector, index: tl.tensor, bypass_l1: tl.tensor | None = None) -> tl.tensor:
    at = vector.base + index * vector.stride
    return tl.load(at) if bypass_l1 is None else tl.load(at, cache_modifier=".cg")


@triton.jit
def boundary(batch: Batch, offsets: Vector, number: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The first row of packed sequence `number`.

    The rows before the first sequence and after the last are sequences -1 and `count`. They attend to nothing, so
    every kernel fills them with zeros.
    """
    row = clamp(element(offsets, clamp(number, 0, batch.count), batch.bypass_l1), 0, total)
    return tl.where(number < 0, 0, tl.where(number > batch.count, total, row))


@triton.jit
def _packed_span(batch: Batch, offsets: Vector, number: tl.tensor, total: tl.tensor) -> Span:
    start = boundary(batch, offsets, number, total)
    return Span(number * 0, start, tl.maximum(boundary(batch, offsets, number + 1, total) - start, 0))


@triton.jit
def _is_misplaced(batch: Batch, offsets: Vector, number: tl.tensor, total: tl.tensor) -> tl.tensor:
    start, end = element(offsets, number, batch.bypass_l1), element(offsets, number + 1, batch.bypass_l1)
    return (start < 0) | (end < start) | (end > total)


@triton.jit
def own_begin(batch: Batch, number: tl.tensor) -> tl.tensor:
    return tl.load(batch.own_begins.base + number, batch.own_begins.stride != 0, 0)  # type: ignore[union-attr]


@triton.jit
def find_sequence(batch: Batch, number: tl.tensor) -> Sequence:
    """Reads and clamps the lengths of sequence `number`. That may be a vector, to find many at once."""
    zero, real, faulty = number * 0, number == number, number != number
    q, k = Span(number, zero, zero + batch.queries), Span(number, zero, zero + batch.keys)
    if batch.each_query is not None:
        q = Span(number // batch.queries, number % batch.queries, zero + 1)
    if batch.key_splits is not None:
        split, number = number // batch.count, number % batch.count
        k = Span(number, zero, k.length)
    if batch.cu_queries is not None:
        real, place = (number >= 0) & (number < batch.count), clamp(number, 0, batch.count - 1)
        q = _packed_span(batch, batch.cu_queries, number, batch.queries)
        faulty = _is_misplaced(batch, batch.cu_queries, place, batch.queries)
        if batch.paged is None:
            k = _packed_span(batch, batch.cu_keys, number, batch.keys)
            faulty |= _is_misplaced(batch, batch.cu_keys, place, batch.keys)
        elif batch.cu_keys is None:
            k = Span(place, zero, k.length)
        else:
            keys = element(batch.cu_keys, place + 1, batch.bypass_l1) - element(batch.cu_keys, place, batch.bypass_l1)
            k = Span(place, zero, clamp(keys, 0, batch.keys))
            faulty |= keys != k.length
        number = place
    used = k.length
    if batch.cache_lengths is not None:
        cached = element(batch.cache_lengths, number, batch.bypass_l1)
        faulty |= (cached < 0) | (cached > k.length - batch.appended)
        used = tl.minimum(clamp(cached, 0, batch.keys) + batch.appended, k.length)
        if batch.cu_keys is None:  # a packed sequence keeps its unused keys, whose gradients must become zeros
            k = Span(k.batch, zero, used)
    if batch.cache_rows is not None:
        entry = element(batch.cache_rows, number, batch.bypass_l1)
        real = (entry >= 0) & (entry < batch.cache_size)
        faulty |= (entry >= batch.cache_size) | ((entry < 0) & (batch.appended > 0))
        k = Span(tl.where(real, entry, 0), zero, k.length)

    shift = tl.where(batch.top_left != 0, 0, used - q.length)
    begin, end, holes = zero, tl.where(real, used, 0), zero
    if batch.left_pad is not None:
        pad = element(batch.left_pad, number, batch.bypass_l1)
        begin, faulty = tl.maximum(pad, 0), faulty | (pad < 0)
    if batch.page_states is not None:
        holes = tl.where(real, element(batch.page_states, number), 0)
        faulty |= holes == FAULTY
    if batch.cu_queries is not None:
        faulty &= real
    if batch.key_spans is not None:
        span = batch.key_spans.base + number * batch.key_spans.stride
        begin, end, holes = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    if batch.window_left is not None:
        begin = tl.maximum(begin, shift - batch.window_left)
    if batch.own_begins is not None:
        begin = tl.maximum(begin, own_begin(batch, number))
    if batch.window_right is not None:
        end = clamp(q.length + shift + batch.window_right, 0, end)
    if batch.left_pad is not None or batch.key_spans is not None or batch.window_left is not None:
        begin = tl.minimum(begin, end)
    if batch.key_splits is not None:
        size = (end - begin + batch.key_splits * SPLIT_UNIT - 1) // (batch.key_splits * SPLIT_UNIT) * SPLIT_UNIT
        begin = tl.minimum(begin + split * size, end)
        end = tl.minimum(begin + size, end)
    return Sequence(number, q, k, begin, end, shift, holes, faulty)


@triton.jit
def queries_to_read(batch: Batch, sequence: Sequence) -> Span:
    """Each split of the keys has results of its own, but all read the same queries."""
    return sequence.q if batch.key_splits is None else Span(sequence.number, sequence.q.start, sequence.q.length)


@triton.jit
def key_exists(sequence: Sequence, keys: tl.tensor) -> tl.tensor:
    return (keys >= sequence.key_begin) & (keys < sequence.key_end)


@triton.jit
def is_seen(sequence: Sequence) -> tl.tensor:
    """Whether any query sees any key. Each key in [key_begin, key_end) then lies in some query's window."""
    return (sequence.q.length > 0) & (sequence.key_begin < sequence.key_end)


@triton.jit
def readable_keys(sequence: Sequence) -> Span:
    """The keys up to the last that some query sees."""
    return Span(sequence.k.batch, sequence.k.start, sequence.key_end)


@triton.jit
def lse_index(batch: Batch, queries: Span, rows: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Where rows lie in a contiguous (batch, heads, queries) tensor, such as the LSE or delta."""
    return (queries.batch.to(tl.int64) * batch.heads + head) * batch.queries + queries.start + rows
