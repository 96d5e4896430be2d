"""What tuning has saved a traced program."""

from typing import Any

from ..core.problem import Problem
from ..core.profile import Entry
from .report import Trace
from .summary import OURS


def savings(trace: Trace, entries: dict[Problem, Entry]) -> dict[str, Any]:
    """The tuner's ratios, applied to the times of the calls that flashtune ran. All are sums over the traced run."""
    attention_us = saved_us = over_pytorch_us = 0.0
    for row in trace.rows:
        entry = None if row.problem.refusal() else entries.get(row.problem.as_dispatched())
        if entry is None:
            attention_us += row.total_us or 0
            continue
        ran_us = max(dict(entry.trials).get(row.layouts[0].choice if row.layouts else "", entry.untuned_us), 0.01)
        attention_us += (total_us := row.total_us or row.calls * ran_us)
        if row.via == OURS:
            saved_us += total_us * max(1 - entry.time_us / ran_us, 0)
            over_pytorch_us += entry.pytorch_us and total_us * (entry.pytorch_us - entry.time_us) / ran_us
    times = {"attention_us": attention_us, "saved_us": saved_us, "saved_over_pytorch_us": over_pytorch_us or None}
    return {"status": trace.status, "steps": trace.steps, **times}
