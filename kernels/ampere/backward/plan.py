"""The host side of the Ampere backward kernel: what it takes, its configs and its launches."""

from dataclasses import asdict, replace

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Constant, Plan, Pointer, ceil_div
from flashtune.core.problem import Problem

from ...common.block_lists import plan_block_lists
from ...common.block_map import varies_by_head
from ...common.finite_keys import plan_finite_keys
from ...common.gluon_base import common_refusal
from ...common.head_splits import (
    by_tokens,
    has_hidden_shortage,
    plan_head_splits,
    plan_head_sums,
    split_options,
    wanted_splits,
)
from ...common.kv_layout import kv_argument
from ...common.prepare import STATISTICS, Scratch, plan_prepare
from ...common.scheduler import schedule_argument
from ...common.survey import plan_survey
from ...common.tensors import rows_argument
from ...portable.captured_gradients import plan_captured_gradients
from ...portable.mask_gradient import plan_mask_gradient
from ..parts.mma import operand_bytes, squarest
from ..parts.tiles import chunk_count, chunk_width, copy_refusal, covered_dim
from .dq_sums import finish_kernel
from .kernel import BackwardTensors, BackwardTiling, Config, backward_kernel

# The configs by the sum of the head dims, with the best guess first.
CONFIGS = {
    128: [
        Config(128, 32, 4, 4),
        Config(128, 32, 4, 4, stages=2),
        Config(64, 64, 4, 4, k_in_registers=True, v_in_registers=True),
        Config(128, 128, 8, 4),
        Config(128, 64, 8, 8, stages=2, k_in_registers=True, v_in_registers=True),
        Config(128, 64, 8, 4),
    ],
    256: [
        Config(64, 64, 4, 2),
        Config(128, 64, 8, 4),
        Config(128, 64, 8, 8),
        Config(64, 64, 4, 4),
        Config(128, 64, 8, 4, stages=2),
        Config(128, 64, 8, 8, v_in_registers=True),
        Config(128, 32, 8, 4),
        Config(64, 64, 8, 4),
    ],
    512: [Config(64, 64, 8, 4), Config(64, 32, 8, 4), Config(32, 32, 4, 2), Config(32, 64, 8, 2)],
}
# Where an SM holds a single program of four warps, nothing hides its waits, and these are faster if they fit.
EIGHT_WARPS = Config(128, 64, 8, 4), Config(128, 64, 8, 8)


def tiling_of(problem: Problem, config: Config) -> BackwardTiling:
    dim, v_dim = covered_dim(problem.head_dim), covered_dim(problem.v_dim)
    square = squarest(config.block_k, chunk_width(max(dim, v_dim), 0), config.warps)
    sum_warps = config.warps if config.key_warps == config.warps else square
    borrows = replace(config, split_heads=False) == Config(128, 64, 8, 8) and v_dim == config.block_k
    derived = {"dim": dim, "v_dim": v_dim, "sum_warps": sum_warps, "d_s_borrows": borrows}
    return BackwardTiling(**asdict(replace(config, split_heads=False)), **derived)  # type: ignore[arg-type]


class Backward(Kernel):
    family, pass_ = "ampere", "backward"

    def refusal(self, call: Call, device: Device) -> str | None:
        if call.problem.deterministic:
            return "it sums dQ in no fixed order"
        return common_refusal(call.problem) or copy_refusal(call, "q", "k", "v", "d_out", "d_k", "d_v")

    def drawback(self, problem: Problem, device: Device) -> str | None:
        few_keys = not problem.varlen and problem.keys <= 128 and max(problem.head_dim, problem.v_dim) <= 64
        return "with so few keys, the portable kernel needs no sums of dQ" if few_keys else None

    def lag(self, problem: Problem, device: Device) -> str | None:
        is_plain = not (problem.score_terms or problem.is_custom) and problem.window == (-1, -1)
        first = next(iter(self.configs(problem, device)), None)
        if is_plain and 96 < problem.head_dim <= 128 and first and self._is_alone(problem, first, device):
            return "an SM holds only four of its warps, and eight of FlashAttention-2's"
        return None

    def _is_alone(self, problem: Problem, config: Config, device: Device) -> bool:
        return 2 * (self.footprint(problem, config).shared_bytes + 1024) > device.shared_per_sm

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        if problem.is_wide:
            return []
        dim, v_dim = covered_dim(problem.head_dim), covered_dim(problem.v_dim)

        def feasible(config: Config) -> bool:
            # Two warps that held the same subtile of dQ would both add it.
            shares_dq = squarest(config.block_q, chunk_width(dim, chunk_count(dim) - 1), config.warps)
            return bool(shares_dq) and self.footprint(problem, config).shared_bytes <= device.shared_per_block

        found = list(filter(feasible, next(configs for width, configs in CONFIGS.items() if width >= dim + v_dim)))
        fills_the_card = problem.batch * problem.heads * ceil_div(problem.keys, 128) >= device.sms
        if found and self._is_alone(problem, found[0], device) and fills_the_card:
            # A borrowed buffer costs two more barriers, so there it is for the tuner to decide.
            found.sort(key=lambda config: config not in EIGHT_WARPS or tiling_of(problem, config).d_s_borrows)
        return [replace(config, split_heads=split) for split in split_options(problem, device) for config in found]

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        tiling, keys, queries, warps = tiling_of(problem, config), config.block_k, config.block_q, config.warps
        dim, v_dim, whole_rows = tiling.dim, tiling.v_dim, config.key_warps == warps
        scores = (1 if whole_rows else 2) * keys * queries
        swept = config.stages * queries * (dim + v_dim + 2 * STATISTICS.value) + scores * (not tiling.d_s_borrows)
        shared = 2 * (keys * dim + (max(keys * v_dim, swept) if config.v_in_registers else keys * v_dim + swept))
        operands = (
            operand_bytes(keys, queries, dim, config.key_warps, warps, config.k_in_registers),
            operand_bytes(keys, queries, v_dim, config.key_warps, warps, config.v_in_registers),
            operand_bytes(keys, dim, queries, tiling.sum_warps, warps, whole_rows),
            operand_bytes(keys, v_dim, queries, tiling.sum_warps, warps, whole_rows),
            operand_bytes(queries, dim, keys, squarest(queries, dim, warps), warps),
            2 * scores + 4 * queries * dim,  # what is stored, and dQ's share
        )
        return Footprint(keys, queries, warps, config.stages, shared, 1.0, 1, sum(operands))

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, views, plan = call.problem, call.views, Plan()
        call = plan_finite_keys(plan, call, config.block_k)
        tiling, attention = tiling_of(problem, config), plan_survey(plan, call, device)
        by_queries = schedule_argument(call, device, "q", config.block_q, problem.heads)
        statistics, sums = (
            Pointer(plan.scratch("float32", by_queries.tiles, config.block_q, each), aligned=True)
            for each in (STATISTICS.value, tiling.dim)
        )
        scratch = Scratch(statistics, None, sums, *map(Constant, (tiling.dim, 0, False)))
        plan_prepare(plan, call, attention, scratch, by_queries, pdl=False)

        is_split = config.split_heads or has_hidden_shortage(call, device)
        splits = wanted_splits(by_tokens(call), device, config.block_k) if is_split else 1
        if varies_by_head(call):
            splits = problem.group
        split, heads = plan_head_splits(plan, call, splits, "float32"), problem.group // splits
        q, d_out, d_q, d_k, d_v = map(rows_argument, (views["q"], views["d_out"], views["d_q"], split.d_k, split.d_v))
        tensors = BackwardTensors(q, kv_argument(call, device), d_out, d_k, d_v, scratch, by_queries, heads)
        swept = 8 * problem.queries * problem.head_dim * heads  # of Q, dO and the sums of dQ
        schedule = schedule_argument(call, device, "k", config.block_k, problem.heads // heads, swept)
        sweep = plan_block_lists(plan, call, attention, schedule, config.block_q, "backwards")
        options = {"warps": config.warps, "label": problem.label}
        plan.add(backward_kernel, schedule.tiles, tensors, *sweep, tiling.argument(), **options)

        plan.add(finish_kernel, by_queries.tiles, scratch, d_q, call.scale, attention.batch, by_queries)
        plan_head_sums(plan, call, split, pdl=False)
        plan_mask_gradient(plan, call, attention, device)
        plan_captured_gradients(plan, call, attention, device)
        return plan
