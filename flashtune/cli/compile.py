"""flashtune compile"""

import time
from typing import Annotated

import typer

from ..core.errors import FlashtuneError
from . import tune_program as program
from .options import Config, Json, Models, Quick, chosen_workloads, present_gpus
from .output import counted, print_json, remark, say


def compile(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="COMMAND", help="After --, a program to trace and compile for.")
    ] = None,
    quick: Quick = False,
    config: Config = None,
    models: Models = None,
    target: Annotated[
        str | None, typer.Option(metavar="CARD", help="With no GPU: compile for a card such as a100 or rtx4090.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Fill the kernel cache ahead of time, and tune nothing."""
    from ..hardware.cards import known_card
    from ..hardware.cuda import cuda_device
    from ..hardware.emulation import planned_device
    from ..hardware.survey import require_compiler

    began, card = time.monotonic(), None if target is None else known_card(target)
    if command:
        program.check_usage(command, bool(config or models or quick), "compile")
    else:
        workloads = chosen_workloads(config, models or [], quick)
    device = card.device if card else planned_device(cuda_device(present_gpus(None)[0]))
    require_compiler()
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
