"""Decoding: few queries against a long cache, which is split over the SMs as common/split_kv.py describes."""

from dataclasses import astuple, dataclass

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Constant, Plan, padded_dim
from flashtune.core.problem import Problem

from ..common import split_kv
from ..common.attention import Attention, attention_argument
from ..common.combine import plan_combine
from ..common.faults import entries_per_step
from ..common.kv_layout import KVLayout, descale, widen
from ..common.numerics import clamp
from ..common.pdl import has_pdl, wait_for_earlier_kernels
from ..common.softmax import Statistics, finish_softmax, statistics_argument
from ..common.tensors import Rows, load_rows, store_rows
from .budget import fits, mask_bytes, row_widths, spills
from .forward import attend
from .operands import Queries, operand_arguments
from .row_sums import empty_state


@triton.jit
def decode_kernel(
    q: Rows,
    out: Rows,
    kv: KVLayout,
    q_tail: Rows | None,
    statistics: Statistics,
    attention: Attention,
    splits: split_kv.SplitKV,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    batch, kv_head = attention.batch, split_kv.own_kv_head(splits)
    rows, heads = split_kv.own_rows(splits, batch, tl.arange(0, ROWS))
    wait_for_earlier_kernels(PDL)

    split = split_kv.find_split(splits, batch, split_kv.own_split(splits), tl.arange(0, split_kv.SEQUENCES))
    while split_kv.has_work(batch, split):
        segment, split = split_kv.next_segment(splits, batch, split)
        places = tl.arange(0, entries_per_step(kv.page_size))
        segment = split_kv.checked(splits, kv, batch, segment, segment.end, places)
        sequence, state = segment.sequence, empty_state(segment.sequence, out, ROWS)
        tile, tail = widen(load_rows(q, segment.queries, rows, heads), out.base.dtype.element_ty), None
        if q_tail is not None:
            tail = widen(load_rows(q_tail, segment.queries, rows, heads), tile.dtype)
        queries = Queries(tile, sequence, 0, rows, heads[:, None], kv_head, None, tail)
        begin, end = sequence.key_begin, segment.end
        if kv.block_table is not None:  # irregular blocks get a loop of their own, so that the others pay nothing
            end = tl.where(sequence.holes != 0, segment.first, end)
        if attention.variant.draft is not None:
            end = clamp((sequence.shift - begin) // splits.block, segment.first, end)
        for n in range(segment.first, end):
            state = attend(state, queries, kv, attention, begin + n * splits.block, None, splits.block, True, False)
        if attention.variant.draft is not None or kv.block_table is not None:
            for n in tl.range(end, segment.end, num_stages=1):
                state = attend(state, queries, kv, attention, begin + n * splits.block, None, splits.block, True, True)
        result = descale(kv.v_descale, sequence.number, kv_head, state.softmax.out)

        if segment.whole:
            factor = finish_softmax(statistics, attention, state.softmax, segment.queries, rows, heads)
            store_rows(out, segment.queries, rows, heads, result * factor[:, None])
        else:
            index = split_kv.store_partial_statistics(splits, batch, segment, state.softmax, rows, heads)
            at = splits.outs + index[:, None] * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
            tl.store(at, result, (rows < segment.queries.length)[:, None])


@dataclass(frozen=True)
class Config:
    block_k: int
    warps: int
    stages: int
    programs_per_sm: int  # sets the number of splits


# The best guess comes first. Each step has a fixed cost, so an SM needs either long steps or several programs.
CONFIGS = [
    Config(128, 4, 3, 1),
    Config(64, 4, 3, 2),
    Config(128, 8, 3, 1),
    Config(64, 4, 4, 2),
    Config(64, 4, 3, 1),
    Config(32, 2, 4, 4),
    Config(64, 4, 2, 2),
    Config(32, 4, 3, 2),
    Config(32, 4, 2, 1),
]
SMALLEST = Config(16, 8, 1, 1)


def tile_rows(problem: Problem) -> int:
    most = 64 if max(row_widths(problem)) <= 128 and problem.dtype != "float32" else 16
    return min(padded_dim(max(problem.queries * problem.group, 1)), most)


class Decode(Kernel):
    family, pass_ = "portable", "decode"

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        def held(config: Config) -> int:
            return tile_rows(problem) * (row_widths(problem)[1] + 2 * config.block_k)

        def feasible(config: Config) -> bool:
            footprint = self.footprint(problem, config)
            resident = config.programs_per_sm * (footprint.shared_bytes + 1024) <= device.shared_per_sm
            return resident and fits(problem, device, footprint, held(config))

        return [*sorted(filter(feasible, CONFIGS), key=lambda c: spills(device, c.warps, held(c))), SMALLEST]

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        (dim, v_dim), rows, (keys, warps, stages, per_sm) = row_widths(problem), tile_rows(problem), astuple(config)
        v_dim *= not problem.is_latent
        # Small tiles run on mma.sync, whose pipeline keeps one stage in registers.
        buffers = stages - (rows < 64)
        staged = buffers * keys * (dim + v_dim) * problem.kv_item_bytes + rows * (dim + keys) * problem.item_bytes
        shared = staged + mask_bytes(problem, rows, keys, stages) + problem.fp8_cache * keys * (dim + v_dim) * 2
        return Footprint(rows, keys, warps, stages, shared, peak_share=0.7, programs_per_sm=per_sm)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        plan, rows, pdl = Plan(), tile_rows(call.problem), has_pdl(device)
        splits = split_kv.plan_splits(plan, call, rows, config.block_k, config.programs_per_sm * device.sms)
        attention = attention_argument(call, plan)
        arguments = (
            *operand_arguments(call, device),
            statistics_argument(call),
            attention,
            splits,
            Constant(rows),
            Constant(pdl),
        )
        options = {"warps": config.warps, "stages": config.stages, "pdl": pdl, "label": call.problem.label}
        plan.add(decode_kernel, splits.count * splits.programs_each, *arguments, **options)
        plan_combine(plan, call, attention, splits, pdl)
        return plan
