"""The cost of the derivatives: a JVP's time over a forward pass's, and their memory at 64k tokens over training's.

`flashtune bench --suite derivatives` compares them with PyTorch's math back end.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from report import Row, report

from flashtune.bench.suites import SUITES
from flashtune.core.problem import Problem
from flashtune.measure.inputs import make_inputs
from flashtune.measure.timing import Work, race
from flashtune.measure.work import flashtune_work
from flashtune.runtime.passes import Policy

LONG = 65536


def step_of(problem: Problem, pass_: str) -> Work:
    return flashtune_work([make_inputs(replace(problem, pass_=pass_), "cuda")], Policy(), with_forward=True)


def peak_bytes(make_step: Callable[[], Work]) -> int:
    """With the inputs."""
    before = torch.cuda.memory_allocated()
    step = make_step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() - before


def measure(problem: Problem) -> Row:
    times = race({pass_: step_of(problem, pass_) for pass_ in ("forward", "jvp")})
    long = replace(problem, batch=1, queries=LONG, keys=LONG)
    training, jvp, penalty = (peak_bytes(partial(step_of, long, one)) for one in ("backward", "jvp", "double_backward"))
    return {
        "heads × dim": f"{problem.heads} × {problem.head_dim}" + ", causal" * problem.causal,
        "a JVP over a forward pass, ×": round(times["jvp"].microseconds / times["forward"].microseconds, 2),
        "training at 64k, MB": round(training / 1e6),
        "a JVP over that, ×": round(jvp / training, 2),
        "a gradient penalty over that, ×": round(penalty / training, 2),
    }


if __name__ == "__main__":
    problems = [case.problem for case in SUITES["derivatives"] if case.problem.pass_ == "jvp"]
    report("Time at 4 × 4k tokens, and peak memory at 1 × 64k, inputs included.", map(measure, problems))
