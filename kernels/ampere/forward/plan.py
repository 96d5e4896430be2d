"""The host side of the Ampere forward kernel: what it takes, its configs and its launch."""

from dataclasses import asdict, replace

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Plan, ceil_div
from flashtune.core.problem import Problem

from ...common.block_lists import plan_block_lists
from ...common.finite_keys import plan_finite_keys
from ...common.fixed_max import first_is_partial, fixed_max_options
from ...common.gluon_base import common_refusal
from ...common.key_splits import plan_join, with_key_splits
from ...common.kv_layout import kv_argument
from ...common.softmax import statistics_argument
from ...common.survey import plan_query_tiles
from ...common.tensors import rows_arguments
from ..parts.mma import operand_bytes
from ..parts.tiles import copy_refusal, covered_dim
from .kernel import Config, ForwardTiling, forward_kernel

# By V's head dim, best guess first. Four warps of 32 rows read least from shared memory, and two such programs
# on an SM hide each other's waits at barriers.
CONFIGS = {
    64: [
        Config(128, 64, 4, 2, q_in_registers=True),
        Config(128, 64, 4, 2, q_in_registers=True, row_sum_mma=True),
        Config(128, 64, 4, 1, q_in_registers=True, row_sum_mma=True),
        Config(128, 64, 4, 1),
        Config(128, 32, 4, 2, registers=168),
        Config(128, 128, 8, 1, q_in_registers=True),
        Config(64, 64, 4, 2, q_in_registers=True, registers=168),
    ],
    128: [
        Config(128, 32, 4, 2),
        Config(128, 32, 4, 1),
        Config(128, 32, 4, 2, row_sum_mma=True),
        Config(128, 32, 4, 1, row_sum_mma=True),
        Config(128, 64, 4, 1),
        Config(128, 128, 8, 1, q_in_registers=True),
        Config(64, 64, 4, 1, q_in_registers=True),
    ],
    256: [Config(64, 64, 4, 1), Config(128, 64, 8, 1), Config(128, 32, 8, 1), Config(64, 32, 4, 1)],
}
# For dims that the tables do not foresee, such as a wide QK beside a narrow V.
SMALLEST = Config(64, 32, 4, 1)


class Forward(Kernel):
    family, pass_ = "ampere", "forward"

    def refusal(self, call: Call, device: Device) -> str | None:
        if call.problem.fp8_cache:
            return "it reads no FP8 cache"
        return common_refusal(call.problem) or copy_refusal(call, "q", "k", "v", "out")

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        if problem.is_wide:
            return []

        def shared(config: Config) -> int:
            return self.footprint(problem, config).shared_bytes + 16  # the guard's reduction takes a few bytes

        def is_wasteful(config: Config) -> bool:
            """Whether it leaves an SM with four warps, or many of the rows or SMs with nothing to do."""
            tiles = problem.batch * problem.heads * ceil_div(problem.queries, config.block_q)
            alone = config.warps == 4 and 2 * (shared(config) + 1024) > device.shared_per_sm and problem.v_dim <= 128
            return alone or (config.block_q > 64 and (problem.queries <= 64 or tiles < device.sms))

        found = next(configs for dim, configs in CONFIGS.items() if dim >= problem.v_dim)
        found = sorted((c for c in [*found, SMALLEST] if shared(c) <= device.shared_per_block), key=is_wasteful)
        spares_q = covered_dim(problem.head_dim) <= max(64, covered_dim(problem.v_dim))
        for_problem = (
            replace(config, fixed_max=fixed_max, q_in_registers=config.q_in_registers and spares_q)
            for fixed_max in fixed_max_options(problem)
            for config in found
        )
        return list(dict.fromkeys(for_problem))

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        dim, v_dim = covered_dim(problem.head_dim), covered_dim(problem.v_dim)
        queries, keys, warps = config.block_q, config.block_k, config.warps
        shared = 2 * (queries * dim + config.stages * keys * (dim + v_dim))
        operands = operand_bytes(queries, keys, dim, warps, warps, config.q_in_registers)
        operands += operand_bytes(queries, v_dim, keys, warps, warps, True)
        share = (dim + v_dim) / (dim + v_dim + 8 * config.row_sum_mma) * (1 if config.fixed_max else 0.92)
        return Footprint(queries, keys, warps, config.stages, shared, share, 1, operands, config.registers)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, plan = call.problem, Plan()
        whole = plan_finite_keys(plan, call, config.block_k)
        call = with_key_splits(plan, whole, device, config.block_q)
        tiling = ForwardTiling(
            **asdict(config),
            dim=covered_dim(problem.head_dim),
            v_dim=covered_dim(problem.v_dim),
            first_is_partial=config.fixed_max and first_is_partial(problem),
        )
        tensors = *rows_arguments(call, "q", "out"), kv_argument(call, device), statistics_argument(call)
        attention, schedule = plan_query_tiles(plan, call, device, config.block_q)
        sweep = plan_block_lists(plan, call, attention, schedule, config.block_k, "by kind")
        arguments = *tensors, *sweep, tiling.argument()
        options = {"warps": config.warps, "registers": config.registers, "label": call.problem.label}
        plan.add(forward_kernel, schedule.tiles, *arguments, **options)
        plan_join(plan, whole, call, attention, device)
        return plan
