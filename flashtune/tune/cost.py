"""A roofline model of a config's time. It orders candidates, and ranks them for a card that is not present."""

from dataclasses import replace

from ..core.kernel import Footprint
from ..core.plan import ceil_div
from ..core.problem import Problem
from ..hardware.cards import Card
from ..kernels.portable.topk.work import gathering_us

_LAUNCH_US = 4.0
_MEMORY_LATENCY_US = 1.0  # under load; by Little's law it sets the bytes that must be in flight
_BANDWIDTH_SHARE = 0.92
_FP32_SLOWDOWN = 6  # an MMA for each pair of parts
# An SM's time for a byte of shared memory and for a score, fitted to tests/data/emulated-a100.json.
_OPERAND_US, _SCORE_US = 3.7e-6, 1.6e-5


def _resident_warps(footprint: Footprint, card: Card) -> int:
    by_registers = 2**16 // (32 * footprint.warps * footprint.registers)
    return footprint.warps * max(1, min(card.device.shared_per_sm // (footprint.shared_bytes + 1024), by_registers))


def _step_us(problem: Problem, footprint: Footprint, card: Card) -> float:
    """The time of an SM for one block of scores."""
    outer, inner, backward = footprint.block_outer, footprint.block_inner, problem.pass_ == "backward"
    flops = 2 * outer * inner * (problem.head_dim + problem.v_dim) * problem.relative_flops
    mma_us = flops / (1e6 * card.tflops / card.device.sms * footprint.peak_share)
    busy = min(1.0, 0.6 + 0.05 * _resident_warps(footprint, card))
    if footprint.operand_bytes:  # `mma.sync` hides little of its operands' loads, or of the softmax
        other_us = footprint.operand_bytes * _OPERAND_US + outer * inner * _SCORE_US * (2 if backward else 1)
        return mma_us + other_us / busy
    reuse = outer / (outer + 24) * inner / (inner + 12) * (128 + 24) / 128
    slowdown = _FP32_SLOWDOWN if problem.dtype == "float32" else 1
    return mma_us * slowdown / (reuse * busy * min(1.0, 0.55 + 0.2 * footprint.stages))


def _sweep_us(problem: Problem, footprint: Footprint, card: Card) -> float:
    outer, rows = footprint.block_outer, problem.keys if problem.pass_ == "backward" else problem.queries
    # Partial blocks are computed whole, and starting and finishing a tile costs about one more step.
    edges = sum(size >= 0 for size in problem.window_size)
    steps = (problem.visible_pairs / rows + edges * outer / 2) / footprint.block_inner + 1.5
    tiles = problem.batch * problem.heads * ceil_div(rows, outer)
    return ceil_div(tiles, card.device.sms) * steps * _step_us(problem, footprint, card)


def _stream_us(problem: Problem, footprint: Footprint, card: Card) -> float:
    row_bytes = (problem.head_dim + problem.v_dim) * problem.kv_item_bytes
    ahead = max(footprint.stages - 1, 0.5) * footprint.block_inner * row_bytes
    in_flight = ahead * footprint.programs_per_sm * card.device.sms
    rate = 1e3 * card.bandwidth_gbs * _BANDWIDTH_SHARE
    supply = in_flight / _MEMORY_LATENCY_US * footprint.peak_share
    return problem.bytes_moved / rate * (1 + (rate / supply) ** 4) ** 0.25 + 0.5 * footprint.programs_per_sm


def estimate_us(problem: Problem, footprint: Footprint, card: Card, spill_bytes: int = 0) -> float:
    if problem.topk:
        busy_us = gathering_us(problem, footprint, card.device)
    elif problem.pass_ == "decode":
        busy_us = _stream_us(problem, footprint, card)
    elif problem.step:
        kinds = (replace(problem, batch=count, queries=q, keys=k, step=()) for count, q, k in problem.step)
        prefills = sum(_sweep_us(kind, footprint, card) for kind in kinds if kind.queries > problem.decoded_queries)
        busy_us = prefills + problem.bytes_moved / (1e3 * card.bandwidth_gbs)
    else:
        busy_us = max(_sweep_us(problem, footprint, card), problem.bytes_moved / (1e3 * card.bandwidth_gbs))
    return _LAUNCH_US + busy_us * (1 + max(spill_bytes - 64, 0) / 1000)
