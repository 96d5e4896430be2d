"""Decoding: few queries against a long cache, which is split over the SMs as common/shares.py describes."""

from dataclasses import astuple, dataclass

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Constant, Plan, padded_dim
from flashtune.core.problem import Problem

from ..common.merge import plan_blank_rows, plan_merge
from ..common.overlap import can_overlap, wait_for_earlier_kernels
from ..common.scores import Scoring, scoring_argument
from ..common.sequences import Batch, batch_argument, find_sequence, statistic_index
from ..common.shares import (
    SEQUENCES,
    Parts,
    find_share,
    holds,
    part_index,
    plan_parts,
    store_part_statistics,
    tile_count,
)
from ..common.softmax import Statistics, finish_rows, statistics_argument
from ..common.tensors import Rows, address, load_tile, rows_arguments, store_tile
from .budget import fits, mask_bytes, row_widths
from .key_values import KeyValues, Queries, attend, descale_output, empty_softmax, key_values_argument


@triton.jit
def decode_kernel(
    q: Rows,
    out: Rows,
    kv: KeyValues,
    statistics: Statistics,
    batch: Batch,
    scoring: Scoring,
    parts: Parts,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    lane, split = tl.program_id(0) % parts.lanes, tl.program_id(0) // parts.lanes
    kv_head, packed = lane // parts.row_tiles, lane % parts.row_tiles * ROWS + tl.arange(0, ROWS)
    rows, heads = packed // batch.group, kv_head * batch.group + packed % batch.group
    wait_for_earlier_kernels(OVERLAPS)

    share = find_share(batch, parts, split, tl.arange(0, SEQUENCES), KEYS)
    number, before = share.number, share.before
    while (number < batch.count) & (before < share.end):
        sequence = find_sequence(batch, number)
        count = tile_count(sequence, KEYS)
        valid = rows < tl.minimum(sequence.queries, parts.queries)
        q_tile = load_tile(q, address(q, sequence.q_batch, sequence.q_start + rows, heads), valid, kv.dim)
        queries = Queries(q_tile, split * 0, rows, heads[:, None], kv_head)
        state = empty_softmax(ROWS, kv.v_dim)
        for n in range(tl.maximum(share.begin - before, 0), tl.minimum(share.end - before, count)):
            first_key = sequence.key_begin + n * KEYS
            state = attend(state, queries, kv, batch, sequence, scoring, None, first_key, KEYS, True)
        result = descale_output(kv, sequence, kv_head, state.out)

        opens, whole = holds(share, before, count)
        if whole:
            index = statistic_index(batch, sequence, heads, rows)
            factor = finish_rows(statistics, scoring, heads, state.row_max, state.row_sum, index, valid)
            starts = address(out, sequence.q_batch, sequence.q_start + rows, heads)
            store_tile(out, starts, result * factor[:, None], valid, kv.v_dim)
        else:
            part = part_index(parts, batch, split, opens, rows, heads)
            store_part_statistics(parts, part, state.row_max, state.row_sum, valid)
            columns = tl.arange(0, result.shape[1])[None, :]
            tl.store(parts.outs + part[:, None] * result.shape[1] + columns, result, valid[:, None])
        number += 1
        before += count


@dataclass(frozen=True)
class Config:
    block_k: int
    warps: int
    stages: int
    programs_per_sm: int  # sets the number of splits


# Best guess first. Each step has a fixed cost, so an SM needs either long steps or several programs.
CONFIGS = [
    Config(*row)
    for row in (
        (128, 4, 3, 1),
        (64, 4, 3, 2),
        (128, 8, 3, 1),
        (64, 4, 4, 2),
        (64, 4, 3, 1),
        (32, 2, 4, 4),
        (64, 4, 2, 2),
        (32, 4, 3, 2),
        (32, 4, 2, 1),
    )
]
SMALLEST = Config(16, 8, 1, 1)


def tile_rows(problem: Problem) -> int:
    most = 64 if max(row_widths(problem)) <= 128 and problem.dtype != "float32" else 16
    return min(padded_dim(max(problem.queries * problem.group, 1)), most)


class Decode(Kernel):
    family, pass_ = "portable", "decode"

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        def feasible(config: Config) -> bool:
            footprint = self.footprint(problem, config)
            resident = config.programs_per_sm * (footprint.shared_bytes + 1024) <= device.shared_per_sm
            accumulators = footprint.owned * (row_widths(problem)[1] + 2 * config.block_k)
            return resident and fits(problem, device, footprint, accumulators)

        return [*filter(feasible, CONFIGS), SMALLEST]

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        (dim, v_dim), rows, (keys, warps, stages, per_sm) = row_widths(problem), tile_rows(problem), astuple(config)
        # Small tiles run on mma.sync, whose pipeline keeps one stage in registers.
        buffers = stages - (rows < 64)
        staged = buffers * keys * (dim + v_dim) * problem.kv_item_bytes + rows * (dim + keys) * problem.item_bytes
        shared = staged + mask_bytes(problem, rows, keys, stages) + problem.fp8_cache * keys * (dim + v_dim) * 2
        return Footprint(rows, keys, warps, stages, shared, peak_share=0.7, programs_per_sm=per_sm)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, plan = call.problem, Plan()
        rows, overlaps = tile_rows(problem), can_overlap(device)
        parts = plan_parts(plan, call, rows, config.block_k, config.programs_per_sm * device.sms)
        plan_blank_rows(plan, call)
        batch = batch_argument(call, plan)
        plan.add(
            decode_kernel,
            parts.splits * parts.lanes,
            *rows_arguments(call, "q", "out"),
            key_values_argument(call),
            statistics_argument(call),
            batch,
            scoring_argument(call),
            parts,
            *map(Constant, (rows, config.block_k, overlaps)),
            warps=config.warps,
            stages=config.stages,
            overlaps=overlaps,
        )
        plan_merge(plan, call, batch, parts, config.block_k, overlaps)
        return plan
