"""The gradient of one tile of scores, recomputed from Q, K and the forward pass's row statistics."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant, Pointer

from ..common.dropout import Dropout, kept, open_stream
from ..common.numerics import INF, dot
from ..common.ranges import seen_by_queries, sees_keys
from ..common.row_terms import first_block
from ..common.scores import Scoring, add_biases, squash
from ..common.sequences import Batch, Sequence, statistic_index
from ..common.softmax import recompute_weights
from ..common.tensors import address, load_tile, rows_arguments


class Saved(NamedTuple):
    """What every backward kernel reads."""

    q: Any
    k: Any
    v: Any
    d_out: Any
    row_max: Any
    log_sum: Any
    delta: Any
    dim: Any  # compile-time, as is the next
    v_dim: Any


class Terms(NamedTuple):
    """A copy of the row statistics, padded to whole tiles, which the sweep over queries loads wide and unmasked."""

    base: Any  # (3, rows): row_max, log_sum and delta
    stride: Any
    slots: Any  # tiles of one head
    block: Any  # compile-time: rows of a tile


class QueryTile(NamedTuple):
    first: Any
    head: Any
    q: Any
    d_out: Any
    row_max: Any
    log_sum: Any  # +inf past the sequence's end, which makes those weights 0
    delta: Any


class KeyTile(NamedTuple):
    first: Any
    k: Any
    v: Any


class ScoreGradients(NamedTuple):
    weights: Any  # after dropout, but not yet rescaled for it
    d_bias: Any
    d_dots: Any  # not yet multiplied by the softmax scale


def saved_argument(call: Call) -> Saved:
    q, k, v, d_out = rows_arguments(call, "q", "k", "v", "d_out")
    row_max, log_sum, delta = (Pointer(call.views[name]) for name in ("row_max", "log_sum", "delta"))
    return Saved(q, k, v, d_out, row_max, log_sum, delta, Constant(call.problem.head_dim), Constant(call.problem.v_dim))


@triton.jit
def term_addresses(
    terms: Terms, batch: Batch, sequence: Sequence, number: tl.tensor, head: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    return (
        terms.base
        + first_block(batch, sequence, number, head, terms.slots, terms.block).to(tl.int64) * terms.block
        + rows
    )


@triton.jit
def load_queries(
    saved: Saved,
    batch: Batch,
    sequence: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    QUERIES: tl.constexpr,
    terms: Terms | None = None,
) -> QueryTile:
    rows = first + tl.arange(0, QUERIES)
    valid, row = rows < sequence.queries, sequence.q_start + rows
    q = load_tile(saved.q, address(saved.q, sequence.q_batch, row, head), valid, saved.dim)
    d_out = load_tile(saved.d_out, address(saved.d_out, sequence.q_batch, row, head), valid, saved.v_dim)
    if terms is None:
        index = statistic_index(batch, sequence, head, rows)
        row_max, delta = tl.load(saved.row_max + index, valid, 0.0), tl.load(saved.delta + index, valid, 0.0)
        log_sum = tl.load(saved.log_sum + index, valid, INF)
    else:
        at = term_addresses(terms, batch, sequence, sequence.number, head, rows)
        row_max, log_sum, delta = tl.load(at), tl.load(at + terms.stride), tl.load(at + 2 * terms.stride)
    return QueryTile(first, head, q, d_out, row_max, log_sum, delta)


@triton.jit
def load_keys(
    saved: Saved, sequence: Sequence, kv_head: tl.tensor, first: tl.tensor, KEYS: tl.constexpr, EDGE: tl.constexpr
) -> KeyTile:
    keys = first + tl.arange(0, KEYS)
    exists = (keys >= sequence.key_begin) & (keys < sequence.key_end) if EDGE else None
    k = load_tile(saved.k, address(saved.k, sequence.k_batch, sequence.k_start + keys, kv_head), exists, saved.dim)
    v = load_tile(saved.v, address(saved.v, sequence.k_batch, sequence.k_start + keys, kv_head), exists, saved.v_dim)
    return KeyTile(first, k, v)


@triton.jit
def score_gradients(
    queries: QueryTile,
    keys: KeyTile,
    batch: Batch,
    sequence: Sequence,
    scoring: Scoring,
    dropout: Dropout | None,
    EDGE: tl.constexpr,
    KEYS_FIRST: tl.constexpr,
) -> ScoreGradients:
    """The tiles are [queries, keys], or with `KEYS_FIRST` [keys, queries]: whichever the next product wants."""
    rows, columns = tl.arange(0, queries.q.shape[0]), tl.arange(0, keys.k.shape[0])
    ALONG_KEYS: tl.constexpr = 0 if KEYS_FIRST else 1
    query, key = tl.expand_dims(rows, ALONG_KEYS), tl.expand_dims(columns, 1 - ALONG_KEYS)
    if KEYS_FIRST:
        dots, d_weights = dot(keys.k, tl.trans(queries.q), None), dot(keys.v, tl.trans(queries.d_out), None)
    else:
        dots, d_weights = dot(queries.q, tl.trans(keys.k), None), dot(queries.d_out, tl.trans(keys.v), None)

    squashed = squash(scoring, dots)
    scores = add_biases(scoring, sequence, queries.head, squashed, queries.first + query, keys.first + key, EDGE)
    if EDGE:
        if KEYS_FIRST:
            visible = seen_by_queries(batch, sequence, keys.first + columns, queries.first, rows)
        else:
            visible = sees_keys(batch, sequence, queries.first + rows, keys.first, columns)
        scores = tl.where(visible, scores, -INF)
    row_max, log_sum = tl.expand_dims(queries.row_max, ALONG_KEYS), tl.expand_dims(queries.log_sum, ALONG_KEYS)
    weights = recompute_weights(scoring, scores, row_max, log_sum)

    used = weights
    if dropout is not None:
        stream = open_stream(dropout, sequence.number * batch.heads + queries.head)
        keep = kept(stream, queries.first, query, keys.first, key)
        used, d_weights = tl.where(keep, weights, 0.0), tl.where(keep, d_weights * dropout.rescale, 0.0)
    d_bias = weights * (d_weights - tl.expand_dims(queries.delta, ALONG_KEYS))
    return ScoreGradients(used, d_bias, d_bias * (1.0 - squashed * squashed) if scoring.capped is not None else d_bias)
