"""The gradients of the tensors that a `score_mod` reads. A kernel recomputes dS, and adds them atomically."""

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.plan import Constant, Plan, Pointer
from flashtune.formulas.derivative import by_loads
from flashtune.formulas.graph import MOST_TENSORS
from flashtune.formulas.text import parse

from ..common.attention import Attention
from ..common.block_lists import plan_block_lists
from ..common.blocks import block_count, key_blocks, listed, nth_block, nth_entry
from ..common.clearing import plan_clear
from ..common.finite_keys import plan_finite_keys
from ..common.numerics import INF
from ..common.scheduler import Schedule, find_tile, schedule_argument
from ..common.sequences import lse_index
from ..common.tensors import pointer_argument
from ..common.user_functions import UserFunction, function_argument, run_function
from .budget import safe_block
from .gradients import Saved, load_keys, load_queries, load_statistics, saved_argument, score_gradients


def plan_captured_gradients(plan: Plan, call: Call, attention: Attention, device: Device) -> None:
    problem, names = call.problem, [f"d_score_mod_{number}" for number in range(MOST_TENSORS)]
    wanted = {number: call.views[name] for number, name in enumerate(names) if name in call.views}
    for view in wanted.values():
        plan_clear(plan, view, is_scratch=False)
    slopes = by_loads(parse(problem.score_mod), list(wanted)) if wanted else {}
    if not slopes:
        return
    function = function_argument(call, "score_mod", list(slopes.values()), list(slopes))
    sums = tuple(Pointer(wanted[load.value[0]]) for load in slopes)
    block = safe_block(problem, 2 * max(problem.head_dim, problem.v_dim))
    call = plan_finite_keys(plan, call, block)
    schedule = schedule_argument(call, device, "q", block, problem.heads)
    attention, schedule = plan_block_lists(plan, call, attention, schedule, block, "by kind")
    d_lse = pointer_argument(call.views.get("d_lse"))
    arguments = sums, function, saved_argument(call), d_lse, attention, schedule, Constant(block)
    plan.add(captured_gradients_kernel, schedule.tiles, *arguments)


@triton.jit
def _add(sums: tl.tensor, offsets: tl.tensor, terms: tl.tensor) -> None:
    """Adds `terms` atomically. If a whole row, column or block goes to one element, it is summed in registers first."""
    if len(offsets.shape) == 0:
        tl.atomic_add(sums + offsets, tl.sum(terms), sem="relaxed")
    elif offsets.shape[0] == 1 or offsets.shape[1] == 1:
        total = tl.sum(terms, 0 if offsets.shape[0] == 1 else 1, keep_dims=True)
        tl.atomic_add(sums + offsets, total, total != 0, sem="relaxed")
    elif tl.min(offsets) == tl.max(offsets):  # as happens far from the diagonal, in a table of clamped distances
        tl.atomic_add(sums + tl.min(offsets), tl.sum(terms), sem="relaxed")
    else:
        tl.atomic_add(sums + offsets, terms, terms != 0, sem="relaxed")


@triton.jit
def captured_gradients_kernel(
    sums: tl.tuple,
    slopes: UserFunction,
    saved: Saved,
    d_lse: tl.tensor | None,
    attention: Attention,
    schedule: Schedule,
    BLOCK: tl.constexpr,
) -> None:
    """`slopes` gives the score's slope in each load, and then the load's place in its tensor of `sums`.

    A row of dS sums to dLSE, but for the rounding of the output that delta was made from. A sum over many scores would
    gather that excess, so a first sweep measures it.
    """
    batch = attention.batch
    work, sequence = find_tile(schedule, batch, tl.program_id(0))
    rows, head = work.start + tl.arange(0, BLOCK), work.head
    queries = load_queries(saved, sequence, work.start, head, load_statistics(saved, batch, sequence.q, rows, head))
    blocks = listed(attention.lists, sequence, head, work.start, key_blocks(batch, sequence, work.start, BLOCK, BLOCK))
    excess = tl.zeros([BLOCK], tl.float32)
    if d_lse is not None:
        excess -= tl.load(d_lse + lse_index(batch, sequence.q, rows, head), rows < sequence.q.length, 0.0)
    for ADDS in tl.static_range(2):
        for n in range(block_count(blocks)):
            keys = load_keys(saved, sequence, nth_block(blocks, n, BLOCK), head // batch.group, BLOCK, True)
            found = score_gradients(saved, attention, sequence, queries, keys, True, False, nth_entry(blocks, n))
            if ADDS:
                key, given = keys.first + tl.arange(0, BLOCK)[None, :], found.qk * attention.variant.scale
                results = run_function(slopes, given, sequence.number, head, rows[:, None], key)
                d_scores = found.d_scores - found.p * excess[:, None]
                for load in tl.static_range(len(sums)):
                    terms = tl.where(found.scores == -INF, 0.0, d_scores * results[load])
                    _add(sums[load], results[len(sums) + load], terms)
            else:
                excess += tl.sum(found.d_scores, 1)
