"""Copies K and V without their NaNs and infinities, for a `BlockMask` whose blocks do not align with the key tiles.

A tile then also holds blocks that the mask does not list, such as free pages, and in an MMA 0 × NaN is NaN. So such a
key's K and V become zeros. In the forward pass its K becomes NaN instead, which spoils exactly the rows that see it.
"""

from dataclasses import replace
from math import gcd, prod

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant, Plan, Stride, ceil_div

from .block_map import CHUNK, SHOWS, BlockMap, plan_block_map
from .numerics import INF
from .tensors import Rows, Span, load_rows, rows_argument, store_rows


def plan_finite_keys(plan: Plan, call: Call, tile: int) -> Call:
    """The call with copies in place of K and V, if a kernel whose tiles have `tile` keys needs them."""
    problem, views = call.problem, call.views
    block, is_copy = problem.block_size[1], views["k"].buffer == "scratch"
    if "kv_indices" not in views or block % tile == 0 or block >= problem.keys or is_copy:
        return call
    return plan_finite_copies(plan, call, tile)


def plan_finite_copies(plan: Plan, call: Call, tile: int) -> Call:
    problem, views = call.problem, dict(call.views)
    entries = problem.batch if problem.batch > 1 and (views["k"].strides[0] or views["v"].strides[0]) else 1
    for name in "kv":
        dtype, (*_, dim) = views[name].dtype, views[name].shape
        copy = plan.scratch(dtype, entries, problem.kv_heads, problem.keys, 8 * ceil_div(dim, 8)).columns(0, dim)
        views[name] = copy.permute(0, 2, 1, 3).expand(views[name].shape).without_idle_strides()
    is_forward, block_map, map_rows = problem.pass_ != "backward", None, 0
    is_pool = "kv_indices" in views and entries == 1 and 16 * problem.queries <= problem.keys  # of pages, few read
    if is_forward and is_pool:
        block_map, grid = plan_block_map(plan, call, None, 0, 0)
        map_rows = prod(grid[:3])
    tensors = (rows_argument(one[name]) for one in (call.views, views) for name in "kv")
    sizes = Stride(map_rows), problem.kv_heads, problem.keys, *map(Constant, (tile, gcd(tile, 32), is_forward))
    plan.add(finite_keys_kernel, entries * problem.kv_heads * ceil_div(problem.keys, tile), *tensors, block_map, *sizes)
    return replace(call, views=views)


@triton.jit
def _is_listed(block_map: BlockMap, rows: tl.tensor, first_key: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Whether any row of the map shows a key of the tile."""
    last = tl.minimum((first_key + TILE - 1) // block_map.cell_k, block_map.columns - 1)
    states = tl.zeros([CHUNK], tl.int32)
    for column in range(first_key // block_map.cell_k, last + 1):
        for first in range(0, rows, CHUNK):
            row = first + tl.arange(0, CHUNK).to(tl.int64)
            states |= tl.load(block_map.states + row * block_map.columns + column, row < rows, 0).to(tl.int32)
    return tl.max(states & SHOWS) != 0


@triton.jit
def _is_finite(rows: tl.tensor) -> tl.tensor:
    return tl.min((tl.abs(rows.to(tl.float32)) < INF).to(tl.int32), 1, keep_dims=True) != 0


@triton.jit
def finite_keys_kernel(
    k: Rows,
    v: Rows,
    k_copy: Rows,
    v_copy: Rows,
    block_map: BlockMap | None,
    map_rows: tl.tensor,
    heads: tl.tensor,
    keys: tl.tensor,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    FORWARD: tl.constexpr,
) -> None:
    """A program copies one head's tile. With a `block_map`, it passes over a tile that will not be read."""
    program, tiles = tl.program_id(0), tl.cdiv(keys, TILE)
    span = Span(program // tiles // heads, program * 0, keys)
    head, first_key = program // tiles % heads, program % tiles * TILE
    if block_map is not None:
        if not _is_listed(block_map, map_rows, first_key, TILE):
            return
    for first in range(0, TILE, ROWS):
        rows = first_key + first + tl.arange(0, ROWS)
        k_rows, v_rows = load_rows(k, span, rows, head), load_rows(v, span, rows, head)
        is_finite = _is_finite(k_rows) & _is_finite(v_rows)
        k_finite = tl.where(is_finite, k_rows.to(tl.float32), float("nan") if FORWARD else 0.0)
        store_rows(k_copy, span, rows, head, k_finite)
        store_rows(v_copy, span, rows, head, tl.where(is_finite, v_rows.to(tl.float32), 0.0))
