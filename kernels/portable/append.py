"""Writes new keys and values into a cache, and turns the new keys and the queries by the rotary embedding."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.plan import Constant, Plan, ceil_div

from ..common.overlap import can_overlap, wait_for_earlier_kernels
from ..common.sequences import clamp, element, vector_argument
from ..common.tensors import (
    PerHead,
    Rows,
    address,
    load_per_head,
    load_tile,
    padded,
    per_head_argument,
    rows_arguments,
    store_tile,
)
from .key_values import KeyValues, key_values_argument, page_of

HEADS = tl.constexpr(8)  # heads of one token that a program takes
FP8_MAX = tl.constexpr(448.0)


class Rotary(NamedTuple):
    cos: Any  # `PerHead` strides of (positions, pairs), as is the next
    sin: Any
    positions: Any
    queries_advance: Any  # 1 if query t stands t after the first, 0 if all stand at the first
    pairs: Any  # compile-time, as is the next
    interleaved: Any


class Placement(NamedTuple):
    """Where the new tokens go."""

    lengths: Any  # before the append: a `Vector`, or None for `length`
    length: Any
    cache_rows: Any
    capacity: Any


class Extent(NamedTuple):
    new_keys: Any
    kv_heads: Any
    queries: Any  # 0 without a rotary embedding
    heads: Any


def plan_append(call: Call, device: Device, length: int, interleaved: bool) -> Plan:
    """`call` has the views new_k and new_v; for a rotary embedding also rotary_cos, rotary_sin and rotated_q."""
    problem, views, plan = call.problem, call.views, Plan()
    rotary = None
    if "rotary_cos" in views:
        cos, sin = per_head_argument(views["rotary_cos"]), per_head_argument(views["rotary_sin"])
        positions, pairs = views["rotary_cos"].shape
        rotary = Rotary(cos, sin, positions, int(problem.reach != (-1, -1)), Constant(pairs), Constant(interleaved))
    extent = Extent(views["new_k"].shape[1], problem.kv_heads, problem.queries if rotary else 0, problem.heads)
    capacity = views["block_table"].shape[1] * problem.page_size if problem.page_size else views["k"].shape[1]
    lengths, cache_rows = (vector_argument(views.get(name)) for name in ("cache_seqlens", "cache_batch_idx"))
    each = extent.new_keys * ceil_div(extent.kv_heads, HEADS.value) + extent.queries * ceil_div(
        extent.heads, HEADS.value
    )
    plan.add(
        append_kernel,
        problem.batch * each,
        *rows_arguments(call, "new_k", "new_v", "q", "rotated_q"),
        key_values_argument(call),
        Placement(lengths, length, cache_rows, capacity),
        rotary,
        extent,
        Constant(can_overlap(device)),
        overlaps=can_overlap(device),
    )
    return plan


@triton.jit
def load_rotated(
    tensor: Rows, starts: tl.tensor, valid: tl.tensor, rotary: Rotary | None, position: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    x = load_tile(tensor, starts, valid, DIM).to(tl.float32)
    if rotary is not None:
        column = tl.arange(0, padded(DIM))
        turned = column < 2 * rotary.pairs
        if rotary.interleaved:
            pair, leads, partner = column // 2, column % 2 == 0, column ^ 1
        else:
            pair, leads = column % rotary.pairs, column < rotary.pairs
            partner = tl.where(leads, column + rotary.pairs, pair)
        position = clamp(position, 0, rotary.positions - 1)
        cos, sin = (
            load_per_head(rotary.cos, position, pair * turned),
            load_per_head(rotary.sin, position, pair * turned),
        )
        at = starts[:, None] + partner.to(tl.int64)[None, :] * tensor.column
        other = tl.load(at, valid[:, None] & turned[None, :], 0.0).to(tl.float32)
        x = tl.where(turned[None, :], x * cos[None, :] + other * tl.where(leads, -sin, sin)[None, :], x)
    return x


@triton.jit
def quantise(x: tl.tensor, cache: Rows, descale: PerHead | None, number: tl.tensor, heads: tl.tensor) -> tl.tensor:
    if descale is not None:
        x = tl.div_rn(x, tl.broadcast_to(load_per_head(descale, number, heads)[:, None], x.shape))
    if cache.base.dtype.element_ty.is_fp8():
        x = tl.where(x == x, clamp(x, -FP8_MAX, FP8_MAX), x)
    return x


@triton.jit
def append_kernel(
    new_k: Rows,
    new_v: Rows,
    q: Rows,
    rotated_q: Rows | None,
    kv: KeyValues,
    placement: Placement,
    rotary: Rotary | None,
    extent: Extent,
    OVERLAPS: tl.constexpr,
) -> None:
    """A token whose length, page or cache row is out of range is not written."""
    kv_blocks, q_blocks = tl.cdiv(extent.kv_heads, HEADS), tl.cdiv(extent.heads, HEADS)
    each = extent.new_keys * kv_blocks + extent.queries * q_blocks
    number, task = tl.program_id(0) // each, tl.program_id(0) % each
    wait_for_earlier_kernels(OVERLAPS)
    length = placement.length if placement.lengths is None else element(placement.lengths, number)
    length = clamp(length, 0, placement.capacity)

    if task < extent.new_keys * kv_blocks:
        token, heads = task // kv_blocks, task % kv_blocks * HEADS + tl.arange(0, HEADS)
        valid = heads < extent.kv_heads
        heads = tl.minimum(heads, extent.kv_heads - 1)
        k = load_rotated(new_k, address(new_k, number, token, heads), valid, rotary, length + token, kv.dim)
        v = load_tile(new_v, address(new_v, number, token, heads), valid, kv.v_dim).to(tl.float32)
        index, row, inside = number, length + token, length + token < placement.capacity
        if placement.cache_rows is not None:
            index = element(placement.cache_rows, number)
        if kv.block_table is not None:
            index, row = page_of(kv, number, row, inside), row % kv.page_size
        valid &= inside & (index >= 0) & (index < kv.pages)
        store_tile(
            kv.k, address(kv.k, index, row, heads), quantise(k, kv.k, kv.k_descale, number, heads), valid, kv.dim
        )
        v = quantise(v, kv.v, kv.v_descale, number, heads)
        store_tile(kv.v, address(kv.v, index, row, heads), v, valid, kv.v_dim)
    elif rotary is not None:
        task -= extent.new_keys * kv_blocks
        query, q_heads = task // q_blocks, task % q_blocks * HEADS + tl.arange(0, HEADS)
        position, exists = length + query * rotary.queries_advance, q_heads < extent.heads
        x = load_rotated(q, address(q, number, query, q_heads), exists, rotary, position, kv.dim)
        store_tile(rotated_q, address(rotated_q, number, query, q_heads), x, exists, kv.dim)
