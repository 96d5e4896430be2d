"""Seconds of the first `flex_attention` calls with a new mask and score function. Needs a GPU.

Run it twice with TRITON_CACHE_DIR naming an empty folder: the first process compiles, and the second finds the kernels.
"""

import time

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

from flashtune import flex_attention

HEADS, DIM, REACH = 8, 128, 128


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def time_both_passes(tokens: int) -> None:
    document = torch.arange(tokens, device="cuda") // 700
    bias = torch.randn(HEADS, REACH + 1, device="cuda")

    def documents(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (document[query] == document[key])

    def distance(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + bias[head, (query - key).clamp(0, REACH)]

    mask = create_block_mask(documents, None, None, tokens, tokens)
    x = torch.randn(1, HEADS, tokens, DIM, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    began = now()
    out = flex_attention(x, x, x, distance, mask)
    between = now()
    out.sum().backward()
    print(f"{tokens} tokens: forward {between - began:.2f} s, backward {now() - between:.2f} s")


if __name__ == "__main__":
    time_both_passes(4096)
