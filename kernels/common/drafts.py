"""Trees of speculative tokens. They are the last keys of a cache, so token t lies at key t + shift.

A token *stands* at its depth + shift, as it would if its branch were decoded alone. Windows, ALiBi and the rotary
embedding go by that position.
"""

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Plan, Pointer

from .tensors import Rows, Table, mask_argument, table_argument

TOKENS = tl.constexpr(128)  # tokens whose mask is read in one step


def draft_argument(call: Call) -> Rows | None:
    """Returns the draft mask as a (batch, queries, 1, tokens) tensor."""
    view = call.views.get("draft_mask")
    return view and mask_argument(view.expand((1, *view.shape)).permute(1, 2, 0, 3))


def plan_depths(plan: Plan, call: Call) -> Table | None:
    """The depth of each token, as (batch, tokens), if the scores depend on it."""
    problem = call.problem
    if not (problem.draft and (problem.alibi or problem.window[0] >= 0)):
        return None
    depths = plan.scratch("int32", problem.batch, problem.queries)
    plan.add(depths_kernel, problem.batch * problem.queries, draft_argument(call), Pointer(depths), problem.queries)
    return table_argument(depths)


@triton.jit
def depths_kernel(draft: Rows, depths: tl.tensor, tokens: tl.tensor) -> None:
    program = tl.program_id(0)
    tl.store(depths + program, count_ancestors(draft, program // tokens, program % tokens, tokens))


@triton.jit
def sees(draft: Rows, number: tl.tensor, token: tl.tensor, other: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Reads from the draft mask whether `token` attends to `other`. Where `valid` is false, the answer is yes."""
    row = draft.base + number.to(tl.int64) * draft.batch + token.to(tl.int64) * draft.row
    return tl.load(row + other.to(tl.int64) * draft.column, valid, 1) != 0


@triton.jit
def count_ancestors(draft: Rows, number: tl.tensor, token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """A token's ancestors are the other tokens that it sees. Of two that see each other, it is the earlier one."""
    count = token * 0
    for first in range(0, tokens, TOKENS):
        others = first + tl.arange(0, TOKENS)
        valid = others < tokens
        is_above = (others < token) | ~sees(draft, number, others, token, valid)
        count += tl.sum((valid & is_above & sees(draft, number, token, others, valid)).to(tl.int32))
    return count


@triton.jit
def depth_of(depths: Table, number: tl.tensor, token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """A token outside the tree, such as a negative one, is its own depth."""
    return tl.load(depths.base + number * depths.row + token, (token >= 0) & (token < tokens), token)
