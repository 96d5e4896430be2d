"""Runs a program under the recorder, and says what it saw as JSON (docs/trace.md)."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import TYPE_CHECKING, Any, NamedTuple

from ..measure.bounds import HOST, gpu_bound
from ..program import TRACE_VARIABLE
from ..program.run import run_program
from ..store.codec import problem_to_json
from .advice import MOST_SHAPES, Advice, advise, switch_refusal
from .operations import WRITTEN, scores_bytes
from .remedies import remedy
from .summary import OURS, SPIN_US, Row, most_costly_first, summarise
from .utilization import Utilization, sampling

if TYPE_CHECKING:
    from ..measure.ceilings import Ceilings


class Trace(NamedTuple):
    status: int
    rows: list[Row]
    steps: int
    utilization: Utilization

    @property
    def attention_us(self) -> float:
        return sum(row.total_us or 0 for row in self.rows)

    @property
    def program_us(self) -> float | None:
        """The time in which its GPUs ran any kernel, but for the recorder's spins."""
        used = {uuid for row in self.rows for uuid in row.uuids}
        busy_us = self.utilization.busy_us(tick for tick in self.utilization if tick[0] in used)
        return busy_us and max(busy_us - SPIN_US * sum(len(row.samples) for row in self.rows), self.attention_us)


def trace_program(command: list[str], output_to_stderr: bool, also: Sequence[str] = ()) -> Trace:
    """`also` are more of the variables that `run_program` takes."""
    with tempfile.TemporaryDirectory(prefix="flashtune-trace-", ignore_cleanup_errors=True) as folder:
        with sampling() as utilization:
            status = run_program(command, [TRACE_VARIABLE, *also], Path(folder), output_to_stderr)
        return Trace(status, *summarise(Path(folder)), utilization)


def _passed_over(row: Row) -> dict[str, str]:
    if row.via in (OURS, WRITTEN):
        return {name: reason for layout in row.layouts for name, reason in layout.passed_over.items()}
    unsaid = "the switch left it alone; `flashtune run` says why" if row.switched else "the switch is off"
    reasons = {OURS: "the program asks for the math back end" if row.asks_for_math else switch_refusal(row) or unsaid}
    if row.via in ("sdpa efficient", "sdpa math") and row.device:
        if row.problem.mask != "none":
            reasons["sdpa fa2"] = "it takes no mask"
        elif row.problem.item_bytes > 2:
            reasons["sdpa fa2"] = "it takes only fp16 and bf16"
    return reasons


def _written(row: Row) -> dict[str, Any]:
    replayed = row.replayed
    return {
        "lines": list(dict.fromkeys(line for _, line in row.callers)),
        "scores_bytes": scores_bytes(row.problem),
        "peak_bytes": replayed and round(replayed.written_bytes),
        "fused_peak_bytes": replayed and round(replayed.fused_bytes),
        "fused_gpu_time_us": replayed and (row.total_us or 0) * replayed.fused_us / replayed.written_us,
        "replacement": remedy("fuse", row),
    }


def _shape(row: Row, ceilings: "Ceilings | None", program_us: float | None) -> dict[str, Any]:
    samples = [(max(us, 1e-3), flops, moved) for us, flops, moved in row.samples if moved]
    shares = [ceilings.floor_us(*work)[0] / us for us, *work in samples if ceilings]
    return {
        "case": str(row.problem),
        "problem": problem_to_json(row.problem),
        "lengths_rounded_up": row.grouped,
        "via": row.via,
        "device": row.device.name if row.device else "cpu",
        "calls": row.calls,
        "gpu_time_us": row.total_us,
        "share_of_roofline": median(shares) if shares else None,
        "tuned": row.coverage,
        "call_sites": row.call_sites,
        "kernel": ", ".join(dict.fromkeys(layout.choice.partition(" ")[0] for layout in row.layouts)) or row.via,
        "passed_over": _passed_over(row),
        "share_of_gpu_time": row.total_us / program_us if row.total_us and program_us else None,
        "bound": row.device and (HOST if row.waits_for_the_host else gpu_bound(row.problem, row.device)),
        "tflops": median(flops / us / 1e6 for us, flops, _ in samples) if samples else None,
        "flops_per_byte": median(flops / moved for _, flops, moved in samples) if samples else None,
        "repeated_reads": fmean(step.repeated for step in row.steps) if row.steps else None,
        "written": _written(row) if row.via == WRITTEN else None,
    }


def _advice(advice: Advice, is_timed: bool) -> dict[str, Any]:
    return {
        "kind": advice.kind,
        "text": advice.text,
        "saves_us": advice.saves if is_timed else None,
        "measured": advice.measured,
        "call_sites": list(dict.fromkeys(site for row in advice.rows for site in row.call_sites)),
        "cases": [str(row.problem) for row in advice.rows],
    }


def report_of(trace: Trace, notify: Callable[[str], None]) -> dict[str, Any]:
    """If calls were timed, this measures the cards' ceilings and each change that might help."""
    written = [row for row in trace.rows if row.via == WRITTEN and row.device and not row.problem.refusal()]
    timed = {row.device: row for row in [*written, *(row for row in trace.rows if row.samples)] if row.device}
    ceilings: dict[Any, Ceilings | None] = {}
    advice, failures = [], 0
    if timed:
        from .stopwatch import Stopwatch

        with Stopwatch(notify) as stopwatch:
            try:
                ceilings = {device: stopwatch.ceilings(row) for device, row in timed.items()}
                for row in written[:MOST_SHAPES]:
                    stopwatch.replay(row)
                trace.rows.sort(key=most_costly_first)
                advice = advise(trace.rows, trace.utilization, trace.program_us, stopwatch)
                failures = stopwatch.failures
            except KeyboardInterrupt:
                notify("interrupted, so the advice is not measured")
                failures = 1
    all_measured, program_us = bool(timed) and not failures, trace.program_us
    if not advice and not all_measured:
        advice = advise(trace.rows, trace.utilization, program_us, lambda *_: None)
    return {
        "shapes": [_shape(row, ceilings.get(row.device), program_us) for row in trace.rows],
        "attention_us": trace.attention_us if timed else None,
        "program_gpu_us": program_us,
        "steps": trace.steps,
        "ceilings": {device.name: found._asdict() for device, found in ceilings.items() if found},
        "advice": [_advice(one, bool(trace.attention_us)) for one in advice],
        "all_measured": all_measured,
    }
