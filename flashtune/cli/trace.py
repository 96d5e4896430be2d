"""flashtune trace"""

import itertools
import os
import shlex
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.errors import FlashtuneError
from .options import Json
from .output import figure, print_json, print_table, say, warn

if TYPE_CHECKING:
    from ..core.problem import Problem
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
    as_json: Json = False,
    debug: Annotated[bool, typer.Option("--debug", hidden=True)] = False,  # `main` acts on it
) -> None:
    """Report a program's attention calls, and save them for `tune`.

    The program runs unchanged, as in `flashtune trace -- python train.py`.
    """
    from ..program import TRACE_VARIABLE
    from ..program.run import run_program
    from ..trace.summary import summarise

    if not os.access(output.parent if output else ".", os.W_OK) or (output and output.is_dir()):
        raise FlashtuneError(
            f"cannot write {output or 'in the current folder'}; pass --output with a file that can be written"
        )
    with tempfile.TemporaryDirectory(prefix="flashtune-trace-", ignore_cleanup_errors=True) as folder:
        status = run_program(command, TRACE_VARIABLE, Path(folder), output_to_stderr=as_json)
        rows = summarise(Path(folder))

    problems = [row.problem for row in rows if not row.problem.refusal()][:_MAX_WORKLOADS]
    written = _write_workloads(problems, command, output) if problems else None
    report = {"status": status, "workload_file": written, "shapes": _shapes(rows)}
    (print_json if as_json else _show)(report)
    raise typer.Exit(status)


def _write_workloads(problems: "list[Problem]", command: list[str], output: Path | None) -> str | None:
    from ..workloads.writer import workload_text

    names = (Path(f"flashtune-trace{f'-{n}' * (n > 1)}.yaml") for n in itertools.count(1))
    output = output or next(name for name in names if not name.exists())
    script = next((Path(word).stem for word in command if word.endswith(".py")), "traced")
    try:
        output.write_text(workload_text(script, problems), encoding="utf-8")
    except OSError as error:  # the report is worth more than the file
        warn(f"cannot write {output}: {error.strerror}")
        return None
    return str(output)


def _ceilings(rows: "list[Row]") -> dict[str, Any]:
    """Measured for each kind of card that was used, now that the program has ended."""
    wanted, found = {row.device.name for row in rows if row.device and row.samples}, {}
    if wanted:
        import torch

        from ..hardware.cuda import cuda_device, device_count
        from ..measure.ceilings import measure_ceilings

        for name, index in {cuda_device(index).name: index for index in range(device_count())}.items():
            try:
                if name in wanted:
                    found[name] = measure_ceilings(torch.device("cuda", index))
            except Exception as error:  # the report is worth more than this column
                warn(f"cannot measure the roofline of {name}: {error}")
    return found


def _shapes(rows: "list[Row]") -> list[dict[str, Any]]:
    from statistics import median

    from ..store.codec import problem_to_json

    ceilings, shapes = _ceilings(rows), []
    for row in rows:
        card = row.device.name if row.device else "cpu"
        shares = [ceilings[card].floor_us(*work)[0] / max(us, 1e-3) for us, *work in row.samples if card in ceilings]
        shapes.append(
            {
                "case": str(row.problem),
                "problem": problem_to_json(row.problem),
                "lengths_rounded_up": row.grouped,
                "via": row.via,
                "device": card,
                "calls": row.calls,
                "gpu_time_us": row.total_us,
                "share_of_roofline": median(shares) if shares else None,
                "tuned": row.coverage,
            }
        )
    return shapes


def _show(report: dict[str, Any]) -> None:
    if not report["shapes"]:
        return say("\nflashtune trace saw no call to flashtune, scaled_dot_product_attention or flex_attention.")
    rows = [
        (
            shape["case"] + " (or shorter)" * shape["lengths_rounded_up"],
            shape["via"],
            figure(shape["calls"]),
            figure(shape["gpu_time_us"] and shape["gpu_time_us"] / 1e3, 2),
            figure(shape["share_of_roofline"] and 100 * shape["share_of_roofline"], 0, "%"),
            shape["tuned"] or "",
        )
        for shape in report["shapes"]
    ]
    say(f"\nAttention calls on {', '.join(dict.fromkeys(shape['device'] for shape in report['shapes']))}", "bold")
    print_table(("shape", "via", "calls", "GPU ms", "of roofline", "tuned entry"), rows)
    if report["workload_file"]:
        say(f"Next: flashtune tune --config {shlex.quote(report['workload_file'])}")
