"""Turns attention calls into the work that is timed: the same for the tuner, for flashtune's bench and for peers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..core.plan import ceil_div
from ..core.problem import Problem
from ..runtime.passes import Policy, using
from .derivatives import derivative_work
from .inputs import Inputs, make_inputs
from .timing import Graphed, Work

Attend = Callable[[], Tensor]

_WANTED_SETS, _MOST_SETS, _MOST_BYTES = 32, 64, 2**34
_CALLS_IN_A_GRAPH = 16


def _is_graphed(problem: Problem) -> bool:
    is_sparse_step = problem.topk > 0 and problem.pass_ == "forward" and problem.queries <= 16
    return problem.pass_ == "decode" or bool(problem.step) or is_sparse_step


def input_sets(problem: Problem, device: torch.device, lengths: list[int] | None = None) -> list[Inputs]:
    """Decoding rotates through enough caches that each has left L2 before its next turn, as in a real model.

    Their bytes alone are not enough: a kernel that has L2 drop most lines first leaves the others there for longer.
    """
    count = 1
    if _is_graphed(problem):
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        needed = min(ceil_div(4 * l2_bytes, problem.bytes_moved), _MOST_SETS)
        cache_bytes = replace(problem, window=(-1, -1), queries=1, topk=0, step=(), shared=()).bytes_moved
        room = min(torch.cuda.mem_get_info(device)[0] // 4, _MOST_BYTES) // cache_bytes
        count = max(needed, min(room, _WANTED_SETS))
    return [make_inputs(problem, device, lengths, seed) for seed in range(count)]


def _after_a_plain_kernel(spare: Tensor, attend: Attend) -> None:
    """A model has other kernels between its calls. Without one, each call could overlap the end of the last."""
    spare.neg_()
    attend()


def timed_work(
    sets: Sequence[Inputs], attends: Sequence[Attend], with_forward: bool = False, graphed: bool = False
) -> Work:
    """A backward pass is timed alone, with all its helper kernels, unless `with_forward`."""
    inputs, attend = sets[0], attends[0]
    if graphed or _is_graphed(inputs.problem):
        calls = [partial(_after_a_plain_kernel, inputs.d_out.new_zeros(1), attend) for attend in attends]
        return Graphed(calls * ceil_div(_CALLS_IN_A_GRAPH, len(calls)))
    if inputs.problem.pass_ == "forward":
        return attend
    leaves = list(inputs.leaves.values())
    if with_forward:
        return lambda: torch.autograd.grad(attend(), leaves, inputs.d_out)
    return partial(torch.autograd.grad, attend(), leaves, inputs.d_out, retain_graph=True)


def flashtune_work(sets: Sequence[Inputs], policy: Policy, with_forward: bool = False, graphed: bool = False) -> Work:
    calls = (inputs.public_call() for inputs in sets)
    attends = [partial(function, *args, **kwargs) for function, args, kwargs in calls]
    with using(policy):
        if sets[0].tangents:
            work: Work = derivative_work(Inputs.run, sets[0], with_forward)
        else:
            work = timed_work(sets, attends, with_forward, graphed)
    return work if isinstance(work, Graphed) else using(policy)(work)
