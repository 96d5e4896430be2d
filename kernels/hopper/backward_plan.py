"""The host side of the Hopper backward kernels: what they take, their configs and their launches."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
from triton.experimental.gluon import language as gl

from flashtune.core.call import Call, View
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import COUNTER, Constant, Plan, Pointer, TensorMap, ceil_div
from flashtune.core.problem import Problem

from ..common.dropout import dropout_argument
from ..common.head_splits import HeadSplits, plan_splits, plan_sums, split_options
from ..common.schedule import Schedule, schedule_argument
from ..common.scores import scoring_argument
from ..common.sequences import Batch, batch_argument
from ..common.tensors import Rows, pointer_argument, rows_argument, rows_arguments
from ..portable.mask_gradient import plan_mask_gradient
from .backward import backward_kernel
from .backward_loader import Shape, Tensors
from .backward_rows import (
    TERMS,
    WIDE,
    RowTerms,
    clear_hidden_kernel,
    finish_blocks_kernel,
    finish_kernel,
    prepare_kernel,
)
from .backward_wide import wide_backward_kernel
from .boxes import Boxes, boxes_argument, key_boxes_argument, tile_width, tma_obstacle
from .limits import feature_obstacle
from .primitives import GROUP_ROWS
from .signals import SPARE_BYTES


@dataclass(frozen=True)
class Config:
    block_q: int
    stages: int
    split_heads: bool


# Keys and queries of a tile, by its width. Registers and shared memory are both full, which leaves no choice.
TILES = {64: (128, 128), 128: (128, 64), 256: (64, 64)}
# The ptxas of Triton 3.9 otherwise spills, and then serialises the products.
FRUGAL = "--register-usage-level=2" if tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9) else None


class Backward(Kernel):
    family, pass_ = "hopper", "backward"

    def rejects(self, call: Call, device: Device) -> str | None:
        if call.problem.deterministic:
            return "it sums dQ in an order that varies, and the call asks for the same bits on every run"
        tensors = "q", "k", "v", "d_out", "d_k", "d_v"
        return feature_obstacle(call.problem, largest_dim=256) or tma_obstacle(call, *tensors)

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        _, block_q = TILES[tile_width(problem.head_dim)]
        splits = split_options(problem, device)
        if outgrows_l2(problem, device):
            splits = tuple(sorted(splits, reverse=True))
        return [Config(block_q, 2, split) for split in splits]

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        width = tile_width(problem.head_dim)
        block_k, block_q = TILES[width]
        shared = 4 * width * (2 * block_k + config.stages * block_q) + 512 * block_q
        return Footprint(block_k, block_q, 8, config.stages + 1, shared, peak_share=0.75 if width < 256 else 0.6)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, plan = call.problem, Plan()
        batch = batch_argument(call, plan)
        sums = plan_start(plan, call, device, batch, config.block_q)
        splits = plan_splits(plan, call, problem.group if config.split_heads else 1, problem.dtype)
        plan_sweep(plan, call, device, batch, config, sums, splits)
        plan_finish(plan, call, device, batch, sums, splits)
        plan_mask_gradient(plan, call, batch)
        return plan


class Sums(NamedTuple):
    """What the sweep needs made ready. dQ is summed in `d_q_rows`, or by the wide kernel in `d_q_blocks`."""

    by_queries: Schedule
    terms: View
    d_q_rows: View | None
    d_q_blocks: Pointer | None


def plan_start(plan: Plan, call: Call, device: Device, batch: Batch, block_q: int) -> Sums:
    entries, queries, heads, dim = call.views["q"].shape
    schedule = schedule_argument(call, device, "q", block_q, heads)
    terms = plan.scratch("float32", schedule.tickets * TERMS.value, block_q)
    if tile_width(dim) == WIDE.value:
        rows, blocks = None, Pointer(plan.scratch("float32", schedule.tickets, block_q, WIDE.value), aligned=True)
    else:
        rows, blocks = plan.scratch("float32", entries, heads, queries, dim).permute(0, 2, 1, 3), None
    row_max, log_sum, d_lse, delta = (pointer_argument(call.views.get(name)) for name in RowTerms._fields[:4])
    plan.add(
        prepare_kernel,
        schedule.tickets,
        *rows_arguments(call, "out", "d_out"),
        rows_argument(rows),
        RowTerms(row_max, log_sum, d_lse, delta, Pointer(terms, aligned=True), blocks),
        batch,
        schedule,
        scoring_argument(call).to_log2,
        *map(Constant, (dim, call.problem.v_dim, block_q)),
        warps=block_q // 16,
        overlaps=True,
    )
    return Sums(schedule, terms, rows, blocks)


def plan_sweep(
    plan: Plan, call: Call, device: Device, batch: Batch, config: Config, sums: Sums, splits: HeadSplits
) -> None:
    problem, views = call.problem, call.views
    width, half, share = tile_width(problem.head_dim), GROUP_ROWS.value, problem.group // splits.parts
    block_k, block_q = TILES[width]
    q, d_out = (boxes_argument(views[name], block_q, width, problem.varlen) for name in ("q", "d_out"))
    k, v = (key_boxes_argument(call, views[name], block_k, width) for name in ("k", "v"))
    d_q: Pointer | Boxes | None
    d_k: Rows | Boxes | None
    d_v: Rows | Boxes | None
    if sums.d_q_rows is None:
        kernel, dims = wide_backward_kernel, (problem.head_dim, problem.v_dim)
        d_q, d_k, d_v = sums.d_q_blocks, rows_argument(splits.d_k), rows_argument(splits.d_v)
    else:
        kernel, dims = backward_kernel, (width, width)
        d_q = boxes_argument(sums.d_q_rows, half, half, problem.varlen)
        d_k, d_v = (key_boxes_argument(call, view, half, width) for view in (splits.d_k, splits.d_v))
    terms = TensorMap(sums.terms, (TERMS.value, block_q), gl.NVMMASharedLayout(0, 32))
    schedule = schedule_argument(call, device, "k", block_k, problem.heads // share, swept_bytes(problem) * share)
    plan.add(
        kernel,
        min(schedule.tickets, device.sms),
        Tensors(q, k, v, d_out, d_q, d_k, d_v, terms, sums.by_queries.slots, share),
        batch,
        schedule,
        scoring_argument(call),
        dropout_argument(call),
        Pointer(COUNTER),
        Shape(*map(Constant, (width, block_k, block_q, config.stages, *dims))),
        registers=168,
        spare_shared=SPARE_BYTES,
        ptxas_options=FRUGAL,
        overlaps=True,
    )


def plan_finish(plan: Plan, call: Call, device: Device, batch: Batch, sums: Sums, splits: HeadSplits) -> None:
    entries, queries, heads, dim = call.views["q"].shape
    d_q, block = rows_argument(call.views["d_q"]), 4096 // tile_width(dim)
    if sums.d_q_rows is None:
        rounding = sums.d_q_blocks, d_q, batch, sums.by_queries, call.scale, Constant(dim)
        plan.add(finish_blocks_kernel, 4 * sums.by_queries.tickets, *rounding, overlaps=True)
    else:
        programs, sizes = entries * heads * ceil_div(queries, block), (queries, heads, Constant(dim), Constant(block))
        plan.add(finish_kernel, programs, rows_argument(sums.d_q_rows), d_q, call.scale, *sizes, overlaps=True)
    plan_sums(plan, call, splits, overlaps=True)
    if hides_keys(call):  # after the sums, which take in whatever lay at those keys
        schedule = schedule_argument(call, device, "k", GROUP_ROWS.value, call.problem.kv_heads)
        constants = map(Constant, (dim, call.problem.v_dim, GROUP_ROWS.value))
        gradients = rows_arguments(call, "d_k", "d_v")
        plan.add(clear_hidden_kernel, schedule.tickets, *gradients, batch, schedule, *constants, overlaps=True)


def swept_bytes(problem: Problem) -> int:
    """Of one head's Q, dO and sum of dQ."""
    return 8 * problem.queries * problem.head_dim


def outgrows_l2(problem: Problem, device: Device) -> bool:
    """Whether programs that each sweep a whole group would fetch Q, dO and the sum of dQ from memory at every step.

    Causal tiles differ in length, so their programs drift apart, and the further the more heads they sweep.
    """
    return problem.reach[0] < 0 <= problem.reach[1] and swept_bytes(problem) * problem.group > device.l2_bytes // 4


def hides_keys(call: Call) -> bool:
    """Whether some key may lie outside its sequence's [key_begin, key_end)."""
    problem = call.problem
    beyond_reach = problem.keys > problem.queries and (call.top_left or problem.window[0] >= 0)
    return problem.varlen or problem.mask == "keys" or beyond_reach
