"""Tries precompiled peers in another process first: where a build lacks a kernel, it may end the process."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import torch

from ..core.problem import Problem
from ..measure.inputs import Inputs, make_inputs
from ..measure.work import Attend
from ..worker import Worker, WorkFailed
from .peers.contract import Peer, UnsupportedError
from .peers.packages import PRECOMPILED
from .run import results_of
from .suites import Case

_MOST_SECONDS = 120  # of one case, with the import of the peer


def _rehearse(peer: Peer, case: Case, where: torch.device) -> None:
    if where.type == "cuda":
        torch.cuda.set_device(where)
    with suppress(Exception):  # the real run reports it
        inputs = make_inputs(case.problem, where, list(case.lengths or ()))
        results_of(peer(inputs), inputs)
    if where.type == "cuda":
        torch.cuda.synchronize()  # raises after an error that would fail every later call too


def _unless_failed(peer: Peer, failures: dict[Problem, str], inputs: Inputs) -> Attend:
    if inputs.problem in failures:
        raise UnsupportedError(failures[inputs.problem])
    return peer(inputs)


def rehearsed(peers: Mapping[str, Peer], cases: Sequence[Case], where: torch.device) -> dict[str, Peer]:
    """The same peers, but they refuse the cases on which they crash or hang."""
    worker, safe = Worker(__name__), dict(peers)
    try:
        for name in filter(peers.__contains__, PRECOMPILED):
            failures = {}
            for case in cases:
                try:
                    worker.call(_MOST_SECONDS, _rehearse, peers[name], case, where)
                except WorkFailed as error:
                    failures[case.problem] = str(error)
            safe[name] = partial(_unless_failed, peers[name], failures)
    finally:
        worker.close()
    return safe
