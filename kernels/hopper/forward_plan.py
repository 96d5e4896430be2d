"""The host side of the Hopper forward kernel: what it takes, its configs and its launch."""

from dataclasses import asdict, dataclass, replace

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import COUNTER, Constant, Plan, Pointer, ceil_div, padded_dim
from flashtune.core.problem import Problem

from ..common.dropout import dropout_argument
from ..common.schedule import schedule_argument
from ..common.scores import scoring_argument
from ..common.sequences import batch_argument
from ..common.softmax import statistics_argument
from ..common.tensors import per_head_argument
from .boxes import boxes_argument, key_boxes_argument, tile_width, tma_obstacle
from .copies import COMPILED_REGISTERS, Copies
from .forward import forward_kernel
from .forward_loader import Shape, Tensors
from .limits import feature_obstacle
from .operands import share_operands
from .pages import key_box, page_obstacle
from .primitives import GROUP_ROWS
from .signals import SPARE_BYTES


@dataclass(frozen=True)
class Config:
    groups: int  # warp groups, of 64 queries each
    block_k: int
    stages: int
    fixed_max: bool = True
    sums_by_product: bool = False  # row sums on the tensor cores, as a product with ones
    take_turns: bool = False  # the warp groups start their products in turn
    q_in_registers: bool = False
    polynomial_every: int = 0  # one in so many exponentials is a polynomial; 0 for none


# An SM's 64K registers, by the number of warp groups: those of a computing thread, and of the others.
REGISTERS = {2: (232, 40), 4: (112, 32)}


# By the width of a tile, best guess first. Which of them wins depends on the problem and on the compiler.
CONFIGS = {
    64: [
        Config(4, 64, 4, sums_by_product=True, polynomial_every=8),
        Config(4, 64, 4, sums_by_product=True),
        Config(2, 128, 4, sums_by_product=True, q_in_registers=True),
        Config(2, 128, 4, sums_by_product=True, q_in_registers=True, take_turns=True),
    ],
    128: [
        Config(2, 128, 2),
        Config(2, 128, 2, take_turns=True),
        Config(2, 128, 2, q_in_registers=True),
    ],
    256: [Config(2, 64, 2), Config(2, 64, 2, take_turns=True)],
}


def suits_tall_tiles(problem: Problem, device: Device) -> bool:
    """Whether tiles of 256 queries fill the card about as well as those of 128."""

    def rows_of_an_sm(rows: int) -> int:
        return rows * ceil_div(problem.batch * problem.heads * ceil_div(problem.queries, rows), device.sms)

    enough = problem.batch * problem.heads * problem.queries >= 256 * device.sms * (2 if problem.reach[1] >= 0 else 0.5)
    return enough and problem.reach[0] < 0 and rows_of_an_sm(256) <= 1.1 * rows_of_an_sm(128)


class Forward(Kernel):
    family, pass_ = "hopper", "forward"

    def rejects(self, call: Call, device: Device) -> str | None:
        problem = call.problem
        if problem.fp8_cache:
            return "it reads no FP8 cache"
        return (
            feature_obstacle(problem, largest_dim=256)
            or page_obstacle(call)
            or tma_obstacle(call, "q", "k", "v", "out")
        )

    def configs(self, problem: Problem, device: Device) -> list[Config]:
        found = CONFIGS[tile_width(problem.head_dim)]
        if not suits_tall_tiles(problem, device):
            found = sorted(found, key=lambda config: config.groups > 2)
        if problem.dropout:  # the product would see only the kept weights, and the generator keeps the FMA units busy
            found = [replace(config, sums_by_product=False, polynomial_every=0) for config in found]
        if problem.alibi and problem.reach[1] < 0:  # the first tile is the farthest, and its maximum far too low
            found = [replace(config, fixed_max=False, polynomial_every=0) for config in found]
        return list(dict.fromkeys(found))

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        rows = config.groups * GROUP_ROWS.value
        shared = 4 * tile_width(problem.head_dim) * (rows + config.stages * config.block_k)
        share = 0.9 if config.fixed_max else 0.8
        return Footprint(rows, config.block_k, 4 * config.groups, config.stages + 1, shared, share)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, views, plan = call.problem, call.views, Plan()
        width = tile_width(problem.head_dim)
        copies = Copies(config.groups, *REGISTERS[config.groups])
        tail = padded_dim(max(problem.head_dim - width // 2, 1))
        shape = Shape(
            **asdict(config),
            width=width,
            page_size=problem.page_size,
            tail=tail if width > 64 and tail < width // 2 and not config.q_in_registers else 0,
            skips=problem.reach[1] >= 0 and not config.take_turns and config.groups * GROUP_ROWS.value > config.block_k,
            # fp16 weights overflow at 2^16, and real models put a far larger score on the first token.
            seed_with_first=config.fixed_max and problem.dtype == "float16",
            out_through_q=width == 256,
        )
        box = key_box(problem.page_size, config.block_k, width)
        q, out = (boxes_argument(views[name], GROUP_ROWS.value, width, problem.varlen) for name in ("q", "out"))
        k, v = (key_boxes_argument(call, views[name], *box) for name in ("k", "v"))
        head_bytes = 4 * problem.keys * problem.head_dim // problem.group
        schedule = schedule_argument(call, device, "q", config.groups * GROUP_ROWS.value, problem.heads, head_bytes)
        plan.add(
            forward_kernel,
            min(schedule.tickets, device.sms),
            Tensors(q, k, v, out, per_head_argument(views.get("block_table"))),
            statistics_argument(call),
            batch_argument(call, plan),
            schedule,
            scoring_argument(call),
            dropout_argument(call),
            Pointer(COUNTER),
            Shape(*map(Constant, shape)),
            registers=COMPILED_REGISTERS,
            rewrites=(copies, share_operands),
            spare_shared=SPARE_BYTES,
            overlaps=True,
        )
        return plan
