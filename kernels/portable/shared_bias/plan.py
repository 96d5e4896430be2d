"""The host side of the kernels for a shared bias: what they take, their configs and their launches."""

from dataclasses import astuple, dataclass
from math import prod
from typing import Any

from flashtune.core.call import Call, View
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Constant, Plan, ceil_div
from flashtune.core.problem import Problem

from ...common.attention import Attention, attention_argument
from ...common.clearing import cleared
from ...common.delta import delta_argument
from ...common.kv_layout import kv_argument
from ...common.scheduler import schedule_argument
from ...common.softmax import statistics_argument
from ...common.tensors import Rows, rows_argument, rows_arguments
from ..backward import plan_padded_statistics
from ..budget import mask_bytes, row_widths
from ..gradients import RowStatistics, saved_argument
from ..mask_gradient import plan_mask_gradient, plan_sum_splits
from .kernel import Tiling, dk_dv_kernel, dq_kernel, forward_kernel, pad_kernel

WIDEST, LONGEST = 32, 1024  # head dims and tokens. These kernels skip no block, which a longer mask may well hide.
FEWEST_WAVES = 2  # programs for each SM


@dataclass(frozen=True)
class Config:
    team: int
    block_outer: int
    block_inner: int
    warps: int
    stages: int


def _padded(rows: int, columns: int, heads: int, config: Config) -> tuple[int, int, int, int]:
    """The shape of a mask of whole blocks."""
    outer, inner = config.block_outer, config.block_inner
    return 1, ceil_div(rows, outer) * outer, heads, ceil_div(columns, inner) * inner


def _blocks_argument(view: View) -> Rows:
    return rows_argument(view)._replace(dim=Constant(0))  # the number of keys must not be compiled in


def _plan_sweep(plan: Plan, call: Call, config: Config, attention: Attention, kernel: Any, *tensors: Any) -> None:
    """With the launch that pads the bias for it."""
    problem, mask, by_keys = call.problem, call.views["mask"], kernel is dk_dv_kernel
    rows, columns = (problem.keys, problem.queries) if by_keys else (problem.queries, problem.keys)
    heads = problem.kv_heads if by_keys else problem.heads
    tiling = Tiling(*map(Constant, (config.team, config.block_outer, config.block_inner, config.stages)))
    shape = _padded(rows, columns, problem.heads if mask.strides[2] else 1, config)
    bias = _blocks_argument(plan.scratch(problem.dtype if mask.dtype == "bool" else mask.dtype, *shape))
    blocks = prod(shape) // (config.block_outer * config.block_inner)
    plan.add(pad_kernel, blocks, bias, shape[2], attention, tiling, Constant(by_keys), warps=config.warps)
    programs = ceil_div(problem.batch, config.team) * heads * ceil_div(rows, config.block_outer)
    plan.add(kernel, programs, *tensors, bias, attention, tiling, warps=config.warps, label=problem.label)


class SharedBias(Kernel):
    family, leads = "portable", True
    config = Config(2, 64, 32, 4, 3)

    def refusal(self, call: Call, device: Device) -> str | None:
        if not self.configs(call.problem, device) or call.views["mask"].strides[0] or call.invariant:
            return "it takes only narrow heads, under a bias that many short sequences share"
        return None

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        config, (shorter, longer) = self.config, sorted((problem.queries, problem.keys))
        is_plain = problem.window_size == (-1, -1) and not (problem.fingerprint or problem.varlen or problem.page_size)
        is_small = max(problem.head_dim, problem.v_dim) <= WIDEST and longer <= LONGEST
        programs = problem.batch // config.team * problem.kv_heads * ceil_div(shorter, config.block_outer)
        suits = problem.mask == "dense" and problem.item_bytes == problem.kv_item_bytes == 2 and is_plain and is_small
        return [config] if suits and programs >= FEWEST_WAVES * device.sms else []

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        team, outer, inner, warps, stages = astuple(config)
        rows = team * (outer + stages * inner) * sum(row_widths(problem)) * problem.item_bytes
        return Footprint(outer, inner, warps, stages, rows + mask_bytes(problem, outer, inner, stages), 0.3)


class Forward(SharedBias):
    pass_, name = "forward", "portable.shared_bias_forward"

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        plan, (q, out) = Plan(), rows_arguments(call, "q", "out")
        tensors = q, out, kv_argument(call, device), statistics_argument(call)
        _plan_sweep(plan, call, config, attention_argument(call, plan), forward_kernel, *tensors)
        return plan


class Backward(SharedBias):
    pass_, name = "backward", "portable.shared_bias_backward"

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, plan, d_mask = call.problem, Plan(), call.views.get("d_mask")
        attention, sums, lengths = attention_argument(call, plan), None, (problem.queries, problem.keys)
        if d_mask and d_mask.shape[0] == 1 and d_mask.shape[1::2] == lengths and not problem.deterministic:
            sums = cleared(plan, "float32", *_padded(*lengths, d_mask.shape[2], config))
        by_queries = schedule_argument(call, device, "q", config.block_outer, problem.heads)
        saved = saved_argument(call), plan_padded_statistics(plan, by_queries, len(RowStatistics._fields))
        d_q, d_k, d_v = rows_arguments(call, "d_q", "d_k", "d_v")
        added = sums and _blocks_argument(sums)
        _plan_sweep(plan, call, config, attention, dq_kernel, d_q, added, delta_argument(call), *saved)
        _plan_sweep(plan, call, config, attention, dk_dv_kernel, d_k, d_v, *saved)
        if d_mask and sums:
            plan_sum_splits(plan, sums, 1, d_mask)
        else:
            plan_mask_gradient(plan, call, attention, device)
        return plan
