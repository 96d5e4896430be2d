"""The host side of the Hopper forward kernel: what it takes, its configs and its launch."""

from dataclasses import asdict, dataclass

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
    fixed_max: bool
    row_sums: str  # "product" with a matrix of ones, or in registers "early" or "late"
    take_turns: bool
    q_in_registers: bool
    polynomial_every: int  # one in so many exponentials is a polynomial; 0 for none
    joins_tiles: bool  # start a tile under the last product of the one before
    nap: bool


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
        width = tile_width(problem.head_dim)
        found = []
        G = {
            64: [
                (2, 128, 3, True, "product", True, False, 0, True, True),
                (2, 128, 3, True, "product", True, True, 0, False, True),
                (2, 128, 3, True, "product", False, True, 0, False, True),
                (2, 128, 3, True, "product", True, False, 0, True, False),
                (3, 128, 3, True, "product", False, False, 8, True, True),
                (3, 128, 3, True, "product", False, False, 8, False, True),
            ],
            128: [(2, 128, 2, True, "late", True, q, 0, j, True) for q in (True, False) for j in (True, False)]
            + [
                (2, 128, 2, True, "late", True, False, 0, False, False),
                (2, 128, 2, True, "late", False, True, 0, False, True),
                (2, 128, 2, True, "late", False, False, 0, False, True),
                (2, 128, 2, True, "early", True, False, 0, False, True),
            ],
            256: [(2, 64, 2, f, "late", True, False, 0, False, True) for f in (True, False)],
        }
        for c in G[width]:
            c = list(c)
            if problem.dropout:
                c[4] = "early"
            if problem.alibi:
                c[3] = False
                c[7] = 0
            found.append(Config(*c))
        return list(dict.fromkeys(found))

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
