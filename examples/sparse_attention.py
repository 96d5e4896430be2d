"""One layer of DeepSeek V3.2's kind: an indexer picks each query's keys, and attention reads only those."""

import torch

import flashtune

on_gpu = torch.cuda.is_available()
tokens, heads, topk = (8192, 16, 512) if on_gpu else (96, 2, 16)
like = {"device": "cuda" if on_gpu else "cpu", "dtype": torch.bfloat16}

index_q, index_k = torch.randn(1, tokens, 8, 128, **like), torch.randn(1, tokens, 128, **like)
indices = flashtune.topk_indices(index_q, index_k, torch.rand(1, tokens, 8, **like), topk)
print(f"query 3 names keys {indices[0, 3, :6].tolist()}, and the last names {indices[0, -1, :6].tolist()}")

# All heads share one latent for each token. Its first 512 columns are the values too.
q = torch.randn(1, tokens, heads, 576, **like, requires_grad=True)
latent = torch.randn(1, tokens, 1, 576, **like, requires_grad=True)
out = flashtune.topk_attention(q, latent, latent[..., :512], indices)
out.square().sum().backward()

named = latent[0, indices[0, -1].long(), 0].float()
expected = (q[0, -1].float() @ named.T * 576**-0.5).softmax(-1) @ named[:, :512]
torch.testing.assert_close(out[0, -1].float(), expected, atol=0.02, rtol=0.02)
print(f"the last query's output matches attention over its {topk} keys; the latent's gradient has {tokens} rows")
print(flashtune.explain(flashtune.topk_attention, q, latent, latent[..., :512], indices))
