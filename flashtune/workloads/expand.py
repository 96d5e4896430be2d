"""Multiplies a workload's settings out into problems."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from typing import Any

from ..core.prefixes import prefixes_text
from ..core.problem import FP8, Problem, step_sizes, step_text
from ..store.codec import problem_to_json

MAX_PROBLEMS = 10_000
TOO_MANY = f"the lists multiply out past the limit of {MAX_PROBLEMS:,} problems; shorten them"
MAX_SEQUENCES = 2**20
MAX_HEADS = 2**16
MAX_ELEMENTS = 2**56  # so that a tensor's size in bytes fits in 64 bits

# A list of values for each key of a workload. A window is a number of keys, or flash-attn's (left, right) pair.
Settings = Mapping[str, Sequence[Any]]

_USUAL_BLOCK = 128, 128  # PyTorch's
DEFAULTS: Settings = {"passes": ["forward", "backward"], "dtype": ["bfloat16"], "batch": [1]}
_STEP_DEFAULTS: Settings = {"passes": ["forward"], "dtype": ["bfloat16"], "varlen": [True], "page_size": [16]}
_KEYS = {"keys": "seq_len", "queries": "q_len"}  # the fields that a workload calls otherwise


@dataclass
class Workloads:
    source: str
    problems: dict[Problem, str] = field(default_factory=dict)  # each with the name of its first workload
    budget_s: float | None = None
    exhaustive: bool = False
    notes: list[str] = field(default_factory=list)  # what was assumed, for the user's eyes
    room: int = field(default=MAX_PROBLEMS, compare=False)

    def add(self, name: str, *parts: Settings) -> None:
        """One workload, of which a model makes several parts. Raises ValueError for an impossible problem."""
        parts = tuple({**(_STEP_DEFAULTS if "step" in part else DEFAULTS), **part} for part in parts)
        self.room -= sum(prod(map(len, part.values())) for part in parts)
        if self.room < 0:
            raise ValueError(TOO_MANY)
        passes = {pass_ for part in parts for pass_ in part["passes"]}
        for problem in (problem for part in parts for problem in _problems(part, passes)):
            if refusal := _refusal(problem.as_dispatched() if problem.step and problem.is_latent else problem):
                raise ValueError(refusal)
            self.problems.setdefault(problem := problem.as_dispatched(), name)
            if problem.step and problem.decode_part.step:
                self.problems.setdefault(problem.decode_part, name)


def _refusal(problem: Problem) -> str | None:
    """Besides the rules of any problem, a workload has limits that catch a slip of the keyboard."""
    if problem.batch > MAX_SEQUENCES:
        return f"batch is {problem.batch:,}, past the limit of {MAX_SEQUENCES:,}"
    if problem.heads > MAX_HEADS:
        return f"heads is {problem.heads:,}, past the limit of {MAX_HEADS:,}"
    rows = problem.batch * problem.heads * max(problem.queries, problem.keys, problem.page_size)
    columns = max(problem.head_dim, problem.v_dim, problem.keys if problem.mask != "none" else 0)
    if rows * columns > MAX_ELEMENTS:
        return "a tensor of this shape is past the limit of 2^56 elements; lower seq_len or another size"
    violation = problem.violation(on_gpu=True) if (refusal := problem.refusal()) else None
    if violation and violation.field == "pass_":
        return f"{violation.message}; write `passes: {'forward' if problem.fp8_queries else 'decode'}`"
    return refusal


def _problems(settings: Settings, passes: set[str]) -> Iterator[Problem]:
    for values in product(*settings.values()):
        one = dict(zip(settings, values, strict=True))
        if "step" in one:
            one = {_KEYS.get(name, name): size for name, size in step_sizes(one["step"]).items()} | one
        pass_, keys, window = one.pop("passes"), one.pop("seq_len"), one.pop("window", 0)
        queries = one.pop("q_len", 1 if pass_ == "decode" else keys)
        if one.get("indexer"):  # In training, too, it has only a forward pass.
            pass_, one = "forward", {"kv_heads": 1, "k_is_v": True} | one
        one = {"kv_heads": one["heads"], "v_dim": one["head_dim"]} | one
        if one.get("mask_mod"):
            one.setdefault("block_size", _USUAL_BLOCK)
        elif any(settings.get("mask_mod", ())):  # they are for the list's other members
            one |= {"block_size": (0, 0), "density": 1.0}
        if one["dtype"] == FP8:
            one |= {"dtype": "bfloat16", "fp8_cache": True, "fp8_queries": True}
        sides = window if isinstance(window, tuple) else (window - 1, window - 1)
        problem = Problem(pass_, queries=queries, keys=keys, window=sides, **one)
        # In a workload that both trains and decodes, each setting goes to the passes that it makes sense for.
        if "decode" in passes and len(passes) > 1:
            if pass_ == "decode":
                problem = replace(problem, dropout=0.0, varlen=False)
            elif passes - {"forward", "decode"} or problem.dropout:
                problem = replace(problem, page_size=0, fp8_cache=problem.fp8_queries, shared=())
            problem = replace(problem, draft=problem.draft and pass_ == "decode")
        yield problem


def settings_of(problem: Problem) -> dict[str, Any]:
    """The keys that give this problem, one value each, but for its pass and for what the other keys imply."""
    queries = 1 if problem.pass_ == "decode" else problem.keys
    implied: dict[str, Any] = {
        "q_len": queries,
        "kv_heads": problem.heads,
        "v_dim": problem.head_dim,
        "block_size": _USUAL_BLOCK,
    }
    settings = {_KEYS.get(name, name): value for name, value in problem_to_json(problem).items() if name != "pass"}
    settings |= {"block_size": problem.block_size} if problem.mask_mod else {}
    if settings.pop("fp8_queries", False):
        settings["dtype"], implied["fp8_cache"] = FP8, True
    if problem.shared:
        settings["shared"] = prefixes_text(problem.shared)
    if problem.step:
        settings["step"] = step_text(problem.step)
        implied |= {_KEYS.get(name, name): size for name, size in step_sizes(problem.step).items()}
    return {key: value for key, value in settings.items() if implied.get(key) != value}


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
