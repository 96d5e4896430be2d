"""Estimates of what a tile shape needs of an SM, to bound the configs before any is compiled."""

from collections.abc import Callable
from typing import TypeVar

from flashtune.core.device import Device
from flashtune.core.kernel import Footprint
from flashtune.core.plan import padded_dim
from flashtune.core.problem import Problem

ACCUMULATOR_REGISTERS = 208  # of a thread's 255; addresses and statistics take the rest
_BLACKWELL_REGISTERS = 160  # for accumulators; on a B200, configs that hold more spill hundreds of bytes

Config = TypeVar("Config")


def row_widths(problem: Problem) -> tuple[int, int]:
    """Returns the columns of a tile of Q or K, and those of a tile of V."""
    return problem.head_dim if problem.is_latent else padded_dim(problem.head_dim), padded_dim(problem.v_dim)


def fits(problem: Problem, device: Device, footprint: Footprint, accumulators: float) -> bool:
    """Whether a config fits an SM. `accumulators` counts the fp32 values that a program keeps in registers."""
    if problem.dtype == "float32":  # the operands pass through registers too
        accumulators *= 4
    in_registers = accumulators <= ACCUMULATOR_REGISTERS * 32 * footprint.warps
    return in_registers and footprint.shared_bytes + 2048 <= device.shared_per_block


def spills(device: Device, warps: int, accumulators: float) -> bool:
    """Whether a config that fits would spill registers on this card, and so should be tried after the others."""
    return device.capability // 10 == 10 and accumulators > _BLACKWELL_REGISTERS * 32 * warps


def safe_block(problem: Problem, dim: int) -> int:
    """Rows of a square tile that fits any card, for the kernels that have no config."""
    return 64 if dim <= 256 and problem.dtype != "float32" else 16


def limb_bytes(problem: Problem, held: int, inner: int, stages: int) -> int:
    """Returns the shared bytes for fp32 limbs: `held` values stay, and blocks of `inner` rows land as fp32 first."""
    widths = row_widths(problem)
    return 6 * held + 4 * (stages - 1) * inner * sum(widths) + 6 * inner * max(widths)


def fp32_configs(
    problem: Problem, device: Device, tables: dict[str, dict[int, list[Config]]], footprint: Callable[..., Footprint]
) -> list[Config]:
    """Picks fp32 configs from `tables`, which are by where an MMA reads its operands, then by the width of a row.

    `mma.sync` needs all three limbs of each operand in registers, where the larger tiles would spill by the kilobyte.
    """
    table = tables["shared" if device.capability // 10 in (9, 10) else "registers"]
    listed = next(configs for width, configs in table.items() if width >= max(row_widths(problem)))
    fitting = [config for config in listed if fits(problem, device, footprint(problem, config), 0)]
    rows = problem.keys if problem.pass_ == "backward" else problem.queries
    return sorted(fitting, key=lambda config: footprint(problem, config).block_outer > max(rows, 64))


def mask_bytes(problem: Problem, rows: int, columns: int, stages: int) -> int:
    """A dense mask is staged like K and V, and may be fp32."""
    return rows * columns * 4 * stages if problem.mask == "dense" else 0
