"""Checks and times flashtune and its peers on one case."""

import gc
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any, NamedTuple

import torch
import torch.utils.deterministic
from torch import Tensor

from ..core.errors import HostError, brief
from ..core.kernel import Choice
from ..core.problem import DERIVATIVE_PASSES
from ..explanation import explain
from ..measure.accuracy import AnyChecker, checker_for
from ..measure.ceilings import Ceilings
from ..measure.derivatives import derivative_work, derivatives_of
from ..measure.inputs import Inputs, give_bias, raise_scores, shuffle_sequences
from ..measure.timing import Graphed, Work, race
from ..measure.topk import missed_share
from ..measure.work import Attend, flashtune_work, input_sets, timed_work
from ..runtime.passes import Policy, using
from .interfaces import INTERFACES
from .peers.contract import Peer, UnsupportedError
from .peers.pytorch import UNFUSED
from .suites import Case

Failures = dict[str, str]  # by implementation, how it ended a process or hung

OWN = ("tuned", "untuned")
FAULTS = ("wrong", "failed")
_PEER_ERROR = 0.05  # RMS, relative. It only shows that a peer computes the same thing.


@dataclass(frozen=True)
class Result:
    status: str  # "ok", "unsupported", "wrong", or for flashtune alone "failed"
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
    function: str = ""  # the public one that was called

    @property
    def fastest_peer(self) -> str | None:
        times = {name: result.time_us for name, result in self.results.items() if result.time_us and name not in OWN}
        return min(times, key=times.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        """Of tuned flashtune over the fastest peer."""
        return self.results[self.fastest_peer].speedup if self.fastest_peer else None

    @property
    def rank(self) -> tuple[bool, float]:
        """Sorts the worst first: faults, then by speed-up, then the cases that no peer ran."""
        return all(self.results[name].status not in FAULTS for name in OWN), self.speedup or inf


class _Ready(NamedTuple):
    """An implementation that has passed its check."""

    work: Work
    peak_bytes: int


def policy_of(name: str) -> Policy:
    return Policy(use_profiles=name == "tuned")


def competes(peer: str, case: Case) -> bool:
    """Only unfused attention has the higher derivatives, and the math back end is worth timing only for those."""
    return peer in UNFUSED if case.problem.pass_ in DERIVATIVE_PASSES else peer != "math"


def results_of(attend: Attend, inputs: Inputs) -> dict[str, Tensor]:
    """The output of one call, and its gradients if the case has a backward pass."""
    out, leaves = attend(), inputs.leaves
    gradients = torch.autograd.grad(out, list(leaves.values()), inputs.d_out) if leaves else ()
    return {"out": out.detach()} | {f"d_{name}": found for name, found in zip(leaves, gradients, strict=True)}


def _peak_bytes(run: Callable[[], object]) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() - before


@contextmanager
def _deterministic() -> Iterator[None]:
    """PyTorch's own kernels are asked by a global switch. Its filling of new tensors would only slow them."""
    settings: Any = torch.utils.deterministic
    was_on, fills = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on)
        settings.fill_uninitialized_memory = fills


def _prepare_own(policy: Policy, case: Case, sets: list[Inputs], checker: AnyChecker) -> _Ready | Result:
    try:
        with using(policy):
            if refusal := checker.refusal(checker.flashtune_results(), skip=("d_sinks",)):
                return Result("wrong", refusal)
            whole_step = derivative_work(Inputs.run, sets[0], True) if sets[0].tangents else None
            peak = _peak_bytes(whole_step or partial(results_of, sets[0].run, sets[0]))
        return _Ready(flashtune_work(sets, policy, case.with_forward, case.graphed), peak)
    except (torch.OutOfMemoryError, HostError):
        raise
    except Exception as error:  # one case must not cost a long run its other results
        return Result("failed", brief(error))


def _disagreement(results: dict[str, Tensor], inputs: Inputs, expected: Mapping[str, Tensor]) -> Result | None:
    if inputs.problem.indexer:
        missed = missed_share(inputs.problem, expected["out"], results["out"])
        return Result("wrong", f"it misses {missed:.0%} of the keys") if missed > _PEER_ERROR else None
    for name, found in results.items():
        # A gradient may be 0, as with a single key.
        scale = expected[name].norm().clamp(min=0 if name == "out" else float(inputs.d_out.float().norm()) / 64)
        if not (error := float((found - expected[name]).norm() / scale)) < _PEER_ERROR:
            return Result("wrong", f"its {'output' if name == 'out' else name} is off by {error:.0%}")
    return None


def _prepare_derivatives(peer: Peer, case: Case, inputs: Inputs, checker: AnyChecker) -> _Ready | Result:
    def attend(given: Inputs) -> Tensor:
        return peer(given)()

    if wrong := not inputs.problem.dropout and _disagreement(derivatives_of(attend, inputs), inputs, checker.expected):
        return wrong
    peak = _peak_bytes(derivative_work(attend, inputs, True))
    return _Ready(derivative_work(attend, inputs, case.with_forward), peak)


def check_peer(attend: Attend, inputs: Inputs, expected: Mapping[str, Tensor]) -> Result | None:
    """Why it must not be timed, if so."""
    if inputs.problem.dropout:  # its dropout mask is its own
        return None
    results = results_of(attend, inputs)
    if wrong := _disagreement(results, inputs, expected):
        return wrong
    if inputs.problem.deterministic:
        if not all(map(torch.equal, results.values(), results_of(attend, inputs).values())):
            return Result("unsupported", "its results differ from run to run")
    return None


def _prepare_peer(peer: Peer, case: Case, sets: list[Inputs], checker: AnyChecker) -> _Ready | Result:
    deterministic = case.problem.deterministic
    try:
        with warnings.catch_warnings(), _deterministic() if deterministic else nullcontext():
            warnings.simplefilter("ignore")
            if sets[0].tangents:
                return _prepare_derivatives(peer, case, sets[0], checker)
            attends = [peer(inputs) for inputs in sets]
            if refusal := check_peer(attends[0], sets[0], checker.expected):
                return refusal
            peak = _peak_bytes(partial(results_of, attends[0], sets[0]))
            work = timed_work(sets, attends, case.with_forward, case.graphed)
            return _Ready(_deterministic()(work) if deterministic and not isinstance(work, Graphed) else work, peak)
    except UnsupportedError as error:
        return Result("unsupported", str(error))
    except torch.OutOfMemoryError:
        return Result("unsupported", "out of memory")
    except Exception as error:
        return Result("unsupported", brief(error))


def posed(case: Case, inputs: Inputs) -> Inputs:
    """Gives its problem's inputs what else the case asks for."""
    if case.lead:
        keys = torch.arange(case.problem.keys, device=inputs.d_out.device)
        raise_scores(inputs, (keys == case.lead[0]) * case.lead[1])
    if case.bias:
        give_bias(inputs, case.bias)
    if case.shuffled:
        shuffle_sequences(inputs)
    return INTERFACES[case.interface](inputs)


def release(compiled: bool) -> None:
    """Frees what a case held."""
    if compiled:
        torch.compiler.reset()  # or it would stop compiling after eight shapes
    gc.collect()
    torch.cuda.empty_cache()


def run_case(
    case: Case, where: torch.device, peers: Mapping[str, Peer], ceilings: Ceilings, failures: Failures | None = None
) -> CaseReport:
    """The implementations in `failures` are not run."""
    peers = {name: peer for name, peer in peers.items() if competes(name, case)}
    try:
        return _run_case(case, where, peers, ceilings, failures or {})
    except torch.OutOfMemoryError:
        results = dict.fromkeys((*OWN, *peers), Result("unsupported", "out of memory"))
        flops, bytes_moved = case.problem.flops, case.problem.bytes_moved
        return CaseReport(case, flops, bytes_moved, ceilings.floor_us(flops, bytes_moved)[1], results)
    finally:
        release("flex" in peers or bool(case.problem.fingerprint))


def _run_case(
    case: Case, where: torch.device, peers: Mapping[str, Peer], ceilings: Ceilings, failures: Failures
) -> CaseReport:
    sets = input_sets(case.problem, where, list(case.lengths or ()))
    for number in range(len(sets)):  # in place, since a copy of all the sets may not fit
        sets[number] = posed(case, sets[number])
    checker = checker_for(sets[0])

    def prepare(name: str) -> _Ready | Result:
        if name in failures:
            return Result("failed" if name in OWN else "unsupported", failures[name])
        if name in OWN:
            return _prepare_own(policy_of(name), case, sets, checker)
        return _prepare_peer(peers[name], case, sets, checker)

    entries = {name: prepare(name) for name in (*OWN, *peers)}
    timings = race({name: entry.work for name, entry in entries.items() if isinstance(entry, _Ready)})

    lengths = list(zip(sets[0].q_lengths, sets[0].k_lengths, strict=True))
    timed = replace(case.problem, density=sets[0].density)
    passes_timed = [replace(timed, pass_=pass_) for pass_ in case.passes]
    flops, bytes_moved = map(sum, zip(*(problem.useful_work(lengths) for problem in passes_timed), strict=True))
    floor_us, bound = ceilings.floor_us(flops, bytes_moved)

    def result(name: str, ready: _Ready) -> Result:
        time_us, noise = timings[name]
        speedup = time_us / timings["tuned"].microseconds if "tuned" in timings else None
        rates = flops / time_us / 1e6, bytes_moved / time_us / 1e3, floor_us / time_us
        return Result("ok", None, time_us, noise, *rates, ready.peak_bytes, speedup)

    results = {name: result(name, entry) if isinstance(entry, _Ready) else entry for name, entry in entries.items()}
    function, tensors, options = sets[0].public_call()
    if results["tuned"].status == "failed":
        return CaseReport(case, flops, bytes_moved, bound, results, function=function.__name__)
    passes = explain(function, *tensors, derivatives=bool(sets[0].tangents), **options).passes
    used = passes.get(case.problem.pass_) or next(iter(passes.values()))
    ran = str(Choice.from_dict(used.kernel, used.config))
    return CaseReport(case, flops, bytes_moved, bound, results, ran, used.profile, function.__name__)
