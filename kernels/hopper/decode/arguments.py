"""What the roles of the Hopper decode kernels are given."""

from dataclasses import dataclass
from typing import NamedTuple

from flashtune.core.call import Call
from flashtune.core.plan import Plan

from ...common.attention import Attention, attention_argument
from ...common.gluon_base import Smem, Tiling
from ...common.kv_layout import KVLayout
from ...common.prefix_search import plan_search
from ...common.softmax import Statistics, statistics_argument
from ...common.split_kv import SplitKV
from ...common.tensors import Rows, rows_arguments
from ..parts.pipeline import Pipeline


@dataclass(frozen=True)
class DecodeTiling(Tiling):
    rows: int
    block_k: int
    stages: int
    width: int
    v_width: int
    fp8: bool
    swap_ab: bool
    producer_registers: int


class DecodeSmem(NamedTuple):
    k: Pipeline
    v: Pipeline
    q: Smem
    p: Smem  # only under swap-AB


class DecodeArguments(NamedTuple):
    q: Rows
    out: Rows
    kv: KVLayout
    statistics: Statistics
    attention: Attention
    splits: SplitKV


def decode_arguments(
    plan: Plan, call: Call, kv: KVLayout, splits: SplitKV
) -> tuple[DecodeArguments, DecodeArguments | None]:
    """Those for the sequences' own keys, and those for the items of shared prefixes."""
    attention, items = plan_search(plan, call, kv, attention_argument(call, plan), splits, pdl=True)
    q, out = rows_arguments(call, "q", "out")
    own = DecodeArguments(q, out, kv, statistics_argument(call), attention, splits)
    return own, items and own._replace(kv=items.kv, attention=items.attention, splits=items.splits)
