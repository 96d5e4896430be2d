"""A program for `trace` that writes attention out in many ways, and takes softmaxes that are no attention.

Each case has a length of its own. It prints what each one gave.
"""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

torch.manual_seed(0)
draw = torch.randn


def causal(x):
    q = x.transpose(1, 2)
    scores = (q @ q.mT * 0.3).masked_fill(torch.ones(5, 5).tril() == 0, -torch.inf)
    return functional.dropout(scores.softmax(-1, dtype=torch.float32).to(q.dtype), 0.25) @ q


def einsum(q, k, v):
    return torch.einsum("bhqk,bkhd->bqhd", torch.einsum("bqhd,bkhd->bhqk", q, k).div_(2).softmax(-1), v)


def grouped(q, k):
    return torch.einsum("bhgqk,bhkd->bhgqd", torch.softmax(torch.einsum("bhgqd,bhkd->bhgqk", q, k), -1), k)


def channels_first(x):
    return torch.bmm(x, torch.bmm(x.mT, x).softmax(2).mT)


def biased(x, bias):
    with torch.autocast(x.device.type, torch.bfloat16):
        return torch.baddbmm(bias, x, x.mT).softmax(-1) @ x


def multi_head(x, trains, **options):
    layer = nn.MultiheadAttention(16, 2, 0.5, batch_first=True).train(trains)
    with torch.set_grad_enabled(trains):
        return layer(x, x, x, **options)[0]


def inferred(x):
    with torch.inference_mode():
        return (x @ x.mT).softmax(-1) @ x


def capped(x):
    return (x @ x.mT).tanh().softmax(-1) @ x


def math(x):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(x, x, x)


def plain(x):
    return (x @ x.mT).softmax(-1) @ x


def grad(*shape):
    return draw(shape, requires_grad=True)


ATTENTION = {
    "causal": lambda: causal(grad(2, 5, 3, 8).bfloat16()),
    "einsum": lambda: einsum(draw(2, 3, 4, 8), draw(2, 6, 4, 8), draw(2, 6, 4, 16)),
    "grouped": lambda: grouped(draw(2, 2, 3, 7, 8), draw(2, 2, 7, 8)),
    "as long as wide": lambda: plain(draw(2, 2, 8, 8)),
    "channels first": lambda: channels_first(draw(2, 8, 9)),
    "biased": lambda: biased(grad(2, 10, 8), grad(10, 10)),
    "training": lambda: multi_head(draw(3, 11, 16), True),
    "fast path": lambda: multi_head(draw(3, 12, 16), False, key_padding_mask=(torch.arange(12) > 9).expand(3, 12)),
    "inference mode": lambda: inferred(draw(2, 2, 13, 8)),
    "capped": lambda: capped(draw(2, 2, 16, 8)),
    "one head": lambda: plain(draw(20, 8)),
}
OTHERS = {
    "classifier": lambda: nn.Linear(8, 6)(draw(2, 6, 8)).softmax(-1),
    "soft labels": lambda: nn.Linear(8, 32, False)(draw(32, 8)).softmax(-1) @ draw(32, 8),
    "router": lambda: (draw(2, 5, 8) @ draw(8, 4)).softmax(-1) @ draw(4, 8),
    "mixing router": lambda: torch.einsum(
        "bse,bsed->bsd", torch.einsum("bsd,de->bse", draw(2, 5, 8), draw(8, 4)).softmax(-1), draw(2, 5, 4, 8)
    ),
    "router with heads": lambda: torch.bmm(draw(2, 5, 8), nn.Parameter(draw(2, 8, 4))).softmax(-1) @ draw(2, 4, 8),
    "pointers": lambda: torch.bmm(draw(2, 5, 14), draw(2, 14, 14)).softmax(-1),
    "math": lambda: math(grad(2, 2, 15, 8)),
}

if __name__ == "__main__":
    for name, call in (OTHERS | ATTENTION).items():
        for _ in range(3):
            result = call()
            if result.requires_grad:
                result.sum().backward()
        print(">", name, result.double().sum().item())
