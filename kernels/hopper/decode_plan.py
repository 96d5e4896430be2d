"""The host side of the Hopper decode kernel: what it takes, its configs and its launches."""

from dataclasses import dataclass, replace
from itertools import product

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Constant, Plan, padded_dim
from flashtune.core.problem import Problem

from ..common.merge import plan_blank_rows, plan_merge
from ..common.scores import scoring_argument
from ..common.sequences import batch_argument
from ..common.shares import plan_parts
from ..common.softmax import statistics_argument
from ..common.tensors import per_head_argument, rows_arguments
from .boxes import key_boxes_argument, tile_width, tma_obstacle
from .decode import Shape, Tensors, decode_kernel
from .fp8 import as_pairs
from .limits import feature_obstacle
from .pages import key_box, page_obstacle
from .prefetch import early_batch, evict_first
from .signals import SPARE_BYTES

MOST_STAGES = 8


@dataclass(frozen=True)
class Config:
    block_k: int
    stages: int
    programs_per_sm: int  # sets the number of splits


def tile_shape(problem: Problem) -> tuple[int, int]:
    """Rows and columns of a tile of queries. FP8 pairs must fill a panel."""
    width = max(tile_width(problem.head_dim), 128 * problem.fp8_cache)
    return min(padded_dim(max(problem.queries * problem.group, 1), least=8), 32 if width > 128 else 64), width


class Decode(Kernel):
    family, pass_ = "hopper", "decode"

    def rejects(self, call: Call, device: Device) -> str | None:
        if call.problem.queries * call.problem.group > 32 and not call.problem.fp8_cache:
            return "it is slower than the portable kernel past 32 queries for each KV head"
        any_mask_will_do = replace(call.problem, mask="none")
        return (
            feature_obstacle(any_mask_will_do, largest_dim=256) or page_obstacle(call) or tma_obstacle(call, "k", "v")
        )

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        rows, width = tile_shape(problem)
        found = []
        # Widening FP8 takes long enough that a second program has idle time to fill.
        for keys, per_sm in product((128, 64), (2, 1) if problem.fp8_cache else (1, 2)):
            room = device.shared_per_sm // per_sm - 2 * rows * (width + keys) - 4096
            stages = min(room // (2 * keys * width * problem.kv_item_bytes), MOST_STAGES)
            operands = keys * width // 2 * problem.fp8_cache
            if stages >= 2 and rows * (width + 2 * keys) + operands <= 160 * 128:
                found += [Config(keys, n, per_sm) for n in sorted({stages, max(2, (stages + 1) // 2)})]
        return found

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        rows, width = tile_shape(problem)
        shared = 2 * config.stages * config.block_k * width * problem.kv_item_bytes + 2 * rows * (
            width + config.block_k
        )
        return Footprint(rows, config.block_k, 4, config.stages + 1, shared, 1.0, config.programs_per_sm)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, views, plan = call.problem, call.views, Plan()
        rows, width = tile_shape(problem)
        parts = plan_parts(plan, call, rows, config.block_k, config.programs_per_sm * device.sms)
        plan_blank_rows(plan, call)
        batch = batch_argument(call, plan)
        box = key_box(problem.page_size, config.block_k, width * problem.kv_item_bytes // 2)
        k, v = (key_boxes_argument(call, as_pairs(views[n]) if problem.fp8_cache else views[n], *box) for n in "kv")
        tables = (per_head_argument(views.get(name)) for name in ("block_table", "k_descale", "v_descale"))
        q, out, k_rows, v_rows = rows_arguments(call, "q", "out", "k", "v")
        dims = problem.head_dim, problem.v_dim
        shape = Shape(rows, config.block_k, config.stages, width, *dims, problem.page_size, problem.fp8_cache)
        # If one more program fitted, those of the next call would start early and crowd onto some of the SMs.
        too_many = device.shared_per_sm // (config.programs_per_sm + 1) // 16 * 16
        plan.add(
            decode_kernel,
            parts.splits * parts.lanes,
            Tensors(q, out, k_rows, v_rows, k, v, *tables),
            statistics_argument(call),
            batch,
            early_batch(batch),
            scoring_argument(call),
            parts,
            Shape(*map(Constant, shape)),
            registers=128,  # for two programs on an SM; the warp group takes over most of the loader's
            spare_shared=max(SPARE_BYTES, too_many - self.footprint(problem, config).shared_bytes),
            overlaps=True,
            rewrites=(evict_first,),
        )
        plan_merge(plan, call, batch, parts, config.block_k, overlaps=True)
        return plan
