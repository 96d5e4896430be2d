"""Decoding: few queries against a long cache, which is split over the SMs as common/split_kv.py describes."""

from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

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
from ..common.partials import rows_of, store_partial_statistics
from ..common.pdl import has_pdl, wait_for_earlier_kernels
from ..common.prefix_search import Items, plan_search
from ..common.softmax import Statistics, finish_softmax, statistics_argument
from ..common.split_kv import Split, SplitKV
from ..common.tensors import Rows, load_rows, store_rows
from .budget import fits, mask_bytes, row_widths, spills
from .forward import attend
from .operands import Queries, operand_arguments
from .row_sums import empty_state


class Tensors(NamedTuple):
    q: Rows
    q_tail: Rows | None  # MLA's last 64 columns
    out: Rows
    statistics: Statistics


@triton.jit
def decode_kernel(
    tensors: Tensors,
    kv: KVLayout,
    attention: Attention,
    splits: SplitKV,
    items: Items | None,
    ROWS: tl.constexpr,
    ITEM_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    batch, numbers = attention.batch, tl.arange(0, split_kv.SEQUENCES)
    wait_for_earlier_kernels(PDL)
    work = split_kv.count_work(splits, batch, numbers)
    split = split_kv.find_split(splits, batch, work, split_kv.own_split(splits), numbers)
    _walk(tensors, kv, attention, splits, split, ROWS)
    if items is not None and work.shared > 0:
        split = split_kv.find_item_split(items.splits, items.attention.batch, work.shared, work.beside_items, numbers)
        _walk(tensors, items.kv, items.attention, items.splits, split, ITEM_ROWS)


@triton.jit
def _walk(
    tensors: Tensors, kv: KVLayout, attention: Attention, splits: SplitKV, split: Split, ROWS: tl.constexpr
) -> None:
    batch, kv_head, places = attention.batch, split_kv.own_kv_head(splits), tl.arange(0, ROWS)
    while split_kv.has_work(batch, split):
        segment, split = split_kv.next_segment(splits, batch, split, tl.arange(0, split_kv.SEQUENCES))
        entries = tl.arange(0, entries_per_step(kv.page_size))
        segment = split_kv.checked(splits, kv, batch, segment, segment.end, entries)
        own = rows_of(splits, batch, segment, places)
        sequence, state = segment.sequence, empty_state(segment.sequence, tensors.out, ROWS)
        tile = widen(load_rows(tensors.q, own.queries, own.rows, own.heads), tensors.out.base.dtype.element_ty)
        tail = None
        if tensors.q_tail is not None:
            tail = widen(load_rows(tensors.q_tail, own.queries, own.rows, own.heads), tile.dtype)
        queries = Queries(tile, sequence, 0, own.positions, own.heads[:, None], kv_head, None, tail)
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

        if splits.of_items is None and segment.whole:
            factor = finish_softmax(tensors.statistics, attention, state.softmax, own.queries, own.rows, own.heads)
            store_rows(tensors.out, own.queries, own.rows, own.heads, result * factor[:, None])
        else:
            index = store_partial_statistics(splits, batch, segment, state.softmax, places)
            at = splits.outs + index[:, None] * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
            tl.store(at, result, (own.rows < own.queries.length)[:, None])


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


def _held(problem: Problem, config: Config) -> int:
    return tile_rows(problem) * (row_widths(problem)[1] + 2 * config.block_k)


class Decode(Kernel):
    family, pass_ = "portable", "decode"

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        feasible = (config for config in CONFIGS if self._is_feasible(problem, config, device))
        return [*sorted(feasible, key=lambda config: spills(device, config.warps, _held(problem, config))), SMALLEST]

    def _is_feasible(self, problem: Problem, config: Config, device: Device) -> bool:
        footprint = self.footprint(problem, config)
        resident = config.programs_per_sm * (footprint.shared_bytes + 1024) <= device.shared_per_sm
        return resident and fits(problem, device, footprint, _held(problem, config))

    def _item_rows(self, problem: Problem, config: Config, device: Device) -> int:
        """The largest tile that fits beside the config."""
        larger = (replace(problem, queries=rows, heads=problem.kv_heads) for rows in (64, 32))
        return next((tile_rows(one) for one in larger if self._is_feasible(one, config, device)), 16)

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
        item_rows, (q, out, kv, q_tail) = self._item_rows(call.problem, config, device), operand_arguments(call, device)
        tensors = Tensors(q, q_tail, out, statistics_argument(call))
        splits = split_kv.plan_splits(plan, call, rows, config.block_k, config.programs_per_sm * device.sms, item_rows)
        attention, items = plan_search(plan, call, kv, attention_argument(call, plan), splits, pdl)
        arguments = tensors, kv, attention, splits, items, *map(Constant, (rows, item_rows, pdl))
        options = {"warps": config.warps, "stages": config.stages, "pdl": pdl, "label": call.problem.label}
        plan.add(decode_kernel, splits.count * splits.programs_each, *arguments, **options)
        plan_combine(plan, call, attention, splits, pdl)
        return plan
