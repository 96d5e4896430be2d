"""flashtune compile"""

import time
from typing import Annotated

import typer

from ..core.errors import FlashtuneError
from . import tune_program as program
from .options import Config, Json, Models, Quick, TargetCard, chosen_workloads, device_to_compile_for
from .output import counted, print_json, remark, say


def compile(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="COMMAND", help="After --, a program to trace and compile for.")
    ] = None,
    quick: Quick = False,
    config: Config = None,
    models: Models = None,
    card: TargetCard = None,
    as_json: Json = False,
) -> None:
    """Fill the kernel cache ahead of time, and tune nothing."""
    began = time.monotonic()
    if command:
        program.check_usage(command, bool(config or models or quick), "compile")
    else:
        workloads = chosen_workloads(config, models or [], quick)
    device = device_to_compile_for(card)
    from ..compiler.binary import cache_folder
    from .filling import fill_cache, likely_layouts, traced_calls

    if command:
        traced, workloads = program.trace_workloads(command, as_json, "compile")
        unseen = [row.problem for row in traced.rows if not (row.layouts or row.problem.refusal())]
        calls = [*traced_calls(traced.rows), *(call for problem in unseen for call in likely_layouts(problem))]
    else:
        calls = [call for problem in workloads.problems for call in likely_layouts(problem)]
    remark(f"Compiling for {counted(len(workloads.problems), 'problem')} from {workloads.source} for {device.name}")
    binaries, errors = fill_cache(calls, device)
    seconds, cache = round(time.monotonic() - began, 1), str(cache_folder())
    if as_json:
        print_json({"device": device.name, "cache": cache, "kernels": binaries, "errors": errors, "seconds": seconds})
    else:
        say(f"{counted(len(binaries), 'kernel')} for {device.name} in {cache}. Done in {seconds} s.")
    if errors:
        raise FlashtuneError("; ".join(errors))
