"""The forward pass: a program owns a tile of queries, and sweeps the keys that they see with an online softmax."""

from dataclasses import astuple, dataclass

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Constant, Plan
from flashtune.core.problem import Problem

from ..common.dropout import Dropout, dropout_argument, open_stream
from ..common.ranges import key_tiles, nth_key_tile
from ..common.schedule import Schedule, find_tile, schedule_argument
from ..common.scores import Scoring, scoring_argument
from ..common.sequences import Batch, batch_argument, find_sequence, statistic_index
from ..common.softmax import Statistics, finish_rows, statistics_argument
from ..common.tensors import Rows, address, load_tile, rows_arguments, store_tile
from .budget import fits, mask_bytes, row_widths
from .key_values import KeyValues, Queries, attend, descale_output, empty_softmax, key_values_argument


@triton.jit
def forward_kernel(
    q: Rows,
    out: Rows,
    kv: KeyValues,
    statistics: Statistics,
    batch: Batch,
    schedule: Schedule,
    scoring: Scoring,
    dropout: Dropout | None,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile = find_tile(schedule, batch, tl.program_id(0), QUERIES)
    sequence = find_sequence(batch, tile.number)
    if tile.start >= sequence.queries:
        return
    rows = tile.start + tl.arange(0, QUERIES)
    valid = rows < sequence.queries
    q_tile = load_tile(q, address(q, sequence.q_batch, sequence.q_start + rows, tile.head), valid, kv.dim)
    queries = Queries(q_tile, tile.start, tl.arange(0, QUERIES), tile.head, tile.head // batch.group)
    stream = None if dropout is None else open_stream(dropout, sequence.number * batch.heads + tile.head)

    state = empty_softmax(QUERIES, kv.v_dim)
    tiles = key_tiles(batch, sequence, tile.start, QUERIES, KEYS)
    for n in range(tiles.inner_first, tiles.inner_end):
        state = attend(state, queries, kv, batch, sequence, scoring, stream, tiles.origin + n * KEYS, KEYS, False)
    for n in range(tiles.edges):
        state = attend(state, queries, kv, batch, sequence, scoring, stream, nth_key_tile(tiles, n, KEYS), KEYS, True)

    index = statistic_index(batch, sequence, tile.head, rows)
    factor = finish_rows(statistics, scoring, tile.head, state.row_max, state.row_sum, index, valid)
    if dropout is not None:
        factor *= dropout.rescale
    result = state.out * descale_output(kv, sequence, queries.kv_head, factor)[:, None]
    store_tile(out, address(out, sequence.q_batch, sequence.q_start + rows, tile.head), result, valid, kv.v_dim)


@dataclass(frozen=True)
class Config:
    block_q: int
    block_k: int
    warps: int
    stages: int


# Large tiles reuse each key more often. The first that fits the card's SRAM is the untuned default.
CONFIGS = [
    Config(*row)
    for row in (
        (128, 64, 8, 3),
        (128, 64, 4, 3),
        (128, 128, 8, 3),
        (128, 128, 8, 2),
        (128, 64, 8, 2),
        (64, 64, 4, 3),
        (64, 64, 4, 2),
        (64, 128, 4, 2),
        (128, 32, 8, 2),
        (64, 32, 4, 2),
        (64, 32, 8, 2),
        (32, 32, 4, 2),
        (32, 32, 8, 2),
        (16, 32, 4, 2),
        (16, 16, 4, 2),
    )
]
SMALLEST = Config(16, 16, 8, 1)
MOST_CONFIGS = 8


class Forward(Kernel):
    family, pass_ = "portable", "forward"

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        def feasible(c: Config) -> bool:
            accumulators = c.block_q * (row_widths(problem)[1] + 1.25 * c.block_k)
            return fits(problem, device, self.footprint(problem, c), accumulators)

        return [*list(filter(feasible, CONFIGS))[:MOST_CONFIGS], SMALLEST]

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        (dim, v_dim), (queries, keys, warps, stages) = row_widths(problem), astuple(config)
        staged = stages * keys * (dim + v_dim) + queries * (dim + keys)
        shared = staged * problem.item_bytes + mask_bytes(problem, queries, keys, stages)
        return Footprint(queries, keys, warps, stages, shared, peak_share=0.6)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, plan = call.problem, Plan()
        head_bytes = problem.keys * (problem.head_dim + problem.v_dim) * problem.kv_item_bytes // problem.group
        schedule = schedule_argument(call, device, "q", config.block_q, problem.heads, head_bytes)
        plan.add(
            forward_kernel,
            schedule.tickets,
            *rows_arguments(call, "q", "out"),
            key_values_argument(call),
            statistics_argument(call),
            batch_argument(call, plan),
            schedule,
            scoring_argument(call),
            dropout_argument(call),
            Constant(config.block_q),
            Constant(config.block_k),
            warps=config.warps,
            stages=config.stages,
        )
        return plan
