"""The KV layout: how K and V are stored. It hides their dims, their paging and their quantisation from main loops."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call, View
from flashtune.core.device import Device
from flashtune.core.plan import Constant
from flashtune.core.problem import FP8

from .e4m3 import from_e4m3
from .numerics import clamp, round_to
from .tensors import Rows, Span, Table, look_up, rows_argument, table_argument


class KVLayout(NamedTuple):
    k: Rows
    v: Rows
    page_size: tl.constexpr
    entries: tl.tensor  # the size of the first axis: sequences or pages
    block_table: Table | None  # (batch, pages)
    k_descale: Table | None  # (batch, KV heads)
    v_descale: Table | None
    q_descale: Table | None  # it is applied together with `k_descale`
    k_tail: Rows | None = None  # MLA's last 64 columns, which the portable kernel keeps out of `k`


def quantised_argument(view: View, device: Device) -> Rows:
    """A card that cannot convert FP8 gets it as bytes."""
    return rows_argument(view._replace(dtype="uint8") if view.dtype == FP8 and not device.has_fp8 else view)


def kv_argument(call: Call, device: Device) -> KVLayout:
    k, v = (quantised_argument(call.views[name], device) for name in "kv")
    names = "block_table", "k_descale", "v_descale", "q_descale"
    tables: dict[str, Any] = {name: table_argument(call.views.get(name)) for name in names}
    return KVLayout(k, v, Constant(call.problem.page_size), call.views["k"].shape[0], **tables)


@triton.jit
def page_of(
    table: Table, entry: tl.tensor, pages: tl.tensor, valid: tl.tensor | None, BYPASS_L1: tl.constexpr = False
) -> tl.tensor:
    """Reads from the block table where a sequence's `pages` lie. The result is unchecked, and may be any number."""
    at = table.base + entry * table.row + pages * table.column
    return tl.load(at) if valid is None else tl.load(at, valid, -1, cache_modifier=".cg" if BYPASS_L1 else "")


@triton.jit
def locate(
    kv: KVLayout, span: Span, keys: tl.tensor, valid: tl.tensor | None, BYPASS_L1: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first two indices of `keys` in the k and v tensors, and whether each key's page exists.

    If it does not, or the key is not `valid`, the indices are in range but belong to another sequence.
    """
    if kv.block_table is None:
        entry, row, is_stored = span.batch, span.start + keys, keys == keys
    else:
        page = page_of(kv.block_table, span.batch, keys // kv.page_size, valid, BYPASS_L1)
        entry, row = clamp(page, 0, kv.entries - 1), keys % kv.page_size
        is_stored = entry == page
    return entry, row, is_stored


@triton.jit
def widen(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts an FP8 tile to `dtype`. A tile that already has that type is returned as it is."""
    if tile.dtype == tl.uint8:
        tile = from_e4m3(tile, dtype)
    if tile.dtype != dtype:
        tile = round_to(tile.to(tl.float16).to(tl.float32), dtype) if dtype == tl.bfloat16 else tile.to(dtype)
    return tile


@triton.jit
def descale(factors: Table | None, number: tl.tensor, kv_head: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Undo the quantisation of K in Q Kᵀ, or of V in P V.

    It is an FMA, so that the compiler cannot fuse it with the subtraction of the maximum.
    """
    if factors is not None:
        x = tl.fma(x, look_up(factors, number, kv_head), 0.0)
    return x


@triton.jit
def descale_scores(kv: KVLayout, number: tl.tensor, kv_head: tl.tensor, qk: tl.tensor) -> tl.tensor:
    return descale(kv.q_descale, number, kv_head, descale(kv.k_descale, number, kv_head, qk))
