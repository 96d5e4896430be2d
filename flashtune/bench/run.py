"""Checks and times flashtune and its peers on one case."""

import gc
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..core.errors import brief
from ..core.kernel import Choice
from ..measure.accuracy import Judge
from ..measure.ceilings import Ceilings
from ..measure.inputs import Inputs, raise_scores
from ..measure.timing import Work, race
from ..measure.work import Attend, flashtune_work, input_sets, timed_work
from ..runtime.explain import explain
from ..runtime.policy import Policy, using
from .peers import Peer, UnsupportedError
from .suites import Case

OWN = ("tuned", "untuned")
_PEER_ERROR = 0.05  # RMS, relative. It only shows that a peer computes the same thing.


@dataclass(frozen=True)
class Result:
    status: str  # "ok", "unsupported" or "wrong"
    reason: str | None = None
    time_us: float | None = None
    noise: float | None = None
    tflops: float | None = None
    gbs: float | None = None
    share_of_ceiling: float | None = None
    peak_bytes: int | None = None  # beyond the inputs
    speedup: float | None = None  # this time over the tuned time


@dataclass(frozen=True)
class CaseReport:
    case: Case
    flops: float
    bytes_moved: float
    bound: str
    results: dict[str, Result]
    ran: str = ""  # the tuned kernel and config
    profile: str | None = None

    @property
    def fastest_peer(self) -> str | None:
        times = {name: result.time_us for name, result in self.results.items() if result.time_us and name not in OWN}
        return min(times, key=times.__getitem__, default=None)


def _peak_bytes(inputs: Inputs, attend: Attend) -> int:
    """Of one call, with its backward pass if the case has one."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out = attend()
    if inputs.leaves:
        torch.autograd.grad(out, list(inputs.leaves.values()), inputs.d_out)
    return torch.cuda.max_memory_allocated() - before


def _own_rival(policy: Policy, case: Case, sets: list[Inputs], judge: Judge) -> tuple[Work, int] | Result:
    with using(policy):
        if objection := judge.objection(judge.flashtune_results(), skip=("d_sinks",)):
            return Result("wrong", objection)
        peak = _peak_bytes(sets[0], sets[0].run)
    return flashtune_work(sets, policy, case.with_forward), peak


def _peer_rival(peer: Peer, case: Case, sets: list[Inputs], judge: Judge) -> tuple[Work, int] | Result:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            attends = [peer(inputs) for inputs in sets]
            expected = judge.expected["out"]
            error = float((attends[0]().detach() - expected).norm() / expected.norm())
            if not case.problem.dropout and not error < _PEER_ERROR:  # its dropout mask is its own
                return Result("wrong", f"its output is off by {error:.0%}")
            peak = _peak_bytes(sets[0], attends[0])
            return timed_work(sets, attends, case.with_forward), peak
    except UnsupportedError as error:
        return Result("unsupported", str(error))
    except torch.OutOfMemoryError:
        return Result("unsupported", "out of memory")
    except Exception as error:
        return Result("unsupported", brief(error))


def run_case(case: Case, where: torch.device, peers: Mapping[str, Peer], ceilings: Ceilings) -> CaseReport:
    try:
        return _run_case(case, where, peers, ceilings)
    except torch.OutOfMemoryError:
        results = dict.fromkeys((*OWN, *peers), Result("unsupported", "out of memory"))
        flops, bytes_moved = case.problem.flops, case.problem.bytes_moved
        return CaseReport(case, flops, bytes_moved, ceilings.floor_us(flops, bytes_moved)[1], results)
    finally:
        if "flex" in peers:
            torch.compiler.reset()  # or it would stop compiling after eight shapes
        gc.collect()
        torch.cuda.empty_cache()


def _run_case(case: Case, where: torch.device, peers: Mapping[str, Peer], ceilings: Ceilings) -> CaseReport:
    sets = input_sets(case.problem, where, list(case.lengths) if case.lengths else None)
    if case.lead:
        raise_scores(sets[0], (torch.arange(case.problem.keys, device=where) == case.lead[0]) * case.lead[1])
    judge = Judge(sets[0])
    builders = {name: partial(_own_rival, Policy(use_profiles=name == "tuned")) for name in OWN}
    builders |= {name: partial(_peer_rival, peer) for name, peer in peers.items()}
    rivals = {name: build(case, sets, judge) for name, build in builders.items()}
    timings = race({name: rival[0] for name, rival in rivals.items() if not isinstance(rival, Result)})

    lengths = list(zip(sets[0].q_lengths, sets[0].k_lengths, strict=True))
    passes_timed = [case.problem, *[replace(case.problem, pass_="forward")] * case.with_forward]
    flops, bytes_moved = map(sum, zip(*(problem.useful_work(lengths) for problem in passes_timed), strict=True))
    floor_us, bound = ceilings.floor_us(flops, bytes_moved)
    results = {}
    for name, rival in rivals.items():
        if isinstance(rival, Result):
            results[name] = rival
        else:
            time_us, noise = timings[name]
            speedup = time_us / timings["tuned"].microseconds if "tuned" in timings else None
            rates = flops / time_us / 1e6, bytes_moved / time_us / 1e3, floor_us / time_us
            results[name] = Result("ok", None, time_us, noise, *rates, rival[1], speedup)
    function, tensors, options = sets[0].public_call()
    passes = explain(function, *tensors, **options).passes
    used = passes.get(case.problem.pass_) or next(iter(passes.values()))
    ran = str(Choice.from_dict(used.kernel, used.config))
    return CaseReport(case, flops, bytes_moved, bound, results, ran, used.profile)
