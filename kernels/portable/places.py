"""For kernels that treat every row of a tensor alike: each program takes a block of one sequence's rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common.tensors import Rows, address


class Place(NamedTuple):
    """Some rows of (batch, positions, heads)."""

    batch: tl.tensor
    position: tl.tensor
    head: tl.tensor
    valid: tl.tensor


@triton.jit
def own_place(positions: tl.tensor, heads: tl.tensor, BLOCK: tl.constexpr) -> Place:
    programs = tl.cdiv(positions.to(tl.int64) * heads, BLOCK)
    rows = tl.program_id(0) % programs * BLOCK + tl.arange(0, BLOCK)
    return Place(tl.program_id(0) // programs, rows // heads, rows % heads, rows // heads < positions)


@triton.jit
def address_of(tensor: Rows, place: Place) -> tl.tensor:
    return address(tensor, place.batch, place.position, place.head)
