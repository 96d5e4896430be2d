"""Lists the forward pass's work tiles in a serving step, on the device and from the real lengths.

Most sequences of a step have so few queries that the decode pass takes them. They get no tile here.
"""

import triton
import triton.language as tl

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.plan import Constant, Plan, Pointer, ceil_div

from .pdl import has_pdl, wait_for_earlier_kernels
from .scheduler import Schedule
from .sequences import Batch, find_sequence

OWN, OTHERS = tl.constexpr(16), tl.constexpr(256)  # sequences that a program ranks, and that it passes in one step


def plan_prefill_tiles(plan: Plan, call: Call, device: Device, batch: Batch, schedule: Schedule) -> Schedule:
    """For any other call it changes nothing."""
    problem, rows, pdl = call.problem, call.views["q"].shape[1], has_pdl(device)
    if not problem.decoded_queries:
        return schedule
    slots = rows // schedule.block.value + min(problem.batch, rows // (problem.decoded_queries + 1)) + 2
    listed = Pointer(plan.scratch("int32", 1 + 2 * slots))
    schedule = schedule._replace(tiles=slots * schedule.heads, slots=slots, listed=listed)
    programs = ceil_div(problem.batch + 2, OWN.value)
    plan.add(prefill_tiles_kernel, programs, listed, schedule, batch, problem.decoded_queries, Constant(pdl), pdl=pdl)
    return schedule


@triton.jit
def _tiles_and_keys(
    schedule: Schedule, batch: Batch, numbers: tl.tensor, decoded: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The rows that no sequence owns get tiles however few they are, so that they become zeros."""
    sequence = find_sequence(batch, tl.minimum(numbers, batch.count))
    taken = (numbers < 0) | (numbers == batch.count) | ((numbers < batch.count) & (sequence.q.length > decoded))
    return tl.where(taken, tl.cdiv(sequence.q.length, schedule.block), 0), sequence.key_end - sequence.key_begin


@triton.jit
def prefill_tiles_kernel(
    listed: tl.tensor, schedule: Schedule, batch: Batch, decoded: tl.tensor, PDL: tl.constexpr
) -> None:
    """The sequences with the most keys come first, and each one's last tile first."""
    wait_for_earlier_kernels(PDL)
    own = tl.program_id(0) * OWN + tl.arange(0, OWN) - 1
    own_tiles, own_keys = _tiles_and_keys(schedule, batch, own, decoded)
    before, total = tl.zeros([OWN], tl.int64), tl.zeros([], tl.int64)
    for first in range(-1, batch.count + 1, OTHERS):
        other = first + tl.arange(0, OTHERS)
        tiles, keys = _tiles_and_keys(schedule, batch, other, decoded)
        ties = (keys[None, :] == own_keys[:, None]) & (other[None, :] < own[:, None])
        before += tl.sum(tl.where((keys[None, :] > own_keys[:, None]) | ties, tiles.to(tl.int64)[None, :], 0), 1)
        total += tl.sum(tiles.to(tl.int64))
    if tl.program_id(0) == 0:  # offsets that decrease can ask for more than there is room for
        tl.store(listed, tl.minimum(total, schedule.slots).to(tl.int32) * schedule.heads)
    for first in range(0, tl.max(own_tiles), OWN):
        n = first + tl.arange(0, OWN)[None, :]
        slot = before[:, None] + n
        wanted = (n < own_tiles[:, None]) & (slot < schedule.slots)
        tl.store(listed + 1 + 2 * slot, own[:, None], wanted)
        tl.store(listed + 2 + 2 * slot, own_tiles[:, None] - 1 - n, wanted)
