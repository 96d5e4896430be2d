"""What a strategy has to compute and to move, which decides between them. Indices are taken to be random.

Neighbouring queries of a real model name many of the same keys, so there a union is shorter than is assumed here.
"""

from flashtune.core.device import Device
from flashtune.core.kernel import Footprint
from flashtune.core.plan import ceil_div
from flashtune.core.problem import Problem
from flashtune.core.topk_rules import candidate_pairs

ATOMIC_COST = 2  # An atomic addition takes L2 about as long as two reads.
# An SM's FLOPs in a cycle, by compute capability, and the bytes that L2 can give it.
_FLOPS, _OTHER_FLOPS, _L2_BYTES = {80: 2048, 90: 4096, 100: 8192}, 512, 25
_CYCLES_IN_A_US = 1700
_FP32_SLOWDOWN = 6


def units_in_sight(problem: Problem) -> float:
    """The units that a query could name, on average."""
    return max(candidate_pairs(problem) / max(problem.queries, 1) / problem.topk_block, 1)


def union_share(problem: Problem, members: int) -> float:
    """Of the columns in sight, the share that lie in the list of a tile with so many members."""
    return 1 - (1 - min(problem.topk / units_in_sight(problem), 1)) ** members


def listing_bytes(problem: Problem) -> float:
    """Making lists takes about as long as moving so many bytes. Each index is one atomic operation on a sector."""
    rows = problem.batch * problem.queries * (problem.kv_heads if problem.topk_per_head else 1)
    return rows * (32 * ATOMIC_COST * problem.topk + 4 * ceil_div(problem.keys, problem.topk_block))


def gathering_us(problem: Problem, footprint: Footprint, device: Device) -> float:
    """The time of a config whose footprint has its FLOPs and bytes. The two overlap only in part."""
    rate = _FLOPS.get(device.capability, _OTHER_FLOPS) * footprint.peak_share
    computing = footprint.flops * (_FP32_SLOWDOWN if problem.dtype == "float32" else 1) / rate
    moving = footprint.l2_bytes / _L2_BYTES
    return (computing**2 + moving**2) ** 0.5 / (device.sms * _CYCLES_IN_A_US)
