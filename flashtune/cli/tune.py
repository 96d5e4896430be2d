"""flashtune tune"""

import os
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.device import Device
from ..core.errors import FlashtuneError, UsageError
from ..hardware.cards import Card
from ..hardware.emulation import VARIABLE, emulated_card
from . import tune_program as program
from .options import Config, Json, Models, Quick, TargetCard, chosen_workloads, present_gpus
from .output import counted, figure, print_json, print_table, progress, remark, say, warn

if TYPE_CHECKING:
    from ..tune.job import Target
    from ..tune.search import Outcome
    from ..workloads.expand import Workloads

_TABLE_WIDTH = 100


def tune(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="COMMAND", help="After --, a program to trace, tune and compile for.")
    ] = None,
    quick: Quick = False,
    config: Config = None,
    models: Models = None,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="Stop after this long, such as 90s or 5m.")] = None,
    card: TargetCard = None,
    device: Annotated[str | None, typer.Option(metavar="N", help="The GPU: an index, several, or `all`.")] = None,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Try every config.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Redo problems that are tuned already.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the problems.")] = False,
    as_json: Json = False,
) -> None:
    """Find the fastest right config for each problem, and store it.

    With --target, times are estimated and not measured.
    """
    from ..workloads.values import duration

    began = time.monotonic()
    try:
        budget_s = None if budget is None else duration(budget)
    except ValueError as error:
        raise UsageError(f"--budget is {budget!r}; {error}") from None
    if card is not None and device is not None:
        raise UsageError("--target estimates for a card that is not present, so it takes no --device")
    traced = None
    if command:
        program.check_usage(command, bool(config or models or quick), "tune")
        if not dry_run:
            _targets(card, device)  # it fails before the program runs, not after
        traced, workloads = program.trace_workloads(command, as_json, "tune")
        began = time.monotonic()
    else:
        workloads = chosen_workloads(config, models or [], quick)
    if dry_run:
        return _list_problems(workloads, as_json)

    targets = _targets(card, device)
    from ..tune import ranks
    from ..tune.job import Job

    job = Job(
        list(workloads.problems), budget_s or workloads.budget_s, force, exhaustive or workloads.exhaustive, began=began
    )
    total = len(job.problems) * len({target.device.name for target in targets})
    remark(f"Tuning {counted(len(job.problems), 'problem')} from {workloads.source} for {targets[0].device.name}")
    try:
        with progress("compiling, checking and timing" if card is None else "compiling", total) as advance:
            job.notify, job.on_outcome = warn, lambda outcome: advance(f"{outcome.problem}: {outcome.status}")
            results = job.run(targets)
    except KeyboardInterrupt:
        remark("Interrupted. What was finished is stored; run the same command again to go on.")
        raise typer.Exit(130) from None

    outcomes = [outcome for found in results.values() for outcome in found]
    for cause in sorted({cause for outcome in outcomes for cause in outcome.warnings}):
        count = sum(cause in outcome.warnings for outcome in outcomes)
        warn(f"{cause}, which may have spoilt {count} of the results; tune again with --force when the GPU is quiet")
    if ranks.rank() == 0:
        cards = [_card_json(device, found, workloads) for device, found in results.items()]
        saved = {"program": program.compile_and_compare(traced, results)} if traced else {}
        (print_json if as_json else _show)({"devices": cards, **saved, "seconds": round(time.monotonic() - began, 1)})
    if failed := sum(outcome.status == "failed" for outcome in outcomes):
        raise FlashtuneError(f"{failed} of {len(outcomes)} problems could not be tuned")
    if all(outcome.status == "skipped" for outcome in outcomes):
        raise FlashtuneError("every problem was skipped, so nothing was stored")


def _targets(card: Card | None, device: str | None) -> "list[Target]":
    from ..hardware.cuda import cuda_device
    from ..hardware.survey import require_compiler

    indices = [] if card else present_gpus(device)
    require_compiler()
    from ..tune import ranks
    from ..tune.benchmarker import Benchmarker
    from ..tune.job import Target

    if card is not None:
        return [Target(card.device, None)]
    if emulated_card():
        raise UsageError(
            f"{VARIABLE} is set, and an emulated card's times are not that card's; unset it, or pass --target"
        )
    if ranks.under_torchrun():
        indices = [indices[int(os.environ["LOCAL_RANK"]) % len(indices)]]
    return [Target(cuda_device(index), Benchmarker(index)) for index in (indices if device else indices[:1])]


def _list_problems(workloads: "Workloads", as_json: bool) -> None:
    from ..store.codec import problem_to_json

    if as_json:
        problems = [{"workload": name, **problem_to_json(problem)} for problem, name in workloads.problems.items()]
        return print_json({"problems": problems, "budget_s": workloads.budget_s})
    # Not as a table, which would take seconds to lay out 10,000 rows.
    width = min(max(map(len, ["workload", *workloads.problems.values()])), 40)
    say(f"{'workload':{width}}  problem (batch x length x heads x dim)", "bold")
    say("\n".join(f"{name:{width}}  {problem}" for problem, name in workloads.problems.items()))
    say(counted(len(workloads.problems), "problem"))


def _card_json(device: Device, outcomes: "list[Outcome]", workloads: "Workloads") -> dict[str, Any]:
    from ..store.codec import entry_to_json, problem_to_json
    from ..store.files import profile_path

    results = [
        {
            "workload": workloads.problems[outcome.problem],
            "case": str(outcome.problem),
            "status": outcome.status,
            "reason": outcome.reason,
            "seconds": round(outcome.seconds, 2),
            "warnings": outcome.warnings,
            **(entry_to_json(outcome.entry) if outcome.entry else {"problem": problem_to_json(outcome.problem)}),
        }
        for outcome in outcomes
    ]
    path = profile_path(device)
    return {"name": device.name, "profile": str(path) if path.exists() else None, "results": results}


def _show(report: dict[str, Any]) -> None:
    for card in report["devices"]:
        say(card["name"], "bold")
        rows = []
        for result in card["results"]:
            times = ["", "", ""]
            if "time_us" in result:
                untuned, tuned = result["untuned_us"], result["time_us"]
                times = [figure(untuned, 1), figure(tuned, 1), figure(untuned / max(tuned, 0.01), 2, "×")]
            rows.append((result["workload"], result["case"], *times, result["status"]))
        print_table(("workload", "problem", "untuned µs", "tuned µs", "gain", "status"), rows, _TABLE_WIDTH)
        for result in card["results"]:
            if result["reason"]:
                say(f"{result['status']}: {result['case']}: {result['reason']}")
            for rejection in result.get("rejected", ()) if result["status"] != "kept" else ():
                say(f"dropped for {result['case']}: {rejection}", "dim")
        if any(result.get("source") == "estimated" for result in card["results"]):
            say("Estimated times come from a cost model, not from a GPU. Tuning on the card replaces them.")
        say(f"Profile: {card['profile']}" if card["profile"] else "No profile was stored.")
    if "program" in report:
        say(program.savings_text(report["program"]), "bold")
    say(f"Done in {report['seconds']} s. `flashtune explain` shows each config.")
