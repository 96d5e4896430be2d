"""flashtune bench -- COMMAND"""

from typing import Any

from ..bench.program import SIDES, compare, take_turns
from .output import figure, print_json, print_table, remark, say, size
from .run import describe_calls


def bench_program(command: list[str], rounds: int, as_json: bool) -> None:
    runs = take_turns(command, rounds, lambda turn: remark(f"flashtune: {turn}", "dim"))
    (print_json if as_json else _show)({"command": command, **compare(runs)})


def _show(report: dict[str, Any]) -> None:
    by_steps = report["measure"] == "step"
    lines = {
        "steady step, ms" if by_steps else "wall time, s": ("seconds", 1e3 if by_steps else 1),
        "start-up, s": ("startup_seconds", 1),
        "start-up of the first run, s": ("first_startup_seconds", 1),
    }
    rows = [(name, *(figure(unit * report[side][key], 2) for side in SIDES)) for name, (key, unit) in lines.items()]
    for name, key in (("peak GPU memory", "peak_gpu_bytes"), ("peak host memory", "peak_host_bytes")):
        if any(report[side][key] for side in SIDES):
            rows.append((name, *(size(report[side][key]) for side in SIDES)))
    print_table(("", *(f"{side} the switch" for side in SIDES)), rows)
    speedup = report["speedup"]
    noise = f"±{report['noise']:.0%} over {len(report['with']['runs'])} runs of each"
    if report["within_noise"]:
        say(f"\nNo difference: {speedup:.2f}× is within the noise, which is {noise}.", "bold")
    else:
        say(
            f"\n{report['verdict'].title()}: {speedup:.2f}× as fast with the switch. The noise is {noise}.",
            "bold",
        )
    if not by_steps:
        say("It made too few optimizer steps to time, so this is its wall time, less what the switch adds to start-up.")
    for line in describe_calls(**report["calls"]):
        say(line)
