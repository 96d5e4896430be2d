"""Writes new keys and values into a cache, and turns the new keys and the queries by the rotary embedding."""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.plan import Constant, Plan, ceil_div
from flashtune.core.problem import MAX_HEAD_DIM

from ..common import tensors
from ..common.drafts import count_ancestors, draft_argument
from ..common.e4m3 import to_e4m3
from ..common.kv_layout import KVLayout, kv_argument, page_of
from ..common.numerics import clamp, nan_if
from ..common.pdl import has_pdl, wait_for_earlier_kernels
from ..common.sequences import element
from ..common.tensors import Rows, Table, Vector, address, load_tile, look_up, padded, store_tile

HEADS = tl.constexpr(8)  # heads of one token that a program takes
MAX_DIM = tl.constexpr(MAX_HEAD_DIM)
FP8_MAX = tl.constexpr(448.0)


class Rotary(NamedTuple):
    cos: Table  # (positions, pairs)
    sin: Table
    rotated_q: Rows
    positions: tl.tensor
    queries_advance: tl.tensor  # 1 if query t stands t after the first, 0 if all stand at the first
    draft: Rows | None  # with a draft, the queries and their keys are rotated by their depths in its tree
    pairs: tl.constexpr
    interleaved: tl.constexpr


class NewTokens(NamedTuple):
    """How many tokens are appended, and where in the cache they go."""

    keys: tl.tensor
    kv_heads: tl.tensor
    queries: tl.tensor  # 0 without a rotary embedding
    heads: tl.tensor
    lengths: Vector | None  # before the append
    length: tl.tensor  # the length of every sequence, if there are no `lengths`
    cache_rows: Vector | None
    capacity: tl.tensor


def plan_append(call: Call, device: Device, length: int, interleaved: bool) -> Plan:
    """`call` has the views new_k and new_v; for a rotary embedding also rotary_cos, rotary_sin and rotated_q."""
    problem, views, plan, pdl = call.problem, call.views, Plan(), has_pdl(device)
    cos, sin = tensors.table_argument(views.get("rotary_cos")), tensors.table_argument(views.get("rotary_sin"))
    rotary = None
    if cos and sin:
        positions, pairs = views["rotary_cos"].shape
        advance, rotated_q = int(problem.window_size != (-1, -1)), tensors.rows_argument(views["rotated_q"])
        pairing = Constant(pairs), Constant(interleaved)
        rotary = Rotary(cos, sin, rotated_q, positions, advance, draft_argument(call), *pairing)
    keys, queries = views["new_k"].shape[1], problem.queries if rotary else 0
    capacity = views["block_table"].shape[1] * problem.page_size if problem.page_size else views["k"].shape[1]
    lengths, cache_rows = (tensors.vector_argument(views.get(name)) for name in ("cache_seqlens", "cache_batch_idx"))
    new = NewTokens(keys, problem.kv_heads, queries, problem.heads, lengths, length, cache_rows, capacity)
    each = keys * ceil_div(problem.kv_heads, HEADS.value) + queries * ceil_div(problem.heads, HEADS.value)
    inputs = *tensors.rows_arguments(call, "new_k", "new_v", "q"), kv_argument(call, device)
    plan.add(append_kernel, problem.batch * each, *inputs, new, rotary, Constant(pdl), pdl=pdl)
    return plan


@triton.jit
def _load_rotated(
    tensor: Rows, starts: tl.tensor, valid: tl.tensor, rotary: Rotary | None, position: tl.tensor
) -> tl.tensor:
    x = load_tile(tensor, starts, valid).to(tl.float32)
    if rotary is not None:
        column = tl.arange(0, padded(tensor.dim))
        turned = column < 2 * rotary.pairs
        if rotary.interleaved:
            pair, leads, partner = column // 2, column % 2 == 0, column ^ 1
        else:
            pair, leads = column % rotary.pairs, column < rotary.pairs
            partner = tl.where(leads, column + rotary.pairs, pair)
        row = clamp(position, 0, rotary.positions - 1)
        cos, sin = look_up(rotary.cos, row, pair * turned), look_up(rotary.sin, row, pair * turned)
        cos = nan_if(position > row, cos)  # more queries than new keys can reach past the table
        at = starts[:, None] + partner.to(tl.int64)[None, :] * tensor.column
        other = tl.load(at, valid[:, None] & turned[None, :], 0.0).to(tl.float32)
        x = tl.where(turned[None, :], x * cos[None, :] + other * tl.where(leads, -sin, sin)[None, :], x)
    return x


@triton.jit
def _by_depth(rotary: Rotary | None, new: NewTokens, number: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Returns the rotary position of new token `place`, counted from the first new key. A draft's tokens come last."""
    if rotary is not None and rotary.draft is not None:
        root = new.keys - new.queries
        if place >= root:
            place = root + count_ancestors(rotary.draft, number, place - root, new.queries)
    return place


@triton.jit
def _quantise(x: tl.tensor, cache: Rows, descale: Table | None, number: tl.tensor, heads: tl.tensor) -> tl.tensor:
    if descale is not None:
        x = tl.div_rn(x, tl.broadcast_to(look_up(descale, number, heads)[:, None], x.shape))
    if cache.base.dtype.element_ty.primitive_bitwidth == 8:
        x = tl.where(x == x, clamp(x, -FP8_MAX, FP8_MAX), x)
    if cache.base.dtype.element_ty == tl.uint8:
        x = to_e4m3(x)
    return x


@triton.jit
def append_kernel(
    new_k: Rows, new_v: Rows, q: Rows, kv: KVLayout, new: NewTokens, rotary: Rotary | None, PDL: tl.constexpr
) -> None:
    """Nothing is written to a page or a row that does not exist, or for a sequence whose new tokens do not all fit.

    The pass that follows finds such a sequence faulty.
    """
    kv_blocks, q_blocks = tl.cdiv(new.kv_heads, HEADS), tl.cdiv(new.heads, HEADS)
    each = new.keys * kv_blocks + new.queries * q_blocks
    number, task = tl.program_id(0) // each, tl.program_id(0) % each
    wait_for_earlier_kernels(PDL)
    given = new.length if new.lengths is None else element(new.lengths, number)
    length, inside = clamp(given, 0, new.capacity), (given >= 0) & (given <= new.capacity - new.keys)

    if task < new.keys * kv_blocks:
        token, heads = task // kv_blocks, task % kv_blocks * HEADS + tl.arange(0, HEADS)
        valid, heads = heads < new.kv_heads, tl.minimum(heads, new.kv_heads - 1)
        position = length + _by_depth(rotary, new, number, token)
        k = _load_rotated(new_k, address(new_k, number, token, heads), valid, rotary, position)
        v = load_tile(new_v, address(new_v, number, token, heads), valid).to(tl.float32)
        entry, row = number, length + token
        if new.cache_rows is not None:
            entry = element(new.cache_rows, number)
        if kv.block_table is not None:
            entry, row = page_of(kv.block_table, number, row // kv.page_size, inside), row % kv.page_size
        valid &= inside & (entry >= 0) & (entry < kv.entries)
        store_tile(kv.k, address(kv.k, entry, row, heads), _quantise(k, kv.k, kv.k_descale, number, heads), valid)
        if kv.k.dim > MAX_DIM:  # MLA's V lies in K, and is written last
            tl.debug_barrier()
        store_tile(kv.v, address(kv.v, entry, row, heads), _quantise(v, kv.v, kv.v_descale, number, heads), valid)
    elif rotary is not None:
        task -= new.keys * kv_blocks
        query, q_heads = task // q_blocks, task % q_blocks * HEADS + tl.arange(0, HEADS)
        position, exists = length + query * rotary.queries_advance, q_heads < new.heads
        if rotary.draft is not None:
            position = length + _by_depth(rotary, new, number, query + new.keys - new.queries)
        x = _load_rotated(q, address(q, number, query, q_heads), exists, rotary, position)
        store_tile(rotary.rotated_q, address(rotary.rotated_q, number, query, q_heads), x, exists)
