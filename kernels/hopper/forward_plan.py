"""The host side of the Hopper forward kernel: what it takes, its configs and its launch."""

from dataclasses import asdict, dataclass, replace

from flashtune.core.call import Call
from flashtune.core.device import Device
from flashtune.core.kernel import Footprint, Kernel
from flashtune.core.plan import COUNTER, Constant, Plan, Pointer
from flashtune.core.problem import Problem

from ..common.dropout import dropout_argument
from ..common.schedule import schedule_argument
from ..common.scores import scoring_argument
from ..common.sequences import batch_argument
from ..common.softmax import statistics_argument
from ..common.tensors import per_head_argument
from .boxes import boxes_argument, key_boxes_argument, tile_width, tma_obstacle
from .forward import forward_kernel
from .forward_loader import Shape, Tensors
from .limits import feature_obstacle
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
    take_turns: bool = True  # the warp groups start their products in turn
    q_in_registers: bool = False
    polynomial_every: int = 0  # one in so many exponentials is a polynomial; 0 for none


# By the width of a tile, best guess first. Which of them wins depends on the length and on the compiler.
CONFIGS = {
    64: [
        Config(2, 128, 3, sums_by_product=True, q_in_registers=True),
        Config(2, 128, 3, sums_by_product=True, q_in_registers=True, take_turns=False),
        Config(2, 128, 3, sums_by_product=True),
        Config(3, 128, 3, sums_by_product=True, take_turns=False, polynomial_every=8),
        Config(3, 128, 3),
    ],
    128: [
        Config(2, 128, 2),
        Config(2, 128, 2, take_turns=False),
        Config(2, 128, 2, q_in_registers=True),
        Config(2, 128, 2, q_in_registers=True, take_turns=False),
    ],
    256: [Config(2, 64, 2), Config(2, 64, 2, take_turns=False)],
}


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
        if problem.dropout:  # the product would see only the kept weights, and the generator needs registers
            found = [replace(config, sums_by_product=False) for config in found if config.groups == 2]
        if problem.alibi and problem.reach[1] < 0:  # the first tile is the farthest, and its maximum far too low
            found = [replace(config, fixed_max=False, polynomial_every=0) for config in found]
        return found

    def footprint(self, problem: Problem, config: Config) -> Footprint:
        rows = config.groups * GROUP_ROWS.value
        shared = 4 * tile_width(problem.head_dim) * (rows + config.stages * config.block_k)
        share = 0.9 if config.fixed_max else 0.8
        return Footprint(rows, config.block_k, 4 * config.groups, config.stages + 1, shared, share)

    def plan(self, call: Call, config: Config, device: Device) -> Plan:
        problem, views, plan = call.problem, call.views, Plan()
        width = tile_width(problem.head_dim)
        # An SM's 64K registers: every warp group gets `at_launch` a thread, and the loader's then gives most away.
        at_launch, registers, loader_registers = {2: (168, 232, 40), 3: (128, 160, 32)}[config.groups]
        shape = Shape(
            **asdict(config),
            width=width,
            page_size=problem.page_size,
            # fp16 weights overflow at 2^16, and real models put a far larger score on the first token.
            seed_with_first=config.fixed_max and problem.dtype == "float16",
            out_through_q=width == 256,
            registers=registers,
            loader_registers=loader_registers,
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
            registers=at_launch,
            spare_shared=SPARE_BYTES,
            overlaps=True,
        )
        return plan
