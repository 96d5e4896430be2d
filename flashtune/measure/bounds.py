"""What limits a problem's speed, and what lifts each limit."""

from ..core.device import Device
from ..core.plan import ceil_div
from ..core.problem import Problem
from ..hardware.cards import card_for

TENSOR_CORES, MEMORY, TILES, HOST = "tensor cores", "memory", "too few tiles", "the host"
GATHER = "gathering keys"
REMEDIES = {
    GATHER: "more query heads for each KV head, or neighbouring queries that name the same keys",
    TENSOR_CORES: "fewer scores (a window, a block mask, packing) or narrower operands",
    MEMORY: "fewer bytes: fewer KV heads, a window or an FP8 cache",
    TILES: "a larger batch, since some SMs get no tile",
    HOST: "a CUDA graph or a larger batch, since a launch takes longer than the kernel",
}
_TYPICAL_TILE = 128
_ROWS_THAT_HIDE_A_GATHER = 64
_FULL_ENOUGH = 0.75  # of the SMs


def gpu_bound(problem: Problem, device: Device, tiles: int | None = None) -> str:
    """By the card's datasheet. `tiles` are by default a typical kernel's. Decoding splits keys to fill a card."""
    if problem.topk and not problem.indexer and problem.group < _ROWS_THAT_HIDE_A_GATHER:
        return GATHER
    if tiles is None:
        rows = problem.keys if problem.pass_ == "backward" else problem.queries
        tiles = problem.batch * problem.heads * ceil_div(rows, _TYPICAL_TILE)
    if problem.pass_ != "decode" and tiles < _FULL_ENOUGH * device.sms:
        return TILES
    card = card_for(device)
    return TENSOR_CORES if problem.flops / card.tflops > 1e3 * problem.bytes_moved / card.bandwidth_gbs else MEMORY
