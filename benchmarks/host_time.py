"""The host's time for each attention call of a 12-layer step, by name and under the switch, beside PyTorch's.

Needs a GPU. A step never fills the GPU's queue and nothing in it waits, so the kernels' own times play no part.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from report import Row, report
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashtune

Attend = Callable[..., Tensor]
LAYERS, TURNS, ROUNDS, WARM_UP, NEW_LENGTHS = 12, 3, 40, 10, 7
# Batch, heads, length and dim.
LARGE, SMALL, TINY, WIDE = (16, 12, 1024, 64), (4, 12, 512, 64), (1, 4, 64, 64), (1, 4, 64, 128)
NEW_LENGTH = "the first call at a new length"
CAPTION = (
    "Microseconds of the host for each causal call of a 12-layer step, and that as a multiple of PyTorch's in the "
    "same run. Calls are 16 × 1k, 12 × 64 unless stated."
)


def draw(shape: tuple[int, ...], training: bool = False, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=training)


def host_us(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    return 1e6 * (time.perf_counter() - began)


def layers(attend: Attend, x: Tensor, k: Tensor, v: Tensor) -> Tensor:
    for _ in range(LAYERS):
        x = attend(x, k.detach(), v.detach(), is_causal=True)
    return x


def call_us(model: Attend, attend: Attend, shape: tuple[int, ...], training: bool = False, **kind: Any) -> float:
    q, k, v = (draw(shape, training, **kind) for _ in range(3))

    def step() -> None:
        out = model(attend, q, k, v)
        if training:
            torch.autograd.grad(out, q, k)

    return median([host_us(step) for _ in range(ROUNDS)][WARM_UP:]) / LAYERS


def new_length_us(attend: Attend, lengths: Iterator[int]) -> float:
    """Each call has a length that none before it had, as in `generate` or with ragged batches."""
    inputs = (draw((*LARGE[:2], next(lengths), LARGE[3])) for _ in range(NEW_LENGTHS))
    return median(host_us(partial(attend, x, x, x, is_causal=True)) for x in inputs)


def eager_turn(attend: Attend, lengths: Iterator[int]) -> dict[str, float]:
    return {
        "inference": call_us(layers, attend, LARGE),
        "forward and backward": call_us(layers, attend, LARGE, training=True),
        "inference, 4 × 512, 12 × 64": call_us(layers, attend, SMALL),
        "inference, 1 × 64, 4 × 64": call_us(layers, attend, TINY),
        "fp32, 1 × 64, 4 × 128, which the switch passes on": call_us(layers, attend, WIDE, dtype=torch.float32),
        NEW_LENGTH: new_length_us(attend, lengths),
    }


def compiled_turn(attend: Attend, _: Iterator[int]) -> dict[str, float]:
    torch.compiler.reset()  # so that no graph is left from another contender
    compiled = torch.compile(layers, fullgraph=True, dynamic=False)
    return {
        "compiled inference": call_us(compiled, attend, LARGE),
        "compiled forward and backward": call_us(compiled, attend, LARGE, training=True),
    }


def row(call: str, theirs: float, ours: dict[str, float]) -> Row:
    times = {f"{who}, µs": round(us, 1) for who, us in {"PyTorch": theirs, **ours}.items()}
    return {"call": call, **times, **{f"{who}, ×": round(us / theirs, 2) for who, us in ours.items()}}


def rows(one_turn: Callable[[Attend, Iterator[int]], dict[str, float]]) -> Iterator[Row]:
    """The contenders take turns, and each figure is the median of its turns."""
    turns, fa2, lengths = defaultdict(list), [], iter(range(1100, 2000))
    for _ in range(TURNS):
        turns["PyTorch"].append(one_turn(F.scaled_dot_product_attention, lengths))
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            fa2.append(new_length_us(F.scaled_dot_product_attention, lengths))
        turns["by name"].append(one_turn(flashtune.scaled_dot_product_attention, lengths))
        flashtune.enable()
        turns["under the switch"].append(one_turn(F.scaled_dot_product_attention, lengths))
        flashtune.disable()
    for call in turns["PyTorch"][0]:
        ours = {who: median(turn[call] for turn in found) for who, found in turns.items()}
        yield row(call, ours.pop("PyTorch"), ours)
        if call == NEW_LENGTH:
            yield row(f"{call}, with PyTorch held to FA2", median(fa2), ours)


if __name__ == "__main__":
    # The eager calls come first. Once the compiler is imported, `enable` takes the slower hook, which `run` never does.
    report(CAPTION, chain(rows(eager_turn), rows(compiled_turn)))
