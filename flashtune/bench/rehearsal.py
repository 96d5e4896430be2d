"""Runs each case once in other processes, side by side, before anything is timed.

A precompiled peer that lacks a kernel may end its process, and then costs only that result. What flashtune,
FlexAttention and FlashAttention-4 compile there reaches the timing process through their caches on disk.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch

from ..compiler import workers
from ..measure.derivatives import derivatives_of
from ..measure.inputs import Inputs, make_inputs
from ..runtime.passes import using
from ..worker import Worker, WorkFailed
from .peers.contract import Peer
from .peers.packages import PRECOMPILED
from .run import OWN, Failures, competes, policy_of, posed, release, results_of
from .suites import Case

Job = tuple[Case, str]  # and an implementation's name

_MOST_SECONDS = 300  # of one job, with its imports and compiles
_COMPILED = (*OWN, "fa4", "flex")
_FEW_CASES = 8  # So few compile in about the time that the workers take to start.
_WORKER_BYTES = 2**31  # of the GPU's memory, for a process's context, libraries and workspaces


def _run_own(name: str, inputs: Inputs) -> None:
    with using(policy_of(name)):
        if inputs.tangents:
            derivatives_of(Inputs.run, inputs)
            return
        results_of(inputs.run, inputs)
        if not inputs.problem.indexer:
            results_of(lambda: inputs.run(return_lse=True)[0], inputs)  # as the accuracy check calls it


def _rehearse(name: str, peer: Peer | None, case: Case, where: torch.device) -> None:
    os.environ |= {workers.VARIABLE: "0", "TORCHINDUCTOR_COMPILE_THREADS": "1"}  # the other workers have the cores
    try:
        if where.type == "cuda":
            torch.cuda.set_device(where)
        inputs = posed(case, make_inputs(case.problem, where, list(case.lengths or ())))
    except RuntimeError:  # the GPU has no room for this process, which is no fault of the implementation's
        return
    with suppress(Exception):  # the real run reports it
        if peer is None:
            _run_own(name, inputs)
        else:
            results_of(peer(inputs), inputs)
    if where.type == "cuda":
        torch.cuda.synchronize()  # raises after an error that would fail every later call too
    del inputs
    release(name == "flex" or bool(case.problem.fingerprint))


def jobs_of(peers: Mapping[str, Peer], cases: Sequence[Case]) -> list[Job]:
    names = PRECOMPILED + _COMPILED if len(cases) > _FEW_CASES and workers.worker_count() > 1 else PRECOMPILED
    return [
        (case, name)
        for name in names
        if name in (*OWN, *peers)
        for case in cases
        if name in OWN or competes(name, case)
    ]


def _worker_count(jobs: Sequence[Job], where: torch.device) -> int:
    count = workers.worker_count()
    if where.type == "cuda":
        largest = max((case.memory_needed for case, _ in jobs), default=0)
        count = min(count, torch.cuda.mem_get_info(where)[0] // (largest + _WORKER_BYTES))
    return max(count, 1)


def rehearse(
    jobs: Sequence[Job], peers: Mapping[str, Peer], where: torch.device, on_each: Callable[[str], None] = lambda _: None
) -> dict[Case, Failures]:
    """Gives for each case the implementations that crashed or hung on it."""
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    ended = threading.Event()
    by_thread: dict[int, Worker] = defaultdict(lambda: Worker(__name__, ended))
    failures: dict[Case, Failures] = defaultdict(dict)

    def failure_of(job: Job) -> str | None:
        case, name = job
        try:
            return by_thread[threading.get_ident()].call(_MOST_SECONDS, _rehearse, name, peers.get(name), case, where)
        except WorkFailed as error:
            return str(error)

    threads = ThreadPoolExecutor(_worker_count(jobs, where))
    try:
        for (case, name), failure in zip(jobs, threads.map(failure_of, jobs), strict=True):
            if failure:
                failures[case][name] = failure
            on_each(f"{name}: {case}")
    finally:
        ended.set()
        threads.shutdown(cancel_futures=True)
        for worker in by_thread.values():
            worker.close()
    return failures
