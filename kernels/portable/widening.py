"""Copies FP8 tensors to scratch memory in 16 bits, which is exact, for a kernel that cannot read them as they are."""

from dataclasses import replace

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.plan import Constant, Plan, ceil_div, padded_dim

from ..common.kv_layout import quantised_argument, widen
from ..common.pdl import has_pdl, wait_for_earlier_kernels
from ..common.tensors import Rows, load_tile, rows_argument, store_tile
from .places import address_of, own_place

ELEMENTS = 8192  # elements that one program takes


def widening_refusal(call: Call) -> str | None:
    """Refuses a cache that is not paged, since a copy would cost its whole capacity, however little of it is used."""
    problem, has_lengths = call.problem, call.views.keys() & {"cache_seqlens", "cache_batch_idx"}
    is_plain_cache = has_lengths and not (problem.varlen or problem.page_size)
    return "it reads an FP8 cache only from pages" if problem.fp8_cache and is_plain_cache else None


def plan_widening(plan: Plan, call: Call, device: Device, names: str) -> Call:
    """Returns the call with 16-bit copies in place of the tensors in `names`. Their descales still apply."""
    problem, views, pdl = call.problem, dict(call.views), has_pdl(device)
    for name in names:
        batch, rows, heads, dim = views[name].shape
        if name != "q" and not problem.varlen:
            batch, rows = problem.batch, problem.keys
        source = quantised_argument(views[name], device)
        views[name] = plan.scratch(problem.dtype, batch, rows, heads, dim)
        block, target = ELEMENTS // padded_dim(dim), rows_argument(views[name])
        sizes = rows, heads, Constant(block), Constant(pdl)
        plan.add(widen_kernel, batch * ceil_div(rows * heads, block), target, source, *sizes, pdl=pdl)
    return replace(call, problem=replace(problem, fp8_cache=False, fp8_queries=False), views=views)


@triton.jit
def widen_kernel(
    target: Rows, source: Rows, positions: tl.tensor, heads: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    place = own_place(positions, heads, BLOCK)
    wait_for_earlier_kernels(PDL)
    tile = widen(load_tile(source, address_of(source, place), place.valid), target.base.dtype.element_ty)
    store_tile(target, address_of(target, place), tile, place.valid)
