"""flashtune trace"""

import itertools
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import FlashtuneError
from .options import Json
from .output import console, print_json, print_table, say, warn

if TYPE_CHECKING:
    from ..trace.summary import Row

_MAX_WORKLOADS = 2000  # well within a workload file's limits


def trace(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="The program and its arguments.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="The workload file to write. By default a new flashtune-trace.yaml."
        ),
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as a web page.")] = None,
    as_json: Json = False,
    debug: Annotated[bool, typer.Option("--debug", hidden=True)] = False,  # `main` acts on it
) -> None:
    """Say what a program's attention costs, and what would help.

    The program runs unchanged, as in `flashtune trace -- python train.py`.
    """
    from ..trace.page import page
    from ..trace.report import report_of, trace_program

    _check_writable(output, "--output")
    if html:
        _check_writable(html, "--html")
    traced = trace_program(command, output_to_stderr=as_json)
    workloads = traced_workloads(traced.rows, command)
    names = (Path(f"flashtune-trace{f'-{n}' * (n > 1)}.yaml") for n in itertools.count(1))
    written = workloads and _write(output or next(name for name in names if not name.exists()), workloads)
    with console(stderr=True).status("timing the changes that might help; Ctrl-C skips that"):
        report = {"status": traced.status, "workload_file": written, **report_of(traced, warn)}
    if html:
        _write(html, page(report, command))
    (print_json if as_json else _show)(report)
    raise typer.Exit(traced.status)


def traced_workloads(rows: "list[Row]", command: list[str]) -> str | None:
    """The text of a workload file, if any call can be tuned. Written-out attention runs no kernel to tune."""
    from ..trace.operations import WRITTEN
    from ..workloads.writer import workload_text

    problems = [row.problem for row in rows if row.via != WRITTEN and not row.problem.refusal()][:_MAX_WORKLOADS]
    script = next((Path(word).stem for word in command if word.endswith(".py")), "traced")
    return workload_text(script, problems) if problems else None


def _check_writable(path: Path | None, option: str) -> None:
    """Before the program runs."""
    if not os.access(path.parent if path else ".", os.W_OK) or (path and path.is_dir()):
        place = path or "in the current folder"
        raise FlashtuneError(f"cannot write {place}; pass {option} with a file that can be written")


def _write(path: Path, text: str) -> str | None:
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:  # the report is worth more than the file
        warn(f"cannot write {path}: {error.strerror}")
        return None
    return str(path)


def _show(report: dict[str, Any]) -> None:
    from ..trace import wording

    say("\n" + wording.headline(report), "bold")
    if not report["shapes"]:
        return
    print_table(wording.HEADERS, (wording.cells(*numbered) for numbered in enumerate(report["shapes"], 1)))
    numbers: dict[str, list[str]] = {}
    for number, shape in enumerate(report["shapes"], 1):
        for note in wording.notes(shape):
            numbers.setdefault(note, []).append(str(number))
    say("\n" + "\n".join(f"{', '.join(which)}: {note}" for note, which in numbers.items()))
    if report["workload_file"]:
        say(f"The shapes are in {shlex.quote(report['workload_file'])}, for the --config of tune, explain and bench.")
    say("\nAdvice" if report["advice"] else "\n" + wording.without_advice(report), "bold")
    for number, advice in enumerate(report["advice"], 1):
        say(f"{number}. {advice['text']}\n   {wording.advice_detail(advice, report['steps'])}".rstrip())
