"""The online softmax of a warp group's 64 rows, with no fixed maximum, and the hand-over of P to other warp groups."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...common.gluon_base import Smem
from ...common.numerics import INF
from ...common.sequences import Sequence
from ...common.softmax import Softmax, exp_below, initial_sums
from ...common.variant import Variant
from .mbarriers import Barriers
from .wgmma import MMA_ROWS, accumulator, conditional_rescale, mma_layout, scale_rows

P_COLUMNS = gl.constexpr(64)  # the keys of P that fit in registers beside 256 columns of the output


@gluon.jit
def empty_rows(sequence: Sequence, BLOCK_K: gl.constexpr) -> Softmax:
    """Returns a softmax state with a dummy output. `row_sum` holds eight partial sums, which need no warp shuffle."""
    row_max = gl.full([MMA_ROWS], -INF, gl.float32, gl.SliceLayout(1, mma_layout(BLOCK_K)))
    return Softmax(row_max, initial_sums(sequence, accumulator(8)), row_max)


@gluon.jit
def fold_scores(variant: Variant, state: Softmax, scores: gl.tensor) -> tuple[Softmax, gl.tensor, gl.tensor]:
    """Folds a block into the row maxima and sums. Returns the new state, the output's rescale factors, and P."""
    row_max = gl.maximum(state.row_max, gl.max(scores, 1))
    rescale, p = exp_below(variant, state.row_max, row_max), exp_below(variant, scores, row_max[:, None])
    partial_sums = gl.sum(p.reshape([MMA_ROWS, p.shape[1] // 8, 8]), 1)
    row_sum = scale_rows(state.row_sum, rescale) + gl.convert_layout(partial_sums, mma_layout(8), assert_trivial=True)
    return Softmax(row_max, row_sum, state.out), rescale, p


@gluon.jit
def rescaled(out: gl.tuple, factors: gl.tensor) -> gl.tuple:
    return [conditional_rescale(chunk, factors) for chunk in out]


@gluon.jit
def with_whole_sums(state: Softmax) -> Softmax:
    return Softmax(state.row_max, gl.convert_layout(gl.sum(state.row_sum, 1), state.row_max.type.layout), state.out)


class Exchange(NamedTuple):
    """It carries P and the rescale factors of each block, and after a tile's last block its final factors."""

    p: Smem
    factors: Smem
    ready: Barriers
    free: Barriers


@gluon.jit
def allocate_exchange(DTYPE: gl.constexpr, BLOCK_K: gl.constexpr, ready: Barriers, free: Barriers) -> Exchange:
    p = gl.allocate_shared_memory(DTYPE, [MMA_ROWS, BLOCK_K], gl.NVMMASharedLayout(128, 16))
    factors = gl.allocate_shared_memory(gl.float32, [MMA_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Exchange(p, factors, ready, free)


@gluon.jit
def send(exchange: Exchange, sent: gl.tensor, factors: gl.tensor, p: gl.tensor | None) -> None:
    exchange.free.wait(sent & 1 ^ 1)
    exchange.factors.store(factors)
    if p is not None:
        exchange.p.store(p)
    exchange.ready.arrive()


@gluon.jit
def receive_factors(exchange: Exchange, received: gl.tensor) -> gl.tensor:
    """The caller arrives on `exchange.free` once it has also loaded P."""
    exchange.ready.wait(received & 1)
    return exchange.factors.load(gl.SliceLayout(1, mma_layout(P_COLUMNS)))


@gluon.jit
def load_p(exchange: Exchange, FIRST_KEY: gl.constexpr = 0) -> gl.tensor:
    return exchange.p.slice(FIRST_KEY, P_COLUMNS, dim=1).load(mma_layout(P_COLUMNS))
