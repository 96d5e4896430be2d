"""Small problems, and the accuracy rule as an assertion."""

import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from flashtune.core.kernel import Choice
from flashtune.core.problem import Problem
from flashtune.core.profile import Entry
from flashtune.measure.accuracy import Checker
from flashtune.measure.inputs import make_inputs
from flashtune.runtime import passes

ROOT = Path(__file__).resolve().parents[2]
NAN, INF = float("nan"), float("inf")


def problem(pass_="backward", batch=2, queries=130, keys=None, heads=2, kv_heads=None, dim=64, v_dim=None, **more):
    keys, dtype = queries if keys is None else keys, more.pop("dtype", "bfloat16")
    return Problem(pass_, dtype, batch, heads, kv_heads or heads, queries, keys, dim, v_dim or dim, **more)


def inputs_for(device, *args, lengths=None, spread=1.0, **kwargs):
    return make_inputs(problem(*args, **kwargs), device, lengths, spread=spread)


def entry(wanted, config=None, measured=True, tuned_at="2026"):
    choice = Choice.from_dict(f"portable.{wanted.pass_}", config or {})
    return Entry(wanted, choice, 1.0, 2.0, measured, "2.10", "3.6.0", "0" * 12, tuned_at)


def assert_accurate(inputs, d_lse=None):
    """Returns flashtune's results."""
    checker = Checker(inputs, d_lse)
    results = checker.flashtune_results()
    refusal = checker.refusal(results)
    assert refusal is None, f"{inputs.problem}: {refusal}"
    return results


@contextmanager
def recorded():
    """Lists what is launched meanwhile, on any thread."""
    ran = []
    passes.watchers.append(lambda prepared, _: nullcontext(ran.append(prepared)))
    try:
        yield ran
    finally:
        passes.watchers.pop()


def replace_tensor(inputs, name, tensor):
    inputs.tensors[name] = tensor.detach().requires_grad_(inputs.tensors[name].requires_grad)


def randn(device, *shape, dtype=torch.bfloat16, grad=False):
    return torch.randn(shape, device=device, dtype=dtype).requires_grad_(grad)


def python(*arguments, interpret=False, cwd=None, timeout=600, **variables):
    """Run Python in a fresh process that imports this checkout."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(interpret, **variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def environment(interpret=False, **variables):
    paths = [str(ROOT), str(ROOT / "tests/support"), *filter(None, [os.environ.get("PYTHONPATH")])]
    kept = {name: value for name, value in os.environ.items() if interpret or name != "TRITON_INTERPRET"}
    return kept | {"PYTHONPATH": os.pathsep.join(paths), "COLUMNS": "200"} | {n: str(v) for n, v in variables.items()}
