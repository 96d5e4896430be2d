"""The host side of the JVP and the double backward: their configs and their launches."""

from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Constant, Plan, Pointer
from flashtune.core.problem import Problem

from ..common.block_lists import list_order, plan_block_lists
from ..common.delta import delta_argument
from ..common.fixed_max import fixed_max_options
from ..common.head_splits import split_options
from ..common.kv_layout import kv_argument
from ..common.matmul import uses_limbs
from ..common.softmax import statistics_argument
from ..common.survey import plan_query_tiles, plan_survey
from ..common.tensors import rows_arguments
from .backward import Config as SweepsConfig
from .backward import Sweeps, plan_delta, plan_sweeps
from .budget import fits, fp32_configs, mask_bytes, row_widths
from .double_backward import STATISTICS, dk_dv_tangent_kernel, dq_tangent_kernel
from .gradients import saved_argument
from .jvp import jvp_kernel
from .mask_gradient import plan_mask_gradient
from .tangents import tangents_argument


@dataclass(frozen=True)
class Config:
    block_q: int
    block_k: int
    warps: int
    stages: int
    fixed_max: bool = False
    v_splits: int = 1  # launches, each of which computes all the scores again for its share of V's columns


# The first that fits the card is the untuned default. The last is tried whatever the estimates say.
JVP_CONFIGS = [
    Config(128, 64, 8, 3),
    Config(128, 64, 8, 2),
    Config(64, 64, 4, 2),
    Config(128, 32, 8, 4),
    Config(128, 32, 8, 2),
    Config(128, 32, 8, 2, v_splits=2),
    Config(64, 32, 4, 2),
    Config(64, 16, 4, 2),
    Config(32, 32, 4, 2),
    Config(32, 16, 4, 2),
    Config(16, 16, 4, 2),
    Config(16, 16, 4, 1),
    Config(16, 16, 8, 1),
]
DOUBLE_BACKWARD_CONFIGS = [
    SweepsConfig(128, 32, 8, 3),
    SweepsConfig(128, 32, 8, 3, separate_dk_dv=True),
    SweepsConfig(128, 64, 8, 2, separate_dk_dv=True),
    SweepsConfig(64, 32, 4, 2),
    SweepsConfig(64, 32, 4, 2, separate_dk_dv=True),
    SweepsConfig(64, 16, 4, 2, separate_dk_dv=True),
    SweepsConfig(32, 32, 4, 2, separate_dk_dv=True),
    SweepsConfig(32, 16, 4, 2, separate_dk_dv=True),
    SweepsConfig(16, 16, 4, 2, separate_dk_dv=True),
    SweepsConfig(16, 16, 8, 1, separate_dk_dv=True),
]
# For fp32: by where an MMA reads its operands, then by the widest row.
_NARROW = SweepsConfig(16, 16, 4, 2, separate_dk_dv=True)
FP32_JVP_CONFIGS = {
    "shared": {
        64: [Config(128, 32, 8, 1), Config(64, 32, 4, 2)],
        128: [Config(64, 16, 4, 1), Config(16, 16, 4, 2)],
        256: [Config(16, 16, 4, 1)],
    },
    "registers": {
        32: [Config(64, 16, 4, 2), Config(32, 16, 4, 2)],
        64: [Config(32, 16, 4, 2), Config(16, 16, 4, 2)],
        256: [Config(16, 16, 4, 2)],
    },
}
FP32_DOUBLE_BACKWARD_CONFIGS = {
    "shared": {64: [SweepsConfig(64, 16, 4, 2), SweepsConfig(64, 32, 4, 1, separate_dk_dv=True)], 256: [_NARROW]},
    "registers": {32: [SweepsConfig(64, 16, 4, 2), _NARROW], 256: [_NARROW]},
}
MOST_CONFIGS = 6
_LONG = 1024  # queries, and keys that a query sees on average


def _shared_bytes(problem: Problem, outer: int, inner: int, stages: int, held: int, swept: int) -> int:
    """A program keeps `held` columns for each of its `outer` rows, and loads `swept` columns for each `inner` row."""
    if uses_limbs(problem):  # rows land as fp32, and become three limbs of two bytes
        operands = 6 * outer * held + (4 * (stages - 1) + 3) * inner * swept
    else:
        operands = (outer * held + stages * inner * swept) * problem.item_bytes
    return operands + mask_bytes(problem, outer, inner, stages)


def _split_pays(problem: Problem, device: Device, block_q: int) -> bool:
    """A wide V can then have tiles that are large enough for `wgmma`. They need long sweeps, and two waves or more."""
    if device.capability != 90 or problem.queries < _LONG:
        return False
    tiles = problem.batch * problem.heads * (problem.queries // block_q)
    return tiles >= 2 * device.sms and problem.visible_pairs >= _LONG * problem.queries


def _split_by_v(call: Call, columns: int) -> Iterator[Call]:
    for first in range(0, call.problem.v_dim, columns):
        end = min(first + columns, call.problem.v_dim)
        views = {name: call.views[name].columns(first, end) for name in ("v", "t_v", "out", "t_out")}
        yield replace(call, views={**call.views, **views})


class Jvp(Kernel):
    family, pass_ = "portable", "jvp"

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        of_a_key = 1.25 if device.capability // 10 in (9, 10) else 2.25  # `mma.sync` also holds its operands

        def feasible(c: Config) -> bool:
            if c.v_splits > 1 and problem.v_dim <= 128:
                return False
            accumulators = 2 * c.block_q * (row_widths(problem)[1] // c.v_splits + of_a_key * c.block_k)
            return fits(problem, device, self.footprint(problem, c), accumulators)

        if uses_limbs(problem):
            return [*fp32_configs(problem, device, FP32_JVP_CONFIGS, self.footprint), JVP_CONFIGS[-1]]
        online = list(filter(feasible, JVP_CONFIGS[:-1]))[:MOST_CONFIGS]
        may_fix = problem.item_bytes == 2 and problem.mask == "none" and not problem.dropout
        fixed = [replace(c, fixed_max=True) for c in online] if may_fix and fixed_max_options(problem)[0] else []
        ranked = sorted(fixed + online, key=lambda c: c.v_splits > 1 and not _split_pays(problem, device, c.block_q))
        return [*ranked, JVP_CONFIGS[-1]]

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        (dim, v_dim), (queries, keys, warps, stages, fixed_max, splits) = row_widths(problem), astuple(config)
        shared = _shared_bytes(problem, queries, keys, stages, 2 * dim, 2 * (dim + v_dim // splits))
        share = (0.65 if fixed_max else 0.55) * (dim + v_dim) / (splits * dim + v_dim)
        return Footprint(queries, keys, warps, stages, shared, peak_share=share)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, plan = call.problem, Plan()
        attention, schedule = plan_query_tiles(plan, call, device, config.block_q)
        sweep = plan_block_lists(plan, call, attention, schedule, config.block_k, list_order(problem))
        # With two stages a block is loaded at the end of the step before its own, too late to hide DRAM's latency.
        # Nor does another program hide it, since one of eight warps takes all of an SM's registers.
        prefetch = config.fixed_max and config.stages == 2 and config.warps == 8
        settings = [*map(Constant, (config.block_k, config.fixed_max, prefetch))]
        options = {"warps": config.warps, "stages": config.stages, "label": problem.label}
        for part in _split_by_v(call, row_widths(problem)[1] // config.v_splits):
            tensors = *rows_arguments(part, "q", "out"), kv_argument(part, device), statistics_argument(part)
            plan.add(jvp_kernel, schedule.tiles, *tensors, tangents_argument(part), *sweep, *settings, **options)
        return plan


class DoubleBackward(Kernel):
    family, pass_ = "portable", "double_backward"

    def configs(self, problem: Problem, device: Device) -> list[SweepsConfig]:
        def feasible(c: SweepsConfig) -> bool:
            # Besides four tiles of scores, a thread holds five statistics for each of its columns.
            sums = (max if c.separate_dk_dv else sum)(row_widths(problem))
            return fits(problem, device, self.footprint(problem, c), c.block_outer * (sums + 5 * c.block_inner))

        if uses_limbs(problem):
            found = fp32_configs(problem, device, FP32_DOUBLE_BACKWARD_CONFIGS, self.footprint)
        else:
            found = list(filter(feasible, DOUBLE_BACKWARD_CONFIGS[:-1]))[:MOST_CONFIGS]
        found.append(DOUBLE_BACKWARD_CONFIGS[-1])
        return [replace(config, split_heads=split) for split in split_options(problem, device) for config in found]

    def footprint(self, problem: Problem, config: SweepsConfig) -> Footprint:
        (dim, v_dim), (outer, inner, warps, stages, separate, *_) = row_widths(problem), astuple(config)
        of_a_query, of_a_key = 2 * dim + v_dim, 2 * (dim + v_dim)
        sweeps = (of_a_query, of_a_key), (of_a_key, of_a_query)
        shared = max(_shared_bytes(problem, outer, inner, stages, *columns) for columns in sweeps)
        return Footprint(outer, inner, warps, stages, shared, peak_share=0.25 if separate else 0.3)

    def plan(self, call: Call, config: SweepsConfig, device: Device) -> Plan:
        plan = Plan()
        deltas = {name: plan.scratch("float32", *call.views["t_lse"].shape) for name in ("delta", "t_delta")}
        call = replace(call, views={**call.views, **deltas})
        attention, tangents = plan_survey(plan, call, device), tangents_argument(call)
        t_delta = delta_argument(call)._replace(out=tangents.out, d_lse=None, delta=Pointer(deltas["t_delta"]))
        plan_delta(plan, call, device, attention, t_delta)
        sweeps = Sweeps(dq_tangent_kernel, dk_dv_tangent_kernel, (saved_argument(call), tangents), STATISTICS)
        plan_sweeps(plan, call, device, attention, config, sweeps)
        plan_mask_gradient(plan, call, attention, device, tangents)
        return plan
