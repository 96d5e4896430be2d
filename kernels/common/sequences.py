"""Where each sequence of a batch lies, and which of its keys exist.

Every length and index that comes from a tensor is clamped here, so no value in one can send a kernel out of bounds.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call, View
from flashtune.core.plan import Constant, Plan, Pointer, Stride

from .key_spans import plan_key_spans


class Batch(NamedTuple):
    """The lengths of a call. A member that the call has no use for is None."""

    count: Any
    heads: Any
    group: Any
    queries: Any  # rows of the q tensor: of all sequences together, if packed
    keys: Any  # likewise; for a cache, its capacity
    left: Any  # the window's reach
    right: Any
    top_left: Any
    cu_queries: Any  # a `Vector`, as are the next four
    cu_keys: Any
    cache_lengths: Any
    left_pad: Any
    cache_rows: Any
    cache_size: Any  # entries in the cache's batch axis
    appended: Any
    key_spans: Any  # from a key mask: see key_spans.py
    paged: Any  # 1 or None
    key_alignment: Any  # compile-time: key tiles start on a multiple of this
    early: Any = None  # 1 while an earlier kernel may still write the lengths


class Vector(NamedTuple):
    base: Any
    stride: Any


class Sequence(NamedTuple):
    """One sequence. Queries and keys are numbered from its own start."""

    number: Any  # its place in the batch
    q_batch: Any  # its batch index and first row in q, out and their gradients
    q_start: Any
    queries: Any
    k_batch: Any  # the same in k and v
    k_start: Any
    keys: Any
    key_begin: Any  # no query sees a key outside [key_begin, key_end), and such keys may hold NaN
    key_end: Any
    shift: Any  # query i stands at key i + shift
    holes: Any  # whether the key mask has anything to say inside that range


def vector_argument(view: View | None) -> Vector | None:
    return None if view is None else Vector(Pointer(view), Stride(view.strides[0]))


def batch_argument(call: Call, plan: Plan) -> Batch:
    problem, views = call.problem, call.views
    left, right = (None if reach < 0 else reach for reach in problem.reach)
    paged = "block_table" in views
    spans = plan_key_spans(plan, views["mask"], problem) if problem.mask == "keys" else None
    return Batch(
        count=problem.batch,
        heads=problem.heads,
        group=problem.group,
        queries=views["q"].shape[1],
        keys=views["k"].shape[1] if problem.varlen and not paged else problem.keys,
        left=left,
        right=right,
        top_left=int(call.top_left),
        cu_queries=vector_argument(views.get("cu_seqlens_q")),
        cu_keys=vector_argument(views.get("cu_seqlens_k")),
        cache_lengths=vector_argument(views.get("cache_seqlens")),
        left_pad=vector_argument(views.get("cache_leftpad")),
        cache_rows=vector_argument(views.get("cache_batch_idx")),
        cache_size=views["k"].shape[0],
        appended=call.appended,
        key_spans=vector_argument(spans),
        paged=1 if paged else None,
        key_alignment=Constant(16 if problem.dropout else 1),
    )


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def element(vector: Vector, index: tl.tensor, early: tl.tensor | None = None) -> tl.tensor:
    at = vector.base + index * vector.stride
    return tl.load(at) if early is None else tl.load(at, cache_modifier=".cg")


@triton.jit
def boundary(batch: Batch, offsets: Vector, number: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The first row of packed sequence `number`.

    The rows before the first sequence and after the last are sequences -1 and `count`. They attend to nothing, so
    every kernel fills them with zeros.
    """
    row = clamp(element(offsets, clamp(number, 0, batch.count), batch.early), 0, total)
    return tl.where(number < 0, 0, tl.where(number > batch.count, total, row))


@triton.jit
def find_sequence(batch: Batch, number: tl.tensor) -> Sequence:
    """Sequence `number`, which may be a vector."""
    zero = number * 0
    q_batch, q_start, queries = number, zero, zero + batch.queries
    k_batch, k_start, keys = number, zero, zero + batch.keys
    real = number == number
    if batch.cu_queries is not None:
        real = (number >= 0) & (number < batch.count)
        q_batch = zero
        q_start = boundary(batch, batch.cu_queries, number, batch.queries)
        queries = tl.maximum(boundary(batch, batch.cu_queries, number + 1, batch.queries) - q_start, 0)
        place = clamp(number, 0, batch.count - 1)
        if batch.paged is not None:
            k_batch = place
            keys = clamp(
                element(batch.cu_keys, place + 1, batch.early) - element(batch.cu_keys, place, batch.early),
                0,
                batch.keys,
            )
        else:
            k_batch = zero
            k_start = boundary(batch, batch.cu_keys, number, batch.keys)
            keys = tl.maximum(boundary(batch, batch.cu_keys, number + 1, batch.keys) - k_start, 0)
        number = place
    if batch.cache_lengths is not None:
        keys = tl.minimum(
            clamp(element(batch.cache_lengths, number, batch.early), 0, batch.keys) + batch.appended, batch.keys
        )
    if batch.cache_rows is not None:
        k_batch = element(batch.cache_rows, number, batch.early)
        real = (k_batch >= 0) & (k_batch < batch.cache_size)
        k_batch = tl.where(real, k_batch, 0)

    shift = tl.where(batch.top_left != 0, 0, keys - queries)
    begin, end, holes = zero, tl.where(real, keys, 0), zero
    if batch.left_pad is not None:
        begin = tl.maximum(element(batch.left_pad, number, batch.early), 0)
    if batch.key_spans is not None:
        span = batch.key_spans.base + number * batch.key_spans.stride
        begin, end, holes = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    if batch.left is not None:
        begin = tl.maximum(begin, shift - batch.left)
    if batch.right is not None:
        end = clamp(queries + shift + batch.right, 0, end)
    if batch.left_pad is not None or batch.key_spans is not None or batch.left is not None:
        begin = tl.minimum(begin, end)
    return Sequence(number, q_batch, q_start, queries, k_batch, k_start, keys, begin, end, shift, holes)


@triton.jit
def statistic_index(batch: Batch, sequence: Sequence, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Where rows lie in a contiguous (batch, heads, queries) tensor, such as the log-sum-exp."""
    return (sequence.q_batch.to(tl.int64) * batch.heads + head) * batch.queries + sequence.q_start + rows
