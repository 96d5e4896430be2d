"""The steps that `-- COMMAND` adds to `flashtune tune` and to `flashtune compile`."""

import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import FlashtuneError, UsageError
from ..program import SWITCH_VARIABLE
from .output import counted, warn
from .trace import traced_workloads

if TYPE_CHECKING:
    from ..core.device import Device
    from ..trace.report import Trace
    from ..tune.search import Outcome
    from ..workloads.expand import Workloads


def check_usage(command: list[str], has_workloads: bool, verb: str) -> None:
    from ..tune.ranks import under_torchrun

    if sys.argv[-len(command) - 1 :] != ["--", *command]:
        raise UsageError(f"unexpected {command[0]!r}; put -- before a program, or --config before a workload file")
    if has_workloads:
        raise UsageError("give only one of --config, --model, --quick and a program")
    if under_torchrun():
        raise UsageError(f"every rank would start the program; run `flashtune {verb} -- torchrun ...` instead")


def trace_workloads(command: list[str], output_to_stderr: bool, verb: str) -> "tuple[Trace, Workloads]":
    """The switch is on, so that the calls it takes show their real layouts."""
    from ..trace.report import trace_program
    from ..workloads.file import read_workloads

    traced = trace_program(command, output_to_stderr, [SWITCH_VARIABLE])
    if not (text := traced_workloads(traced.rows, command)):
        raise FlashtuneError(f"the program ended with status {traced.status}, and made no attention call to {verb}")
    if traced.status:
        warn(f"the program ended with status {traced.status}; its calls until then are {verb}d")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "flashtune.yaml")).write_text(text, encoding="utf-8")
        workloads = read_workloads(path)
    workloads.source = "the program"
    return traced, workloads


def compile_and_compare(traced: "Trace", results: "dict[Device, list[Outcome]]") -> dict[str, Any]:
    """The tuner compiled for contiguous tensors. The program's own strides and results may need other binaries."""
    from ..trace.savings import savings
    from .filling import fill_cache, traced_calls

    for device in results:
        fill_cache(traced_calls(traced.rows), device)
    outcomes = next(iter(results.values()))
    return savings(traced, {outcome.problem: outcome.entry for outcome in outcomes if outcome.entry})


def savings_text(saved: dict[str, Any]) -> str:
    from ..trace.wording import duration

    steps = max(saved["steps"], 1)
    span = f"each of the {counted(steps, 'optimizer step')}" if saved["steps"] else "the whole run"
    text = f"In {span}, tuning saves {duration(saved['saved_us'] / steps)}"
    text += f" of attention's {duration(saved['attention_us'] / steps)}."
    if gain := saved["saved_over_pytorch_us"]:
        text += f" PyTorch's attention would take {duration(abs(gain) / steps)} {'more' if gain > 0 else 'less'}."
    return text
