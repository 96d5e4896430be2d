"""Writes problems as a workload file that reads back as the same problems."""

from collections.abc import Iterable
from typing import Any

import yaml

from ..core.problem import Problem
from ..store.codec import problem_to_json


def _settings(problem: Problem) -> dict[str, Any]:
    renamed = {"keys": "seq_len", "queries": "q_len"}
    settings = {renamed.get(name, name): value for name, value in problem_to_json(problem).items() if name != "pass"}
    implied = {
        "q_len": 1 if problem.pass_ == "decode" else problem.keys,
        "kv_heads": problem.heads,
        "v_dim": problem.head_dim,
    }
    if "window" in settings:
        settings["window"] = dict(zip(("left", "right"), problem.window, strict=True))
    return {name: value for name, value in settings.items() if implied.get(name) != value}


def workload_text(name: str, problems: Iterable[Problem]) -> str:
    """A forward and a backward pass of one shape share a workload."""
    workloads: dict[Any, dict[str, Any]] = {}
    for problem in dict.fromkeys(problems):
        key = repr(_settings(problem)), problem.pass_ == "decode"
        workloads.setdefault(key, {"name": name, "passes": [], **_settings(problem)})["passes"].append(problem.pass_)
    return yaml.safe_dump(
        {"workloads": list(workloads.values())}, sort_keys=False, default_flow_style=None, allow_unicode=True
    )
