"""K and V, contiguous or paged, and one step of the online softmax over a tile of them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant

from ..common.dropout import Stream, kept
from ..common.numerics import INF, dot, round_to
from ..common.ranges import sees_keys
from ..common.scores import Scoring, add_biases, squash
from ..common.sequences import Batch, Sequence, clamp
from ..common.softmax import shrink_factor, weights_below
from ..common.tensors import address, load_per_head, load_tile, padded, per_head_argument, rows_arguments


class KeyValues(NamedTuple):
    k: Any
    v: Any
    dim: Any  # compile-time, as are the next two
    v_dim: Any
    page_size: Any
    pages: Any
    block_table: Any  # a `PerHead` of (batch, pages), or None
    k_descale: Any  # likewise, of (batch, KV heads)
    v_descale: Any


class Queries(NamedTuple):
    """A tile of queries that share a KV head."""

    tile: Any
    first: Any
    rows: Any  # counted from `first`
    head: Any  # a scalar, or a column with one for each row
    kv_head: Any


class Softmax(NamedTuple):
    """The running state of the online softmax."""

    row_max: Any
    row_sum: Any
    out: Any


def key_values_argument(call: Call) -> KeyValues:
    problem = call.problem
    k, v = rows_arguments(call, "k", "v")
    dim, v_dim, page_size = map(Constant, (problem.head_dim, problem.v_dim, problem.page_size))
    table, k_descale, v_descale = (
        per_head_argument(call.views.get(n)) for n in ("block_table", "k_descale", "v_descale")
    )
    return KeyValues(k, v, dim, v_dim, page_size, call.views["k"].shape[0], table, k_descale, v_descale)


@triton.jit
def page_of(kv: KeyValues, entry: tl.tensor, keys: tl.tensor, valid: tl.tensor | None) -> tl.tensor:
    """The block table's word on where `keys` lie. It may be any number."""
    at = kv.block_table.base + entry * kv.block_table.batch + keys // kv.page_size * kv.block_table.head
    return tl.load(at) if valid is None else tl.load(at, valid, -1)


@triton.jit
def key_rows(
    kv: KeyValues, sequence: Sequence, keys: tl.tensor, valid: tl.tensor | None
) -> tuple[tl.tensor, tl.tensor]:
    """The batch index and row of `keys` in the k and v tensors."""
    if kv.block_table is None:
        index, row = sequence.k_batch, sequence.k_start + keys
    else:
        index, row = clamp(page_of(kv, sequence.k_batch, keys, valid), 0, kv.pages - 1), keys % kv.page_size
    return index, row


@triton.jit
def widen(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if tile.dtype != dtype:
        tile = round_to(tile.to(tl.float16).to(tl.float32), dtype) if dtype == tl.bfloat16 else tile.to(dtype)
    return tile


@triton.jit
def empty_softmax(ROWS: tl.constexpr, V_DIM: tl.constexpr) -> Softmax:
    row_max, row_sum = tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32)
    return Softmax(row_max, row_sum, tl.zeros([ROWS, padded(V_DIM)], tl.float32))


@triton.jit
def attend(
    state: Softmax,
    q: Queries,
    kv: KeyValues,
    batch: Batch,
    sequence: Sequence,
    scoring: Scoring,
    stream: Stream | None,
    first_key: tl.tensor,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> Softmax:
    """Fold one tile of keys into the softmax. Only an `EDGE` tile can hold keys that some query must not see."""
    columns = tl.arange(0, KEYS)
    keys, queries = first_key + columns, q.first + q.rows
    exists = (keys >= sequence.key_begin) & (keys < sequence.key_end) if EDGE else None
    index, row = key_rows(kv, sequence, keys, exists)

    k = widen(load_tile(kv.k, address(kv.k, index, row, q.kv_head), exists, kv.dim), q.tile.dtype)
    dots = dot(q.tile, tl.trans(k), None)
    if kv.k_descale is not None:  # an FMA, so that it is not fused with the subtraction of the maximum
        dots = tl.fma(dots, load_per_head(kv.k_descale, sequence.number, q.kv_head), 0.0)
    scores = add_biases(scoring, sequence, q.head, squash(scoring, dots), queries[:, None], keys[None, :], EDGE)
    if EDGE:
        scores = tl.where(sees_keys(batch, sequence, queries, first_key, columns), scores, -INF)

    row_max = tl.maximum(state.row_max, tl.max(scores, 1))
    shrink = shrink_factor(scoring, state.row_max, row_max)
    weights = weights_below(scoring, scores, row_max)
    row_sum = state.row_sum * shrink + tl.sum(weights, 1)

    if stream is not None:
        weights = tl.where(kept(stream, q.first, q.rows[:, None], first_key, columns[None, :]), weights, 0.0)
    v = widen(load_tile(kv.v, address(kv.v, index, row, q.kv_head), exists, kv.v_dim), q.tile.dtype)
    return Softmax(row_max, row_sum, dot(round_to(weights, v.dtype), v, state.out * shrink[:, None]))


@triton.jit
def descale_output(kv: KeyValues, sequence: Sequence, kv_head: tl.tensor, out: tl.tensor) -> tl.tensor:
    if kv.v_descale is not None:
        out *= load_per_head(kv.v_descale, sequence.number, kv_head)
    return out
