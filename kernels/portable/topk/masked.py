"""Where queries name a good share of all keys, a family's dense kernels are fastest, under a mask of the indices."""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from flashtune.core.call import Call, View
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Plan, ceil_div
from flashtune.core.problem import Problem

from ...common.clearing import cleared
from ...common.finite_keys import plan_finite_copies
from ...common.sequences import Batch, batch_argument
from ...common.tensors import Rows, address, mask_argument
from .backward_plan import Backward
from .forward_plan import Forward
from .indices import SLOTS, Indices, indices_argument, load_keys
from .work import gathering_us

_MOST_MASK_BYTES = 2**29
_FEWEST_QUERIES = 1024  # With fewer, the small kernels around the dense one cost more than it saves.
_MASK_COST = 1.2  # the dense kernel's time under a mask, over its time without
_COPIED_KEYS = 32


def _dense(problem: Problem) -> Problem:
    return replace(problem, topk=0, topk_block=1, overlap=0.0, mask="dense")


def _mask_shape(problem: Problem) -> tuple[int, ...]:
    """Its rows lie on 16-byte boundaries, as TMA needs."""
    return problem.batch, problem.queries, 1, 16 * ceil_div(problem.keys, 16)


def _dense_call(call: Call, mask: View) -> Call:
    problem, views = call.problem, {name: view for name, view in call.views.items() if name != "indices"}
    mask = mask.columns(0, problem.keys).expand((problem.batch, problem.queries, problem.heads, problem.keys))
    return replace(call, problem=_dense(problem), views=views | {"mask": mask.without_idle_strides()})


class Masked(Kernel):
    """Top-k attention on `dense`, whose family and configs it has."""

    def __init__(self, dense: Kernel) -> None:
        self._dense, self.family, self.pass_ = dense, dense.family, f"topk_{dense.pass_}"

    def refusal(self, call: Call, device: Device) -> str | None:
        problem = call.problem
        if problem.topk_per_head or problem.k_is_v or problem.keys == 0:
            return "its mask needs one set of indices for all heads, and a V apart from K"
        if problem.is_wide:
            return "it takes head dims up to 256"
        if problem.batch * problem.queries * problem.keys > _MOST_MASK_BYTES:
            return f"its mask would take over {_MOST_MASK_BYTES >> 20} MiB"
        return self._dense.refusal(_dense_call(call, View.dense("scratch", "bool", _mask_shape(problem))), device)

    def drawback(self, problem: Problem, device: Device) -> str | None:
        if problem.queries < _FEWEST_QUERIES or not (configs := self.configs(problem, device)):
            return "there are too few queries to repay a mask"
        sparse: Kernel = Backward() if problem.pass_ == "backward" else Forward()
        footprints = self.footprint(problem, configs[0]), sparse.footprint(problem, sparse.configs(problem, device)[0])
        own, other = (gathering_us(problem, footprint, device) for footprint in footprints)
        return "it scores every key, and the queries name few" if own > other else None

    def configs(self, problem: Problem, device: Device) -> list[Any]:
        return [] if problem.is_wide else self._dense.configs(_dense(problem), device)

    def footprint(self, problem: Problem, config: Any) -> Footprint:
        dense, mask_bytes = _dense(problem), problem.batch * problem.queries * problem.keys
        return self._dense.footprint(dense, config)._replace(flops=_MASK_COST * dense.flops, l2_bytes=4 * mask_bytes)

    def plan(self, call: Call, config: Any, device: Device) -> Plan:
        """The dense kernel lays its scratch memory out from 0, so the mask and the copies come after that."""
        problem, shape = call.problem, _mask_shape(call.problem)
        trial = self._dense.plan(_dense_call(call, View.dense("scratch", "bool", shape)), config, device)
        plan = Plan(scratch_bytes=trial.scratch_bytes)
        mask, tensors = cleared(plan, "bool", *shape), (indices_argument(call), batch_argument(call, plan))
        plan.add(mask_kernel, problem.batch * problem.queries, mask_argument(mask), *tensors)
        call = plan_finite_copies(plan, _dense_call(call, mask), _COPIED_KEYS)  # for keys that no one names
        plan.launches += self._dense.plan(call, config, device).launches
        return plan


@triton.jit
def mask_kernel(mask: Rows, indices: Indices, batch: Batch) -> None:
    sequence, query = tl.program_id(0) // batch.queries, tl.program_id(0) % batch.queries
    row = address(mask, sequence, query, query * 0)
    for first in range(0, indices.topk * indices.block_size, SLOTS):
        keys = load_keys(indices, batch, sequence, query, first)
        tl.store(row + keys, 1, keys >= 0)
