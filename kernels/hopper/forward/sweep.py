"""The work tiles of both Hopper forward kernels, and the launches that prepare them."""

from math import gcd

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.plan import Plan
from flashtune.core.problem import Problem

from ...common.attention import Attention
from ...common.block_lists import plan_block_lists
from ...common.scheduler import Schedule, schedule_argument
from ...common.survey import plan_survey, with_listed_tiles
from ..parts.kv_loader import aligned_to_pages
from ..parts.wgmma import MMA_ROWS


def packed_heads(problem: Problem) -> int:
    """Where sequences may have few queries, several heads fill a tile, and K and V are read once for them."""
    has_few_queries = problem.page_size > 0 or (problem.queries <= MMA_ROWS.value and not problem.varlen)
    return gcd(problem.group, 8) if has_few_queries and not (problem.dropout or problem.is_custom) else 1


def plan_sweep(plan: Plan, call: Call, device: Device, block_q: int, block_k: int) -> tuple[Attention, Schedule]:
    problem, packed = call.problem, packed_heads(call.problem)
    head_bytes = 4 * problem.keys * problem.head_dim * packed // problem.group
    schedule = schedule_argument(call, device, "out", block_q, problem.heads // packed, head_bytes)
    schedule = with_listed_tiles(plan, call, schedule)
    attention = aligned_to_pages(plan_survey(plan, call, device, schedule), call, block_k)
    plan.fills_idle_sms = schedule.listed is not None
    return plan_block_lists(plan, call, attention, schedule, block_k, "by kind")
