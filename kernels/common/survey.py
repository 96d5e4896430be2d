"""The kernel that reads a call's metadata before a forward or a backward pass, on the device. It has three jobs.

- It copies a packed batch's offsets, in order. The tile scheduler searches them, and tiles must not overlap.
- It finds the state of each sequence's pages, so that no work tile has to read the whole block table.
- It lists the work tiles of a serving step. Most sequences of a step have so few queries that the decode pass takes
  them, and they get no tile.
"""

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.plan import Constant, Plan, Pointer, ceil_div

from .attention import Attention, attention_argument
from .faults import OFFSETS, check_order, check_pages, entries_per_step
from .kv_layout import KVLayout, kv_argument
from .pdl import has_pdl, wait_for_earlier_kernels
from .scheduler import Schedule, schedule_argument
from .sequences import Batch, boundary, element, find_sequence
from .tensors import Vector, vector_argument

# The kernel runs once and with a cold instruction cache, so its time grows with its code. Many warps keep that short.
WARPS = 16
OWN, OTHERS = tl.constexpr(16), tl.constexpr(128)  # sequences that a program ranks, and compares in a step


def with_listed_tiles(plan: Plan, call: Call, schedule: Schedule) -> Schedule:
    """For a serving step, a schedule whose tiles `plan_survey` will list. For any other call it changes nothing."""
    problem, rows = call.problem, call.views["q"].shape[1]
    if not problem.decoded_queries:
        return schedule
    slots = rows // schedule.block.value + min(problem.batch, rows // (problem.decoded_queries + 1)) + 2
    listed = Pointer(plan.scratch("int32", 1 + 2 * slots))
    return schedule._replace(tiles=slots * schedule.heads, slots=slots, listed=listed)


def plan_survey(plan: Plan, call: Call, device: Device, schedule: Schedule | None = None) -> Attention:
    """Returns the `Attention` argument of the kernels that follow. Only a packed or a paged call needs a launch."""
    problem, attention, pdl = call.problem, attention_argument(call, plan), has_pdl(device)
    given, ordered = attention.batch._replace(key_splits=None), attention.batch
    states, kv, listing = None, None, schedule if problem.decoded_queries else None
    if problem.varlen:
        ordered = ordered._replace(cu_queries=vector_argument(plan.scratch("int32", problem.batch + 1)))
    if problem.page_size:
        states = vector_argument(plan.scratch("int32", problem.batch))
        kv = kv_argument(call, device)._replace(k=None, v=None)  # type: ignore[arg-type]
    elif problem.varlen:
        ordered = ordered._replace(cu_keys=vector_argument(plan.scratch("int32", problem.batch + 1)))
    orderers = ceil_div(problem.batch + 2, OWN.value) if listing else int(problem.varlen)
    arguments = given, ordered, kv, states, listing, problem.decoded_queries, orderers, Constant(pdl)
    plan.add(survey_kernel, orderers + (problem.batch if states else 0), *arguments, warps=WARPS, pdl=pdl)
    return attention._replace(batch=ordered._replace(page_states=states))


def plan_query_tiles(plan: Plan, call: Call, device: Device, block_q: int) -> tuple[Attention, Schedule]:
    """Schedules a forward pass that has one program for each tile of `block_q` queries of each head."""
    problem = call.problem
    head_bytes = problem.keys * (problem.head_dim + problem.v_dim) * problem.kv_item_bytes // problem.group
    schedule = with_listed_tiles(plan, call, schedule_argument(call, device, "out", block_q, problem.heads, head_bytes))
    return plan_survey(plan, call, device, schedule), schedule


@triton.jit
def survey_kernel(
    given: Batch,
    ordered: Batch,
    kv: KVLayout | None,
    states: Vector | None,
    schedule: Schedule | None,
    decoded: tl.tensor,
    orderers: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """The first `orderers` programs list the tiles, and each of the others checks the pages of one sequence."""
    number = tl.program_id(0) - orderers
    wait_for_earlier_kernels(PDL)
    if given.cu_queries is not None and number < 0:
        count, disordered = check_order(given, tl.arange(0, OFFSETS))
        if schedule is not None:
            _list_tiles(schedule.listed, schedule, given, count, disordered, decoded)
        if tl.program_id(0) == 0:
            _copy_offsets(given.cu_queries, ordered.cu_queries, given.count, count, disordered)
            if given.paged is None:
                _copy_offsets(given.cu_keys, ordered.cu_keys, given.count, count, disordered)
    if kv is not None and states is not None and number >= 0:
        sequence, places = find_sequence(given, number), tl.arange(0, entries_per_step(kv.page_size))
        end = tl.where(sequence.q.length > decoded, sequence.key_end, 0)
        tl.store(states.base + number, check_pages(kv, given, sequence, sequence.key_begin, end, places))


@triton.jit
def _copy_offsets(source: Vector, target: Vector, last: tl.tensor, count: tl.tensor, disordered: tl.tensor) -> None:
    """Spare slots, from `count` on, become empty. Under disordered offsets, one faulty sequence gets every row."""
    for first in range(0, last + 1, OFFSETS):
        numbers = first + tl.arange(0, OFFSETS)
        offsets = element(source, tl.minimum(numbers, count))
        offsets = tl.where(disordered, tl.where(numbers == 0, -1, 2**31 - 1), offsets)
        tl.store(target.base + numbers, offsets, numbers <= last)


@triton.jit
def _tiles_and_keys(
    schedule: Schedule, batch: Batch, numbers: tl.tensor, count: tl.tensor, disordered: tl.tensor, decoded: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Those of the sequences as `_copy_offsets` leaves them, without waiting to read its copy.

    The rows that no sequence owns get tiles however few they are, so that they become zeros.
    """
    sequence = find_sequence(batch, tl.minimum(numbers, batch.count))
    rows = tl.where((numbers < 0) | ((numbers < count) & (sequence.q.length > decoded)), sequence.q.length, 0)
    rows = tl.where(
        numbers == batch.count, batch.queries - boundary(batch, batch.cu_queries, count, batch.queries), rows
    )
    rows = tl.where(disordered, tl.where(numbers == 0, batch.queries, 0), rows)
    return tl.cdiv(rows, schedule.block), sequence.key_end - sequence.key_begin


@triton.jit
def _list_tiles(
    listed: tl.tensor, schedule: Schedule, batch: Batch, count: tl.tensor, disordered: tl.tensor, decoded: tl.tensor
) -> None:
    """The sequences with the most keys come first, and each one's last tile first."""
    own = tl.program_id(0) * OWN + tl.arange(0, OWN) - 1
    own_tiles, own_keys = _tiles_and_keys(schedule, batch, own, count, disordered, decoded)
    before, total = tl.zeros([OWN], tl.int32), tl.zeros([], tl.int32)
    for first in range(-1, batch.count + 1, OTHERS):
        other = first + tl.arange(0, OTHERS)
        tiles, keys = _tiles_and_keys(schedule, batch, other, count, disordered, decoded)
        ties = (keys[None, :] == own_keys[:, None]) & (other[None, :] < own[:, None])
        before += tl.sum(tl.where((keys[None, :] > own_keys[:, None]) | ties, tiles[None, :], 0), 1)
        total += tl.sum(tiles)
    if tl.program_id(0) == 0:
        tl.store(listed, tl.minimum(total, schedule.slots) * schedule.heads)
    for first in range(0, tl.max(own_tiles), OWN):
        n = first + tl.arange(0, OWN)[None, :]
        slot = before[:, None] + n
        wanted = (n < own_tiles[:, None]) & (slot < schedule.slots)
        tl.store(listed + 1 + 2 * slot, own[:, None], wanted)
        tl.store(listed + 2 + 2 * slot, own_tiles[:, None] - 1 - n, wanted)
