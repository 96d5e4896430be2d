"""One step of a consumer warp group: the softmax of one key block, while the tensor cores run P V of the block before.

An *online* step raises the row maximum and rescales, as usual. A *fixed* step does neither.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...common.blocks import Blocks, nth_block
from ...common.dropout import Philox, kept
from ...common.fixed_max import is_huge
from ...common.gluon_base import indices
from ...common.scores import ScoreBlock, forward_scores
from ...common.sequences import Sequence
from ...common.softmax import exp_below, finite_max, initial_sums
from ...common.variant import ScoreIndex, Variant
from ..parts import wgmma
from ..parts.mask_loader import mask_subtile
from ..parts.online_softmax import rescaled
from ..parts.pipeline import Pipeline
from ..parts.tiles import accumulators, chunk_count, start_accumulate, start_mma_nt
from ..parts.wgmma import MMA_ROWS, accumulator, as_operand, pin
from .arguments import ForwardArguments, ForwardSmem, ForwardTiling
from .exponential import mixed_exp2

SLACK = gl.constexpr(8.0)  # the fallback's maximum may lag by this much, in log2; P ≤ 2^8 is safe in fp16


class QueryTile(NamedTuple):
    """What stays the same while a warp group works on its 64 rows of a work tile."""

    sequence: Sequence
    head: gl.tensor  # the first, if several are packed
    group: gl.tensor
    first_query: gl.tensor
    blocks: Blocks
    online_steps: gl.tensor  # they come first
    fallback: gl.tensor  # every step is online, since the first try left the safe range or every block is partial
    philox: Philox
    descale: gl.tensor  # the FP8 descale of Q Kᵀ


class Accumulators(NamedTuple):
    """`p` is the last block's, packed. It is not yet part of `row_sum` and `out`.

    `row_sum` is [64, 8]: eight equal sums from the tensor cores, or eight partial sums that need no warp shuffle.
    """

    row_max: gl.tensor
    p: gl.tensor
    row_sum: gl.tensor
    out: gl.tuple  # in column chunks


@gluon.jit
def own_rows(arguments: ForwardArguments, tile: QueryTile, rows: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The query and the head in a warp group's `rows`, which count from 0."""
    QUERIES: gl.constexpr = arguments.q.descriptor.block_shape[3]
    if QUERIES == MMA_ROWS:
        queries, heads = tile.first_query + rows, tile.head
    else:
        queries, heads = tile.first_query + rows % QUERIES, tile.head + rows // QUERIES
    return queries, heads


@gluon.jit
def _scores(
    arguments: ForwardArguments, tile: QueryTile, qk: gl.tensor, k: Pipeline, n: gl.tensor, ONLINE: gl.constexpr
) -> gl.tensor:
    """Returns the scores of the `n`th block, and releases its slot of `k`, which may also hold the mask."""
    QUERIES: gl.constexpr = arguments.q.descriptor.block_shape[3]
    IS_STAGED: gl.constexpr = ONLINE and arguments.mask is not None
    qk = gl.convert_layout(qk, wgmma.mma_layout(qk.shape[1]), assert_trivial=True)  # an FP8 WGMMA has another layout
    if not IS_STAGED:
        k.release()
    attention, first_key = arguments.attention, nth_block(tile.blocks, n, qk.shape[1])
    rows, columns = indices(qk)
    query, head = own_rows(arguments, tile, rows[:, None])
    at = ScoreIndex(tile.sequence, head, query, (first_key + columns)[None, :])
    distance = None if attention.variant.score_mod is None else wgmma.diagonals(qk, tile.first_query - first_key)
    staged = (arguments.smem.mask, k, tile.group) if IS_STAGED else None
    block = ScoreBlock(at, tile.first_query, rows if QUERIES == MMA_ROWS else rows % QUERIES, first_key, columns)
    scores = forward_scores(
        attention, arguments.kv.layout, qk, block, tile.blocks, n, ONLINE, distance, mask_subtile, staged
    )
    if IS_STAGED:
        k.release()
    return scores


@gluon.jit
def _descaled(tile: QueryTile, qk: gl.tensor) -> gl.tensor:
    """Descales Q Kᵀ by an FMA. The compiler would fuse a plain multiply with the subtraction of the maximum."""
    return gl.fma(qk, gl.full_like(qk, tile.descale), gl.zeros_like(qk))


@gluon.jit
def _add_row_sums(row_sum: gl.tensor, p: gl.tensor, dtype: gl.constexpr, HALVINGS: gl.constexpr = 0) -> gl.tensor:
    """Sums are of the rounded P, the one that multiplies V. Otherwise a one-hot row is a rounding step off.

    Each halving adds pairs of columns in 16 bits first, which halves the instructions that remain.
    """
    for _ in gl.static_range(HALVINGS):
        p = wgmma.add_halves(p, dtype)
    partial_sums = gl.sum(wgmma.widen(p, dtype).reshape([MMA_ROWS, p.shape[1] // 8, 8]), 1)
    return pin(row_sum + gl.convert_layout(partial_sums, row_sum.type.layout, assert_trivial=True))


@gluon.jit
def start_pv(
    arguments: ForwardArguments,
    tile: QueryTile,
    state: Accumulators,
    v: Pipeline,
    n: gl.tensor,
    tiling: ForwardTiling,
    HALVINGS: gl.constexpr = 0,
) -> Accumulators:
    """Start adding P of block `n` to the output and the row sums. The result's `p` is the operand that is in use."""
    DTYPE: gl.constexpr = v.buffers.dtype
    p, row_sum, drops = wgmma.unpack(state.p, DTYPE), state.row_sum, arguments.attention.dropout
    if drops is not None:  # the sums come first, since later the undropped P would need registers of its own
        row_sum = _add_row_sums(row_sum, state.p, DTYPE)
        rows, columns = indices(p)
        first_key = nth_block(tile.blocks, n, tiling.block_k)
        p = wgmma.keep_where(p, kept(tile.philox, tile.first_query, rows[:, None], first_key, columns[None, :]))
    adding = start_accumulate(state.out, p, v.wait_for_chunks(tiling.v_dim))
    out, p = adding[: len(state.out)], adding[len(state.out)]
    if tiling.row_sum_mma:
        row_sum = warpgroup_mma(as_operand(p, 8), arguments.smem.ones.permute((1, 0)), row_sum, is_async=True)
    elif drops is None:
        row_sum = _add_row_sums(row_sum, state.p, DTYPE, HALVINGS)
    return Accumulators(state.row_max, p, row_sum, out)


@gluon.jit
def finish_pv(running: Accumulators, v: Pipeline, tiling: ForwardTiling) -> tuple[gl.tensor, gl.tuple]:
    """Waits for the WGMMAs that `start_pv` began, releases V, and returns the row sums and the output."""
    CHUNKS: gl.constexpr = len(running.out)
    if tiling.row_sum_mma:
        done = warpgroup_mma_wait(0, deps=running.out + (running.row_sum, running.p))
        row_sum = done[CHUNKS]
    else:
        done, row_sum = warpgroup_mma_wait(0, deps=running.out + (running.p,)), running.row_sum
    v.release()
    return row_sum, done[:CHUNKS]


@gluon.jit
def _raised_max(variant: Variant, tile: QueryTile, row_max: gl.tensor, scores: gl.tensor) -> gl.tensor:
    """Updates the row maximum. The fallback lets it lag by up to `SLACK`, and so seldom rescales, unless it is huge."""
    highest = gl.max(scores, 1)
    lags = tile.fallback & ((highest - row_max) * variant.to_log2 < SLACK) & ~is_huge(variant, highest)
    return gl.where(lags, row_max, gl.maximum(row_max, highest))


@gluon.jit
def _online_p(variant: Variant, tile: QueryTile, scores: gl.tensor, row_max: gl.tensor) -> gl.tensor:
    """Returns P of an online step. The fallback subtracts the maximum before it scales, as `exp_below` does."""
    row_max = finite_max(row_max)
    offset = row_max * variant.to_log2
    if tile.fallback:
        scores, offset = pin(scores - row_max[:, None]), gl.zeros_like(offset)
    return gl.exp2(scores * variant.to_log2 - offset[:, None])


@gluon.jit
def _finish_first(smem: ForwardSmem, v: Pipeline, x: gl.tensor, tiling: ForwardTiling) -> gl.tensor:
    """Compute `x` before the next wait for a WGMMA.

    ptxas hoists that wait above independent arithmetic, which ends the overlap of softmax and tensor cores.
    It does not hoist across the branch of an mbarrier wait, so this waits for a phase that has passed. Which barrier
    that is changes ptxas's schedule by up to 5%; these two are the ones that measure well on every Triton.
    """
    x = pin(x)
    if tiling.v_dim <= 64:
        smem.idle.wait(1)
    else:
        v.wait()
    return x


@gluon.jit
def first_step(
    arguments: ForwardArguments, tile: QueryTile, qk: gl.tensor, k: Pipeline, tiling: ForwardTiling
) -> Accumulators:
    if tiling.descales:
        qk = _descaled(tile, qk)
    scores = _scores(arguments, tile, qk, k, tile.online_steps * 0, True)
    row_max = gl.max(scores, 1)
    p = wgmma.pack(_online_p(arguments.attention.variant, tile, scores, row_max), arguments.smem.out.dtype)
    return Accumulators(row_max, p, initial_sums(tile.sequence, accumulator(8)), accumulators(tiling.v_dim))


@gluon.jit
def step(
    arguments: ForwardArguments,
    tile: QueryTile,
    state: Accumulators,
    q: gl.tuple,
    v: Pipeline,
    n: gl.tensor,
    tiling: ForwardTiling,
    ONLINE: gl.constexpr,
) -> Accumulators:
    """Computes Q Kᵀ and P of block `n` while P V of block `n - 1` runs. `v` stands at block `n - 1`."""
    smem, variant = arguments.smem, arguments.attention.variant
    k = smem.k.in_step_with(v).advance()
    qk = start_mma_nt(q, k.wait_for_chunks(tiling.dim))
    running = start_pv(arguments, tile, state, v, n - 1, tiling, 0 if ONLINE else 2)
    qk = warpgroup_mma_wait(chunk_count(tiling.v_dim) + tiling.row_sum_mma, deps=[qk])

    to_log2 = variant.to_log2
    if tiling.folds_descale and not ONLINE:
        to_log2 *= tile.descale
    elif tiling.descales:
        qk = _descaled(tile, qk)
    scores, row_max = _scores(arguments, tile, qk, k, n, ONLINE), state.row_max
    if ONLINE or not tiling.fixed_max:
        row_max = _raised_max(variant, tile, row_max, scores)
    if ONLINE:
        p = _online_p(variant, tile, scores, row_max)
    else:
        offset = (finite_max(row_max) * variant.to_log2)[:, None]
        p = mixed_exp2(scores, to_log2, offset, tiling.polynomial_every)
    p = _finish_first(smem, v, p, tiling)

    row_sum, out = finish_pv(running, v, tiling)
    if ONLINE or not tiling.fixed_max:
        rescale = exp_below(variant, state.row_max, row_max)
        out, row_sum = rescaled(out, rescale), wgmma.scale_rows(row_sum, rescale)
    return Accumulators(row_max, wgmma.pack(p, v.buffers.dtype), row_sum, out)
