"""From Q Kᵀ to masked scores. This file alone orders the steps, and a main loop makes one call to it.

1. *Modify*: the scale, a `score_mod`, softcap and ALiBi (variant.py). They come first, since a tanh would undo a -inf.
2. *Mask*: the caller's bias, mask or `mask_mod`, pages that do not exist, and a draft's tree.
3. *Edge*: the causal mask, the window and the sequence's end (blocks.py). It comes after all that reads a caller's
   values, which may be NaN out of bounds.

There is one function for each kind of main loop. They differ in the branches that let a block skip steps 2 and 3.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import blocks as iterator
from .attention import Attention
from .block_map import MASKED, SHOWS, cell_address
from .blocks import EDGE, Blocks, QueryStep, mask_block, mask_transposed_block, visible_keys
from .faults import hide_absent_pages
from .kv_layout import KVLayout
from .numerics import INF
from .prepare import SHIFT, SHIFTED
from .user_functions import run_function
from .variant import ScoreIndex, modify_scores, read_draft, read_mask, with_mask


class ScoreBlock(NamedTuple):
    """Which scores a tile holds. `queries` and `keys` are vectors that count from `first_query` and `first_key`."""

    at: ScoreIndex
    first_query: tl.tensor
    queries: tl.tensor
    first_key: tl.tensor
    keys: tl.tensor


@triton.jit
def portable_scores(
    attention: Attention,
    qk: tl.tensor,
    block: ScoreBlock,
    entry: tl.tensor | None,
    PARTIAL: tl.constexpr,
    BACKWARD: tl.constexpr = False,
    TRANSPOSED: tl.constexpr = False,
    bias: tl.tensor | None = None,
    is_stored: tl.tensor | None = None,
    DRAFT: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the scores and their derivative with no branch, since Triton pipelines only a loop that has none.

    `entry` is the block's entry in its list. `bias` stands in for the caller's mask and the edge, if it is given.
    `is_stored` says which keys have a page, and `DRAFT` whether the block may hold a draft's tokens.
    """
    scores, derivative = modify_scores(attention.variant, qk, block.at)
    scores = read_mask(attention.variant, scores, block.at, PARTIAL) if bias is None else scores + bias
    if is_stored is not None:
        scores = tl.where(is_stored[None, :], scores, -INF)
    if DRAFT and attention.variant.draft is not None:
        scores = read_draft(attention.variant.draft, attention.batch, scores, block.at)
    if PARTIAL and bias is None:
        if attention.variant.mask_mod is not None:
            visible, other = _run_mask_mod(attention, block.at)
            scores = tl.where(visible | ((entry & MASKED) == 0), scores, other)
        scores = _mask_edge(attention, scores, block, BACKWARD, TRANSPOSED)
    return scores, derivative


@triton.jit
def forward_scores(
    attention: Attention,
    kv: KVLayout,
    qk: tl.tensor,
    block: ScoreBlock,
    blocks: Blocks,
    n: tl.tensor,
    ONLINE: tl.constexpr,
    distance: tl.tensor | None = None,
    FIND_STAGED: tl.constexpr = None,
    source: tl.tuple | None = None,
) -> tl.tensor:
    """Returns the scores of the `n`th block of a Gluon forward kernel. Only an online step can meet a partial block.

    If there is a `source`, `FIND_STAGED(*source)` is the block of a dense mask in shared memory.
    """
    at = block.at
    scores = modify_scores(attention.variant, qk, at, distance)[0]
    if ONLINE:
        if attention.variant.key_mask is not None and at.sequence.holes != 0:
            scores = read_mask(attention.variant, scores, at)
        scores = hide_absent_pages(kv, at.sequence, scores, block.first_key, block.keys[None, :])
        if n < iterator.partial_count(blocks):
            staged = None if source is None else FIND_STAGED(*source)
            queries, entry = block.first_query + block.queries, iterator.nth_entry(blocks, n)
            if attention.lists is not None and entry & MASKED:
                if staged is None and attention.variant.mask is not None and (entry & EDGE) == 0:
                    scores = read_mask(attention.variant, scores, at, False)
                else:
                    scores = _apply_mask(attention, scores, at, staged)
            if attention.lists is None or entry & EDGE:
                scores = mask_block(attention.batch, at.sequence, scores, queries, block.first_key, block.keys)
    return scores


@triton.jit
def backward_scores(
    attention: Attention,
    kq: tl.tensor,
    block: ScoreBlock,
    blocks: Blocks,
    step: QueryStep,
    key_bias: tl.tensor,
    LOAD_STATISTIC: tl.constexpr,
    source: tl.tuple,
    shifted: tl.tensor | None = None,
    distance: tl.tensor | None = None,
    staged: tl.tensor | None = None,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the [keys, queries] scores of a Gluon backward kernel, and their derivative.

    `LOAD_STATISTIC(*source, WHICH)` reads the block's statistics (prepare.py); the caller may read `shifted` ahead.
    The shift of huge scores shares the edge's branch, so that a usual block pays for only one.
    """
    scores, derivative = modify_scores(attention.variant, kq, block.at, distance)
    if attention.variant.key_mask is not None:
        scores += key_bias
    if shifted is None:
        shifted = LOAD_STATISTIC(*source, SHIFTED)
    if attention.lists is None:
        at_edge = iterator.is_partial(blocks, step.block)
    else:
        entry = step.entry  # type: ignore[attr-defined]
        at_edge = (entry & EDGE) != 0
        if entry & MASKED:
            scores = _apply_mask(attention, scores, block.at, staged)
    if shifted | at_edge:
        scores = _mask_edge(attention, scores, block, BACKWARD=True, TRANSPOSED=True)
        if shifted:
            shift = LOAD_STATISTIC(*source, SHIFT)
            scores = tl.where(shift != 0, tl.minimum(scores - shift, 0.0), scores)
    return scores, derivative


@triton.jit
def decode_scores(
    attention: Attention, kv: KVLayout, qk: tl.tensor, block: ScoreBlock, absent: tl.tensor, SWAP_AB: tl.constexpr
) -> tl.tensor:
    """Returns the scores of a Gluon decode kernel. Under swap-AB they are so few that every block is masked.

    `absent` says that some page may not exist. Pages come after the edge here, since a mask must not hide their NaN.
    """
    at, batch, variant, sequence = block.at, attention.batch, attention.variant, block.at.sequence
    scores = read_mask(variant, modify_scores(variant, qk, at)[0], at)
    if SWAP_AB:
        if variant.draft is not None and block.first_key + qk.shape[0] > sequence.shift:
            scores = read_draft(variant.draft, batch, scores, at)
        begin, end = visible_keys(batch, sequence, at.query)
        scores = tl.where((at.key >= begin) & (at.key < end), scores, -INF)
        keys = block.keys[:, None]
    else:  # with no window, every query sees all of a block that ends before the first query's position
        at_edge = block.first_key + qk.shape[1] > tl.minimum(sequence.shift, sequence.key_end)
        if batch.window_left is not None or at_edge:
            if variant.draft is not None:
                scores = read_draft(variant.draft, batch, scores, at)
            scores = mask_block(batch, sequence, scores, block.first_query + block.queries, block.first_key, block.keys)
        keys = block.keys[None, :]
    return hide_absent_pages(kv, sequence, scores, block.first_key, keys, absent, batch.appended)


@triton.jit
def _mask_edge(
    attention: Attention, scores: tl.tensor, block: ScoreBlock, BACKWARD: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """Past a sequence's last query an LSE of +inf makes P 0, unless a `score_mod` makes the score infinite or NaN."""
    batch, sequence = attention.batch, block.at.sequence
    if BACKWARD and attention.variant.score_mod is not None:
        scores = tl.where(block.at.query < sequence.q.length, scores, -INF)
    if TRANSPOSED:
        keys = block.first_key + block.keys
        scores = mask_transposed_block(batch, sequence, scores, keys, block.first_query, block.queries)
    else:
        scores = mask_block(batch, sequence, scores, block.first_query + block.queries, block.first_key, block.keys)
    return scores


@triton.jit
def _run_mask_mod(attention: Attention, at: ScoreIndex) -> tuple[tl.tensor, tl.tensor]:
    """Returns whether each score is kept, and what replaces it if not: -inf, or NaN where `mask_mod` has no value.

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
def _apply_mask(attention: Attention, scores: tl.tensor, at: ScoreIndex, staged: tl.tensor | None) -> tl.tensor:
    """Applies a dense mask or a `mask_mod`. `staged` is the mask's block, if that is in shared memory."""
    if staged is not None:
        scores = with_mask(scores, staged.load(scores.type.layout))
    elif attention.variant.mask_mod is None:
        scores = read_mask(attention.variant, scores, at)
    else:
        visible, other = _run_mask_mod(attention, at)
        scores = tl.where(visible, scores, other)
    return scores
