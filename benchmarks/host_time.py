"""The host time of one tiny eager call, beside PyTorch's scaled_dot_product_attention. Needs a GPU."""

import random
import statistics
import time
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import flashtune

Call = Callable[[], object]
CALLS, ROUNDS = 50, 41


def host_microseconds(calls: dict[str, Call]) -> dict[str, float]:
    """The calls take turns, in random order. A round is short enough never to wait for room in the GPU's queue."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in random.sample([*calls.items()], len(calls)):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(CALLS):
                call()
            samples[name].append((time.perf_counter() - began) * 1e6 / CALLS)
    return {name: statistics.median(times) for name, times in samples.items()}


def rivals(queries: int, keys: int) -> dict[str, Call]:
    q, k, v = (torch.randn(1, n, 8, 128, device="cuda", dtype=torch.bfloat16) for n in (queries, keys, keys))
    heads_first = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    lengths = torch.tensor([keys], device="cuda", dtype=torch.int32)
    calls: dict[str, Call] = {
        "PyTorch": lambda: sdpa(*heads_first),
        "scaled_dot_product_attention": lambda: flashtune.scaled_dot_product_attention(*heads_first),
        "flash_attn_func": lambda: flashtune.flash_attn_func(q, k, v),
    }
    if queries == 1:
        calls["flash_attn_with_kvcache"] = lambda: flashtune.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths)
    return calls


def training_rivals(length: int) -> dict[str, Call]:
    shape = 1, length, 8, 128
    *inputs, d_out = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(4))

    def step(attend: Callable[..., torch.Tensor], heads_axis: int) -> Call:
        leaves = [tensor.transpose(2, heads_axis).requires_grad_() for tensor in inputs]
        gradient = d_out.transpose(2, heads_axis)
        return lambda: torch.autograd.grad(attend(*leaves), leaves, gradient)

    return {
        "PyTorch": step(sdpa, 1),
        "scaled_dot_product_attention": step(flashtune.scaled_dot_product_attention, 1),
        "flash_attn_func": step(flashtune.flash_attn_func, 2),
    }


if __name__ == "__main__":
    cases = {
        "forward, 128 tokens": rivals(128, 128),
        "forward and backward, 128 tokens": training_rivals(128),
        "decode, 256 keys": rivals(1, 256),
        "decode, 1024 keys": rivals(1, 1024),
    }
    for label, calls in cases.items():
        times = host_microseconds(calls)
        for name, microseconds in times.items():
            print(f"{label:33} {name:30} {microseconds:5.1f} µs  {microseconds / times['PyTorch']:.2f}×")
