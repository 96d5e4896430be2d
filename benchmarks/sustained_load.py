"""Forward speed after seconds of load, when the power cap has set in, beside cuDNN's. Needs a GPU."""

import time
from collections.abc import Callable

import torch
from report import Row, report
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import flashtune

BATCH, HEADS, LENGTH, DIM = 4, 16, 4096, 128
FLOPS = 4 * BATCH * HEADS * LENGTH**2 * DIM / 2


def tflops(call: Callable[[], object], seconds: float) -> float:
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        for _ in range(100):
            call()
        torch.cuda.synchronize()
        calls += 100
    return FLOPS * calls / (time.perf_counter() - began) / 1e12


if __name__ == "__main__":
    q, k, v = (torch.randn(BATCH, LENGTH, HEADS, DIM, device="cuda").bfloat16().transpose(1, 2) for _ in range(3))
    rivals = {
        "flashtune": lambda: flashtune.scaled_dot_product_attention(q, k, v, is_causal=True),
        "cudnn": lambda: sdpa(q, k, v, is_causal=True),
    }
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for call in rivals.values():
            call()
        row: Row = {"case": "4 × 4k, 16 × 128, causal"}
        for name, call in rivals.items():
            tflops(call, 3.0)
            row[name] = round(tflops(call, 2.0))
    report("TFLOP/s after three seconds without a rest.", [row])
