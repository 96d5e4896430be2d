"""Checks and times candidates on a GPU. It runs in the worker process."""

import functools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..bench.peers.contract import UnsupportedError
from ..bench.peers.pytorch import pytorch_default
from ..core.kernel import Choice
from ..core.plan import ceil_div
from ..core.problem import Problem
from ..hardware import nvml
from ..hardware.cuda import uuid_of
from ..measure.accuracy import AnyChecker, checker_for
from ..measure.derivatives import derivatives_of
from ..measure.inputs import Inputs, make_inputs, memory_needed, uneven_lengths
from ..measure.timing import Timing, race
from ..measure.work import flashtune_work, input_sets, timed_work
from ..runtime.passes import Policy, using

_SPREADS = (1.0, 6.0)  # unit normals, and peaked scores
_AGREEMENT = 0.02  # RMS, relative; two right kernels differ by a tenth of this
_QUERIES, _KEYS = 1099, 1211  # the most in a check
_ALIGNMENT = 16  # keys: a bool mask's 16 bytes. Whether a mask's rows are aligned is compiled in.


def check_problem(problem: Problem) -> Problem:
    """The same configs and main loop on lengths that fit no tile, with more tiles than a card has SMs.

    A short sequence has configs of its own, so it loses at most a token.
    """
    kv_heads = max(1, 12 // problem.group)
    queries, keys = ((length - 1) | 1 for length in (min(problem.queries, _QUERIES), min(problem.keys, _KEYS)))
    batch = min(13, ceil_div(3 * _QUERIES, min(queries, keys)))
    if problem.pass_ == "decode":
        batch, queries, keys = 3, problem.queries, _KEYS
    if problem.topk:  # Each query must still leave keys out.
        topk = max(min(problem.topk, keys // problem.topk_block // 3), problem.local_blocks, 1)
        problem = replace(problem, topk=topk)
        kv_heads, queries = min(problem.kv_heads, 2), min(problem.queries, _QUERIES)
    if problem.mask != "none":
        keys += (problem.keys - keys) % _ALIGNMENT
    left, right = (min(size, 401) for size in problem.window)
    heads = kv_heads * problem.group
    sizes = replace(problem, batch=batch, heads=heads, kv_heads=kv_heads, queries=queries, keys=keys, step=())
    return replace(sizes, window=(left, right))


def _policy(choice: Choice, poison: bool = False) -> Policy:
    return Policy({choice.kernel.partition(".")[2]: choice}, use_profiles=False, poison=poison)


@functools.lru_cache(4)
def _checkers(problem: Problem, index: int) -> list[AnyChecker]:
    is_ragged = problem.pass_ == "decode" and problem.mask == "none"
    lengths = uneven_lengths(problem.batch, problem.keys) if is_ragged else None
    return [
        checker_for(make_inputs(problem, torch.device("cuda", index), lengths, spread=spread)) for spread in _SPREADS
    ]


@functools.lru_cache(1)
def _sets(problem: Problem, index: int) -> list[Inputs]:
    return input_sets(problem, torch.device("cuda", index))


def _results(inputs: Inputs, choice: Choice) -> list[Tensor]:
    torch.manual_seed(0)
    with using(_policy(choice, poison=True)):
        if inputs.tangents:
            return [one for name, one in derivatives_of(Inputs.run, inputs).items() if name != "d_sinks"]
        out = inputs.run()
        if not inputs.leaves:
            return [out.float() if inputs.problem.indexer else out]
        leaves = [leaf for name, leaf in inputs.leaves.items() if name in ("q", "k", "v")]
        return list(torch.autograd.grad(out, leaves, inputs.d_out))


@functools.lru_cache(1)
def _baseline_results(problem: Problem, index: int, baseline: Choice) -> list[Tensor]:
    return _results(_sets(problem, index)[0], baseline)


@dataclass(frozen=True)
class Benchmarker:
    index: int

    def refusal(self, problem: Problem) -> str | None:
        """Why the problem cannot be timed on this card now, if so."""
        torch.cuda.set_device(self.index)
        _sets.cache_clear()  # the last problem's tensors
        _baseline_results.cache_clear()
        torch.cuda.empty_cache()
        needed, free = memory_needed(problem), torch.cuda.mem_get_info()[0]
        return f"it needs {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} GiB are free" if needed > free else None

    def glance(self, problem: Problem, choice: Choice) -> float:
        """Microseconds, roughly, and with no check of the results."""
        torch.cuda.set_device(self.index)
        work = flashtune_work(_sets(problem, self.index), _policy(choice))
        return race({choice: work}, rounds=2, burst_ms=1.0, rest_s=0.002)[choice].microseconds

    def trial(self, problem: Problem, choice: Choice, baseline: Choice | None) -> float | str:
        """Microseconds, or what is wrong with the results. At full size they are compared with those of `baseline`."""
        torch.cuda.set_device(self.index)
        with using(_policy(choice, poison=True)):
            for checker in _checkers(check_problem(problem), self.index):
                if refusal := checker.refusal(checker.flashtune_results(), skip=("d_sinks",)):
                    return f"wrong: {refusal}"
        sets = _sets(problem, self.index)
        if baseline is None:  # so that a rejected default's results hold no memory
            _baseline_results.cache_clear()
        expected = _baseline_results(problem, self.index, baseline or choice)
        for ours, theirs in zip(_results(sets[0], choice), expected, strict=True):
            size, gap = (float(torch.linalg.vector_norm(x, dtype=torch.float32)) for x in (theirs, ours - theirs))
            if not gap <= _AGREEMENT * size + 1e-3:
                return "wrong: at full size its results differ from " + ("the default's" if baseline else "run to run")
        work = flashtune_work(sets, _policy(choice))
        return race({choice: work}, rounds=3, burst_ms=2.0, rest_s=0.005)[choice].microseconds

    def final(self, problem: Problem, choices: list[Choice]) -> tuple[dict[Choice, Timing], list[str]]:
        """The finalists' times, taken in turn, and whatever may have spoilt them."""
        torch.cuda.set_device(self.index)
        sets = _sets(problem, self.index)
        rivals = {choice: flashtune_work(sets, _policy(choice)) for choice in choices}
        return race(rivals, rounds=7, burst_ms=3.0, rest_s=0.01), nvml.disturbances(uuid_of(self.index))

    def speedup(self, problem: Problem, choice: Choice) -> float:
        """PyTorch's time over that of `choice`, taken in turn; or 0 if PyTorch cannot run the problem."""
        torch.cuda.set_device(self.index)
        sets = _sets(problem, self.index)
        if problem.deterministic or sets[0].tangents:  # PyTorch would be timed without it, or has no fused kernel
            return 0.0
        try:
            theirs = timed_work(sets, [pytorch_default(inputs) for inputs in sets])
            rivals = {"ours": flashtune_work(sets, _policy(choice)), "theirs": theirs}
            timings = race(rivals, rounds=3, burst_ms=2.0, rest_s=0.005)
        except (UnsupportedError, RuntimeError, TypeError):  # as when its math back end runs out of memory
            return 0.0
        return timings["theirs"].microseconds / timings["ours"].microseconds
