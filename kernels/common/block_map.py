"""Finds, on the device, what a caller's mask does to each cell of a grid over the scores.

The mask is a `BlockMask`, whose blocks are the cells; or a dense mask or a bare `mask_mod`, which are scanned.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call, View
from flashtune.core.plan import Constant, Plan, Pointer, Stride, ceil_div
from flashtune.formulas.graph import arguments_of
from flashtune.formulas.text import parse

from .numerics import INF, clamp
from .tensors import Rows, address, mask_argument
from .user_functions import UserFunction, run_function
from .variant import Variant

# The bits of a cell's state: whether it shows any score, and whether it hides or changes any.
SHOWS, MASKED = tl.constexpr(1), tl.constexpr(2)
CHUNK = tl.constexpr(256)
_ALL_ROWS = 2**30


class BlockMap(NamedTuple):
    """The state of each cell, as a (batch, heads, rows, columns) tensor. A broadcast axis has stride 0."""

    states: tl.tensor
    batch: tl.tensor
    head: tl.tensor
    columns: tl.tensor
    cell_q: tl.constexpr
    cell_k: tl.constexpr


class Grid(NamedTuple):
    """The sizes of a map's first three axes, and of the scores."""

    batch: tl.tensor
    heads: tl.tensor
    rows: tl.tensor
    queries: tl.tensor
    keys: tl.tensor


class Listed(NamedTuple):
    """The partial or the full blocks of a `BlockMask`."""

    counts: Rows
    indices: Rows
    room: tl.tensor  # the length of a row of `indices`


def _varying_axes(call: Call) -> tuple[bool, bool, bool]:
    """Whether the map varies with the sequence, with the head and with the query."""
    views = call.views
    if "mask" in views:
        batch, query, head = (stride != 0 for stride in views["mask"].strides[:3])
    elif "kv_indices" in views:
        lists = [view for name, view in views.items() if name.endswith(("kv_num_blocks", "kv_indices"))]
        batch, head, query = *(any(view.strides[axis] for view in lists) for axis in (0, 1)), True
    else:
        batch, head, query = (name in arguments_of(parse(call.problem.mask_mod)) for name in ("batch", "head", "query"))
    return batch, head, query


def varies_by_head(call: Call) -> bool:
    """Whether the query heads of a group have lists of their own, so that one sweep cannot take them together."""
    return call.problem.has_block_lists and _varying_axes(call)[1]


def plan_block_map(
    plan: Plan, call: Call, variant: Variant | None, block_q: int, block_k: int
) -> tuple[BlockMap, Grid]:
    """A mask that is scanned gets cells of `block_q` by `block_k`. A `BlockMask` needs neither them nor `variant`."""
    problem, views, (by_batch, by_head, by_query) = call.problem, call.views, _varying_axes(call)
    cell_q, cell_k = problem.block_size if "kv_indices" in views else (block_q if by_query else _ALL_ROWS, block_k)
    shape = problem.batch if by_batch else 1, problem.heads if by_head else 1, ceil_div(problem.queries, cell_q)
    states = plan.scratch("uint8", *shape, ceil_div(problem.keys, cell_k))
    strides = Stride(states.strides[0] * by_batch), Stride(states.strides[1] * by_head), states.shape[3]
    block_map = BlockMap(Pointer(states), *strides, Constant(cell_q), Constant(cell_k))
    grid, rows = Grid(*shape, problem.queries, problem.keys), shape[0] * shape[1] * shape[2]
    if "kv_indices" in views:
        partial = _listed(views["kv_num_blocks"], views["kv_indices"])
        full = _listed(views["full_kv_num_blocks"], views["full_kv_indices"]) if "full_kv_indices" in views else None
        plan.add(scatter_kernel, rows, block_map, grid, partial, full)
    else:
        assert variant is not None
        scanned = variant.mask, variant.mask_mod, Constant(block_q if by_query else 1)
        plan.add(scan_kernel, rows * states.shape[3], block_map, grid, *scanned, warps=8 if by_query else 1)
    return block_map, grid


def _listed(counts: View, indices: View) -> Listed:
    counts = counts._replace(shape=(*counts.shape, 1), strides=(*counts.strides, 0))
    return Listed(*(mask_argument(view.permute(0, 2, 1, 3)) for view in (counts, indices)), indices.shape[3])  # type: ignore[arg-type, call-arg]


@triton.jit
def cell_address(
    block_map: BlockMap, number: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    first = block_map.states + number.to(tl.int64) * block_map.batch + head.to(tl.int64) * block_map.head
    return first + row.to(tl.int64) * block_map.columns + column


@triton.jit
def unravel(grid: Grid, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return index // grid.rows // grid.heads, index // grid.rows % grid.heads, index % grid.rows


@triton.jit
def _scatter(block_map: BlockMap, grid: Grid, listed: Listed, STATE: tl.constexpr) -> None:
    number, head, row = unravel(grid, tl.program_id(0))
    count = clamp(tl.load(address(listed.counts, number, row, head)), 0, listed.room)
    tl.debug_barrier()  # other threads have just written these cells, and this store must land after theirs
    for first in range(0, count, CHUNK):
        n = first + tl.arange(0, CHUNK)
        at = address(listed.indices, number, row, head) + n.to(tl.int64) * listed.indices.column
        column = tl.load(at, n < count, -1)
        cell = cell_address(block_map, number, head, row, column)
        tl.store(cell, STATE, (column >= 0) & (column < block_map.columns))


@triton.jit
def scatter_kernel(block_map: BlockMap, grid: Grid, partial: Listed, full: Listed | None) -> None:
    """A program fills one row. Counts and indices that are out of range are passed over."""
    number, head, row = unravel(grid, tl.program_id(0))
    for first in range(0, block_map.columns, CHUNK):
        column = first + tl.arange(0, CHUNK)
        tl.store(cell_address(block_map, number, head, row, column), MASKED, column < block_map.columns)
    _scatter(block_map, grid, partial, SHOWS + MASKED)
    if full is not None:
        _scatter(block_map, grid, full, SHOWS)


@triton.jit
def _state(shows: tl.tensor, masked: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.max((shows & exists).to(tl.int32)) * SHOWS + tl.max((masked & exists).to(tl.int32)) * MASKED


@triton.jit
def _dense_state(
    mask: Rows, grid: Grid, number: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tensor:
    at = address(mask, number, tl.minimum(query, grid.queries - 1), head) + key.to(tl.int64) * mask.column
    if tl.max(key) < grid.keys:  # a load with no predicate can be vectorised
        value = tl.load(at)
    else:
        value = tl.load(at, key < grid.keys, 0)
    if mask.base.dtype.element_ty.is_floating():
        shows, masked = value.to(tl.float32) != -INF, value.to(tl.float32) != 0
    else:
        shows, masked = value != 0, value == 0
    return _state(shows, masked, key < grid.keys)


@triton.jit
def scan_kernel(
    block_map: BlockMap, grid: Grid, mask: Rows | None, mask_mod: UserFunction | None, ROWS: tl.constexpr
) -> None:
    """A program finds one cell's state. For most cells of a bias, the first row settles it."""
    number, head, row = unravel(grid, tl.program_id(0) // block_map.columns)
    column = tl.program_id(0) % block_map.columns
    query = row * ROWS + tl.arange(0, ROWS)[:, None]
    key = column * block_map.cell_k + tl.arange(0, block_map.cell_k)[None, :]
    if mask is None:
        results = run_function(mask_mod, 0.0, number, head, query, key)
        shows, masked = results[0], ~results[0]
        if len(results) > 1:  # where the function has no value, the main kernel must make the score NaN
            shows, masked = shows | results[1], masked | results[1]
        state = _state(shows, masked, (query < grid.queries) & (key < grid.keys))
    elif mask.base.dtype.element_ty.is_floating() and ROWS > 1:
        state = _dense_state(mask, grid, number, head, row * ROWS, key)
        if state != SHOWS + MASKED:
            state = _dense_state(mask, grid, number, head, query, key)
    else:
        state = _dense_state(mask, grid, number, head, query, key)
    tl.store(cell_address(block_map, number, head, row, column), state)
