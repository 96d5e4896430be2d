"""A stand-in for FlashInfer 0.7, with its names and arguments, that computes attention in plain PyTorch."""

from itertools import pairwise
from types import SimpleNamespace

import torch

keys_read = []  # by each launch


def _attend(csr, lengths, q, k, v, out, lse=None, *, causal, sm_scale, window_left=-1, logits_soft_cap=None):
    q_offsets, page_offsets, pages = csr
    assert all(tensor.dtype == torch.int32 for tensor in (*csr, lengths)) and q.ndim == out.ndim == 3
    keys_read.append(int(lengths.sum()))
    for rows, used, length in zip(pairwise(q_offsets), pairwise(page_offsets), lengths, strict=True):
        rows, group = slice(*rows), q.shape[1] // k.shape[2]
        keys, values = (t[pages[slice(*used)]].flatten(0, 1)[:length].repeat_interleave(group, 1) for t in (k, v))
        scores = torch.einsum("qhd,khd->qhk", q[rows], keys).float() * sm_scale
        if logits_soft_cap:
            scores = logits_soft_cap * torch.tanh(scores / logits_soft_cap)
        distance = torch.arange(length) - torch.arange(length - len(scores), length)[:, None, None]
        scores.masked_fill_((causal & (distance > 0)) | ((window_left >= 0) & (distance < -window_left)), -torch.inf)
        out[rows] = torch.einsum("qhk,khd->qhd", scores.softmax(-1), values.float())
        if lse is not None:
            lse[rows] = scores.logsumexp(-1)
    return out


class BatchPrefillWithPagedKVCacheWrapper:
    def __init__(self, float_workspace_buffer, kv_layout, *, backend):
        assert kv_layout == "NHD" and backend in ("fa2", "fa3")

    def plan(self, *csr, page_size, **settings):
        *self.csr, in_last_page = csr
        self.lengths = (self.csr[1].diff() - 1) * page_size + in_last_page
        self.keep(**settings)

    def keep(self, num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo, q_data_type, kv_data_type, **scoring):
        self.shapes, self.scoring = ((num_qo_heads, head_dim_qk), (num_kv_heads, head_dim_vo)), scoring

    def run(self, q, caches, *, out, lse=None, return_lse=False):
        assert (q.shape[1:], caches[1].shape[2:]) == self.shapes
        _attend(self.csr, self.lengths, q, *caches, out, lse, **self.scoring)
        return (out, lse) if return_lse else out


class BatchAttention(BatchPrefillWithPagedKVCacheWrapper):
    def __init__(self, kv_layout, device):
        assert kv_layout == "NHD"

    def plan(self, *csr, page_size, **settings):
        *self.csr, self.lengths = csr
        self.keep(**settings)

    def run(self, q, caches, *, out):
        return super().run(q, caches, out=out, return_lse=True)


class BatchMLAPagedAttentionWrapper:
    def __init__(self, float_workspace_buffer, *, backend):
        assert backend in ("fa2", "fa3")

    def plan(self, *, metadata, num_heads, head_dim_ckv, head_dim_kpe, page_size, q_data_type, kv_data_type, **scoring):
        assert (head_dim_ckv, head_dim_kpe) == (512, 64)
        self.metadata, self.scoring = metadata, scoring

    def run(self, *, query, kv_cache, out):
        cache = kv_cache[:, :, None]
        return _attend(self.metadata[:3], self.metadata[3], query, cache, cache[..., :512], out, **self.scoring)


def merge_state_in_place(v, s, v_other, s_other):
    v.copy_(torch.lerp(v.float(), v_other.float(), (s_other - s).sigmoid()[..., None]))
    s.copy_(torch.logaddexp(s, s_other))


def _xqa(query, kv_cache, workspace_buffer, block_tables, seq_lens, max_seq_len, bmm1_scale, *, out):
    rows = torch.arange(len(query) + 1, dtype=torch.int32)
    csr = rows, rows * block_tables.shape[1], block_tables.flatten()
    return _attend(csr, seq_lens, query, *kv_cache, out, causal=False, sm_scale=bmm1_scale)


decode = SimpleNamespace(xqa_batch_decode_with_kv_cache=_xqa)
mla = SimpleNamespace(
    BatchMLAPagedAttentionWrapper=BatchMLAPagedAttentionWrapper,
    MLAPlanMetadata=SimpleNamespace(csr=lambda *parts: parts),
)
