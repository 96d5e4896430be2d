"""Writes problems as a workload file that reads back as the same problems."""

from collections.abc import Iterable
from typing import Any

import yaml

from ..core.problem import Problem
from .expand import settings_of


def workload_text(name: str, problems: Iterable[Problem]) -> str:
    """A forward and a backward pass of one shape share a workload."""
    name = name.encode(errors="replace").decode()  # a file name that is not UTF-8 has surrogates, which YAML forbids
    workloads: dict[Any, dict[str, Any]] = {}
    for problem in dict.fromkeys(problems):
        settings = settings_of(problem)
        if "window" in settings:
            settings["window"] = dict(zip(("left", "right"), problem.window, strict=True))
        if "block_size" in settings:
            sizes = dict(zip(("queries", "keys"), problem.block_size, strict=True))
            settings["block_size"] = sizes if any(problem.block_size) else "none"
        key = repr(settings | {"density": None}), problem.pass_ == "decode"
        workloads.setdefault(key, {"name": name, "passes": [], **settings})["passes"].append(problem.pass_)
    return yaml.safe_dump(
        {"workloads": list(workloads.values())}, sort_keys=False, default_flow_style=None, allow_unicode=True
    )
