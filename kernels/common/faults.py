"""The checks of a call's metadata that take a pass over a whole tensor: the order of the offsets, and the block table.

No kernel can raise, so a sequence with bad metadata is *faulty*, and its results are NaN. `find_sequence` makes the
checks that need only the sequence's own numbers. `places` is an `arange`, with an element for each load of a step.
"""

import triton
import triton.language as tl

from .kv_layout import KVLayout, page_of
from .numerics import INF, INTERPRETED, largest, nan_if
from .sequences import FAULTY, HOLES, Batch, Sequence, boundary
from .tensors import Vector

OFFSETS = tl.constexpr(512)  # offsets that are read in one step


@triton.constexpr_function
def entries_per_step(page_size: int) -> int:
    """Returns how many entries of the block table are checked at once. Each step waits for memory, so it takes many."""
    return 1024 if page_size >= 8 else 4096


@triton.jit
def _opaque(x: tl.tensor) -> tl.tensor:
    """Hides `x` from the compiler, which would else hoist what depends on it and hold that in a loop's registers."""
    return x if INTERPRETED else tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.int32, False, 1)


@triton.jit
def _ends(batch: Batch, offsets: Vector, numbers: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return boundary(batch, offsets, numbers, total), boundary(batch, offsets, numbers + 1, total)


@triton.jit
def check_order(batch: Batch, places: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The number of packed sequences before the offsets first decrease, and whether the offsets are *disordered*.

    They may decrease only to 0 or less, and no sequence may have queries from there on: those are spare slots.
    """
    spare, last_claim = batch.count * 0, batch.count * 0 - 1
    for first in range(0, batch.count, places.shape[0]):
        numbers = tl.minimum(first + places, batch.count - 1)
        start, end = _ends(batch, batch.cu_queries, numbers, batch.queries)
        falls, claims = end < start, (end > 0) & (end != start)
        if batch.paged is None:
            k_start, k_end = _ends(batch, batch.cu_keys, numbers, batch.keys)
            falls, claims = falls | (k_end < k_start), claims | ((k_end > 0) & (k_end < k_start))
        spare = tl.maximum(spare, largest(tl.where(falls, batch.count - numbers, 0)))
        last_claim = tl.maximum(last_claim, largest(tl.where(claims, numbers, -1)))
    return batch.count - spare, last_claim >= batch.count - spare


@triton.jit
def check_pages(
    kv: KVLayout, batch: Batch, sequence: Sequence, begin: tl.tensor, end: tl.tensor, places: tl.tensor
) -> tl.tensor:
    """The worst state of the pages of the keys [begin, end): 0, HOLES or FAULTY.

    A negative page holds no keys, which is a fault only if this call's new tokens were to go there. So a range that
    starts at the first visible key is extended to any new tokens before it.
    """
    first_new, states = tl.maximum(sequence.key_end - batch.appended, 0), places * 0
    begin = tl.where(begin == sequence.key_begin, tl.minimum(begin, first_new), begin)
    end_page = tl.where(begin < end, (end + kv.page_size - 1) // kv.page_size, 0)
    first_new_page = tl.where(batch.appended > 0, first_new // kv.page_size, end_page)
    for first in range(begin // kv.page_size, end_page, places.shape[0]):
        pages = _opaque(first + places)
        found = page_of(kv.block_table, sequence.k.batch, pages, pages < end_page)
        absent = tl.where(pages < first_new_page, HOLES, FAULTY) * ((found < 0) & (pages < end_page))
        states = tl.maximum(states, tl.where(found >= kv.entries, FAULTY, absent))
    return largest(states)


@triton.jit
def hide_absent_pages(
    kv: KVLayout,
    sequence: Sequence,
    scores: tl.tensor,
    first_key: tl.tensor,
    columns: tl.tensor,
    flag: tl.tensor | None = None,
    appended: tl.tensor = 0,
) -> tl.tensor:
    """Mask the scores of keys in negative pages. The keys are `first_key + columns`, which broadcast to the scores.

    A kernel that has not run `check_pages` passes a `flag` that some page may be absent, and the number of `appended`
    tokens. A fault then makes all the scores NaN.

    It goes page by page, which is slow but takes no registers from a main loop. `_before` in blocks.py says why the
    bits of a column are taken apart.
    """
    if kv.block_table is not None and (sequence.holes if flag is None else flag) != 0:
        first_key, entry = _opaque(first_key), _opaque(sequence.k.batch)
        end = tl.minimum(first_key + columns.shape[0] * columns.shape[1], sequence.key_end)
        end_page = tl.where(first_key < end, (end + kv.page_size - 1) // kv.page_size, 0)
        for page in range(first_key // kv.page_size, end_page):
            found = page_of(kv.block_table, entry, _opaque(page), None)
            if found < 0:
                rows = (columns & -7) + (first_key - page * kv.page_size + (columns & 6))
                scores = tl.where(rows.to(tl.uint32) < kv.page_size, -INF, scores)
            if flag is not None:
                has_new_tokens = (appended > 0) & ((page + 1) * kv.page_size > sequence.key_end - appended)
                scores = nan_if((found >= kv.entries) | ((found < 0) & has_new_tokens), scores)
    return scores
