"""Time each rank's share of ring attention on one GPU, with no transfers, beside one call over the whole sequence."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from report import report
from torch import Tensor

from flashtune import flash_attn_func
from flashtune.distributed import _ring
from flashtune.measure.timing import race
from flashtune.runtime.request import Options

RANKS, TOKENS, HEADS, KV_HEADS, DIM = 8, 2**17, 32, 8, 128


class Alone(NamedTuple):
    """A rank that receives what it sent."""

    rank: int
    size: int = RANKS

    def pass_on(self, tensors: Sequence[Tensor], tag: int) -> Callable[[], list[Tensor]]:
        return lambda: list(tensors)


def ring(ranks: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _ring.attend({"q": q, "k": k, "v": v}, Options(causal=True), None, ranks)[0]


def step(attend: Callable[..., Tensor], tokens: int) -> Callable[[], object]:
    shapes = [(1, tokens, heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    leaves = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    d_out = torch.randn_like(leaves[0])
    return lambda: torch.autograd.grad(attend(*leaves), leaves, d_out)


if __name__ == "__main__":
    ranks = {rank: step(partial(ring, Alone(rank)), TOKENS // RANKS) for rank in range(RANKS)}
    times = race({"whole": step(partial(flash_attn_func, causal=True), TOKENS), **ranks}, rounds=3, rest_s=0)
    share = times.pop("whole").microseconds / RANKS
    slowest = max(timing.microseconds for timing in times.values())
    row = {"ranks": RANKS, "the slowest, ms": round(slowest / 1e3), "over an even share, ×": round(slowest / share, 2)}
    report("Forward plus backward over 128k causal tokens, with 32/8 heads of 128.", [row])
