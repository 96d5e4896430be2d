"""A benchmark's results as the JSON that `bench --json` prints."""

from dataclasses import asdict
from statistics import geometric_mean
from typing import Any

import torch
import triton

from ..core.device import Device
from ..measure.ceilings import Ceilings
from ..store.codec import problem_to_json
from .run import CaseReport

FASTEST_PEER = "fastest peer"


def _case_json(report: CaseReport, workload: str) -> dict[str, Any]:
    return {
        "workload": workload,
        "case": str(report.case),
        "title": report.case.title or report.case.name,
        "problem": problem_to_json(report.case.problem),
        "function": report.function,
        "flops": report.flops,
        "bytes": report.bytes_moved,
        "bound": report.bound,
        "ran": report.ran,
        "profile": report.profile,
        "fastest_peer": report.fastest_peer,
        "speedup": report.speedup,
        "results": {name: asdict(result) for name, result in report.results.items()},
    }


def _summary(reports: list[CaseReport]) -> dict[str, Any]:
    speedups: dict[str, list[float]] = {}
    for report in reports:
        for name, result in report.results.items():
            for label in (name, FASTEST_PEER) if name == report.fastest_peer else (name,):
                if result.speedup and name != "tuned":
                    speedups.setdefault(label, []).append(result.speedup)
    return {
        name: {"geometric_mean": geometric_mean(found), "worst": min(found), "cases": len(found)}
        for name, found in sorted(speedups.items(), key=lambda pair: pair[0] == FASTEST_PEER)
    }


def bench_json(
    device: Device, ceilings: Ceilings, groups: dict[str, list[CaseReport]], notes: list[str]
) -> dict[str, Any]:
    """`groups` holds the cases of each suite or workload."""
    return {
        "device": device.name,
        "versions": {"torch": torch.__version__, "triton": triton.__version__, "cudnn": torch.backends.cudnn.version()},
        "ceilings": ceilings._asdict(),
        "cases": [_case_json(report, name) for name, reports in groups.items() for report in reports],
        "speedups": {name: _summary(reports) for name, reports in groups.items()},
        "warnings": notes,
    }
