"""The host side of the indexer: its configs and its launches. It scores a band of queries, selects, and goes on."""

from dataclasses import dataclass

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Constant, Plan, Pointer, Stride, ceil_div, padded_dim
from flashtune.core.problem import Problem

from ...common.matmul import mma_argument
from ...common.tensors import mask_argument, rows_argument
from ..budget import fits
from .index_scores import Band, Candidates, block_scores_kernel, weighted_scores_kernel
from .select import select_kernel

# The ranks of a band take as many bytes as the result, but within these bounds. A band has at least one tile.
FEWEST_BAND_BYTES, MOST_BAND_BYTES = 2**26, 2**29
_WAVES = 8  # of programs that a band is cut into, so that their uneven lengths even out
_FEWEST_STEPS = 4  # of a program
_ALIGNMENT = 16  # Every `block_k` is a multiple of this.


@dataclass(frozen=True)
class Config:
    block_q: int  # rows, each of which is one head of one query
    block_k: int
    warps: int
    stages: int


# With four warps, two programs share an SM, and one sums its heads while the other has the tensor cores.
_WEIGHTED = [Config(256, 64, 4, 2), Config(128, 64, 4, 3), Config(256, 128, 8, 3), Config(128, 128, 8, 3)]
_BLOCKS = [Config(128, 128, 8, 3), Config(128, 64, 4, 3), Config(64, 128, 4, 3)]
_SMALL = [Config(64, 64, 4, 3), Config(32, 64, 4, 2), Config(16, 64, 4, 2)]
SMALLEST = Config(16, 16, 4, 1)


class Indexer(Kernel):
    family, pass_ = "portable", "indexer"

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        def feasible(config: Config) -> bool:
            held = config.block_q * config.block_k
            if device.capability // 10 not in (9, 10):  # `mma.sync` also needs Q in registers
                held += config.block_q * padded_dim(problem.head_dim)
            is_filled = config.block_q <= max(2 * problem.queries * problem.heads - 1, 16)
            return is_filled and fits(problem, device, self.footprint(problem, config), held)

        return [*filter(feasible, (_BLOCKS if problem.topk_per_head else _WEIGHTED) + _SMALL), SMALLEST]

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        dim, sizes = padded_dim(problem.head_dim), (config.block_q, config.block_k, config.warps, config.stages)
        shared = (config.block_q + config.stages * config.block_k) * dim * problem.item_bytes
        pairs, rows = problem.batch * problem.visible_pairs, padded_dim(problem.heads, 1)
        ranks = pairs * (problem.heads / problem.topk_block if problem.topk_per_head else 1)
        moved = pairs * rows / config.block_q * dim * problem.item_bytes + 48 * ranks  # a rank is read a dozen times
        return Footprint(*sizes, shared, 0.6, flops=2 * pairs * rows * dim, l2_bytes=moved)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, views, plan = call.problem, call.views, Plan()
        tile_heads = min(padded_dim(problem.heads, 1), config.block_q)
        tile_queries, result_heads = config.block_q // tile_heads, problem.heads if problem.topk_per_head else 1
        pitch = config.block_k * max(ceil_div(ceil_div(problem.keys, problem.topk_block), config.block_k), 1)
        tiles, rows_of_a_tile = problem.batch * ceil_div(problem.queries, tile_queries), tile_queries * result_heads
        room = min(max(4 * tiles * rows_of_a_tile * problem.topk, FEWEST_BAND_BYTES), MOST_BAND_BYTES)
        bands = ceil_div(tiles, max(room // (4 * rows_of_a_tile * pitch), 1))
        band_tiles = ceil_div(tiles, bands)
        ranks = Pointer(plan.scratch("int32", band_tiles * rows_of_a_tile, pitch), aligned=True)
        most_splits = max(problem.keys // (_FEWEST_STEPS * config.block_k), 1)
        splits = min(ceil_div(_WAVES * device.sms, band_tiles), most_splits)

        candidates, result = _candidates_argument(call), mask_argument(views["indices"])
        for number in range(bands):
            count = min(band_tiles, tiles - number * band_tiles)
            band = Band(ranks, Stride(pitch, _ALIGNMENT), number * band_tiles, Constant(tile_queries))
            for first_head in range(0, problem.heads, tile_heads):
                _plan_scores(plan, call, config, band, candidates, count, splits, first_head, tile_heads)
            block, warps = _select_tile(pitch, band_tiles * rows_of_a_tile, device)
            sizes = result_heads, problem.topk, problem.topk_block
            constants = Constant(1 if problem.topk_per_head else _ALIGNMENT), Constant(block)
            plan.add(select_kernel, count * rows_of_a_tile, result, band, candidates, *sizes, *constants, warps=warps)
        return plan


def _select_tile(pitch: int, rows: int, device: Device) -> tuple[int, int]:
    """The ranks that the selection takes in one step, and its warps. Few rows need many loads in flight."""
    return (256, 1) if pitch <= 1024 else (8192, 16) if rows <= 2 * device.sms else (2048, 4)


def _candidates_argument(call: Call) -> Candidates:
    problem = call.problem
    ratio, shift = problem.compress_ratio if problem.causal else None, Stride(problem.first_position)
    return Candidates(mask_argument(call.views.get("key_range")), ratio, shift, problem.queries, problem.keys)


def _plan_scores(
    plan: Plan,
    call: Call,
    config: Config,
    band: Band,
    candidates: Candidates,
    tiles: int,
    splits: int,
    first_head: int,
    tile_heads: int,
) -> None:
    problem, (q, k) = call.problem, (rows_argument(call.views[name]) for name in "qk")
    shared = band, candidates, mma_argument(call), splits, problem.heads, first_head
    options = {"warps": config.warps, "stages": config.stages, "label": problem.label}
    if problem.topk_per_head:
        slot = min(padded_dim(problem.topk_block, 1), config.block_k)
        constants = map(Constant, (tile_heads, config.block_k, problem.topk_block, slot))
        plan.add(block_scores_kernel, tiles * splits, q, k, *shared, problem.local_blocks, *constants, **options)
    else:
        constants = map(Constant, (tile_heads, config.block_k, first_head > 0))
        weights = mask_argument(call.views["weights"])
        plan.add(weighted_scores_kernel, tiles * splits, q, k, weights, *shared, *constants, **options)
