"""Spreads the query heads of one KV head over several programs, for a backward pass with few KV heads.

Each program then writes a partial dK and dV, and a second kernel adds those in fp32, in a fixed order.
"""

from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call, View
from flashtune.core.device import Device
from flashtune.core.plan import Constant, Plan, ceil_div, padded_dim
from flashtune.core.problem import Problem

from .pdl import wait_for_earlier_kernels
from .tensors import Rows, Span, load_rows, rows_argument, store_rows, zero_tile

TILES_PER_SM = 3  # enough for tiles of uneven length to even out


class HeadSplits(NamedTuple):
    """`d_k` and `d_v` are where the main kernel writes; they have `splits` heads for each KV head."""

    splits: int
    d_k: View
    d_v: View


def _tiles(problem: Problem, block: int) -> int:
    return problem.batch * problem.kv_heads * ceil_div(problem.keys, block)


def wanted_splits(problem: Problem, device: Device, block: int) -> int:
    """Returns the fewest equal splits of a group of query heads that give the card enough tiles."""
    tiles = _tiles(problem, block)
    even = (n for n in range(1, problem.group) if problem.group % n == 0 and n * tiles >= TILES_PER_SM * device.sms)
    return next(even, problem.group)


def is_starved(problem: Problem, device: Device) -> bool:
    """Whether a backward pass that kept its groups whole would leave SMs idle for much of its time."""
    if problem.pass_ != "backward" or problem.group == 1:
        return False
    return 2 * _tiles(problem, 128) < 3 * device.sms


def by_tokens(call: Call) -> Problem:
    """A packed batch as one sequence with about as many tiles. Each of its own leaves half a tile empty."""
    problem = call.problem
    return replace(problem, batch=1, keys=call.views["k"].shape[1] + 64 * problem.batch) if problem.varlen else problem


def has_hidden_shortage(call: Call, device: Device) -> bool:
    """Whether a packed batch needs splits although its problem, which knows only the longest length, seems not to.

    Under a narrow window, one head's sweep is too short to repay a program of its own.
    """
    if not call.problem.varlen or 0 <= call.problem.window[0] < 256:
        return False
    return is_starved(by_tokens(call), device) and not is_starved(call.problem, device)


def split_options(problem: Problem, device: Device) -> tuple[bool, ...]:
    """The values of a config's `split_heads` that are worth trying, best guess first."""
    if problem.group == 1:
        return (False,)
    return (True, False) if wanted_splits(problem, device, 128) > 1 else (False, True)


def plan_head_splits(plan: Plan, call: Call, splits: int, dtype: str) -> HeadSplits:
    d_k, d_v = call.views["d_k"], call.views["d_v"]
    if splits == 1:
        return HeadSplits(1, d_k, d_v)
    batch, keys, heads = d_k.shape[:3]
    return HeadSplits(splits, *(plan.scratch(dtype, batch, keys, heads * splits, t.shape[3]) for t in (d_k, d_v)))


def plan_head_sums(plan: Plan, call: Call, split: HeadSplits, pdl: bool) -> None:
    for partial, total in ((split.d_k, call.views["d_k"]), (split.d_v, call.views["d_v"])):
        if partial != total:
            batch, keys, heads, dim = total.shape
            block = max(1, 2048 // padded_dim(dim))
            arguments = rows_argument(partial), rows_argument(total), keys, heads, split.splits
            programs = batch * heads * ceil_div(keys, block)
            plan.add(sum_heads_kernel, programs, *arguments, Constant(block), Constant(pdl), pdl=pdl)


@triton.jit
def sum_heads_kernel(
    partial: Rows,
    total: Rows,
    keys: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_earlier_kernels(PDL)
    head, tile = tl.program_id(0) % heads, tl.program_id(0) // heads
    span, rows = Span(tile // tl.cdiv(keys, BLOCK), 0, keys), tile % tl.cdiv(keys, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    summed = zero_tile(total, BLOCK)
    for split in range(splits):
        summed += load_rows(partial, span, rows, head * splits + split)
    store_rows(total, span, rows, head, summed)
