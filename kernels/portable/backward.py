"""The backward pass in two sweeps, one that owns queries (dQ) and one that owns keys (dK, dV).

Each sweep recomputes the scores. That costs two more products than a single sweep, but nothing is summed with
atomics, so the result is the same on every run.
"""

from dataclasses import astuple, dataclass

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import Constant, Plan, Pointer, Stride
from flashtune.core.problem import Problem

from ..common.dropout import Dropout, dropout_argument
from ..common.head_splits import plan_splits, plan_sums, split_options, wanted_splits
from ..common.numerics import dot, round_to
from ..common.ranges import key_tiles, nth_key_tile, query_tiles
from ..common.row_terms import delta_rows, store_delta
from ..common.schedule import Schedule, find_tile, schedule_argument
from ..common.scores import Scoring, scoring_argument
from ..common.sequences import Batch, batch_argument, find_sequence, statistic_index
from ..common.tensors import Rows, address, padded, pointer_argument, rows_argument, rows_arguments, store_tile
from .budget import fits, mask_bytes, row_widths
from .gradients import Saved, Terms, load_keys, load_queries, saved_argument, score_gradients, term_addresses
from .mask_gradient import plan_mask_gradient


@triton.jit
def delta_kernel(
    out: Rows,
    d_out: Rows,
    d_lse: tl.tensor | None,
    delta: tl.tensor,
    batch: Batch,
    schedule: Schedule,
    V_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    tile = find_tile(schedule, batch, tl.program_id(0), QUERIES)
    sequence = find_sequence(batch, tile.number)
    rows = tile.start + tl.arange(0, QUERIES)
    index = statistic_index(batch, sequence, tile.head, rows)
    store_delta(out, d_out, d_lse, delta, sequence, tile.head, rows, index, V_DIM)


@triton.jit
def query_gradient_kernel(
    d_q: Rows,
    saved: Saved,
    terms: Terms,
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
    queries = load_queries(saved, batch, sequence, tile.head, tile.start, QUERIES)
    rows = tile.start + tl.arange(0, QUERIES)
    at = term_addresses(terms, batch, sequence, tile.number, tile.head, rows)
    tl.store(at, queries.row_max)
    tl.store(at + terms.stride, queries.log_sum)
    tl.store(at + 2 * terms.stride, queries.delta)

    total = tl.zeros([QUERIES, padded(saved.dim)], tl.float32)
    tiles = key_tiles(batch, sequence, tile.start, QUERIES, KEYS)
    for EDGE in tl.static_range(2):
        for n in range(tiles.edges if EDGE else tiles.count - tiles.edges):
            first = nth_key_tile(tiles, n, KEYS) if EDGE else tiles.origin + (tiles.inner_first + n) * KEYS
            keys = load_keys(saved, sequence, tile.head // batch.group, first, KEYS, EDGE)
            gradients = score_gradients(queries, keys, batch, sequence, scoring, dropout, EDGE, False)
            total = dot(round_to(gradients.d_dots, keys.k.dtype), keys.k, total)
    starts = address(d_q, sequence.q_batch, sequence.q_start + rows, tile.head)
    store_tile(d_q, starts, total * scoring.scale, rows < sequence.queries, saved.dim)


@triton.jit
def key_gradient_kernel(
    d_k: Rows | None,
    d_v: Rows | None,
    saved: Saved,
    terms: Terms,
    batch: Batch,
    schedule: Schedule,
    scoring: Scoring,
    dropout: Dropout | None,
    share: tl.tensor,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """A program sums over `share` query heads: its KV head's whole group, or a part of it."""
    tile = find_tile(schedule, batch, tl.program_id(0), KEYS, True)
    sequence = find_sequence(batch, tile.number)
    if tile.start >= sequence.keys:
        return
    keys = load_keys(saved, sequence, tile.head * share // batch.group, tile.start, KEYS, True)
    k_total = tl.zeros([KEYS, padded(saved.dim)], tl.float32)
    v_total = tl.zeros([KEYS, padded(saved.v_dim)], tl.float32)
    tiles = query_tiles(batch, sequence, tile.start, KEYS, QUERIES)
    inner = tiles.inner_end - tiles.inner_first
    for head in range(tile.head * share, (tile.head + 1) * share):
        for EDGE in tl.static_range(2):
            for n in range(tiles.end - tiles.first - inner if EDGE else inner):
                if EDGE:
                    place = tiles.first + n + tl.where(tiles.first + n < tiles.inner_first, 0, inner)
                else:
                    place = tiles.inner_first + n
                queries = load_queries(saved, batch, sequence, tl.cast(head, tl.int32), place * QUERIES, QUERIES, terms)
                gradients = score_gradients(queries, keys, batch, sequence, scoring, dropout, EDGE, True)
                if d_v is not None:
                    v_total = dot(round_to(gradients.weights, keys.k.dtype), queries.d_out, v_total)
                if d_k is not None:
                    k_total = dot(round_to(gradients.d_dots, keys.k.dtype), queries.q, k_total)
    if dropout is not None:
        v_total *= dropout.rescale
    rows = tile.start + tl.arange(0, KEYS)
    valid, row = rows < sequence.keys, sequence.k_start + rows
    if d_k is not None:
        store_tile(d_k, address(d_k, sequence.k_batch, row, tile.head), k_total * scoring.scale, valid, saved.dim)
    if d_v is not None:
        store_tile(d_v, address(d_v, sequence.k_batch, row, tile.head), v_total, valid, saved.v_dim)


@dataclass(frozen=True)
class Config:
    block_owned: int  # rows of the gradient that a program sums
    block_swept: int  # rows of the other side that it takes in one step
    warps: int
    stages: int
    apart: bool  # a sweep each for dK and dV: one more product, but half the accumulators
    split_heads: bool


SHAPES = (
    (128, 64, 8, 3, False),
    (128, 32, 8, 3, False),
    (128, 64, 8, 3, True),
    (64, 64, 4, 2, False),
    (64, 32, 4, 3, False),
    (128, 32, 8, 2, True),
    (64, 64, 4, 2, True),
    (64, 32, 4, 2, True),
    (32, 32, 4, 2, False),
    (32, 32, 4, 2, True),
    (32, 16, 8, 2, True),
    (16, 16, 4, 2, False),
)
SMALLEST = (16, 16, 8, 1, True)
MOST_SHAPES = 6


class Backward(Kernel):
    family, pass_ = "portable", "backward"

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        def feasible(shape: tuple[int, int, int, int, bool]) -> bool:
            config, widths = Config(*shape, False), row_widths(problem)
            # Besides two tiles of scores, a thread holds three statistics for each of its columns.
            accumulators = config.block_owned * ((max if config.apart else sum)(widths) + 4 * config.block_swept)
            return fits(problem, device, self.footprint(problem, config), accumulators)

        shapes = [*list(filter(feasible, SHAPES))[:MOST_SHAPES], SMALLEST]
        if problem.mask == "dense" and max(row_widths(problem)) <= 64:  # its tiles make the tall shapes slower
            shapes.sort(key=lambda shape: shape[0] != 64)
        return [Config(*shape, split) for split in split_options(problem, device) for shape in shapes]

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        owned, swept, warps, stages, apart, _ = astuple(config)
        staged = (owned + stages * swept) * sum(row_widths(problem)) + 2 * owned * swept
        shared = staged * problem.item_bytes + mask_bytes(problem, owned, swept, stages)
        return Footprint(owned, swept, warps, stages, shared, peak_share=0.37 if apart else 0.42)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, plan = call.problem, Plan()
        batch, saved = batch_argument(call, plan), saved_argument(call)
        scores = scoring_argument(call), dropout_argument(call)
        blocks = Constant(config.block_owned), Constant(config.block_swept)
        options = {"warps": config.warps, "stages": config.stages}
        row_bytes = (problem.head_dim + problem.v_dim) * problem.item_bytes

        rows = delta_rows(problem)
        schedule = schedule_argument(call, device, "q", rows, problem.heads)
        inputs = *rows_arguments(call, "out", "d_out"), pointer_argument(call.views.get("d_lse"))
        delta = Pointer(call.views["delta"])
        plan.add(delta_kernel, schedule.tickets, *inputs, delta, batch, schedule, saved.v_dim, Constant(rows))

        head_bytes = problem.keys * row_bytes // problem.group
        schedule = schedule_argument(call, device, "q", config.block_owned, problem.heads, head_bytes)
        d_q, copy = rows_argument(call.views["d_q"]), plan.scratch("float32", 3, schedule.tickets * config.block_owned)
        terms = Terms(Pointer(copy, aligned=True), Stride(copy.shape[1], 16), schedule.slots, blocks[0])
        plan.add(
            query_gradient_kernel, schedule.tickets, d_q, saved, terms, batch, schedule, *scores, *blocks, **options
        )

        parts = wanted_splits(problem, device, config.block_owned) if config.split_heads else 1
        splits = plan_splits(plan, call, parts, "float32")
        share = problem.group // splits.parts
        head_bytes = problem.queries * row_bytes * share
        schedule = schedule_argument(call, device, "k", config.block_owned, problem.heads // share, head_bytes)
        d_k, d_v = rows_argument(splits.d_k), rows_argument(splits.d_v)
        for outputs in [(d_k, None), (None, d_v)] if config.apart else [(d_k, d_v)]:
            arguments = *outputs, saved, terms, batch, schedule, *scores, share, *blocks
            plan.add(key_gradient_kernel, schedule.tickets, *arguments, **options)
        plan_sums(plan, call, splits, overlaps=False)
        plan_mask_gradient(plan, call, batch)
        return plan
