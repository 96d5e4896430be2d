"""The backward pass for sequences whose keys fit one tile. A program sees all that a query does, so one sweep gives
delta and all three gradients, and each tensor is read once."""

from typing import Any

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.plan import Constant, Plan, ceil_div
from flashtune.core.problem import Problem

from ..common.attention import Attention
from ..common.delta import Delta, delta_argument, store_delta
from ..common.dropout import with_gain
from ..common.head_splits import plan_head_splits, plan_head_sums
from ..common.matmul import matmul
from ..common.numerics import round_to
from ..common.scheduler import Schedule, find_tile, schedule_argument
from ..common.tensors import Rows, rows_argument, store_rows, zero_tile
from .gradients import RowStatistics, Saved, load_keys, load_queries, load_statistics, saved_argument, score_gradients

PROGRAMS_PER_SM = 6  # enough that the last wave takes little of the time
FEWEST_STEPS = 4  # a split must take this many steps to pay for its partial dK and dV


def sweep_splits(problem: Problem, device: Device, block_q: int) -> int:
    """How many programs share the queries of a KV head."""
    steps = problem.group * ceil_div(problem.queries, block_q)
    wanted = ceil_div(PROGRAMS_PER_SM * device.sms, problem.batch * problem.kv_heads)
    return max(1, min(wanted, steps // FEWEST_STEPS))


def plan_one_sweep(
    plan: Plan, call: Call, device: Device, attention: Attention, block_k: int, block_q: int, **options: Any
) -> None:
    split = plan_head_splits(plan, call, sweep_splits(call.problem, device, block_q), "float32")
    schedule = schedule_argument(call, device, "k", block_k, call.problem.kv_heads * split.splits)
    gradients = (rows_argument(view) for view in (call.views["d_q"], split.d_k, split.d_v))
    inputs = saved_argument(call), delta_argument(call), attention, schedule, split.splits, Constant(block_q)
    plan.add(one_sweep_kernel, schedule.tiles, *gradients, *inputs, **options)
    plan_head_sums(plan, call, split, pdl=False)


@triton.jit
def one_sweep_kernel(
    d_q: Rows,
    d_k: Rows,
    d_v: Rows,
    saved: Saved,
    delta: Delta,
    attention: Attention,
    schedule: Schedule,
    splits: tl.tensor,
    BLOCK_Q: tl.constexpr,
) -> None:
    BLOCK_K: tl.constexpr = schedule.block
    batch, scale = attention.batch, attention.variant.scale
    work, sequence = find_tile(schedule, batch, tl.program_id(0))
    kv_head, blocks = work.head // splits, tl.cdiv(sequence.q.length, BLOCK_Q)
    keys = load_keys(saved, sequence, work.start, kv_head, BLOCK_K, True)
    k_total, v_total = zero_tile(saved.k, BLOCK_K), zero_tile(saved.v, BLOCK_K)
    for step in range(work.head % splits, batch.group * blocks, splits):
        head, first = kv_head * batch.group + step // blocks, step % blocks * BLOCK_Q
        rows = first + tl.arange(0, BLOCK_Q)
        known = load_statistics(saved, batch, sequence.q, rows, head)
        statistics = RowStatistics(known.row_max, known.log_sum, store_delta(delta, batch, sequence.q, rows, head))
        queries = load_queries(saved, sequence, first, head, statistics)
        gradients = score_gradients(saved, attention, sequence, queries, keys, True, False)
        p, d_qk = round_to(gradients.p, keys.k.tile.dtype), round_to(gradients.d_qk, keys.k.tile.dtype)
        v_total = matmul(attention.mma, tl.trans(p), queries.d_out.tile, v_total)
        k_total = matmul(attention.mma, tl.trans(d_qk), queries.q.tile, k_total)
        store_rows(d_q, sequence.q, rows, head, matmul(attention.mma, d_qk, keys.k.tile, None) * scale)
    store_rows(d_k, sequence.k, tl.arange(0, BLOCK_K), work.head, k_total * scale)
    store_rows(d_v, sequence.k, tl.arange(0, BLOCK_K), work.head, with_gain(attention.dropout, v_total))
