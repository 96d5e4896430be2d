"""Masks the scores of a block, as far as its entry in a list or its place in the closed form says that it needs it."""

import triton
import triton.language as tl

from .attention import Attention
from .block_map import MASKED, SHOWS, cell_address
from .blocks import EDGE, Blocks, QueryStep, is_partial, mask_block, nth_entry
from .numerics import INF
from .user_functions import run_function
from .variant import ScoreIndex, read_mask, with_mask


@triton.jit
def _run_mask_mod(attention: Attention, at: ScoreIndex) -> tuple[tl.tensor, tl.tensor]:
    """Whether each score is kept, and what takes its place if not: -inf, or NaN where the `mask_mod` has no value.

    It has no say in a `BlockMask`'s full and empty blocks, which a larger block may hold.
    """
    sequence = at.sequence
    results = run_function(attention.variant.mask_mod, 0.0, sequence.number, at.head, at.query, at.key)
    visible, other = results[0], -INF
    if len(results) > 1:
        fault = results[1] & (at.query < sequence.q.length) & (at.key < sequence.k.length)
        visible, other = visible & ~fault, tl.where(fault, float("nan"), -INF)
    if attention.lists is not None and attention.lists.cells is not None:
        cells = attention.lists.cells
        row = tl.minimum(at.query, sequence.q.length - 1) // cells.cell_q
        column = tl.minimum(at.key, sequence.k.length - 1) // cells.cell_k
        state = tl.load(cell_address(cells, sequence.number, at.head, row, column))
        visible = (state == SHOWS) | ((state != MASKED) & visible)
        if len(results) > 1:
            other = tl.where(state == MASKED, -INF, other)
    return visible, other


@triton.jit
def apply_mask_mod(attention: Attention, scores: tl.tensor, at: ScoreIndex, entry: tl.tensor | None) -> tl.tensor:
    """With no branch, which would keep Triton from pipelining the loop."""
    if attention.variant.mask_mod is not None:
        visible, other = _run_mask_mod(attention, at)
        scores = tl.where(visible | ((entry & MASKED) == 0), scores, other)
    return scores


@triton.jit
def _apply_mask(attention: Attention, scores: tl.tensor, at: ScoreIndex, staged: tl.tensor | None) -> tl.tensor:
    """`staged` is None, or the block of a dense mask in shared memory."""
    if staged is not None:
        scores = with_mask(scores, staged.load(scores.type.layout))
    elif attention.variant.mask_mod is None:
        scores = read_mask(attention.variant, scores, at)
    else:
        visible, other = _run_mask_mod(attention, at)
        scores = tl.where(visible, scores, other)
    return scores


@triton.jit
def mask_partial_block(
    attention: Attention,
    blocks: Blocks,
    n: tl.tensor,
    scores: tl.tensor,
    at: ScoreIndex,
    queries: tl.tensor,
    first_key: tl.tensor,
    columns: tl.tensor,
    staged: tl.tensor | None = None,
) -> tl.tensor:
    """The `n`th block of a tile of queries. `queries`, `first_key` and `columns` are as for `mask_block`."""
    if attention.lists is None:
        scores = mask_block(attention.batch, at.sequence, scores, queries, first_key, columns)
    else:
        entry = nth_entry(blocks, n)
        if entry & MASKED:
            if staged is None and attention.variant.mask is not None and (entry & EDGE) == 0:
                scores = read_mask(attention.variant, scores, at, False)
            else:
                scores = _apply_mask(attention, scores, at, staged)
        if entry & EDGE:
            scores = mask_block(attention.batch, at.sequence, scores, queries, first_key, columns)
    return scores


@triton.jit
def mask_step(
    attention: Attention, blocks: Blocks, step: QueryStep, scores: tl.tensor, at: ScoreIndex, staged: tl.tensor | None
) -> tuple[tl.tensor, tl.tensor]:
    """Applies the caller's mask in a sweep over queries. Also returns whether the block lies at an edge."""
    if attention.lists is None:
        at_edge = is_partial(blocks, step.block)
    else:
        entry = step.entry  # type: ignore[attr-defined]
        at_edge = (entry & EDGE) != 0
        if entry & MASKED:
            scores = _apply_mask(attention, scores, at, staged)
    return scores, at_edge
