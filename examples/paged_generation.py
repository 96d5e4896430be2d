"""Generate with a paged KV cache, with one CUDA graph for all steps. The model is one layer of random weights."""

import torch
from torch import Tensor

from flashtune import flash_attn_func, flash_attn_with_kvcache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HEADS, KV_HEADS, DIM, PAGE, PAGES_EACH, STEPS = 8, 2, 64, 16, 8, 40

torch.manual_seed(0)
embeddings = torch.randn(256, HEADS + 2 * KV_HEADS, DIM, device=DEVICE, dtype=torch.bfloat16)
head = torch.randn(HEADS * DIM, 256, device=DEVICE, dtype=torch.bfloat16)
prompts = [list(b"Exact attention"), list(b"A paged cache grows in pages of sixteen tokens")]

k_cache, v_cache = torch.empty(2, len(prompts) * PAGES_EACH, PAGE, KV_HEADS, DIM, device=DEVICE, dtype=torch.bfloat16)
block_table = torch.randperm(len(k_cache), device=DEVICE).int().view(len(prompts), PAGES_EACH)
lengths = torch.zeros(len(prompts), dtype=torch.int32, device=DEVICE)


def project(tokens: Tensor) -> tuple[Tensor, ...]:
    return embeddings[tokens].split([HEADS, KV_HEADS, KV_HEADS], dim=2)


def advance(tokens: Tensor, rows: slice) -> Tensor:
    """Append `tokens` to some sequences, and return the attention output of the last token of each."""
    q, k, v = project(tokens)
    out = flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cache_seqlens=lengths[rows], block_table=block_table[rows], causal=True
    )
    lengths[rows] += tokens.shape[1]  # in place, so a captured graph sees it
    return out[:, -1:]


def step() -> None:
    tokens.copy_((outputs.flatten(2) @ head).argmax(-1))
    outputs.copy_(advance(tokens, slice(None)))


outputs = torch.cat([advance(torch.tensor([p], device=DEVICE), slice(n, n + 1)) for n, p in enumerate(prompts)])
tokens, graph = torch.zeros(len(prompts), 1, dtype=torch.long, device=DEVICE), None
texts = [list(prompt) for prompt in prompts]
for _ in range(STEPS):
    graph.replay() if graph else step()
    for text, token in zip(texts, tokens[:, 0].tolist(), strict=True):
        text.append(token)
    if DEVICE == "cuda" and graph is None:  # the first step has warmed cuBLAS up
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()

for text, output in zip(texts, outputs, strict=True):
    whole = flash_attn_func(*project(torch.tensor([text], device=DEVICE)), causal=True)
    torch.testing.assert_close(output, whole[0, -1:], atol=0.03, rtol=0.03)
    print(f"{len(text)} tokens; the last step equals one causal forward pass over them all")
