"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.device import Device
from ..hardware.cards import CARDS, Card, known_card
from ..hardware.emulation import planned_device
from .output import console, remark

if TYPE_CHECKING:
    from ..workloads.expand import Workloads

_MAX_NOTES = 100

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Quick = Annotated[bool, typer.Option("--quick", help="Use a short built-in workload.")]
Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The workload file. By default ./flashtune.yaml, or else built-in workloads."),
]
Models = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="MODEL", help="Take the shapes from a hub name, a folder or a config.json."),
]
_TARGET_HELP = "With no GPU: plan for a card such as a100 or rtx4090."
TargetCard = Annotated[Card | None, typer.Option("--target", metavar="CARD", parser=known_card, help=_TARGET_HELP)]


def present_gpus(device: str | None) -> list[int]:
    """The chosen GPUs. If there are none, the error points to --target."""
    from ..hardware.survey import chosen_gpus

    return chosen_gpus(device or "all", f"For a card that is not here, pass --target with one of {', '.join(CARDS)}.")


def device_to_compile_for(card: Card | None) -> Device:
    """The card that --target names, or else the first GPU."""
    from ..hardware.cuda import cuda_device
    from ..hardware.survey import require_compiler

    device = card.device if card else planned_device(cuda_device(present_gpus(None)[0]))
    require_compiler()
    return device


def chosen_workloads(config: Path | None, models: list[str], quick: bool) -> "Workloads":
    """Reads the workloads, and says on stderr what was assumed."""
    from ..workloads.file import choose_workloads

    with console(stderr=True).status("reading the workloads; a model takes some seconds"):
        workloads = choose_workloads(config, models, quick)
    notes = list(dict.fromkeys(workloads.notes))
    for note in notes[:_MAX_NOTES] + [f"and {len(notes) - _MAX_NOTES:,} more"] * (len(notes) > _MAX_NOTES):
        remark(f"note: {note}")
    return workloads
