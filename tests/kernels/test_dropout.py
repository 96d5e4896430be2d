"""With q = 0 and v = identity, the output shows the dropout mask."""

import os

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from flashtune import flash_attn_func
from flashtune.core.kernel import Choice
from flashtune.measure.reference import dropout_keeps
from flashtune.runtime import passes

RATE, KEYS = 0.3, 64


def probe(device):
    q = torch.zeros(2, KEYS, 2, KEYS, device=device, dtype=torch.bfloat16)
    return q, torch.eye(KEYS, device=device, dtype=q.dtype)[None, :, None].repeat(2, 1, 2, 1).requires_grad_()


def attend(q, v):
    return flash_attn_func(q, q, v, RATE)


def test_calls_differ_and_manual_seed_repeats(device):
    q, v = probe(device)
    torch.manual_seed(1)
    first, second = attend(q, v), attend(q, v)
    torch.manual_seed(1)
    assert torch.equal(attend(q, v), first) and not torch.equal(first, second)
    assert abs((first == 0).float().mean() - RATE) < 0.02
    assert first.max().item() == pytest.approx(1 / KEYS / (1 - RATE), rel=0.01)
    assert not torch.equal(first[0], first[1]) and not torch.equal(first[:, :, 0], first[:, :, 1])


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_backward_pass_sees_the_same_mask(device, reentrant):
    q, v = probe(device)
    out = attend(q, v) if reentrant is None else checkpoint(attend, q, v, use_reentrant=reentrant)
    out.backward(v.detach())
    assert torch.equal(v.grad.transpose(1, 3) > 0, out > 0)


def test_the_mask_is_the_same_under_every_config(kernel_device):
    from support import problem

    from flashtune.runtime.dispatch import device_of
    from flashtune.tune.space import all_candidates

    (q, v), outs = probe(kernel_device), []
    for candidate in all_candidates(problem("forward", queries=KEYS, dropout=RATE), device_of(q.device)):
        if (candidate.kernel.family == "portable") == (os.environ.get("FLASHTUNE_KERNELS") == "portable"):
            torch.manual_seed(1)
            with passes.using(passes.Policy({"forward": Choice.of(candidate.kernel, candidate.config)})):
                outs.append(attend(q, v) > 0)
    torch.manual_seed(1)
    assert len(outs) > 1 and all(torch.equal(out, outs[0]) for out in [attend(q, v) > 0, *outs])


def test_decisions_are_independent_of_their_neighbours():
    head, query, key = torch.arange(4)[:, None, None], torch.arange(512)[:, None], torch.arange(512)
    dropped = 1 - dropout_keeps([1, 2, 3], head, query, key, RATE).float()
    assert abs(dropped.mean() - RATE) < 0.002
    centred = dropped - RATE
    for shifts in [(1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 8, 0), (0, 0, 8), (0, 8, 8), (0, 16, 0), (0, 1, 1)]:
        assert abs((centred * centred.roll(shifts, (0, 1, 2))).mean() / centred.var()) < 0.006


@pytest.mark.gpu
def test_graph_replays_differ(kernel_device):
    (q, v), graph = probe("cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        out = attend(q, v)
    first, second = (graph.replay() or out.clone() for _ in range(2))
    assert not torch.equal(first, second) and abs((second == 0).float().mean() - RATE) < 0.02
