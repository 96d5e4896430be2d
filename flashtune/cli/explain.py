"""flashtune explain"""

from typing import Any

from ..core.errors import FlashtuneError
from .options import Config, Json, Models, Quick, TargetCard, chosen_workloads, device_to_compile_for
from .output import figure, print_json, progress, say, size


def explain(
    quick: Quick = False,
    config: Config = None,
    models: Models = None,
    card: TargetCard = None,
    as_json: Json = False,
) -> None:
    """Say what each problem runs, what bounds it and what would help."""
    workloads = chosen_workloads(config, models or [], quick)
    device = device_to_compile_for(card)

    from ..tune.inspection import compile_ahead, inspect

    with progress("compiling", len(workloads.problems)) as advance:
        compile_ahead(workloads.problems, device, advance)
    results = []
    for problem, workload in workloads.problems.items():
        try:
            found = inspect(problem, device)
        except FlashtuneError as error:
            found = {"error": str(error)}
        results.append({"workload": workload, "case": str(problem), **found})
    (print_json if as_json else _show)({"device": device.name, "results": results})
    if failed := sum("error" in result for result in results):
        raise FlashtuneError(f"{failed} of {len(results)} problems cannot run on {device.name}")


def _origin(result: dict[str, Any]) -> str:
    if result["source"] == "default":
        return "the card's default; no stored entry fits"
    entry = "its own entry" if result["source"] == "exact" else f"the entry for {result['tuned_for']}"
    how, preposition = ("estimated", "for") if result["estimated"] else ("measured", "on")
    if result["borrowed_from"]:
        how += f" {preposition} the {result['borrowed_from']}"
    return ", ".join([entry, how, *["stale"] * result["stale"]])


def _lines(result: dict[str, Any]) -> list[tuple[str, str]]:
    if "error" in result:
        return [("error", result["error"])]
    lines = [("kernel", result["kernel"]), *(("", f"not {name}: {why}") for name, why in result["passed_over"].items())]
    lines += [("config", " ".join(f"{name}={value}" for name, value in result["config"].items()))]
    lines += [("from", _origin(result))]
    for one in filter(lambda launch: launch["main"], result["launches"]):
        memory = f"{one['registers']} registers, {one['spill_bytes']} bytes spilt, {size(one['shared_bytes'])} of SRAM"
        grid = f"{one['blocks_per_sm']} to an SM; {one['tiles']:,} tiles in {one['waves']:g} waves"
        lines += [("launch", one["name"]), ("", memory), ("", f"blocks of {one['threads']} threads, {grid}")]
    if helpers := [launch["name"] for launch in result["launches"] if not launch["main"]]:
        lines.append(("helpers", ", ".join(dict.fromkeys(helpers))))
    if result["time_us"]:
        theirs = f"; PyTorch's attention takes {figure(result['pytorch_us'], 1)} µs" if result["pytorch_us"] else ""
        verdict = ", so the switch leaves it there" if 0 < (result["pytorch_us"] or 0) < result["time_us"] else ""
        lines.append(("time", f"{figure(result['time_us'], 1)} µs{theirs}{verdict}"))
    lines += [("bound", result["bound"]), ("try", result["remedy"])]
    if not result["time_us"] or result["stale"] or result["borrowed_from"]:
        lines.append(("", "`flashtune tune` on the card, since this problem has no current measurement there"))
    tried = [f"{figure(us, 1):>8} µs  {choice}" for choice, us in result["trials"].items()]
    tried += [f"{'dropped':>11}  {reason}" for reason in result["rejected"]]
    title = "ranked" if result["estimated"] else "tried"
    return lines + [("" if number else title, line) for number, line in enumerate(tried)]


def _show(report: dict[str, Any]) -> None:
    say(report["device"], "bold")
    for result in report["results"]:
        say(f"\n{result['workload']}: {result['case']}", "bold")
        say("\n".join(f"  {title:8} {text}" for title, text in _lines(result)))
