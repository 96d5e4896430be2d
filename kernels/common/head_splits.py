"""Spreads the query heads of one KV head over several programs, for a backward pass with few KV heads.

Each program then writes its share of dK and dV, and a second kernel adds the shares in fp32, in a fixed order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call, View
from flashtune.core.device import Device
from flashtune.core.plan import Constant, Plan, ceil_div, padded_dim
from flashtune.core.problem import Problem

from .overlap import wait_for_earlier_kernels
from .tensors import Rows, address, load_tile, padded, rows_argument, store_tile

TILES_PER_SM = 3  # enough for tiles of uneven length to even out


class HeadSplits(NamedTuple):
    """`d_k` and `d_v` are where the main kernel writes; they have `parts` heads for each KV head."""

    parts: int
    d_k: View
    d_v: View


def wanted_splits(problem: Problem, device: Device, block: int) -> int:
    """The fewest equal parts of a group that give the card enough tiles."""
    tiles = problem.batch * problem.kv_heads * ceil_div(problem.keys, block)
    parts = (n for n in range(1, problem.group) if problem.group % n == 0 and n * tiles >= TILES_PER_SM * device.sms)
    return next(parts, problem.group)


def split_options(problem: Problem, device: Device) -> tuple[bool, ...]:
    """The values of a config's `split_heads` that are worth trying, best guess first."""
    if problem.group == 1:
        return (False,)
    return (True, False) if wanted_splits(problem, device, 128) > 1 else (False, True)


def plan_splits(plan: Plan, call: Call, count: int, dtype: str) -> HeadSplits:
    d_k, d_v = call.views["d_k"], call.views["d_v"]
    if count == 1:
        return HeadSplits(1, d_k, d_v)
    batch, keys, heads = d_k.shape[:3]
    return HeadSplits(count, *(plan.scratch(dtype, batch, keys, heads * count, t.shape[3]) for t in (d_k, d_v)))


def plan_sums(plan: Plan, call: Call, splits: HeadSplits, overlaps: bool) -> None:
    for parts, total in ((splits.d_k, call.views["d_k"]), (splits.d_v, call.views["d_v"])):
        if parts != total:
            batch, keys, heads, dim = total.shape
            block = max(1, 2048 // padded_dim(dim))
            tensors = rows_argument(parts), rows_argument(total)
            programs = batch * heads * ceil_div(keys, block)
            constants = map(Constant, (dim, block, overlaps))
            plan.add(sum_heads_kernel, programs, *tensors, keys, heads, splits.parts, *constants, overlaps=overlaps)


@triton.jit
def sum_heads_kernel(
    parts: Rows,
    total: Rows,
    keys: tl.tensor,
    heads: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    wait_for_earlier_kernels(OVERLAPS)
    head, tile = tl.program_id(0) % heads, tl.program_id(0) // heads
    number, rows = tile // tl.cdiv(keys, BLOCK), tile % tl.cdiv(keys, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    summed = tl.zeros([BLOCK, padded(DIM)], tl.float32)
    for part in range(count):
        summed += load_tile(parts, address(parts, number, rows, head * count + part), rows < keys, DIM)
    store_tile(total, address(total, number, rows, head), summed, rows < keys, DIM)
