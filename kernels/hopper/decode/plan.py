"""The host side of the Hopper decode kernel: what it takes, its configs and its launches."""

from dataclasses import dataclass
from itertools import product

from flashtune.compiler.ptx import evict_first
from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Plan, padded_dim
from flashtune.core.problem import Problem

from ...common.attention import attention_argument
from ...common.combine import plan_combine
from ...common.gluon_base import common_refusal
from ...common.softmax import statistics_argument
from ...common.split_kv import leaving_sms_to_prefill, plan_splits
from ...common.tensors import rows_arguments
from ..mla import plan as mla
from ..parts.kv_loader import is_gathered, tma_kv_argument
from ..parts.mbarriers import SPARE_BYTES
from ..parts.tma import tma_refusal
from ..parts.wgmma import MMA_ROWS
from .arguments import DecodeArguments, DecodeTiling
from .kernel import decode_kernel
from .prefetch import early_batch

MOST_STAGES = 8
MOST_SWAP_AB_ROWS = 32  # with more rows, the plain layout is faster


@dataclass(frozen=True)
class Config:
    block_k: int
    stages: int
    programs_per_sm: int  # sets the number of splits


def has_plain_layout(problem: Problem) -> bool:
    """An FP8 cache always needs swap-AB: it is widened in registers, and only a WGMMA's A operand can be there."""
    return problem.queries * problem.group > MOST_SWAP_AB_ROWS and not (problem.fp8_cache or problem.is_wide)


def _query_bytes(problem: Problem, keys: int) -> int:
    """Returns the bytes of Q and P in shared memory."""
    rows, width, _ = tile_shape(problem)
    return 2 * rows * (width + keys * (not has_plain_layout(problem)))


def tile_shape(problem: Problem) -> tuple[int, int, int]:
    """Returns the rows of a tile, and the columns of K and of V. A row of FP8 pairs must fill the 128-byte swizzle."""
    width, v_width = (padded_dim(dim, 128 if problem.fp8_cache else 64) for dim in (problem.head_dim, problem.v_dim))
    if has_plain_layout(problem):
        return MMA_ROWS.value, width, v_width
    most = 32 if max(width, v_width) > 128 else 64
    return min(padded_dim(max(problem.queries * problem.group, 1), least=8), most), width, v_width


class Decode(Kernel):
    family, pass_ = "hopper", "decode"

    def refusal(self, call: Call, device: Device) -> str | None:
        if call.problem.is_latent or call.has_values_in_keys:
            return mla.refusal(call)
        return common_refusal(call.problem, 256 if call.problem.fp8_cache else 512) or tma_refusal(call, "k", "v")

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        if problem.is_latent:
            return [Config(mla.BLOCK_K.value, mla.STAGES.value, 1)]
        if problem.is_wide:  # One block of K and one of V fill an SM, and are enough to keep memory busy.
            return [Config(64, 1, 1)]
        rows, width, v_width = tile_shape(problem)
        found = []
        # Widening FP8 takes long enough that a second program has idle time to fill.
        for keys, per_sm in product((128, 64), (2, 1) if problem.fp8_cache else (1, 2)):
            room = device.shared_per_sm // per_sm - _query_bytes(problem, keys) - 4096
            stages = min(room // (keys * (width + v_width) * problem.kv_item_bytes), MOST_STAGES)
            operands = keys * max(width, v_width) // 2 * problem.fp8_cache
            scores = keys * 3 // 2 if has_plain_layout(problem) else 2 * keys
            held = rows * (v_width + scores) + operands
            if stages >= 2 and held <= (176 if has_plain_layout(problem) else 160) * 128:
                found += [Config(keys, n, per_sm) for n in sorted({stages, max(2, (stages + 1) // 2)})]
        return found

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        if problem.is_latent:
            return mla.footprint()
        (rows, *widths), keys = tile_shape(problem), config.block_k
        shared = config.stages * keys * sum(widths) * problem.kv_item_bytes + _query_bytes(problem, keys)
        return Footprint(rows, keys, 4, config.stages + 1, shared, 1.0, config.programs_per_sm)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        if call.has_values_in_keys:
            return mla.plan(call, device, Plan())
        problem, plan, (rows, width, v_width) = call.problem, Plan(), tile_shape(call.problem)
        splits = plan_splits(plan, call, rows, config.block_k, config.programs_per_sm * device.sms)
        splits = leaving_sms_to_prefill(splits, call, config.programs_per_sm == 1)
        attention, (q, out) = attention_argument(call, plan), rows_arguments(call, "q", "out")
        kv = tma_kv_argument(call, device, config.block_k, (width, v_width), pointers=True)
        paged = problem.page_size > 0
        # These are the registers of a consumer's thread, and those of a producer's.
        registers = (216, 88 if paged and config.programs_per_sm == 1 else 40)  # 40 leaves room for two programs
        if problem.is_wide or (has_plain_layout(problem) and v_width > 128):
            registers = 248, 88  # ptxas checks a WGMMA's needs against the mean of the two
        # If one more program fitted, those of the next call would start early and crowd onto some of the SMs.
        too_many = device.shared_per_sm // (config.programs_per_sm + 1) // 16 * 16
        sizes, is_read_once = (rows, config.block_k, config.stages, width, v_width), splits.row_tiles == 1
        plan.add(
            decode_kernel,
            splits.count * splits.programs_each,
            DecodeArguments(q, out, kv, statistics_argument(call), attention, splits),
            early_batch(attention.batch),
            DecodeTiling(*sizes, problem.fp8_cache, not has_plain_layout(problem), paged, registers[1]).argument(),
            registers=sum(registers) // 2,
            spare_shared=max(SPARE_BYTES, too_many - self.footprint(problem, config).shared_bytes),
            rewrites=(evict_first,) if is_read_once and not is_gathered(call) else (),
            label=problem.label,
            pdl=True,
        )
        plan_combine(plan, call, attention, splits, pdl=True)
        return plan
