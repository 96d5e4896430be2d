"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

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
