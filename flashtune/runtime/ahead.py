"""When a call has to compile, all that the program is likely to need with it is compiled at the same time.

That is its other launches, its backward pass, and the binaries of other lengths. None of this decides what runs.
"""

import functools
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..compiler.binary import cache_folder
from ..compiler.compile import is_compiled
from ..compiler.signature import variant_of
from ..compiler.workers import Job, Workers, worker_count
from ..core.call import Call
from ..core.device import Device
from ..core.sizes import value_of
from .describe import call_of, calls_of, decode_call, layouts_of, problem_of
from .dispatch import first_candidate, select
from .other_lengths import at_other_lengths, in_evaluation
from .request import Options

_MOST_ROUNDS = 2  # of main kernels for each worker, that a first step waits for. More go on behind the program.
_LONGEST_WAIT_S = 30

_asked: set[Hashable] = set()  # the binaries that workers were given
_awaited: list[Workers] = []


def start(pass_: str, layouts: Any, options: Options, tf32: bool, device: Device) -> None:
    """For a request that is about to compile. Its sizes may be symbolic."""
    _announce()
    if not (count := worker_count()):
        return
    calls = [replace(call, tf32=tf32) for call in _calls_of_a_step(pass_, layouts, options)]
    # The program begins with the first pass itself, so the workers begin with the last.
    needed, later = _jobs(reversed(calls), device, _asked), []
    if needed and (workers := _workers_for(needed)):
        try:
            later = _jobs(_likely_after(calls), device, _asked)
        finally:
            workers.take(needed, later)
        if sum(bool(job.launch().label) for job in needed + later) <= _MOST_ROUNDS * count:
            _awaited.append(workers)


def finish() -> None:
    """At the last pass of a step, so that the next step finds the cache complete and the cores idle."""
    with suppress(IndexError):  # another thread may take the last
        while _awaited:
            _awaited.pop().wait(_LONGEST_WAIT_S)


def start_all(calls: Sequence[Call], device: Device) -> list[Job]:
    """Sets workers to compile for these calls and for those likely after them. Gives a job for each binary."""
    jobs = _jobs([*calls, *_likely_after(calls)], device, set())
    if worker_count() and (workers := _workers_for(jobs)):
        workers.take(jobs[::-1], [])  # they meet the caller, who begins at the other end
    return jobs


def compile_now(calls: Iterable[Call], device: Device) -> None:
    """For a program that knows all its calls. Their binaries are in the cache when this returns."""
    jobs = _jobs(calls, device, set())
    if missing := [job for job in jobs if not is_compiled(job.launch(), device.capability, device.runs_on)]:
        _announce()
        if worker_count() and (workers := _workers_for(missing)):
            workers.take(missing[::-1], [])
    for job in jobs:
        select(job.call, device)


def _workers_for(jobs: Sequence[Job]) -> Workers | None:
    """None if the host allows no more processes."""
    try:
        return Workers({type(job.kernel).__module__ for job in jobs})
    except OSError:
        return None


def _likely_after(calls: Iterable[Call]) -> Iterator[Call]:
    """The calls that a program may make once it has made these."""
    for call in calls:
        if not call.beside_prefill:
            for other in (*at_other_lengths(call), *[in_evaluation(call)] * (call.problem.pass_ == "forward")):
                yield from filter(None, (other, decode_call(other)))


def _jobs(calls: Iterable[Call], device: Device, seen: set[Hashable]) -> list[Job]:
    """One for each binary of these calls that is not yet in `seen`. The main launch of a plan comes first."""
    jobs = []
    for call in calls:
        with suppress(Exception):  # a call that cannot be planned fails if it is ever made, and not before
            kernel, config = first_candidate(call, device)
            launches = enumerate(kernel.plan(call, config, device).launches)
            for place, launch in sorted(launches, key=lambda placed: not placed[1].label):
                if (key := (device.capability, device.runs_on, variant_of(launch))) not in seen:
                    seen.add(key)
                    jobs.append(Job(kernel, call, config, device, place))
    return jobs


def _calls_of_a_step(pass_: str, layouts: Any, options: Options) -> list[Call]:
    """Which gradients will be wanted is not known before the backward pass. A bias is taken to need one."""

    def real(sizes: Iterable[Any]) -> Any:
        return tuple(map(value_of, sizes))

    layouts = {name: one._replace(shape=real(one.shape), strides=real(one.strides)) for name, one in layouts.items()}
    options = Options(*real(options))
    if pass_ == "forward" and options.training:
        has_bias = "attn_mask" in layouts and layouts["attn_mask"].dtype.is_floating_point
        return calls_of(layouts, options._replace(mask_gradient=has_bias))
    call = call_of(problem_of(layouts, options, None if pass_ == "forward" else pass_), layouts_of(layouts), options)
    return [*filter(None, (call, decode_call(call)))]


@functools.cache
def _announce() -> None:
    with suppress(OSError, ValueError, AttributeError):  # stderr may be closed or None
        sys.stderr.write(f"flashtune: compiling kernels, which takes some seconds. They are kept in {cache_folder()}\n")
        sys.stderr.flush()
