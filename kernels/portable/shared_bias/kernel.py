"""The portable sweeps, for several sequences at once.

At narrow heads a block of the bias has as many bytes as the block's K and V, and its gradient has twice as many. So a
program takes the same tile of a *team* of sequences, and loads each block of the bias, and adds to its gradient, once.
"""

# mypy: disable-error-code="assignment, misc, var-annotated"

from typing import NamedTuple

import triton
import triton.language as tl

from ...common.attention import Attention
from ...common.blocks import mask_block, mask_transposed_block
from ...common.delta import Delta, store_delta
from ...common.dropout import seed_philox, with_gain
from ...common.kv_layout import KVLayout
from ...common.matmul import matmul
from ...common.numerics import round_to
from ...common.sequences import Batch, Sequence, find_sequence
from ...common.softmax import Softmax, Statistics, finish_softmax
from ...common.tensors import Rows, load_rows, store_rows, zero_tile
from ...common.variant import ScoreIndex, read_mask
from ..backward import PaddedStatistics, first_row, load_padded, store_padded
from ..forward import attend
from ..gradients import (
    KeyBlock,
    Operand,
    QueryBlock,
    RowStatistics,
    Saved,
    load_keys,
    load_queries,
    load_statistics,
    score_gradients,
)
from ..operands import Queries
from ..row_sums import State, empty_state


class Tiling(NamedTuple):
    team: tl.constexpr
    outer: tl.constexpr  # rows of the result that a program holds for each sequence
    inner: tl.constexpr  # rows of the other side that it takes in a step
    stages: tl.constexpr


class Tile(NamedTuple):
    team: tl.tensor
    head: tl.tensor
    start: tl.tensor


@triton.jit
def _own_tile(length: tl.tensor, heads: tl.tensor, tiling: Tiling) -> Tile:
    tiles, program = tl.cdiv(length, tiling.outer), tl.program_id(0)
    return Tile(program // tiles // heads, program // tiles % heads, program % tiles * tiling.outer)


@triton.jit
def _member(batch: Batch, tile: Tile, tiling: Tiling, n: tl.constexpr) -> Sequence:
    """The last team repeats the last sequence, and stores the same results again."""
    return find_sequence(batch, tl.minimum(tile.team * tiling.team + n, batch.count - 1))


@triton.jit
def _as_queries(held: tl.tuple) -> QueryBlock:
    """In a tuple that has grown, named tuples have lost their fields' names."""
    return QueryBlock(held[0], held[1], Operand(*held[2]), Operand(*held[3]), RowStatistics(*held[4]))


@triton.jit
def _as_keys(held: tl.tuple) -> KeyBlock:
    return KeyBlock(held[0], Operand(*held[1]), Operand(*held[2]))


@triton.jit
def _block_at(blocks: Rows, head: tl.tensor, start: tl.tensor, first: tl.tensor, tiling: Tiling) -> tl.tensor:
    """The addresses of a block of a matrix that is padded to whole blocks."""
    rows, columns = start + tl.arange(0, tiling.outer), first + tl.arange(0, tiling.inner)
    return blocks.base + head * blocks.head + rows[:, None] * blocks.row + columns[None, :]


@triton.jit
def pad_kernel(bias: Rows, heads: tl.tensor, attention: Attention, tiling: Tiling, TRANSPOSED: tl.constexpr) -> None:
    """Copies the mask as a bias that also hides the keys past the end. A sweep's loads of it are wide and unmasked."""
    batch, columns = attention.batch, tl.arange(0, tiling.inner)
    tile = _own_tile(batch.keys if TRANSPOSED else batch.queries, heads, tiling)
    sequence, first = find_sequence(batch, tile.head * 0), tile.team * tiling.inner
    own, others = tile.start + tl.arange(0, tiling.outer), (first + columns)[None, :]
    block = tl.zeros([tiling.outer, tiling.inner], tl.float32)
    if TRANSPOSED:
        block = read_mask(attention.variant, block, ScoreIndex(sequence, tile.head, others, own[:, None]))
        block = mask_transposed_block(batch, sequence, block, own, first, columns)
    else:
        block = read_mask(attention.variant, block, ScoreIndex(sequence, tile.head, own[:, None], others))
        block = mask_block(batch, sequence, block, own, first, columns)
    tl.store(_block_at(bias, tile.head, tile.start, first, tiling), round_to(block, bias.base.dtype.element_ty))


@triton.jit
def forward_kernel(
    q: Rows, out: Rows, kv: KVLayout, stats: Statistics, padded: Rows, attention: Attention, tiling: Tiling
) -> None:
    batch, rows = attention.batch, tl.arange(0, tiling.outer)
    tile, held, states = _own_tile(batch.queries, batch.heads, tiling), (), ()
    for n in tl.static_range(tiling.team):
        sequence = _member(batch, tile, tiling, n)
        held += (load_rows(q, sequence.q, tile.start + rows, tile.head),)
        states += (empty_state(sequence, out, tiling.outer).softmax,)
    for step in tl.range(tl.cdiv(batch.keys, tiling.inner), num_stages=tiling.stages):
        first, stepped = tl.cast(step * tiling.inner, tl.int32), ()
        bias = tl.load(_block_at(padded, tile.head, tile.start, first, tiling)).to(tl.float32)
        for n in tl.static_range(tiling.team):
            sequence = _member(batch, tile, tiling, n)
            philox = seed_philox(attention.dropout, batch, sequence, tile.head)
            queries = Queries(held[n], sequence, tile.start, rows, tile.head, tile.head // batch.group, philox, None)
            state = State(Softmax(*states[n]), tl.zeros([tiling.outer], tl.float32))
            stepped += (attend(state, queries, kv, attention, first, None, tiling.inner, True, False, bias).softmax,)
        states = stepped
    for n in tl.static_range(tiling.team):
        span, softmax = _member(batch, tile, tiling, n).q, Softmax(*states[n])
        factor = finish_softmax(stats, attention, softmax, span, tile.start + rows, tile.head)
        store_rows(out, span, tile.start + rows, tile.head, softmax.out * factor[:, None])


@triton.jit
def dq_kernel(
    d_q: Rows,
    sums: Rows | None,
    delta: Delta,
    saved: Saved,
    copy: PaddedStatistics,
    padded: Rows,
    attention: Attention,
    tiling: Tiling,
) -> None:
    """Also gives delta, and adds the team's dS to `sums`."""
    batch = attention.batch
    tile, held, totals = _own_tile(batch.queries, batch.heads, tiling), (), ()
    rows = tile.start + tl.arange(0, tiling.outer)
    for n in tl.static_range(tiling.team):
        sequence = _member(batch, tile, tiling, n)
        known = load_statistics(saved, batch, sequence.q, rows, tile.head)
        statistics = RowStatistics(known.row_max, known.log_sum, store_delta(delta, batch, sequence.q, rows, tile.head))
        store_padded(copy, first_row(copy, batch, sequence, sequence.number, tile.head) + rows, statistics)
        held += (load_queries(saved, sequence, tile.start, tile.head, statistics),)
        totals += (zero_tile(d_q, tiling.outer),)
    for step in tl.range(tl.cdiv(batch.keys, tiling.inner), num_stages=tiling.stages):
        first, stepped = tl.cast(step * tiling.inner, tl.int32), ()
        bias = tl.load(_block_at(padded, tile.head, tile.start, first, tiling)).to(tl.float32)
        d_bias = tl.zeros_like(bias)
        for n in tl.static_range(tiling.team):
            sequence = _member(batch, tile, tiling, n)
            keys = load_keys(saved, sequence, first, tile.head // batch.group, tiling.inner, True)
            block = score_gradients(saved, attention, sequence, _as_queries(held[n]), keys, False, False, None, bias)
            stepped += (matmul(attention.mma, round_to(block.d_qk, keys.k.tile.dtype), keys.k.tile, totals[n]),)
            d_bias += block.d_scores * (tile.team * tiling.team + n < batch.count).to(tl.float32)
        totals = stepped
        if sums is not None:
            at = _block_at(sums, tile.head, tile.start, first, tiling)
            tl.atomic_add(at, d_bias, (rows < batch.queries)[:, None], sem="relaxed")
    for n in tl.static_range(tiling.team):
        store_rows(d_q, _member(batch, tile, tiling, n).q, rows, tile.head, totals[n] * attention.variant.scale)


@triton.jit
def dk_dv_kernel(
    d_k: Rows, d_v: Rows, saved: Saved, copy: PaddedStatistics, padded: Rows, attention: Attention, tiling: Tiling
) -> None:
    DTYPE: tl.constexpr = saved.k.base.dtype.element_ty
    batch, columns = attention.batch, tl.arange(0, tiling.inner)
    tile, held, k_totals, v_totals = _own_tile(batch.keys, batch.heads // batch.group, tiling), (), (), ()
    for n in tl.static_range(tiling.team):
        held += (load_keys(saved, _member(batch, tile, tiling, n), tile.start, tile.head, tiling.outer, True),)
        k_totals += (zero_tile(d_k, tiling.outer),)
        v_totals += (zero_tile(d_v, tiling.outer),)
    for in_group in range(batch.group):
        head = tile.head * batch.group + in_group
        for step in tl.range(tl.cdiv(batch.queries, tiling.inner), num_stages=tiling.stages):
            first, k_stepped, v_stepped = tl.cast(step * tiling.inner, tl.int32), (), ()
            bias = tl.load(_block_at(padded, head, tile.start, first, tiling)).to(tl.float32)
            for n in tl.static_range(tiling.team):
                sequence = _member(batch, tile, tiling, n)
                at = first_row(copy, batch, sequence, sequence.number, head) + first + columns
                queries = load_queries(saved, sequence, first, head, load_padded(copy, at))
                block = score_gradients(saved, attention, sequence, queries, _as_keys(held[n]), False, True, None, bias)
                v_stepped += (matmul(attention.mma, round_to(block.p, DTYPE), queries.d_out.tile, v_totals[n]),)
                k_stepped += (matmul(attention.mma, round_to(block.d_qk, DTYPE), queries.q.tile, k_totals[n]),)
            k_totals, v_totals = k_stepped, v_stepped
    rows = tile.start + tl.arange(0, tiling.outer)
    for n in tl.static_range(tiling.team):
        span = _member(batch, tile, tiling, n).k
        store_rows(d_k, span, rows, tile.head, k_totals[n] * attention.variant.scale)
        store_rows(d_v, span, rows, tile.head, with_gain(attention.dropout, v_totals[n]))
