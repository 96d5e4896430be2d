"""Shared prefixes: keys that several sequences of a paged batch hold in the same pages are read once for all of them.

prefix_search.py sorts the batch's *tokens*, its queries, so that those which share a range of keys are neighbours. An
*item* is such a range, with as many of those tokens as fill a tile. A decode kernel walks the items as a second batch,
besides its split of the sequences' own keys. A token so has partial results on several *levels*: one for each item that
it is in, and the last for its own keys.
"""

from typing import NamedTuple

import triton.language as tl

from flashtune.core.call import Call, View
from flashtune.core.plan import Plan, Pointer

LEVELS = tl.constexpr(4)  # the most items that a token is in
COHORT = tl.constexpr(256)  # A sequence is compared with the others among so many.
MIXED_TOKENS = 4  # In a mixed step there is room for so many tokens of each sequence, on average.


class Sharing(NamedTuple):
    """What the search leaves. A *slot* holds one token's partial results, for all heads."""

    searched: tl.tensor  # 0 for a call that is too small to gain. None of the rest is then touched.
    led: tl.tensor  # (sequences): the key blocks of the items that begin with one of its tokens
    ranks: tl.tensor  # (sequences): the place of its first token
    items: tl.tensor  # (sequences, LEVELS, 2): an item's first token, and its number of tokens
    tokens: tl.tensor  # (tokens, 3): the first two indices in q, and the position among the keys
    links: tl.tensor  # (tokens, LEVELS + 1, 2): the number of partial results, and the slot of the second
    tile_tokens: tl.tensor
    room: tl.tensor  # tokens for each sequence. A cohort with more in all shares nothing.
    split_slots: tl.tensor  # Here begin `tile_tokens` slots for each split, for an item that an earlier split began.
    token_slots: tl.tensor  # Here begin the slots of each token's first result on each level.


def may_share(call: Call, rows: int) -> bool:
    """Whether a kernel with tiles of `rows` for its items gets the code for them. No length has a say in that."""
    problem = call.problem
    is_plain = problem.mask == "none" and not (problem.score_mod or call.each_query)
    return bool(problem.page_size) and is_plain and not call.invariant and 2 * problem.queries * problem.group <= rows


def search_table(plan: Plan, call: Call, searched: bool, *shape: int) -> View:
    return plan.scratch("int32", *shape) if searched else View.dense(call.views["out"].buffer, "int32", shape)


def plan_sharing(plan: Plan, call: Call, rows: int, splits: int, slots: int, searched: bool) -> tuple[Sharing, int]:
    """Also returns the number of slots, given those that split-KV needs by itself."""
    problem, count = call.problem, call.problem.batch * searched
    queries = min(problem.queries, MIXED_TOKENS) if call.beside_prefill else problem.queries
    tile_tokens, tokens = rows // problem.group, count * queries
    shapes = (count,), (count,), (count, LEVELS.value, 2), (tokens, 3), (tokens, LEVELS.value + 1, 2)
    led, ranks, items, listed, links = (Pointer(search_table(plan, call, searched, *shape)) for shape in shapes)
    token_slots = slots + splits * tile_tokens * searched
    sharing = Sharing(int(searched), led, ranks, items, listed, links, tile_tokens, queries, slots, token_slots)
    return sharing, token_slots + tokens * (LEVELS.value + 1)
