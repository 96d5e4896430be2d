"""The caller's indices. Every one is checked here, so that no value can send a kernel out of bounds.

An index names a *unit*: `block_size` keys in a row, or a single key.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.plan import Constant, ceil_div

from ...common.sequences import Batch
from ...common.tensors import Rows, address, rows_argument

SLOTS = tl.constexpr(1024)


class Indices(NamedTuple):
    rows: Rows  # (batch, queries, KV heads or 1, topk)
    heads: tl.tensor  # the size of that third axis
    topk: tl.tensor
    units: tl.tensor
    block_size: tl.constexpr


def indices_argument(call: Call) -> Indices:
    problem, view = call.problem, call.views["indices"]
    units = ceil_div(problem.keys, problem.topk_block)
    rows = rows_argument(view, wide_loads=False)._replace(dim=Constant(0))  # the top-k must not be compiled in
    return Indices(rows, view.shape[2], problem.topk, units, Constant(problem.topk_block))


@triton.jit
def position_of(batch: Batch, query: tl.tensor) -> tl.tensor:
    """The last key that a query may see under the causal mask."""
    return query + (batch.keys - batch.queries)


@triton.jit
def load_units(
    indices: Indices, batch: Batch, row: tl.tensor, places: tl.tensor, wanted: tl.tensor, query: tl.tensor
) -> tl.tensor:
    """Reads `places` of the row of indices at address `row`. Gives -1 for one that shows the query no key."""
    given = tl.load(row + places.to(tl.int64) * indices.rows.column, wanted, -1)
    is_valid, units = (given >= 0) & (given < indices.units), given.to(tl.int32)
    if batch.window_right is not None:
        is_valid &= tl.where(is_valid, units, 0) * indices.block_size <= position_of(batch, query)
    return tl.where(is_valid, units, -1)


@triton.jit
def load_keys(indices: Indices, batch: Batch, sequence: tl.tensor, query: tl.tensor, first: tl.tensor) -> tl.tensor:
    """Gives `SLOTS` of the keys of a query's units, from the `first` on, and -1 for none. All heads must share them."""
    slots, row = tl.arange(0, SLOTS) + first, address(indices.rows, sequence, query, query * 0)
    places, offsets = slots // indices.block_size, slots % indices.block_size
    units = load_units(indices, batch, row, places, places < indices.topk, query)
    exists = (units >= 0) & (offsets < batch.keys - units * indices.block_size)
    return tl.where(exists, units * indices.block_size + offsets, -1)
