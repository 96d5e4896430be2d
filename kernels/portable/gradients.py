"""P and dS of one block, recomputed from Q, K and the forward pass's row statistics."""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Pointer

from ..common.attention import Attention
from ..common.dropout import kept, seed_philox, with_gain
from ..common.matmul import MmaMode, matmul
from ..common.numerics import INF, dot
from ..common.scores import ScoreBlock, portable_scores
from ..common.sequences import Batch, Sequence, key_exists, lse_index
from ..common.tensors import Rows, Span, address_in, load_columns, load_tile, rows_arguments
from ..common.variant import ScoreIndex, visible_derivative

# Four tiles of wider fp32 rows do not fit 99 KiB of shared memory, so those are multiplied a chunk at a time.
WIDEST_FP32, FP32_CHUNK = tl.constexpr(256), tl.constexpr(128)
CHUNK = tl.constexpr(64)  # the same for 16-bit rows that are not held


class Saved(NamedTuple):
    """What every backward kernel reads."""

    q: Rows
    k: Rows
    v: Rows
    d_out: Rows
    row_max: tl.tensor
    log_sum: tl.tensor
    delta: tl.tensor


class RowStatistics(NamedTuple):
    row_max: tl.tensor
    log_sum: tl.tensor  # +inf past the sequence's end, which makes P 0 there
    delta: tl.tensor


class Operand(NamedTuple):
    """A tile, and where its rows lie."""

    tile: tl.tensor | None  # if it is held
    starts: tl.tensor
    valid: tl.tensor


class QueryBlock(NamedTuple):
    first: tl.tensor
    head: tl.tensor
    q: Operand
    d_out: Operand
    statistics: RowStatistics


class KeyBlock(NamedTuple):
    first: tl.tensor
    k: Operand
    v: Operand


class ScoreGradients(NamedTuple):
    qk: tl.tensor
    scores: tl.tensor
    p: tl.tensor  # after dropout, but without its gain
    d_scores: tl.tensor
    d_qk: tl.tensor  # not yet multiplied by the softmax scale
    softmax: tl.tensor  # P before dropout
    derivative: tl.tensor  # of the scores by the scaled q·k
    at: ScoreIndex


def saved_argument(call: Call) -> Saved:
    q, k, v, d_out = rows_arguments(call, "q", "k", "v", "d_out")
    return Saved(q, k, v, d_out, *(Pointer(call.views[name]) for name in RowStatistics._fields))


@triton.jit
def load_statistics(saved: tl.tuple, batch: Batch, queries: Span, rows: tl.tensor, head: tl.tensor) -> RowStatistics:
    """`saved` is this file's `Saved`, or that of top-k attention."""
    index, valid = lse_index(batch, queries, rows, head), rows < queries.length
    row_max, delta = tl.load(saved.row_max + index, valid, 0.0), tl.load(saved.delta + index, valid, 0.0)
    return RowStatistics(row_max, tl.load(saved.log_sum + index, valid, INF), delta)


@triton.jit
def load_operand(tensor: Rows, starts: tl.tensor, valid: tl.tensor, MASKED: tl.constexpr = True) -> Operand:
    return Operand(load_tile(tensor, starts, valid if MASKED else None), starts, valid)


@triton.jit
def load_queries(
    saved: Saved, sequence: Sequence, first: tl.tensor, head: tl.tensor, statistics: RowStatistics
) -> QueryBlock:
    rows = first + tl.arange(0, statistics.delta.shape[0])
    q = load_operand(saved.q, address_in(saved.q, sequence.q, rows, head), rows < sequence.q.length)
    d_out = load_operand(saved.d_out, address_in(saved.d_out, sequence.q, rows, head), rows < sequence.q.length)
    return QueryBlock(first, head, q, d_out, statistics)


@triton.jit
def load_keys(
    saved: Saved, sequence: Sequence, first: tl.tensor, kv_head: tl.tensor, BLOCK: tl.constexpr, PARTIAL: tl.constexpr
) -> KeyBlock:
    keys = first + tl.arange(0, BLOCK)
    k = load_operand(saved.k, address_in(saved.k, sequence.k, keys, kv_head), key_exists(sequence, keys), PARTIAL)
    v = load_operand(saved.v, address_in(saved.v, sequence.k, keys, kv_head), key_exists(sequence, keys), PARTIAL)
    return KeyBlock(first, k, v)


@triton.jit
def matmul_nt(
    a: Operand,
    a_tensor: Rows,
    b: Operand,
    b_tensor: Rows,
    mma: MmaMode,
    MIRRORED: tl.constexpr,
    total: tl.tensor | None = None,
) -> tl.tensor:
    """Returns `total` + A Bᵀ, which sums over the head dim."""
    IS_FP32: tl.constexpr = a_tensor.base.dtype.element_ty == tl.float32
    if a.tile is None or (IS_FP32 and a_tensor.dim > WIDEST_FP32):
        WIDTH: tl.constexpr = FP32_CHUNK if IS_FP32 else CHUNK
        if total is None:
            total = tl.zeros([a.starts.shape[0], b.starts.shape[0]], tl.float32)
        for first in range(0, a_tensor.dim, WIDTH):
            left = load_columns(a_tensor, a.starts, a.valid, first, WIDTH)
            total = dot(left, tl.trans(load_columns(b_tensor, b.starts, b.valid, first, WIDTH)), total)
    else:
        total = matmul(mma, a.tile, tl.trans(b.tile), total, MIRRORED)
    return total


@triton.jit
def score_gradients(
    saved: Saved,
    attention: Attention,
    sequence: Sequence,
    queries: QueryBlock,
    keys: KeyBlock,
    PARTIAL: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    entry: tl.tensor | None = None,
    bias: tl.tensor | None = None,
) -> ScoreGradients:
    """Returns [queries, keys] tiles, or if `TRANSPOSED` [keys, queries]: whichever the next MMA wants.

    `entry` is the block's entry in its list, if it has one. `bias` is the mask's tile, if the caller holds it.
    """
    batch, variant, statistics = attention.batch, attention.variant, queries.statistics
    rows, columns = tl.arange(0, queries.q.starts.shape[0]), tl.arange(0, keys.k.starts.shape[0])
    KEY_AXIS: tl.constexpr = 0 if TRANSPOSED else 1
    query, key = tl.expand_dims(rows, KEY_AXIS), tl.expand_dims(columns, 1 - KEY_AXIS)
    if TRANSPOSED:
        qk = matmul_nt(keys.k, saved.k, queries.q, saved.q, attention.mma, True)
        d_p = matmul_nt(keys.v, saved.v, queries.d_out, saved.d_out, attention.mma, True)
    else:
        qk = matmul_nt(queries.q, saved.q, keys.k, saved.k, attention.mma, False)
        d_p = matmul_nt(queries.d_out, saved.d_out, keys.v, saved.v, attention.mma, False)

    at = ScoreIndex(sequence, queries.head, queries.first + query, keys.first + key)
    block = ScoreBlock(at, queries.first, rows, keys.first, columns)
    scores, derivative = portable_scores(attention, qk, block, entry, PARTIAL, True, TRANSPOSED, bias)
    row_max, log_sum = tl.expand_dims(statistics.row_max, KEY_AXIS), tl.expand_dims(statistics.log_sum, KEY_AXIS)
    # P stays at most 1 even if a huge score is rounded otherwise than in the forward pass.
    p = tl.exp2(tl.minimum((scores - row_max) * variant.to_log2 - log_sum, 0.0))

    kept_p = p
    if attention.dropout is not None:
        philox = seed_philox(attention.dropout, batch, sequence, queries.head)
        keep = kept(philox, queries.first, query, keys.first, key)
        kept_p, d_p = tl.where(keep, p, 0.0), tl.where(keep, with_gain(attention.dropout, d_p), 0.0)
    d_scores = p * (d_p - tl.expand_dims(statistics.delta, KEY_AXIS))
    d_qk = d_scores * visible_derivative(variant, scores, derivative)
    return ScoreGradients(qk, scores, kept_p, d_scores, d_qk, p, derivative, at)
