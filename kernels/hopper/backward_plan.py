"""The host side of the Hopper backward kernel: what it takes, its configs and its launches."""

from dataclasses import dataclass

from triton.experimental.gluon import language as gl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import COUNTER, Constant, Plan, Pointer, TensorMap, ceil_div
from flashtune.core.problem import Problem

from ..common.dropout import dropout_argument
from ..common.head_splits import plan_splits, plan_sums, split_options
from ..common.schedule import schedule_argument
from ..common.scores import scoring_argument
from ..common.sequences import batch_argument
from ..common.tensors import pointer_argument, rows_argument, rows_arguments
from ..portable.mask_gradient import plan_mask_gradient
from .backward import backward_kernel
from .backward_loader import KEYS, Shape, Tensors
from .backward_rows import TERMS, RowTerms, clear_hidden_kernel, finish_kernel, prepare_kernel
from .boxes import boxes_argument, key_boxes_argument, tile_width, tma_obstacle
from .limits import feature_obstacle
from .primitives import GROUP_ROWS
from .signals import SPARE_BYTES


@dataclass(frozen=True)
class Config:
    block_q: int
    stages: int
    split_heads: bool


class Backward(Kernel):
    family, pass_ = "hopper", "backward"

    def rejects(self, call: Call, device: Device) -> str | None:
        if call.problem.deterministic:
            return "it sums dQ in an order that varies, and the call asks for the same bits on every run"
        tensors = "q", "k", "v", "d_out", "d_k", "d_v"
        return feature_obstacle(call.problem, largest_dim=128) or tma_obstacle(call, *tensors)

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        """Registers and shared memory are both full, which leaves one shape of tile for each width."""
        block_q = 2 * GROUP_ROWS.value**2 // tile_width(problem.head_dim)
        return [Config(block_q, 2, split) for split in split_options(problem, device)]

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        shared = (
            4 * tile_width(problem.head_dim) * (2 * KEYS.value + config.stages * config.block_q) + 512 * config.block_q
        )
        return Footprint(KEYS.value, config.block_q, 8, config.stages + 1, shared, peak_share=0.75)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, views, plan = call.problem, call.views, Plan()
        width, half = tile_width(problem.head_dim), GROUP_ROWS.value
        shape = Shape(width, config.block_q, config.stages)
        batch, scoring = batch_argument(call, plan), scoring_argument(call)
        dims = Constant(problem.head_dim), Constant(problem.v_dim)
        entries, queries, heads, dim = views["q"].shape
        d_q_sum = plan.scratch("float32", entries, heads, queries, dim).permute(0, 2, 1, 3)

        by_queries = schedule_argument(call, device, "q", shape.block_q, heads)
        blocks = plan.scratch("float32", by_queries.tickets * TERMS.value, shape.block_q)
        row_max, log_sum, d_lse, delta = (
            pointer_argument(views.get(n)) for n in ("row_max", "log_sum", "d_lse", "delta")
        )
        plan.add(
            prepare_kernel,
            by_queries.tickets,
            *rows_arguments(call, "out", "d_out"),
            rows_argument(d_q_sum),
            RowTerms(row_max, log_sum, d_lse, delta, Pointer(blocks, aligned=True)),
            batch,
            by_queries,
            scoring.to_log2,
            *dims,
            Constant(shape.block_q),
            warps=shape.block_q // 16,
        )

        splits = plan_splits(plan, call, device, KEYS.value, config.split_heads)
        share = problem.group // splits.parts
        q, d_out = (boxes_argument(views[name], shape.block_q, width, problem.varlen) for name in ("q", "d_out"))
        k, v = (key_boxes_argument(call, views[name], KEYS.value, width) for name in ("k", "v"))
        d_k, d_v = (key_boxes_argument(call, view, half, width) for view in (splits.d_k, splits.d_v))
        sums = boxes_argument(d_q_sum, half, half, problem.varlen)
        terms = TensorMap(blocks, (TERMS.value, shape.block_q), gl.NVMMASharedLayout(0, 32))
        tensors = Tensors(q, k, v, d_out, sums, d_k, d_v, terms, by_queries.slots, share)
        by_keys = schedule_argument(call, device, "k", KEYS.value, heads // share, 8 * problem.queries * dim * share)
        arguments = (
            tensors,
            batch,
            by_keys,
            scoring,
            dropout_argument(call),
            Pointer(COUNTER),
            Shape(*map(Constant, shape)),
        )
        plan.add(backward_kernel, min(by_keys.tickets, device.sms), *arguments, registers=168, spare_shared=SPARE_BYTES)

        block = 4096 // width
        rounding = (
            rows_argument(d_q_sum),
            rows_argument(views["d_q"]),
            call.scale,
            queries,
            heads,
            dims[0],
            Constant(block),
        )
        plan.add(finish_kernel, entries * heads * ceil_div(queries, block), *rounding)
        plan_sums(plan, call, splits)
        if hides_keys(call):
            by_keys = schedule_argument(call, device, "k", half, problem.kv_heads)
            gradients = rows_arguments(call, "d_k", "d_v")
            plan.add(clear_hidden_kernel, by_keys.tickets, *gradients, batch, by_keys, *dims, Constant(half))
        plan_mask_gradient(plan, call, batch)
        return plan


def hides_keys(call: Call) -> bool:
    """Whether some key may lie outside its sequence's [key_begin, key_end)."""
    problem = call.problem
    beyond_reach = problem.keys > problem.queries and (call.top_left or problem.window[0] >= 0)
    return problem.varlen or problem.mask == "keys" or beyond_reach
