"""flashtune run"""

import os
import tempfile
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from .output import counted, remark


class FlashAttn(str, Enum):
    auto = "auto"
    all = "all"
    none = "none"


_FLASH_ATTN_HELP = (
    "Who finds the stand-in for flash-attn. auto: the program's own files, and libraries that you ask to use "
    "flash-attn. all: all code, with FlashAttention-3's names too. none: no one, and a real flash-attn is left alone."
)


def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="The program and its arguments.")],
    flash_attn: Annotated[FlashAttn, typer.Option(help=_FLASH_ATTN_HELP)] = FlashAttn.auto,
    debug: Annotated[bool, typer.Option("--debug", hidden=True)] = False,  # `main` acts on it
) -> None:
    """Run a program with its attention on flashtune's kernels.

    The program runs unchanged, as in `flashtune run -- python train.py`.
    """
    from ..integrations.switch import summarise
    from ..integrations.switch.tally import read_counts
    from ..program import FLASH_ATTN_VARIABLE, SWITCH_VARIABLE
    from ..program.run import run_program

    os.environ[FLASH_ATTN_VARIABLE] = flash_attn.value
    with tempfile.TemporaryDirectory(prefix="flashtune-run-", ignore_cleanup_errors=True) as folder:
        status = run_program(command, [SWITCH_VARIABLE], Path(folder))
        calls = summarise(read_counts(Path(folder)))
    with suppress(OSError):  # The terminal may be gone, and the exit status must still be the program's.
        for line in describe_calls(**calls):
            remark(line)
    raise typer.Exit(status)


def describe_calls(ran: int, passed_on: dict[str, int]) -> list[str]:
    total = f"flashtune ran {counted(ran, 'attention call')}, and passed on {sum(passed_on.values()):,}"
    return [total, *(f"  {count:,}: {reason}" for reason, count in passed_on.items())]
