"""Merges the results of attention over disjoint keys, and takes that merge's gradients."""

from collections.abc import Mapping
from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import View
from flashtune.core.plan import Constant, Plan, ceil_div, padded_dim

from ..common.numerics import INF
from ..common.softmax import finite_max
from ..common.tensors import Rows, load_tile, rows_argument, store_tile, zero_tile
from .places import Place, address_of, own_place

ELEMENTS = 2048  # elements that one program takes


class Partial(NamedTuple):
    """The result of attention over some keys: an output and its LSE, whose dim is 1. Gradients have the same form."""

    out: Rows
    lse: Rows


def plan_merge(views: Mapping[str, View], count: int) -> Plan:
    """Merges out_0, lse_0 and so on into out and lse. If there is a d_out, it computes their gradients instead."""

    def partial(prefix: str, suffix: str) -> Partial:
        return Partial(*(rows_argument(views[f"{prefix}{name}{suffix}"]) for name in Partial._fields))

    (batch, positions, heads, dim), plan = views["out_0"].shape, Plan()
    block, partials = ELEMENTS // padded_dim(dim), tuple(partial("", f"_{n}") for n in range(count))
    programs, sizes = batch * ceil_div(positions * heads, block), (positions, heads, Constant(block))
    if "d_out" in views:
        gradients = tuple(partial("d_", f"_{n}") for n in range(count))
        plan.add(merge_gradients_kernel, programs, gradients, partial("d_", ""), partials, *sizes)
    else:
        plan.add(merge_kernel, programs, partial("", ""), partials, *sizes)
    return plan


@triton.jit
def _lse(partial: Partial, place: Place) -> tl.tensor:
    """Loads an LSE. flash-attn marks an empty row with +inf, which becomes -inf here."""
    lse = tl.load(address_of(partial.lse, place), place.valid, -INF)
    return tl.where(lse == INF, -INF, lse)


@triton.jit
def _out(partial: Partial, place: Place, lse: tl.tensor) -> tl.tensor:
    """Loads an output. An empty row may hold anything, so it is read as zeros."""
    return load_tile(partial.out, address_of(partial.out, place), lse != -INF).to(tl.float32)


@triton.jit
def _statistics(partials: tl.tuple, place: Place) -> tuple[tl.tensor, tl.tensor]:
    """The largest LSE, and the sum of the weights below it."""
    largest = _lse(partials[0], place)
    for n in tl.static_range(1, len(partials)):
        largest = tl.maximum(largest, _lse(partials[n], place))
    largest, total = finite_max(largest), tl.zeros_like(largest)
    for n in tl.static_range(len(partials)):
        total += tl.exp(_lse(partials[n], place) - largest)
    return largest, total


@triton.jit
def _weight(lse: tl.tensor, largest: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.exp(lse - largest) / tl.where(total == 0, 1.0, total)


@triton.jit
def merge_kernel(
    whole: Partial, partials: tl.tuple, positions: tl.tensor, heads: tl.tensor, BLOCK: tl.constexpr
) -> None:
    place, out = own_place(positions, heads, BLOCK), zero_tile(whole.out, BLOCK)
    largest, total = _statistics(partials, place)
    for n in tl.static_range(len(partials)):
        lse = _lse(partials[n], place)
        out += _weight(lse, largest, total)[:, None] * _out(partials[n], place, lse)
    store_tile(whole.out, address_of(whole.out, place), out, place.valid)
    lse = largest + tl.log(tl.where(total == 0, 1.0, total))
    tl.store(address_of(whole.lse, place), tl.where(total == 0, -INF, lse), place.valid)


@triton.jit
def merge_gradients_kernel(
    gradients: tl.tuple,
    incoming: Partial,
    partials: tl.tuple,
    positions: tl.tensor,
    heads: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The weights are a softmax of the LSEs, so this is attention's backward pass with partial results as values."""
    place = own_place(positions, heads, BLOCK)
    largest, total = _statistics(partials, place)
    d_out = load_tile(incoming.out, address_of(incoming.out, place), place.valid).to(tl.float32)
    d_lse, delta = tl.load(address_of(incoming.lse, place), place.valid, 0.0), tl.zeros_like(total)
    for n in tl.static_range(len(partials)):
        lse = _lse(partials[n], place)
        delta += _weight(lse, largest, total) * tl.sum(d_out * _out(partials[n], place, lse), 1)
    for n in tl.static_range(len(partials)):
        lse = _lse(partials[n], place)
        weight, d_weight = _weight(lse, largest, total), tl.sum(d_out * _out(partials[n], place, lse), 1)
        store_tile(gradients[n].out, address_of(gradients[n].out, place), weight[:, None] * d_out, place.valid)
        tl.store(address_of(gradients[n].lse, place), weight * (d_weight - delta + d_lse), place.valid)
