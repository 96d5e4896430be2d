"""Several masks and a learned bias with flex_attention, each checked against PyTorch's own uncompiled function."""

import warnings

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch

from flashtune import flex_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADS, SIDE, DIM, PREFIX, WINDOW, REACH = 4, 32, 64, 200, 256, 64
TOKENS = SIDE * SIDE

torch.manual_seed(0)
warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
q, k, v = torch.randn(3, 1, HEADS, TOKENS, DIM, device=DEVICE, dtype=torch.bfloat16)
document = torch.repeat_interleave(torch.tensor([300, 100, 624], device=DEVICE))
distance_bias = torch.randn(HEADS, REACH + 1, device=DEVICE, requires_grad=True)


def causal(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return query >= key


def prefix_lm(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return (key < PREFIX) | (query >= key)


def sinks_and_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return (query >= key) & ((key < 4) | (query - key < WINDOW))


def documents(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return (query >= key) & (document[query] == document[key])


def image_neighbours(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return ((query // SIDE - key // SIDE).abs() <= 3) & ((query % SIDE - key % SIDE).abs() <= 3)


def add_distance_bias(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return score + distance_bias[head, (query - key).clamp(0, REACH)]


for mask_mod in (causal, prefix_lm, sinks_and_window, documents, image_neighbours):
    block_mask = pytorch.create_block_mask(mask_mod, None, None, TOKENS, TOKENS, device=DEVICE)
    out = flex_attention(q, k, v, add_distance_bias, block_mask)
    (gradient,) = torch.autograd.grad(out.square().sum(), distance_bias)
    with torch.no_grad():
        expected = pytorch.flex_attention(q.float(), k.float(), v.float(), add_distance_bias, block_mask)
    torch.testing.assert_close(out.float(), expected, atol=0.03, rtol=0.03)
    skipped = f"{block_mask.sparsity():.0f}% of the blocks skipped"
    print(f"{mask_mod.__name__}: equals PyTorch's; {skipped}; the bias's gradient has norm {gradient.norm():.0f}")
