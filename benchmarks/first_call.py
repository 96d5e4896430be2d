"""Seconds of the first `flex_attention` calls with a new mask and score function. Needs a GPU.

Two processes share a Triton cache that begins empty: the first compiles, and the second finds the kernels.
"""

import multiprocessing
import os
import tempfile
import time

import torch
from report import Row, report
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

from flashtune import flex_attention

HEADS, DIM, REACH = 8, 128, 128


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def time_both_passes(process: str, tokens: int = 4096) -> Row:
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
    forward, backward = between - began, now() - between
    seconds = {"forward": forward, "backward": backward, "both": forward + backward}
    return {"process": process, **{name: round(value, 1) for name, value in seconds.items()}}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            rows = pool.imap(time_both_passes, ["the first, with an empty cache", "the second"])
            report("Seconds of the first calls with a new mask and score function.", rows)
