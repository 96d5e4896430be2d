"""What the roles of the backward kernel are given."""

from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ...common.attention import Attention
from ...common.gluon_base import Smem, Tiling
from ...common.scheduler import Schedule
from ...common.tensors import Rows
from ..parts.mask_loader import TmaMask
from ..parts.pipeline import Pipeline
from ..parts.tma import TmaTensor


@dataclass(frozen=True)
class BackwardTiling(Tiling):
    dim: int  # as `covered_dim` gives it
    v_dim: int
    block_k: int
    block_q: int
    stages: int
    counted: bool  # else dQ's sums are cleared before the kernel, and rounded after it: see sums.py
    # The rest are for the narrow kernel.
    lags: bool = False  # dQ is computed a step late
    frugal: bool = False  # dK and dV leave no registers for S and dP at once
    prefetches: bool = False  # the statistics are loaded while their WGMMAs run
    posts_late: bool = False  # a part of dQ is posted once the next step's first WGMMAs have started
    first_parcels: int = 1  # in the outbox of each warp group
    second_parcels: int = 1


class BackwardTensors(NamedTuple):
    q: TmaTensor
    k: TmaTensor
    v: TmaTensor
    d_out: TmaTensor
    mask: TmaMask | None
    dq_sums: tma.tensor_descriptor | gl.tensor  # the second is the wide kernel's, here and below
    d_q: TmaTensor | None  # if the last tile rounds it
    d_k: TmaTensor | Rows
    d_v: TmaTensor | Rows
    statistics: tma.tensor_descriptor  # a slot for each block of queries: see common/prepare.py
    counters: gl.tensor | None  # likewise: see sums.py
    in_turn: gl.tensor  # whether the sum's order is fixed
    by_queries: Schedule  # numbers those slots
    heads: gl.tensor  # query heads that a program sums over


class Loads(NamedTuple):
    """What the producer fills."""

    work: Pipeline
    k: Pipeline
    v: Pipeline
    q: Pipeline
    d_out: Pipeline
    statistics: Smem  # these two arrive and leave with Q
    mask: Smem


class BackwardArguments(NamedTuple):
    tensors: BackwardTensors
    loads: Loads
    attention: Attention
