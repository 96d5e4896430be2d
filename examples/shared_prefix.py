"""Decode a batch whose sequences share a long prefix, and read that prefix once instead of once for each."""

import torch

from flashtune import flash_attn_func, flash_attn_with_kvcache, merge_attention

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, HEADS, KV_HEADS, DIM, PAGE, SHARED_PAGES, OWN_PAGES = 16, 8, 2, 64, 16, 128, 4

torch.manual_seed(0)
pages = SHARED_PAGES + BATCH * OWN_PAGES
k_cache, v_cache = torch.randn(2, pages, PAGE, KV_HEADS, DIM, device=DEVICE, dtype=torch.bfloat16)
shared, own = torch.arange(pages, dtype=torch.int32, device=DEVICE).split([SHARED_PAGES, BATCH * OWN_PAGES])
own_table = own.view(BATCH, OWN_PAGES)
own_lengths = torch.randint(1, OWN_PAGES * PAGE, (BATCH,), dtype=torch.int32, device=DEVICE)
q = torch.randn(BATCH, 1, HEADS, DIM, device=DEVICE, dtype=torch.bfloat16)

# To the prefix, the batch's queries are those of one sequence, with no mask.
prefix_k, prefix_v = (cache[:SHARED_PAGES].flatten(0, 1)[None] for cache in (k_cache, v_cache))
prefix_out, prefix_lse = flash_attn_func(q.transpose(0, 1), prefix_k, prefix_v, return_lse=True)
own_out, own_lse = flash_attn_with_kvcache(
    q, k_cache, v_cache, cache_seqlens=own_lengths, block_table=own_table, return_lse=True
)
out, _ = merge_attention([prefix_out.transpose(0, 1), own_out], [prefix_lse.transpose(0, 2), own_lse])

lengths, table = SHARED_PAGES * PAGE + own_lengths, torch.cat([shared.expand(BATCH, -1), own_table], 1)
expected = flash_attn_with_kvcache(q, k_cache, v_cache, cache_seqlens=lengths, block_table=table)
torch.testing.assert_close(out, expected, atol=2e-3, rtol=2e-2)
print(f"equals one call over all keys, and took {SHARED_PAGES * PAGE + own_lengths.sum()} keys for {lengths.sum()}")
