"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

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


def present_gpus(device: str | None) -> list[int]:
    """The chosen GPUs. If there are none, the error points to --target."""
    from ..hardware.cards import CARDS
    from ..hardware.survey import chosen_gpus

    return chosen_gpus(device or "all", f"For a card that is not here, pass --target with one of {', '.join(CARDS)}.")


def chosen_workloads(config: Path | None, models: list[str], quick: bool) -> "Workloads":
    """Reads the workloads, and says on stderr what was assumed."""
    from ..workloads.file import choose_workloads

    with console(stderr=True).status("reading the workloads; a model takes some seconds"):
        workloads = choose_workloads(config, models, quick)
    notes = list(dict.fromkeys(workloads.notes))
    for note in notes[:_MAX_NOTES] + [f"and {len(notes) - _MAX_NOTES:,} more"] * (len(notes) > _MAX_NOTES):
        remark(f"note: {note}")
    return workloads
