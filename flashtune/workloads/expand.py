"""Multiplies a workload's settings out into problems."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from ..core.problem import Problem

MOST_PROBLEMS = 10_000

# A list of values for each key of a workload. A window is a number of keys, or a (left, right) reach.
Settings = Mapping[str, Sequence[Any]]

DEFAULTS: Settings = {"passes": ["forward", "backward"], "dtype": ["bfloat16"], "batch": [1]}
_AS_THEY_ARE = (
    "causal",
    "dropout",
    "softcap",
    "alibi",
    "sinks",
    "varlen",
    "mask",
    "page_size",
    "fp8_cache",
    "deterministic",
)


@dataclass
class Workloads:
    source: str
    problems: dict[Problem, str] = field(default_factory=dict)  # each with the name of its first workload
    budget_s: float | None = None
    exhaustive: bool = False

    def add(self, name: str, settings: Settings) -> None:
        """Raises ValueError for an impossible problem."""
        for problem in _problems({**DEFAULTS, **settings}):
            if flaw := problem.flaw():
                raise ValueError(flaw)
            self.problems.setdefault(problem.as_dispatched(), name)


def _problems(settings: Settings) -> Iterator[Problem]:
    passes = set(settings["passes"])
    for values in product(*settings.values()):
        one = dict(zip(settings, values, strict=True))
        pass_, window = one["passes"], one.get("window", 0)
        problem = Problem(
            pass_,
            one["dtype"],
            one["batch"],
            one["heads"],
            one.get("kv_heads", one["heads"]),
            one.get("q_len", 1 if pass_ == "decode" else one["seq_len"]),
            one["seq_len"],
            one["head_dim"],
            one.get("v_dim", one["head_dim"]),
            window=window if isinstance(window, tuple) else (window - 1, window - 1),
            **{key: one[key] for key in _AS_THEY_ARE if key in one},
        )
        # In a workload that both trains and decodes, each setting goes to the passes that it makes sense for.
        if "decode" in passes and len(passes) > 1:
            if pass_ == "decode":
                problem = replace(problem, dropout=0.0, varlen=False)
            elif "backward" in passes or problem.dropout:
                problem = replace(problem, page_size=0, fp8_cache=False)
        yield problem


def built_in(quick: bool) -> Workloads:
    workloads = Workloads("the quick workload" if quick else "the built-in workloads")
    llama: dict[str, Any] = {"heads": [32], "kv_heads": [8], "head_dim": [128], "causal": [True]}
    workloads.add("llama-3-8b", llama | {"batch": [4], "seq_len": [4096] if quick else [1024, 4096, 16384]})
    decoding: dict[str, Any] = {"passes": ["decode"], "batch": [8] if quick else [1, 8, 64], "seq_len": [8192]}
    workloads.add("llama-3-8b", llama | decoding)
    workloads.add("gpt2", {"batch": [16], "heads": [12], "head_dim": [64], "seq_len": [1024], "causal": [True]})
    if not quick:
        workloads.add("bert-base", {"batch": [64], "heads": [12], "head_dim": [64], "seq_len": [512]})
    return workloads
