"""How the portable forward and decode kernels get from Q and a cache to a block of scores: pages, FP8 and MLA.

A `PARTIAL` block needs a mask, and `entry` is its entry in a block list, if there is one. Only an `IRREGULAR` block may
also hold the tokens of a draft, or keys whose page does not exist.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.problem import LATENT_DIMS

from ..common.attention import Attention
from ..common.blocks import BlockRange, Blocks, key_blocks, listed
from ..common.dropout import Philox
from ..common.kv_layout import KVLayout, descale_scores, kv_argument, locate, quantised_argument, widen
from ..common.matmul import matmul
from ..common.numerics import dot, split_columns
from ..common.scores import ScoreBlock, portable_scores
from ..common.sequences import Sequence, key_exists
from ..common.tensors import Rows, address, load_tile, rows_argument
from ..common.variant import ScoreIndex


class Queries(NamedTuple):
    """A tile of queries that share a KV head."""

    tile: tl.tensor
    sequence: Sequence
    first: tl.tensor
    rows: tl.tensor  # counted from `first`
    head: tl.tensor  # a scalar, or a column with one for each row
    kv_head: tl.tensor
    philox: Philox | None
    tail: tl.tensor | None = None  # MLA's last 64 columns, which are multiplied apart from the first 512


class Keys(NamedTuple):
    """Where a block of keys lies, in the first two axes of K and V and in the score matrix."""

    entry: tl.tensor
    row: tl.tensor
    exists: tl.tensor
    block: ScoreBlock


def operand_arguments(call: Call, device: Device) -> tuple[Rows, Rows, KVLayout, Rows | None]:
    """A tile's width is a power of two, so MLA's Q and K are cut in two. K's first 512 columns are also V."""
    views, out, kv = call.views, rows_argument(call.views["out"]), kv_argument(call, device)
    if not call.problem.is_latent:
        return quantised_argument(views["q"], device), out, kv, None
    dim, cut = LATENT_DIMS
    q, k = (quantised_argument(views[name].columns(0, cut), device) for name in "qk")
    q_tail, k_tail = (quantised_argument(views[name].columns(cut, dim), device) for name in "qk")
    return q, out, kv._replace(k=k, v=None if call.has_values_in_keys else kv.v, k_tail=k_tail), q_tail  # type: ignore[arg-type]


@triton.jit
def blocks_to_visit(attention: Attention, kv: KVLayout, q: Queries, BLOCK_K: tl.constexpr) -> Blocks:
    blocks = key_blocks(attention.batch, q.sequence, q.first, q.rows.shape[0], BLOCK_K)
    if kv.block_table is not None:  # if some pages do not exist, every block is partial
        full_end = tl.where(q.sequence.holes != 0, blocks.full_first, blocks.full_end)
        blocks = BlockRange(blocks.origin, blocks.first, blocks.full_first, full_end, blocks.end)
    return listed(attention.lists, q.sequence, q.head, q.first, blocks)


@triton.jit
def find_keys(
    kv: KVLayout, q: Queries, first_key: tl.tensor, BLOCK: tl.constexpr, PARTIAL: tl.constexpr, IRREGULAR: tl.constexpr
) -> Keys:
    columns = tl.arange(0, BLOCK)
    keys, queries = first_key + columns, q.first + q.rows
    exists = key_exists(q.sequence, keys)
    entry, row, is_stored = locate(kv, q.sequence.k, keys, exists if PARTIAL else None)
    at = ScoreIndex(q.sequence, q.head, queries[:, None], keys[None, :])
    block = ScoreBlock(at, q.first, q.rows, first_key, columns)
    return Keys(entry, row, is_stored if IRREGULAR and kv.block_table is not None else exists, block)


@triton.jit
def load_block(tensor: Rows, keys: Keys, kv_head: tl.tensor, dtype: tl.constexpr, PARTIAL: tl.constexpr) -> tl.tensor:
    """Loads a block of K or V as `dtype`. All keys of a full block exist, so its loads need no predicate."""
    starts = address(tensor, keys.entry, keys.row, kv_head)
    return widen(load_tile(tensor, starts, keys.exists if PARTIAL else None), dtype)


@triton.jit
def block_scores(
    attention: Attention,
    kv: KVLayout,
    q: Queries,
    k: tl.tensor,
    keys: Keys,
    entry: tl.tensor | None,
    PARTIAL: tl.constexpr,
    IRREGULAR: tl.constexpr,
    bias: tl.tensor | None = None,
) -> tl.tensor:
    if kv.k_tail is not None and k.dtype == tl.float32:
        qk = _dot_pairwise(q.tile, k)
    else:
        qk = matmul(attention.mma, q.tile, tl.trans(k), None)
    if kv.k_tail is not None:
        k_tail = load_block(kv.k_tail, keys, q.kv_head, q.tile.dtype, PARTIAL)
        qk = matmul(attention.mma, q.tail, tl.trans(k_tail), qk)
    qk = descale_scores(kv, q.sequence.number, q.kv_head, qk)
    is_stored = keys.exists if IRREGULAR and kv.block_table is not None else None
    scores, _ = portable_scores(
        attention, qk, keys.block, entry, PARTIAL, bias=bias, is_stored=is_stored, DRAFT=IRREGULAR
    )
    return scores


@triton.jit
def _dot_pairwise(q: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Computes MLA's fp32 Q Kᵀ as eight sums of 64 columns, since one chain of 512 FMAs would round too much."""
    if q.shape[1] == 64:
        total = dot(q, tl.trans(k), None)
    else:  # an FMA, since Triton would fold a plain addition back into the chain
        left_q, right_q = split_columns(q)
        left_k, right_k = split_columns(k)
        total = tl.fma(_dot_pairwise(left_q, left_k), 1.0, _dot_pairwise(right_q, right_k))
    return total
