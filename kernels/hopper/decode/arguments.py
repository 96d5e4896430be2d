"""What the roles of the Hopper decode kernels are given."""

from dataclasses import dataclass
from typing import NamedTuple

from ...common.attention import Attention
from ...common.gluon_base import Smem, Tiling
from ...common.softmax import Statistics
from ...common.split_kv import SplitKV
from ...common.tensors import Rows
from ..parts.kv_loader import TmaKV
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
    has_v_producer: bool  # the prefetching warp goes on to load V, since one warp is too slow for small pages
    producer_registers: int


class DecodeSmem(NamedTuple):
    k: Pipeline
    v: Pipeline
    q: Smem
    p: Smem  # only under swap-AB


class DecodeArguments(NamedTuple):
    q: Rows
    out: Rows
    kv: TmaKV
    statistics: Statistics
    attention: Attention
    splits: SplitKV
