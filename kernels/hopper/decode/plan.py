"""The host side of the Hopper decode kernel: what it takes, its configs and its launches."""

from dataclasses import dataclass, replace
from itertools import product

from flashtune.compiler.ptx import evict_first
from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Constant, Plan, padded_dim
from flashtune.core.problem import Problem

from ...common.combine import plan_combine
from ...common.gluon_base import common_refusal
from ...common.split_kv import even_programs, leaving_sms_to_prefill, plan_splits
from ..mla import plan as mla
from ..parts.kv_loader import is_gathered, tma_kv_argument
from ..parts.mbarriers import SPARE_BYTES
from ..parts.tma import tma_refusal
from ..parts.wgmma import MMA_ROWS
from . import swap_ab
from .arguments import DecodeTiling, decode_arguments
from .kernel import decode_kernel
from .prefetch import early_batch

MOST_STAGES = 8
_IDLE_IF_UNCUT = 0.3  # a share of the programs. The others keep memory busy.


@dataclass(frozen=True)
class Config:
    block_k: int
    stages: int
    programs_per_sm: int  # sets the number of splits


def has_plain_layout(problem: Problem) -> bool:
    """An FP8 cache always needs swap-AB: it is widened in registers, and only a WGMMA's A operand can be there."""
    return problem.queries * problem.group > swap_ab.MOST_ROWS and not (problem.fp8_cache or problem.is_wide)


def _query_bytes(problem: Problem, keys: int) -> int:
    """Returns the bytes of Q and P in shared memory."""
    rows, width, _ = tile_shape(problem)
    return 2 * rows * (width + keys * (not has_plain_layout(problem)))


def _fits_in_registers(problem: Problem, keys: int) -> bool:
    (rows, width, v_width), is_plain = tile_shape(problem), has_plain_layout(problem)
    operands, scores = keys * max(width, v_width) // 2 * problem.fp8_cache, keys * 3 // 2 if is_plain else 2 * keys
    return rows * (v_width + scores) + operands <= (176 if is_plain else 160) * 128


def _room(problem: Problem, keys: int, programs_per_sm: int, device: Device) -> int:
    """Returns the bytes of shared memory that a program has for K and V."""
    return device.shared_per_sm // programs_per_sm - _query_bytes(problem, keys) - 4096


def tile_shape(problem: Problem) -> tuple[int, int, int]:
    """Returns the rows of a tile, and the columns of K and of V. A row of FP8 pairs must fill the 128-byte swizzle."""
    width, v_width = (padded_dim(dim, 128 if problem.fp8_cache else 64) for dim in (problem.head_dim, problem.v_dim))
    if has_plain_layout(problem):
        return MMA_ROWS.value, width, v_width
    most = 32 if max(width, v_width) > 128 else 64
    return min(padded_dim(max(problem.queries * problem.group, 1), least=8), most), width, v_width


def _stage_bytes(problem: Problem, keys: int) -> int:
    return keys * sum(tile_shape(problem)[1:]) * problem.kv_item_bytes


def _items_problem(problem: Problem, config: Config, device: Device) -> Problem:
    """One with the largest tile that fits beside the config, for the items of shared prefixes."""
    keys, width = config.block_k, max(tile_shape(problem)[1:])
    room = _room(problem, keys, config.programs_per_sm, device) - config.stages * _stage_bytes(problem, keys)
    for rows in (rows for rows in (64, 32, 16) if rows * width <= 64 * 128):
        larger = replace(problem, queries=rows, heads=problem.kv_heads)
        if _query_bytes(larger, keys) <= room and _fits_in_registers(larger, keys):
            return larger
    return replace(problem, queries=1, heads=problem.kv_heads)


def _keeps_whole(problem: Problem) -> bool:
    """Whether SMs may idle so that no sequence's keys are split. Page lookups, FP8 and many rows need every SM."""
    return not (problem.page_size or problem.fp8_cache or problem.varlen or has_plain_layout(problem))


def _programs(problem: Problem, programs_per_sm: int, device: Device) -> int:
    most = programs_per_sm * device.sms
    return even_programs(problem, tile_shape(problem)[0], most, 0.0, _IDLE_IF_UNCUT) if _keeps_whole(problem) else most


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
        found = []
        # Widening FP8 takes long enough that a second program has idle time to fill. But two leave no SM to a prefill.
        for keys, per_sm in product((128, 64), (2, 1) if problem.fp8_cache else (1,) if problem.varlen else (1, 2)):
            stages = min(_room(problem, keys, per_sm, device) // _stage_bytes(problem, keys), MOST_STAGES)
            fewest = 1 if (keys, per_sm) == (128, 2) and _keeps_whole(problem) else 2  # each fills the other's gaps
            if stages >= fewest and _fits_in_registers(problem, keys):
                found += [Config(keys, n, per_sm) for n in sorted({stages, min(stages, max(2, (stages + 1) // 2))})]
        if _keeps_whole(problem) and problem.batch * problem.kv_heads == _programs(problem, 2, device):
            found.sort(key=lambda config: config.programs_per_sm < 2)
        return found

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        if problem.is_latent:
            return mla.footprint()
        rows, keys = tile_shape(problem)[0], config.block_k
        shared = config.stages * _stage_bytes(problem, keys) + _query_bytes(problem, keys)
        return Footprint(rows, keys, 4, config.stages + 1, shared, 1.0, config.programs_per_sm)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        if call.has_values_in_keys:
            return mla.plan(call, device, Plan())
        problem, plan, (rows, width, v_width) = call.problem, Plan(), tile_shape(call.problem)
        of_items, programs = _items_problem(problem, config, device), _programs(problem, config.programs_per_sm, device)
        splits = plan_splits(plan, call, rows, config.block_k, programs, tile_shape(of_items)[0])
        splits = leaving_sms_to_prefill(splits, call, config.programs_per_sm == 1)
        kv = tma_kv_argument(call, device, config.block_k, (width, v_width), pointers=True)
        (own, items), paged = decode_arguments(plan, call, kv.layout, splits), problem.page_size > 0
        # These are the registers of a consumer's thread, and those of a producer's.
        registers = (216, 88 if paged and config.programs_per_sm == 1 else 40)  # 40 leaves room for two programs
        if problem.is_wide or (has_plain_layout(problem) and v_width > 128):
            registers = 248, 88  # ptxas checks a WGMMA's needs against the mean of the two
        # If one more program fitted, those of the next call would start early and crowd onto some of the SMs.
        too_many = device.shared_per_sm // (config.programs_per_sm + 1) // 16 * 16

        def tiling(one: Problem) -> Constant:
            sizes = tile_shape(one)[0], config.block_k, config.stages, width, v_width
            return DecodeTiling(*sizes, one.fp8_cache, not has_plain_layout(one), registers[1]).argument()

        plan.add(
            decode_kernel,
            splits.count * splits.programs_each,
            (kv.k, kv.v),
            own,
            items,
            early_batch(own.attention.batch),
            tiling(problem),
            tiling(of_items if items else problem),
            registers=sum(registers) // 2,
            spare_shared=max(SPARE_BYTES, too_many - self.footprint(problem, config).shared_bytes),
            rewrites=(evict_first,) if splits.row_tiles == 1 and not is_gathered(call) else (),
            label=problem.label,
            pdl=True,
        )
        plan_combine(plan, call, own.attention, splits, pdl=True)
        return plan
