"""The host side of top-k attention's forward pass: its configs and its launches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Constant, Plan, ceil_div, padded_dim
from flashtune.core.problem import Problem

from ...common.matmul import uses_limbs
from ...common.softmax import statistics_argument
from ...common.tensors import rows_argument
from ..budget import fits
from .chunks import tile_columns
from .forward import forward_kernel
from .forward_by_keys import fits_a_band, plan_forward_by_keys
from .lists import MOST_MEMBERS
from .partials import plan_combine, plan_partials
from .query_tiles import operands_argument, plan_tiling, tile_count, tile_shape
from .work import gathering_us, listing_bytes, union_share, units_in_sight

# Keys in a step, and stages. Only with five does a block's load overlap the arithmetic of the block before it.
_STEPS = [(64, 5), (128, 5), (32, 5), (64, 3), (32, 3), (16, 3)]
_FP32_STEPS = [(32, 3), (16, 3)]
_FEWEST_STEPS = 2  # of a split
_MOST_SPLITS = 32
_SMALLEST_OWNED_BLOCK = 32  # of keys, for which a program of its own is worth a partial result


@dataclass(frozen=True)
class Config:
    strategy: str  # "gather", "union" or "by_keys"
    block_q: int  # rows, each of which is one head of one query
    block_k: int
    warps: int
    stages: int  # as Triton counts them: see `buffers`
    swap_ab: bool = False


def smallest(problem: Problem) -> Config:
    """It fits any card. The widest fp32 rows go to the FMA units, which take tiles of fewer than 16."""
    return Config("gather", 4 if problem.dtype == "float32" and not uses_limbs(problem) else 16, 16, 8, 1)


def buffers(stages: int, mma_rows: int) -> int:
    """The gathered blocks in shared memory. Half the stages wait for indices, and a WGMMA holds one block more."""
    return max((stages - 1) // 2 + (mma_rows >= 64), 1)


def two_on_an_sm(footprint: Footprint, device: Device) -> bool:
    """A tile that is too short for a WGMMA hides its gathers best behind another program, and not behind stages."""
    is_flat = footprint.block_outer < 64 and footprint.block_inner >= 32
    return is_flat and 2 * (footprint.shared_bytes + 2048) <= device.shared_per_sm


def query_tiles(problem: Problem, device: Device) -> Iterator[tuple[str, int, int]]:
    """The strategy, rows and warps of each tile of queries that is worth a try, in either pass."""
    dim, v_dim = tile_columns(problem)
    held = dim if problem.pass_ == "backward" else v_dim
    if problem.dtype == "float32":
        most = 32 if max(dim, v_dim) <= 128 else 16
    elif device.capability // 10 in (9, 10):
        most = 128 if held <= 256 else 64
    else:  # `mma.sync` also needs Q in registers
        most = 128 if held <= 128 else 64 if held <= 256 else 16

    def warps(rows: int) -> int:
        return 8 if rows == 128 or rows * held > 64 * 256 else 4

    gathered = min(padded_dim(problem.group), most)
    yield "gather", gathered, warps(gathered)
    for rows in dict.fromkeys(min(rows, most, padded_dim(MOST_MEMBERS * problem.group)) for rows in (128, 64)):
        if rows >= 2 * problem.group and problem.queries > 1:
            yield "union", rows, warps(rows)


def sweep_footprint(problem: Problem, config: Config, flops_of_a_pair: int, held_columns: int) -> Footprint:
    """Of a tile of queries that keeps `held_columns` of each row in shared memory, and sweeps its keys."""
    dim, v_dim = tile_columns(problem)
    key_bytes = (dim + v_dim * (not problem.k_is_v)) * problem.item_bytes
    queries, _ = tile_shape(problem, config.strategy, config.block_q)
    swept = units_in_sight(problem) * union_share(problem, queries) * problem.topk_block + config.block_k
    keys = tile_count(problem, config.strategy, config.block_q) * swept
    held = config.block_q * (held_columns + config.block_k) * problem.item_bytes
    shared = (
        held + buffers(config.stages, config.block_k if config.swap_ab else config.block_q) * config.block_k * key_bytes
    )
    # Two warp groups that share 64 rows both compute all their scores.
    share = 0.3 if config.block_q < 64 else 0.35 if config.block_q < 16 * config.warps else 0.55
    share *= config.block_k / (config.block_k + 8)
    moved = keys * key_bytes + (listing_bytes(problem) if queries > 1 else 0)
    sizes = config.block_q, config.block_k, config.warps, config.stages
    return Footprint(*sizes, shared, share, flops=keys * config.block_q * flops_of_a_pair, l2_bytes=moved)


def _by_keys_configs(problem: Problem) -> list[Config]:
    if problem.topk_block < _SMALLEST_OWNED_BLOCK or problem.dtype == "float32":
        return []
    blocks = dict.fromkeys(min(padded_dim(problem.topk_block), most) for most in (128, 64))
    tiles = (64, 4, 3), (64, 4, 5), (128, 8, 5)  # The first leaves room for two programs on an SM.
    fitting = [keys for keys in blocks if fits_a_band(problem, keys)]
    return [Config("by_keys", rows, keys, warps, stages) for keys in fitting for rows, warps, stages in tiles]


def _by_keys_footprint(problem: Problem, config: Config) -> Footprint:
    (dim, v_dim), parts = tile_columns(problem), ceil_div(problem.topk_block, config.block_k)
    rows = problem.batch * problem.heads * problem.queries * min(problem.topk, units_in_sight(problem)) * parts
    blocks = problem.batch * problem.kv_heads * ceil_div(problem.keys, config.block_k)
    held, staged = config.block_k * (dim + v_dim), config.block_q * (buffers(config.stages, 64) * dim + v_dim)
    # A partial result goes to memory and back, which has about half of L2's bandwidth. Each block has a program.
    moved = (rows * (dim + 4 * v_dim) + blocks * held) * problem.item_bytes + listing_bytes(problem)
    sizes = config.block_k, config.block_q, config.warps, config.stages, (held + staged) * problem.item_bytes
    return Footprint(*sizes, 0.45, flops=rows * config.block_k * 2 * (dim + v_dim), l2_bytes=moved)


class Forward(Kernel):
    family, pass_ = "portable", "topk_forward"

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        def feasible(config: Config) -> bool:
            accumulators = config.block_q * (tile_columns(problem)[1] + 1.25 * config.block_k)
            return fits(problem, device, self.footprint(problem, config), accumulators)

        found: list[Config] = []
        for strategy, rows, warps in query_tiles(problem, device):
            steps = _FP32_STEPS if problem.dtype == "float32" else _STEPS
            plain = [Config(strategy, rows, keys, warps, stages) for keys, stages in steps]
            swaps = device.capability // 10 == 9 and rows < 64 and problem.dtype != "float32"
            fitting = list(filter(feasible, [replace(plain[0], swap_ab=True)] * swaps + plain))
            found += sorted(fitting, key=lambda c: not two_on_an_sm(self.footprint(problem, c), device))[: 3 + swaps]
        found += islice(filter(feasible, _by_keys_configs(problem)), 3)
        firsts = {(config.strategy, config.block_q): config for config in reversed(found)}
        times = {tile: gathering_us(problem, self.footprint(problem, one), device) for tile, one in firsts.items()}
        return [*sorted(found, key=lambda config: times[config.strategy, config.block_q]), smallest(problem)]

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        if config.strategy == "by_keys":
            return _by_keys_footprint(problem, config)
        dim, v_dim = tile_columns(problem)
        return sweep_footprint(problem, config, 2 * (dim + v_dim), dim)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, plan = call.problem, Plan()
        options = {"warps": config.warps, "stages": config.stages, "label": problem.label}
        if config.strategy == "by_keys":
            return plan_forward_by_keys(call, config.block_q, config.block_k, **options)
        operands, tiles = operands_argument(call, plan), tile_count(problem, config.strategy, config.block_q)
        tiling = plan_tiling(plan, problem, operands, config.strategy, config.block_q, config.block_k)
        resident = min(max(device.shared_per_sm // (self.footprint(problem, config).shared_bytes + 2048), 1), 2)
        steps = ceil_div(problem.topk * problem.topk_block, config.block_k)
        count = 1 if call.invariant else min(resident * device.sms // tiles, steps // _FEWEST_STEPS, _MOST_SPLITS)
        splits = plan_partials(plan, problem, "float32", problem.batch, problem.queries, count) if count > 1 else None
        results = rows_argument(call.views["out"]), statistics_argument(call)
        plan.add(
            forward_kernel,
            tiles * max(count, 1),
            operands,
            tiling,
            *results,
            splits,
            Constant(config.swap_ab),
            **options,
        )
        if splits:
            plan_combine(plan, call, operands.attention, splits, problem.batch)
        return plan
