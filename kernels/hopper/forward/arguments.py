"""What the roles of the forward kernel are given."""

from dataclasses import dataclass
from typing import NamedTuple

from ...common.attention import Attention
from ...common.gluon_base import Smem, Tiling
from ...common.softmax import Statistics
from ..parts.kv_loader import TmaKV
from ..parts.mask_loader import TmaMask
from ..parts.mbarriers import Barriers
from ..parts.pipeline import Pipeline
from ..parts.tma import TmaTensor


@dataclass(frozen=True)
class Config:
    warp_groups: int  # consumers, of 64 queries each
    block_k: int
    stages: int
    fixed_max: bool = True
    row_sum_mma: bool = False  # row sums on the tensor cores, as P times a matrix of ones
    q_in_registers: bool = False
    polynomial_every: int = 0  # one in so many exponentials is a polynomial; 0 for none


@dataclass(frozen=True, kw_only=True)
class ForwardTiling(Config, Tiling):
    packed_heads: int  # query heads of one KV head that share a warp group's rows
    block_q: int  # queries of a work tile
    dim: int  # as `covered_dim` gives it
    v_dim: int
    skips_blocks: bool  # a warp group passes over the key blocks that only later groups see
    first_is_partial: bool
    always_fallback: bool  # scores may well be huge, so a first try would often be lost
    descales: bool  # Q Kᵀ is of quantised values
    folds_descale: bool  # a fixed step multiplies the descale into the exponential's own factor
    has_v_producer: bool  # one warp is too slow to load both K and V from small pages
    widens: bool  # the pages are FP8, and two more warps widen K and V
    q_stages: int
    out_through_q: bool  # there is no other room, so the output is staged in Q's buffer


class ForwardSmem(NamedTuple):
    work: Pipeline
    q: Pipeline  # the warp groups take slots in turn
    k: Pipeline
    v: Pipeline
    mask: Smem  # it has no barriers of its own, and uses those of K
    out: Smem
    ones: Smem
    unsafe: Smem  # for each slot of `work` and each row: whether the first try left the safe range
    near_end: Barriers  # the KV producer is about to need the next work tile
    idle: Barriers  # no warp ever arrives: see `_finish_first`


class ForwardArguments(NamedTuple):
    q: TmaTensor
    out: TmaTensor
    kv: TmaKV
    mask: TmaMask | None
    statistics: Statistics
    attention: Attention
    smem: ForwardSmem
