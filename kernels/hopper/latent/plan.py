"""The host side of top-k attention over a latent. Shared memory leaves its tiles no choice."""

from typing import Any

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Plan
from flashtune.core.problem import LATENT_DIMS, Problem

from ...common.gluon_base import common_refusal, rows_refusal
from ...common.softmax import statistics_argument
from ...common.tensors import rows_argument
from ...portable.topk import backward_plan
from ...portable.topk.forward_plan import Config, sweep_footprint
from ...portable.topk.query_tiles import Operands, operands_argument, plan_tiling, tile_count
from ..parts.wgmma import MMA_ROWS
from .backward import backward_kernel
from .forward import forward_kernel
from .tiles import BLOCK_K, WARPS


def has_latent(problem: Problem) -> bool:
    return problem.k_is_v and problem.head_dim in LATENT_DIMS and problem.v_dim == LATENT_DIMS[1]


def _sweeps(problem: Problem) -> list[Config]:
    """Where a tile has room for two queries, their union is never longer than their own keys together."""
    strategy = "union" if 2 * problem.group <= MMA_ROWS.value and problem.queries > 1 else "gather"
    return [Config(strategy, MMA_ROWS.value, BLOCK_K.value, WARPS, 1)] * has_latent(problem)


def _refusal(call: Call, *names: str) -> str | None:
    if not has_latent(call.problem):
        return "it takes only a latent of 512 or 576 that is K and V"
    return common_refusal(call.problem, LATENT_DIMS[0]) or rows_refusal(call, names, "cp.async", lambda _: True)


def _plan_sweep(plan: Plan, problem: Problem, sweep: Config, operands: Operands, kernel: Any, *tensors: Any) -> None:
    tiling = plan_tiling(plan, problem, operands, sweep.strategy, sweep.block_q, sweep.block_k)
    programs = tile_count(problem, sweep.strategy, sweep.block_q)
    plan.add(kernel, programs, operands, tiling, *tensors, warps=WARPS, label=problem.label)


class Forward(Kernel):
    family, pass_, name = "hopper", "topk_forward", "hopper.latent_forward"

    def refusal(self, call: Call, device: Device) -> str | None:
        return _refusal(call, "q", "k", "out")

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        return _sweeps(problem)

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        footprint = sweep_footprint(problem, config, 2 * (problem.head_dim + problem.v_dim), problem.head_dim)
        return footprint._replace(peak_share=0.55)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        results, plan = (rows_argument(call.views["out"]), statistics_argument(call)), Plan()
        _plan_sweep(plan, call.problem, config, operands_argument(call, plan), forward_kernel, *results)
        return plan


class Backward(backward_plan.Backward):
    """The small kernels around the sweep are the portable ones."""

    family, name = "hopper", "hopper.latent_backward"
    interleaves_sums = True

    def refusal(self, call: Call, device: Device) -> str | None:
        if call.problem.deterministic:
            return "it adds in any order"
        return _refusal(call, "q", "k", "d_out", "d_q")

    def configs(self, problem: Problem, device: Device) -> list[backward_plan.Config]:
        return [backward_plan.Config.of(sweep) for sweep in _sweeps(problem)]

    def plan_by_queries(
        self, plan: Plan, problem: Problem, sweep: Config, device: Device, operands: Operands, *tensors: Any
    ) -> None:
        _plan_sweep(plan, problem, sweep, operands, backward_kernel, *tensors)
