"""flashtune run"""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from .output import counted, remark


def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="The program and its arguments.")],
    debug: Annotated[bool, typer.Option("--debug", hidden=True)] = False,  # `main` acts on it
) -> None:
    """Run a program with its attention on flashtune's kernels.

    The program runs unchanged, as in `flashtune run -- python train.py`.
    """
    from ..integrations.switch.tally import OURS, read_counts
    from ..program import SWITCH_VARIABLE
    from ..program.run import run_program

    with tempfile.TemporaryDirectory(prefix="flashtune-run-", ignore_cleanup_errors=True) as folder:
        status = run_program(command, [SWITCH_VARIABLE], Path(folder))
        counts = read_counts(Path(folder))
    ours = counts.pop(OURS, 0)
    remark(f"flashtune ran {counted(ours, 'attention call')}, and passed on {counts.total():,}")
    for reason, count in counts.most_common():
        remark(f"  {count:,}: {reason}")
    raise typer.Exit(status)
