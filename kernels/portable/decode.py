"""Decoding: few queries against a long cache, at the speed of memory.

The query heads of a group form the rows of one tile, so K and V are read once for all of them. The key tiles of the
whole batch are laid end to end and cut into equal shares, one for each program of a KV head. Shares are cut on the
device from the real lengths, so an uneven or mostly empty cache keeps every SM busy, under a CUDA graph too.
"""

from dataclasses import dataclass
from itertools import product

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Kernel
from flashtune.core.plan import Constant, Plan, Pointer, ceil_div, padded_dim
from flashtune.core.problem import Problem

from ..common.scores import Scoring, scoring_argument
from ..common.sequences import Batch, Sequence, batch_argument, find_sequence, statistic_index
from ..common.softmax import Statistics, finish_rows, statistics_argument
from ..common.tensors import Rows, address, load_tile, rows_arguments, store_tile
from .budget import fits, mask_bytes, row_widths
from .key_values import KeyValues, Queries, attend, descale_output, empty_softmax, key_values_argument
from .merge import Parts, plan_blank_rows, plan_merge, store_part
from .overlap import can_overlap, wait_for_earlier_kernels

SEQUENCES = tl.constexpr(128)  # lengths read in one step


@triton.jit
def tile_count(sequence: Sequence, KEYS: tl.constexpr) -> tl.tensor:
    """An empty sequence counts one tile, so that some program writes its zeros."""
    return tl.maximum((sequence.key_end - sequence.key_begin + KEYS - 1) // KEYS, 1)


@triton.jit
def tile_counts(batch: Batch, first: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    numbers = first + tl.arange(0, SEQUENCES)
    return tl.where(
        numbers < batch.count, tile_count(find_sequence(batch, tl.minimum(numbers, batch.count - 1)), KEYS), 0
    )


@triton.jit
def find_share(
    batch: Batch, split: tl.tensor, splits: tl.tensor, KEYS: tl.constexpr, EVEN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Tiles in a share; the first sequence that share `split` touches; and the tiles before that sequence."""
    if EVEN:
        each = tile_count(find_sequence(batch, split * 0), KEYS)
        share = tl.cdiv(each * batch.count, splits)
        number = split * share // each
        before = number * each
    else:
        total, number, before, passed = split * 0, split * 0, split * 0, split * 0
        for first in range(0, batch.count, SEQUENCES):
            total += tl.sum(tile_counts(batch, first, KEYS))
        share = tl.cdiv(total, splits)
        if batch.count == 1:
            number = (split * share >= total).to(tl.int32)
        else:
            for first in range(0, batch.count, SEQUENCES):
                counts = tile_counts(batch, first, KEYS)
                done = passed + tl.cumsum(counts, 0) <= split * share
                number += tl.sum(done.to(tl.int32))
                before += tl.sum(tl.where(done, counts, 0))
                passed += tl.sum(counts)
    return share, number, before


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
    EVEN: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    lanes = batch.heads // batch.group * parts.row_tiles
    lane, split = tl.program_id(0) % lanes, tl.program_id(0) // lanes
    kv_head, packed = lane // parts.row_tiles, lane % parts.row_tiles * ROWS + tl.arange(0, ROWS)
    rows, heads = packed // batch.group, kv_head * batch.group + packed % batch.group
    wait_for_earlier_kernels(OVERLAPS)

    share, number, before = find_share(batch, split, parts.splits, KEYS, EVEN)
    while (number < batch.count) & (before < (split + 1) * share):
        sequence = find_sequence(batch, number)
        count = tile_count(sequence, KEYS)
        valid = rows < tl.minimum(sequence.queries, parts.queries)
        q_tile = load_tile(q, address(q, sequence.q_batch, sequence.q_start + rows, heads), valid, kv.dim)
        queries = Queries(q_tile, split * 0, rows, heads[:, None], kv_head)
        state = empty_softmax(ROWS, kv.v_dim)
        for n in range(tl.maximum(split * share - before, 0), tl.minimum((split + 1) * share - before, count)):
            first_key = sequence.key_begin + n * KEYS
            state = attend(state, queries, kv, batch, sequence, scoring, None, first_key, KEYS, True)
        result = descale_output(kv, sequence, kv_head, state.out)

        first_split, last_split = before // share, (before + count - 1) // share
        if (split == first_split) & (lane == 0):
            tl.store(parts.owners + 2 * number, first_split)
            tl.store(parts.owners + 2 * number + 1, last_split)
        if first_split == last_split:
            index = statistic_index(batch, sequence, heads, rows)
            factor = finish_rows(statistics, scoring, heads, state.row_max, state.row_sum, index, valid)
            starts = address(out, sequence.q_batch, sequence.q_start + rows, heads)
            store_tile(out, starts, result * factor[:, None], valid, kv.v_dim)
        else:
            store_part(
                parts, batch, split, split == first_split, rows, heads, valid, state.row_max, state.row_sum, result
            )
        number += 1
        before += count


@dataclass(frozen=True)
class Config:
    block_k: int
    warps: int
    stages: int
    programs_per_sm: int  # sets the number of splits


SHAPES = ((64, 4, 3), (128, 4, 3), (64, 4, 4), (128, 8, 3), (64, 4, 6), (128, 4, 5), (64, 2, 3), (32, 2, 4), (32, 4, 2))
SMALLEST = Config(16, 8, 1, 1)


def tile_rows(problem: Problem) -> int:
    most = 64 if max(row_widths(problem)) <= 128 and problem.dtype != "float32" else 16
    return min(padded_dim(max(problem.queries * problem.group, 1)), most)


class Decode(Kernel):
    family, pass_ = "portable", "decode"

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        (dim, v_dim), rows = row_widths(problem), tile_rows(problem)
        found = []
        for per_sm, (keys, warps, stages) in product((2, 1, 4), SHAPES):
            # Small tiles run on mma.sync, whose pipeline keeps one stage in registers.
            buffers = stages - (rows < 64)
            staged = buffers * keys * (dim + v_dim) * problem.kv_item_bytes + rows * (dim + keys) * problem.item_bytes
            shared = staged + mask_bytes(problem, rows, keys, stages) + problem.fp8_cache * keys * (dim + v_dim) * 2
            resident = per_sm * (shared + 1024) <= device.shared_per_sm
            if resident and fits(problem, device, shared, rows * (v_dim + 2 * keys), warps):
                found.append(Config(keys, warps, stages, per_sm))
        return [*found, SMALLEST]

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, plan = call.problem, Plan()
        rows, overlaps = tile_rows(problem), can_overlap(device)
        row_tiles = ceil_div(problem.queries * problem.group, rows)
        lanes = problem.kv_heads * row_tiles
        wanted = call.splits * problem.batch or config.programs_per_sm * device.sms // lanes
        splits = max(1, min(wanted, problem.batch * ceil_div(problem.keys, config.block_k)))
        part_rows = splits, 2, problem.queries, problem.heads
        v_width = padded_dim(problem.v_dim)
        parts = Parts(
            splits,
            row_tiles,
            problem.queries,
            Pointer(plan.scratch("int32", problem.batch, 2)),
            Pointer(plan.scratch("float32", *part_rows, 2)),
            Pointer(plan.scratch("float32", *part_rows, v_width), aligned=True),
        )
        plan_blank_rows(plan, call)
        batch = batch_argument(call, plan)
        per_sequence = batch.cu_queries, batch.cache_lengths, batch.left_pad, batch.cache_rows, batch.key_spans
        plan.add(
            decode_kernel,
            splits * lanes,
            *rows_arguments(call, "q", "out"),
            key_values_argument(call),
            statistics_argument(call),
            batch,
            scoring_argument(call),
            parts,
            *map(Constant, (rows, config.block_k, not any(per_sequence), overlaps)),
            warps=config.warps,
            stages=config.stages,
            overlaps=overlaps,
        )
        plan_merge(plan, call, batch, parts, overlaps)
        return plan
