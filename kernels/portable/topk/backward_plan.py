"""The host side of top-k attention's backward pass: its configs and its launches.

| strategy | sweeps | adds atomically |
|---|---|---|
| gather, union | each tile of queries over its keys | dK and dV |
| by_keys | each tile of keys over its queries | dQ |
| two_sweeps | both | nothing, so it alone is deterministic |
"""

from dataclasses import astuple, dataclass
from itertools import islice, product
from typing import Any

from flashtune.core.call import Call, View
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Constant, Plan, Pointer, ceil_div, padded_dim
from flashtune.core.problem import Problem

from ...common.clearing import cleared
from ...common.delta import delta_argument
from ...common.tensors import Rows, rows_argument
from ..budget import fits, safe_block
from . import forward_plan
from .by_keys import KeyTiling, by_keys_kernel, key_tile_shape
from .by_queries import by_queries_kernel
from .chunks import chunk_width, tile_columns
from .forward_plan import buffers, query_tiles, smallest, sweep_footprint, two_on_an_sm
from .gradients import Saved, delta_kernel, round_kernel
from .lists import plan_lists, span_for
from .query_tiles import Operands, operands_argument, plan_tiling, tile_count
from .work import ATOMIC_COST, gathering_us, listing_bytes, union_share, units_in_sight

# Rows or keys in a step, and stages. The first that fits is taken.
_STEPS = [(64, 5), (32, 5), (64, 3), (32, 3), (32, 1), (16, 3), (16, 1)]
_SUMS_IN_L2 = 2**25  # bytes of one head's dK and dV. Past that, an addition goes to memory and back.
_ROUNDED = 4096  # elements that a program rounds

QuerySweep = forward_plan.Config


@dataclass(frozen=True)
class Config:
    strategy: str
    block_q: int
    block_k: int
    warps: int
    stages: int
    # The sweep that gives dQ under "two_sweeps", where the four sizes above are those of the sweep by keys.
    dq_strategy: str = ""
    dq_block_q: int = 0
    dq_block_k: int = 0
    dq_warps: int = 0
    dq_stages: int = 0

    @classmethod
    def of(cls, sweep: QuerySweep) -> "Config":
        return cls(*astuple(sweep)[:5])

    @property
    def query_sweep(self) -> QuerySweep | None:
        if self.strategy == "by_keys":
            return None
        return QuerySweep(*(astuple(self)[5:] if self.strategy == "two_sweeps" else astuple(self)[:5]))

    @property
    def sweeps_keys(self) -> bool:
        return self.strategy in ("by_keys", "two_sweeps")


def _by_queries_footprint(problem: Problem, sweep: QuerySweep, adds: bool) -> Footprint:
    """With `adds`, the sweep also gives dK and dV."""
    dim, v_dim = tile_columns(problem)
    footprint = sweep_footprint(problem, sweep, 2 * (2 * dim + v_dim + adds * (dim + v_dim)), dim + v_dim)
    if not adds:
        return footprint
    shared = footprint.shared_bytes + sweep.block_k * (4 * min(chunk_width(problem), 128) + 2 * sweep.block_q)
    outgrows_l2 = 4 * problem.keys * (dim + v_dim * (not problem.k_is_v)) > _SUMS_IN_L2
    added = footprint.l2_bytes / problem.item_bytes * 4 * ATOMIC_COST * (2 if outgrows_l2 else 1)
    return footprint._replace(shared_bytes=shared, l2_bytes=footprint.l2_bytes + added)


def _by_keys_footprint(problem: Problem, config: Config) -> Footprint:
    (dim, v_dim), (units, programs) = tile_columns(problem), key_tile_shape(problem, config.block_k)
    adds = config.strategy == "by_keys"
    listed = problem.queries * units_in_sight(problem) / units * union_share(problem, units)
    rows, row_bytes = problem.batch * problem.heads * listed * programs, (dim + v_dim) * problem.item_bytes
    held = config.block_k * (dim + v_dim * (not problem.k_is_v) + adds * config.block_q) * problem.item_bytes
    shared = held + buffers(config.stages, config.block_k) * config.block_q * row_bytes
    if adds:  # A chunk of dQ is staged in fp32, and a tile too short for a WGMMA keeps K in a second layout.
        shared += config.block_q * chunk_width(problem) * 4
        shared += (config.block_k < 64) * config.block_k * dim * problem.item_bytes
    flops = rows * config.block_k * 2 * (2 * dim + 2 * v_dim + adds * dim)
    moved = rows * (row_bytes + adds * 4 * dim * ATOMIC_COST) + listing_bytes(problem)
    share = 0.25 if config.block_k < 64 else 0.3 if config.block_k < 16 * config.warps else 0.5
    sizes = config.block_k, config.block_q, config.warps, config.stages
    return Footprint(*sizes, shared, share * config.block_q / (config.block_q + 8), flops=flops, l2_bytes=moved)


def _query_sweeps(problem: Problem, device: Device, adds: bool) -> list[QuerySweep]:
    """The first steps that fit each tile of queries."""

    def feasible(sweep: QuerySweep) -> bool:
        columns = tile_columns(problem)[0] + 2.5 * sweep.block_k
        accumulators = sweep.block_q * columns + adds * sweep.block_k * chunk_width(problem)
        return fits(problem, device, _by_queries_footprint(problem, sweep, adds), accumulators)

    found: list[QuerySweep] = []
    for strategy, rows, warps in query_tiles(problem, device):
        sweeps = [QuerySweep(strategy, rows, keys, warps, stages) for keys, stages in _STEPS]
        sweeps.sort(key=lambda sweep: not two_on_an_sm(_by_queries_footprint(problem, sweep, adds), device))
        found += islice(filter(feasible, sweeps), 2 if adds else 1)
    return found


def _key_sweeps(problem: Problem, device: Device, strategy: str) -> list[Config]:
    """The largest block of queries that fits each tile of keys."""

    def feasible(config: Config) -> bool:
        accumulators = config.block_k * (sum(tile_columns(problem)) + 2 * config.block_q)
        return fits(problem, device, _by_keys_footprint(problem, config), accumulators)

    found: list[Config] = []
    for keys in (128, 64, 32, 16):
        if key_tile_shape(problem, keys)[0] * problem.topk_block > keys // 2:
            warps = 8 if keys * sum(tile_columns(problem)) > 64 * 256 else 4
            sweeps = [Config(strategy, rows, keys, warps, stages) for rows, stages in _STEPS]
            sweeps.sort(key=lambda config: not two_on_an_sm(_by_keys_footprint(problem, config), device))
            found += islice(filter(feasible, sweeps), 1)
    return found


class Backward(Kernel):
    family, pass_ = "portable", "topk_backward"
    interleaves_sums = False

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        """Lengths decide their order, but not which there are, since the tuner checks each on a small problem."""
        least = smallest(problem)
        dq_sweeps = [astuple(sweep)[:5] for sweep in _query_sweeps(problem, device, False) or [least]]
        pairs = product(_key_sweeps(problem, device, "two_sweeps"), dq_sweeps)
        found = [Config(*astuple(config)[:5], *dq) for config, dq in pairs]
        if not problem.deterministic:
            found += _key_sweeps(problem, device, "by_keys")
            found += map(Config.of, _query_sweeps(problem, device, True))
        found.sort(key=lambda config: gathering_us(problem, self.footprint(problem, config), device))
        last_resort = Config("two_sweeps", least.block_k, least.block_q, least.warps, least.stages, *astuple(least)[:5])
        return [*found, last_resort]

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        sweep = config.query_sweep
        if sweep is None:
            return _by_keys_footprint(problem, config)
        by_queries = _by_queries_footprint(problem, sweep, not config.sweeps_keys)
        if not config.sweeps_keys:
            return by_queries
        by_keys = _by_keys_footprint(problem, config)
        flops = by_keys.flops + by_queries.flops * by_keys.peak_share / by_queries.peak_share
        return by_keys._replace(flops=flops, l2_bytes=by_keys.l2_bytes + by_queries.l2_bytes)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, views, plan = call.problem, call.views, Plan()
        operands, rows = operands_argument(call, plan), safe_block(problem, problem.v_dim)
        programs = problem.batch * ceil_div(problem.queries * problem.heads, rows)
        plan.add(delta_kernel, programs, delta_argument(call), operands.attention.batch, Constant(rows), operands.width)
        saved = Saved(rows_argument(views["d_out"]), *(Pointer(views[name]) for name in Saved._fields[1:]))

        span = _span(problem, config) if config.sweeps_keys and not problem.deterministic else 0
        added = ["d_q"] * (config.strategy == "by_keys") + ["d_k", "d_v"] * bool(span or not config.sweeps_keys)
        sums = {name: cleared(plan, "float32", *views[name].shape) for name in added if name in views}
        d_q, d_k, d_v = (_optional_rows(sums.get(name, views.get(name))) for name in ("d_q", "d_k", "d_v"))
        if config.sweeps_keys:
            targets = d_q if "d_q" in sums else None, d_k, d_v
            _plan_by_keys(plan, problem, config, device, operands, span, saved, *targets)
        if sweep := config.query_sweep:
            targets = (d_q, None, None) if config.sweeps_keys else (d_q, d_k, d_v)
            self.plan_by_queries(plan, problem, sweep, device, operands, saved, *targets)
        for name, view in sums.items():
            (batch, positions, heads, dim), target = view.shape, rows_argument(views[name])
            block = _ROUNDED // padded_dim(dim)
            arguments = target, rows_argument(view), positions, heads, Constant(block), Constant(self.interleaves_sums)
            plan.add(round_kernel, batch * ceil_div(positions * heads, block), *arguments)
        return plan

    def plan_by_queries(
        self, plan: Plan, problem: Problem, sweep: QuerySweep, device: Device, operands: Operands, *tensors: Any
    ) -> None:
        tiling = plan_tiling(plan, problem, operands, sweep.strategy, sweep.block_q, sweep.block_k)
        swaps = _swaps(problem, device, sweep.block_k, sweep.warps)
        options = {"warps": sweep.warps, "stages": sweep.stages, "label": problem.label}
        programs = tile_count(problem, sweep.strategy, sweep.block_q)
        plan.add(by_queries_kernel, programs, operands, tiling, *tensors, swaps, **options)


def _optional_rows(view: View | None) -> Rows | None:
    return view and rows_argument(view)


def _span(problem: Problem, config: Config) -> int:
    """It is 0 if the lists are not cut."""
    span = span_for(problem.group * union_share(problem, key_tile_shape(problem, config.block_k)[0]), problem.queries)
    return span if span < problem.queries else 0


def _swaps(problem: Problem, device: Device, rows: int, warps: int) -> Constant:
    """Whether a product that is added atomically has too few rows for its warp groups' WGMMAs."""
    return Constant(device.capability // 10 == 9 and problem.dtype != "float32" and rows < 16 * warps)


def _plan_by_keys(
    plan: Plan, problem: Problem, config: Config, device: Device, operands: Operands, span: int, *tensors: Any
) -> None:
    units, programs = key_tile_shape(problem, config.block_k)
    lists = plan_lists(plan, operands.indices, operands.attention.batch, units, True, span)
    tiling = KeyTiling(lists, *map(Constant, (units, programs, config.block_k, config.block_q, problem.group)))
    programs *= problem.batch * problem.kv_heads * lists.spans * lists.tiles
    options = {"warps": config.warps, "stages": config.stages, "label": problem.label}
    swaps = _swaps(problem, device, config.block_q, config.warps)
    plan.add(by_keys_kernel, programs, operands, tiling, *tensors, Constant(span > 0), swaps, **options)
