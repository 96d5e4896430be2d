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
    counted: bool  # counters order dQ's sums, so that no other kernel clears or rounds them: see dq_sums.py
    # The rest are for the narrow kernel.
    defers_dq: bool = False  # dQ is computed a step late
    low_registers: bool = False  # dK and dV leave too few registers to hold S and dP at once
    prefetches: bool = False  # the statistics are loaded while their WGMMAs run
    defers_store: bool = False  # a staged subtile of dQ is committed only once the next WGMMAs have started
    first_slots: int = 1  # staging buffers of the first warp group, and of the second
    second_slots: int = 1
    one_d_out: bool = False  # dO has a single stage, which `low_registers` frees in the middle of a step


class BackwardTensors(NamedTuple):
    q: TmaTensor
    k: TmaTensor
    v: TmaTensor
    d_out: TmaTensor
    mask: TmaMask | None
    dq_sums: tma.tensor_descriptor | gl.tensor  # the wide kernel has plain pointers, here and in `d_k` and `d_v`
    d_q: TmaTensor | None  # only if the last tile of keys rounds dQ
    d_k: TmaTensor | Rows
    d_v: TmaTensor | Rows
    statistics: tma.tensor_descriptor  # a slot for each block of queries: see common/prepare.py
    counters: gl.tensor | None  # for each block of queries too: see dq_sums.py
    deterministic: gl.tensor  # whether the tiles of keys add to dQ in a fixed order
    by_queries: Schedule  # numbers those slots
    heads: gl.tensor  # query heads that a program sums over


class Loads(NamedTuple):
    """What the producer fills."""

    work: Pipeline
    k: Pipeline
    v: Pipeline
    q: Pipeline
    d_out: Pipeline
    statistics: Smem  # this and the mask have no barriers of their own, and use those of Q
    mask: Smem


class BackwardArguments(NamedTuple):
    tensors: BackwardTensors
    loads: Loads
    attention: Attention
