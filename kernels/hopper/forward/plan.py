"""The host side of the Hopper forward kernel: what it takes, its configs and its launch."""

from dataclasses import asdict, replace

from flashtune.compiler.ptx import ReplicateConsumer, drop_syncs_before_waits, share_operands
from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import COUNTER, Plan, Pointer, ceil_div
from flashtune.core.problem import Problem

from ...common.finite_keys import plan_finite_keys
from ...common.fixed_max import first_is_partial, fixed_max_options
from ...common.gluon_base import common_refusal
from ...common.key_splits import plan_join, with_key_splits
from ...common.softmax import statistics_argument
from ...portable.forward_plan import is_small
from ...portable.widening import plan_widening, widening_refusal
from ..parts.kv_loader import as_16_bits, tma_kv_argument, tma_moves_pages
from ..parts.mask_loader import staged_bytes, tma_mask_argument
from ..parts.mbarriers import SPARE_BYTES
from ..parts.tiles import box_width, chunk_count, covered_dim, tile_width
from ..parts.tma import tma_argument, tma_refusal
from ..parts.wgmma import MMA_ROWS
from ..wide import plan as wide
from .arguments import Config, ForwardTiling
from .kernel import COMPILED_REGISTERS, forward_kernel
from .sweep import packed_heads, plan_sweep

# An SM's 64K registers, by the number of warp groups: those of a consumer's thread, and of a producer's.
REGISTERS = {2: (232, 40), 4: (112, 32)}

ROOM = 224 * 1024  # for tiles, in shared memory

# By the width of a tile, best guess first. Which of them wins depends on the problem and on the compiler.
CONFIGS = {
    64: [
        Config(4, 64, 4, row_sum_mma=True, polynomial_every=8),
        Config(4, 64, 4, row_sum_mma=True),
        Config(2, 128, 4, row_sum_mma=True, q_in_registers=True),
    ],
    128: [Config(2, 128, 2), Config(2, 128, 2, q_in_registers=True)],
    192: [Config(2, 64, 3), Config(2, 128, 2)],
    256: [Config(2, 64, 2)],
}


def suits_tall_tiles(problem: Problem, device: Device) -> bool:
    """Whether tiles of 256 queries fill the card about as well as those of 128."""

    def rows_of_an_sm(rows: int) -> int:
        return rows * ceil_div(problem.batch * problem.heads * ceil_div(problem.queries, rows), device.sms)

    left, right = problem.window_size
    enough = problem.batch * problem.heads * problem.queries >= 256 * device.sms * (2 if right >= 0 else 0.5)
    return enough and left < 0 and rows_of_an_sm(256) <= 1.1 * rows_of_an_sm(128)


def multiplies_in_fp8(problem: Problem) -> bool:
    """Whether Q Kᵀ runs in FP8. P V never does: FP8 would need V transposed, and has too little range for a small P."""
    is_plain = problem.mask != "dense" and not problem.page_size
    return problem.fp8_queries and problem.head_dim in (64, 128, 256) and is_plain


def has_fp8_pages(problem: Problem) -> bool:
    return problem.fp8_cache and problem.page_size > 0


def _in_16_bits(plan: Plan, call: Call, device: Device) -> Call:
    """Returns the call with 16-bit copies of the FP8 tensors that need one. Pages are widened in the kernel instead."""
    problem = call.problem
    if has_fp8_pages(problem):
        pairs = {name: as_16_bits(call.views[name], problem.dtype) for name in "kv"}
        return plan_widening(plan, replace(call, views={**call.views, **pairs}), device, "q" * problem.fp8_queries)
    return plan_widening(plan, call, device, "v" if multiplies_in_fp8(problem) else "q" * problem.fp8_queries + "kv")


def _shared_bytes(problem: Problem, config: Config, q_stages: int, out_through_q: bool, mask_bytes: int = 0) -> int:
    row, v_row = tile_width(problem.head_dim) * (1 if multiplies_in_fp8(problem) else 2), 2 * tile_width(problem.v_dim)
    block_q, of_a_query = config.warp_groups * MMA_ROWS.value, q_stages * row + (0 if out_through_q else v_row)
    return block_q * of_a_query + config.stages * config.block_k * (row + v_row + block_q * mask_bytes)


def _fits_a_mask(problem: Problem, config: Config) -> bool:
    through_q = tile_width(problem.v_dim) <= tile_width(problem.head_dim)
    return _shared_bytes(problem, config, 1, through_q, 2) <= ROOM


def tiling_of(problem: Problem, config: Config, biased: bool = False, mask_bytes: int = 0) -> ForwardTiling:
    """`mask_bytes` is the size of a mask's element in shared memory, or 0 if the mask does not go there."""
    block_q = config.warp_groups * MMA_ROWS.value // packed_heads(problem)
    return ForwardTiling(
        **asdict(config),
        packed_heads=packed_heads(problem),
        block_q=block_q,
        dim=covered_dim(problem.head_dim),
        v_dim=covered_dim(problem.v_dim),
        skips_blocks=problem.window_size[1] >= 0 and block_q > config.block_k and not problem.has_block_lists,
        first_is_partial=config.fixed_max and first_is_partial(problem),
        always_fallback=biased or (bool(problem.score_mod) and not config.fixed_max),
        descales=problem.fp8_cache,
        folds_descale=problem.fp8_cache and config.fixed_max and not (problem.softcap or problem.alibi),
        has_v_producer=problem.page_size > 0 and not problem.fp8_cache,
        widens=has_fp8_pages(problem),
        q_stages=2 if _shared_bytes(problem, config, 2, False, mask_bytes) <= ROOM else 1,
        out_through_q=_shared_bytes(problem, config, 1, False, mask_bytes) > ROOM,
    )


class Forward(Kernel):
    family, pass_ = "hopper", "forward"

    def refusal(self, call: Call, device: Device) -> str | None:
        if call.problem.is_wide:
            return wide.refusal(call)
        return widening_refusal(call) or common_refusal(call.problem) or tma_refusal(call, "q", "k", "v", "out")

    def drawback(self, problem: Problem, device: Device) -> str | None:
        if max(problem.head_dim, problem.v_dim) > 128:
            return None
        if max(problem.queries, problem.keys) <= 64:
            return "its tiles of 128 queries would be half empty"
        is_plain = problem.mask == "none" and not (problem.page_size or problem.fp8_cache or problem.is_custom)
        return "the call would end before its pipeline filled" if is_plain and is_small(problem, device) else None

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        if problem.is_wide:
            return [wide.CONFIG]
        width, v_width = tile_width(problem.head_dim), tile_width(problem.v_dim)
        found = CONFIGS[256 if v_width > 128 else max(width, v_width)]
        # Four warp groups leave too few registers, and their tiles are taller than a usual block of a mask.
        if problem.is_custom or has_fp8_pages(problem):
            found = [config for config in found if config.warp_groups == 2]
        if problem.mask == "dense":
            found = [replace(config, stages=2) for config in found] + [Config(2, 64, 3), Config(2, 64, 2)]
            found = [config for config in found if _fits_a_mask(problem, config)]
        if not suits_tall_tiles(problem, device):
            found = sorted(found, key=lambda config: config.warp_groups > 2)
        if problem.page_size and width == v_width == 128:  # a third stage pays, but not for a plain gather
            deep = [Config(2, 128, 3)]
            found = deep + found if tma_moves_pages(problem.page_size) or problem.fp8_cache else found + deep
        if problem.dropout:  # an MMA would sum only the kept P, and Philox keeps the FMA units busy
            found = [replace(config, row_sum_mma=False, polynomial_every=0) for config in found]
        by_max = {True: found, False: [replace(config, fixed_max=False, polynomial_every=0) for config in found]}
        return list(dict.fromkeys(config for fixed_max in fixed_max_options(problem) for config in by_max[fixed_max]))

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        if problem.is_wide:
            return wide.footprint(problem)
        tiling = tiling_of(problem, config)
        shared = _shared_bytes(problem, config, tiling.q_stages, tiling.out_through_q)
        share = 0.9 if config.fixed_max else 0.8
        rows = tiling.block_q * tiling.packed_heads
        return Footprint(rows, config.block_k, 4 * config.warp_groups, config.stages + 1, shared, share)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        if call.problem.is_wide:
            return wide.plan(call, device)
        problem, plan = call.problem, Plan()
        call = plan_finite_keys(plan, call, config.block_k)
        mask_bytes, biased = staged_bytes(call), problem.mask == "dense" and call.views["mask"].dtype != "bool"
        tiling = tiling_of(problem, config, biased, mask_bytes)
        if problem.fp8_cache:
            call = _in_16_bits(plan, call, device)
        packed, rows = tiling.packed_heads, MMA_ROWS.value
        whole, call = call, with_key_splits(plan, call, device, tiling.block_q, packed)
        attention, schedule = plan_sweep(plan, call, device, tiling.block_q, config.block_k)
        rewrites = drop_syncs_before_waits, ReplicateConsumer(config.warp_groups, *REGISTERS[config.warp_groups])
        box_widths = box_width(tiling.dim), box_width(tiling.v_dim)
        plan.add(
            forward_kernel,
            min(schedule.tiles, device.sms),
            tma_argument(call.views["q"], rows, box_widths[0], problem.varlen, packed),
            tma_argument(call.views["out"], rows, box_widths[0 if tiling.out_through_q else 1], problem.varlen, packed),
            tma_kv_argument(call, device, config.block_k, box_widths),
            tma_mask_argument(call, rows, config.block_k) if mask_bytes else None,
            statistics_argument(call),
            attention,
            schedule,
            Pointer(COUNTER),
            tiling.argument(),
            registers=COMPILED_REGISTERS,
            rewrites=(*rewrites, share_operands) if config.row_sum_mma or chunk_count(tiling.v_dim) > 1 else rewrites,
            spare_shared=SPARE_BYTES,
            label=problem.label,
            pdl=True,
        )
        plan_join(plan, whole, call, attention, device)
        return plan
