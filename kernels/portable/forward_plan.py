"""The host side of the portable forward kernel: its configs and its launch."""

from dataclasses import astuple, dataclass

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Constant, Plan, ceil_div
from flashtune.core.problem import Problem

from ..common.block_lists import list_order, plan_block_lists
from ..common.finite_keys import plan_finite_keys
from ..common.key_splits import plan_join, with_key_splits
from ..common.matmul import uses_limbs
from ..common.softmax import statistics_argument
from ..common.survey import plan_query_tiles
from .budget import fits, fp32_configs, limb_bytes, mask_bytes, row_widths
from .forward import forward_kernel
from .operands import operand_arguments


@dataclass(frozen=True)
class Config:
    block_q: int
    block_k: int
    warps: int
    stages: int


# Large tiles reuse each key more often. The first that fits the card's SRAM is the untuned default.
CONFIGS = [
    Config(128, 64, 8, 3),
    Config(128, 64, 4, 3),
    Config(128, 128, 8, 3),
    Config(128, 128, 8, 2),
    Config(128, 64, 8, 2),
    Config(64, 64, 4, 3),
    Config(64, 64, 4, 2),
    Config(64, 128, 4, 2),
    Config(128, 32, 8, 2),
    Config(64, 32, 4, 2),
    Config(64, 32, 8, 2),
    Config(32, 32, 4, 2),
    Config(32, 32, 8, 2),
    Config(16, 32, 4, 2),
    Config(16, 16, 4, 2),
]
# For fp32: by where an MMA reads its operands, then by the widest row.
FP32_CONFIGS = {
    "shared": {
        64: [Config(128, 64, 8, 2), Config(64, 32, 4, 2), Config(64, 64, 4, 2), Config(128, 32, 8, 2)],
        128: [Config(64, 32, 4, 2), Config(128, 32, 8, 2), Config(64, 16, 4, 2), Config(32, 32, 4, 2)],
        256: [Config(16, 32, 4, 2), Config(64, 32, 4, 1), Config(16, 16, 4, 2)],
    },
    "registers": {
        32: [Config(128, 32, 4, 2), Config(64, 32, 4, 2)],
        64: [Config(128, 16, 4, 2), Config(64, 32, 4, 2)],
        128: [Config(32, 32, 4, 2), Config(64, 32, 4, 2), Config(32, 64, 4, 1)],
        256: [Config(16, 32, 4, 1), Config(16, 16, 4, 2)],
    },
}
SHORT = Config(64, 64, 4, 1)  # a sequence is one block, so there is nothing to stage
LIGHT = Config(64, 64, 4, 3)
SMALLEST = Config(16, 16, 8, 1)
MOST_CONFIGS = 8


def is_small(problem: Problem, device: Device) -> bool:
    """Whether the call takes so few microseconds that many light programs beat few with a deep pipeline."""
    tiles = problem.batch * problem.heads * ceil_div(problem.queries, LIGHT.block_q)
    width = max(problem.head_dim, problem.v_dim, 32 if problem.keys <= 512 else 128)
    return problem.keys <= 1024 and tiles * width <= 192 * device.sms


class Forward(Kernel):
    family, pass_ = "portable", "forward"

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        def feasible(c: Config) -> bool:
            accumulators = c.block_q * (row_widths(problem)[1] + 1.25 * c.block_k)
            return fits(problem, device, self.footprint(problem, c), accumulators)

        short = [SHORT] if problem.queries <= SHORT.block_q and problem.keys <= SHORT.block_k else []
        if uses_limbs(problem):
            tall = fp32_configs(problem, device, FP32_CONFIGS, self.footprint)
        else:
            tall = list(filter(feasible, CONFIGS))[:MOST_CONFIGS]
            tall.sort(key=lambda config: not (config == LIGHT and is_small(problem, device)))
        return [*filter(feasible, short), *tall, SMALLEST]

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        (dim, v_dim), (queries, keys, warps, stages) = row_widths(problem), astuple(config)
        staged = (stages * keys * (dim + v_dim) + queries * (dim + keys)) * problem.item_bytes
        if uses_limbs(problem):
            staged = limb_bytes(problem, queries * dim, keys, stages)
        shared = staged + mask_bytes(problem, queries, keys, stages)
        return Footprint(queries, keys, warps, stages, shared, peak_share=0.6)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, plan = call.problem, Plan()
        whole = plan_finite_keys(plan, call, config.block_k)
        call = with_key_splits(plan, whole, device, config.block_q)
        tensors = *operand_arguments(call, device), statistics_argument(call)
        attention, schedule = plan_query_tiles(plan, call, device, config.block_q)
        sweep = plan_block_lists(plan, call, attention, schedule, config.block_k, list_order(problem))
        arguments = *tensors, *sweep, Constant(config.block_k)
        options = {"warps": config.warps, "stages": config.stages, "label": call.problem.label}
        plan.add(forward_kernel, schedule.tiles, *arguments, **options)
        plan_join(plan, whole, call, attention, device)
        return plan
