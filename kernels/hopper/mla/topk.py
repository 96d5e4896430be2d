"""Top-k attention over a latent, on the MLA kernel: each query is a sequence, whose pages of one token are its keys."""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Plan, Pointer, ceil_div, padded_dim
from flashtune.core.problem import LATENT_DIMS, Problem

from ...common.sequences import Batch, batch_argument
from ...portable.topk.indices import SLOTS, Indices, indices_argument, load_keys, position_of
from ...portable.topk.work import union_share
from ..decode.plan import Decode
from ..latent.plan import has_latent
from ..parts.wgmma import MMA_ROWS
from . import plan as mla

WHOLE_QUERIES = 4  # for each SM. With so many, a program takes one query, and none is split.
# A union pays below about half of its members' own keys. The bound is higher, since `union_share` assumes random
# indices and real ones overlap more.
UNION_PAYS = 0.7


def _suits(problem: Problem) -> bool:
    return has_latent(problem) and not problem.topk_per_head


def _paged(problem: Problem) -> Problem:
    sizes = {"batch": problem.batch * problem.queries, "queries": 1, "keys": problem.topk * problem.topk_block}
    return replace(problem, pass_="decode", causal=False, page_size=1, topk=0, topk_block=1, k_is_v=False, **sizes)  # type: ignore[arg-type]


def _paged_call(call: Call, plan: Plan, device: Device) -> Call:
    """The keys of all sequences become one pool of pages."""
    problem, k = _paged(call.problem), call.views["k"]
    (entries, keys, *rest), (entry_step, key_step, *others) = k.shape, k.strides
    pool = k._replace(shape=((entries - 1) * (entry_step // key_step) + keys, 1, *rest), strides=(key_step, 0, *others))
    views = {name: view for name, view in call.views.items() if name != "indices"} | {"k": pool, "v": pool}
    views["block_table"] = plan.scratch("int32", problem.batch, problem.keys)
    views["cache_seqlens"] = plan.scratch("int32", problem.batch)
    is_whole = call.invariant or problem.batch >= WHOLE_QUERIES * device.sms
    return replace(call, problem=problem, views=views, splits=int(is_whole), each_query=True)


class PagedTopK(Kernel):
    family, pass_, name = "hopper", "topk_forward", "hopper.paged_topk"

    def refusal(self, call: Call, device: Device) -> str | None:
        if not _suits(call.problem):
            return "it takes only a latent that is K and V, with one set of indices for all heads"
        entry_step, key_step = call.views["k"].strides[:2]
        if call.problem.keys == 0 or key_step == 0 or entry_step % key_step:
            return "it needs several keys, and sequences that lie a whole number of keys apart"
        return mla.refusal(_paged_call(call, Plan(), device))

    def drawback(self, problem: Problem, device: Device) -> str | None:
        members = MMA_ROWS.value // problem.group
        if problem.queries <= MMA_ROWS.value or members < 2:
            return None
        is_shared = union_share(problem, members) < UNION_PAYS * members * union_share(problem, 1)
        return "neighbouring queries name many of the same keys" if is_shared else None

    def configs(self, problem: Problem, device: Device) -> list[Any]:
        return Decode().configs(_paged(problem), device) if _suits(problem) else []

    def footprint(self, problem: Problem, config: Any) -> Footprint:
        keys = problem.batch * problem.kv_heads * problem.visible_pairs * ceil_div(problem.group, MMA_ROWS.value)
        rows = min(padded_dim(problem.group), MMA_ROWS.value)
        flops, moved = 2 * keys * rows * sum(LATENT_DIMS), 2 * keys * problem.head_dim
        return mla.footprint()._replace(peak_share=0.7, flops=flops, l2_bytes=moved)

    def plan(self, call: Call, config: Any, device: Device) -> Plan:
        paged, k = _paged_call(call, plan := Plan(), device), call.views["k"]
        table, lengths = (Pointer(paged.views[name]) for name in ("block_table", "cache_seqlens"))
        arguments = table, lengths, indices_argument(call), batch_argument(call, plan), k.strides[0] // k.strides[1]
        plan.add(pages_kernel, paged.problem.batch, *arguments)
        return mla.plan(paged, device, plan)


@triton.jit
def pages_kernel(table: tl.tensor, lengths: tl.tensor, indices: Indices, batch: Batch, pages_apart: tl.tensor) -> None:
    """Lists the keys that a query names and may see, with no gaps."""
    sequence, query = tl.program_id(0) // batch.queries, tl.program_id(0) % batch.queries
    slots, count = indices.topk * indices.block_size, query * 0
    row = table + tl.program_id(0).to(tl.int64) * slots
    for first in range(0, slots, SLOTS):
        keys = load_keys(indices, batch, sequence, query, first)
        is_seen = keys >= 0
        if batch.window_right is not None:
            is_seen &= keys <= position_of(batch, query)
        tl.store(row + (count - 1) + tl.cumsum(is_seen.to(tl.int32), 0), sequence * pages_apart + keys, is_seen)
        count += tl.sum(is_seen.to(tl.int32))
    tl.store(lengths + tl.program_id(0), count)
