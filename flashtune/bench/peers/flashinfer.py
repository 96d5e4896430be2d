"""FlashInfer, for attention over a cache. Each of its kernels is a peer, and plans for the case outside the timing."""

import functools
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...core.prefixes import nested_groups
from ...measure.inputs import Inputs
from ...measure.work import Attend
from .contract import Peer, UnsupportedError, supports

_WORKSPACE_BYTES = 2**29
_XQA_PAGE_SIZES = (16, 32, 64, 128)


def _offsets(counts: Tensor) -> Tensor:
    return functional.pad(counts.cumsum(0), (1, 0)).int()


class _Batch(NamedTuple):
    """Sequences of packed queries, and their pages."""

    q_offsets: Tensor
    table: Tensor
    lengths: Tensor
    page_size: int

    @classmethod
    def of(cls, inputs: Inputs) -> "_Batch":
        """A cache without pages counts as one page for each sequence."""
        lengths = inputs.tensors["cache_seqlens"]
        table = inputs.tensors.get("block_table", torch.arange(len(lengths)).to(lengths)[:, None])
        return cls(_offsets(lengths.new_tensor(inputs.q_lengths)), table, lengths, inputs.tensors["k"].shape[1])

    @property
    def csr(self) -> tuple[Tensor, Tensor, Tensor]:
        """The offsets of each sequence's queries and of its pages, and the pages in use."""
        pages = (self.lengths + self.page_size - 1) // self.page_size
        is_used = torch.arange(self.table.shape[1], device=pages.device) < pages[:, None]
        return self.q_offsets, _offsets(pages), self.table[is_used]


@functools.cache
def _workspace(device: torch.device, owner: str = "") -> Tensor:
    """All plans share one, since they run on one stream. XQA keeps semaphores in its own, which start as zeros."""
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)


def _operands(inputs: Inputs) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor]:
    """Packed queries, the caches, and a tensor for the packed output."""
    q, k, v = (inputs.tensors[name] for name in "qkv")
    return q.flatten(0, -3), (k, v), torch.empty_like(inputs.d_out).flatten(0, -3)


def _settings(inputs: Inputs, causal: bool) -> dict[str, Any]:
    problem, dtype = inputs.problem, inputs.tensors["q"].dtype
    settings = {"causal": causal, "sm_scale": problem.head_dim**-0.5, "page_size": inputs.tensors["k"].shape[1]}
    return settings | {"q_data_type": dtype, "kv_data_type": dtype}


def _heads(inputs: Inputs) -> dict[str, Any]:
    problem = inputs.problem
    dims = {"head_dim_qk": problem.head_dim, "head_dim_vo": problem.v_dim}
    return dims | {"num_qo_heads": problem.heads, "num_kv_heads": problem.kv_heads}


def _planned(flashinfer: Any, backend: str, inputs: Inputs, batch: _Batch, causal: bool) -> Any:
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(batch.table.device), "NHD", backend=backend)
    scoring = {"window_left": inputs.problem.window[0], "logits_soft_cap": inputs.problem.softcap}
    in_last_page = (batch.lengths - 1) % batch.page_size + 1
    wrapper.plan(*batch.csr, in_last_page, **_heads(inputs), **_settings(inputs, causal), **scoring)
    return wrapper


def _paged(backend: str, flashinfer: Any, inputs: Inputs) -> Attend:
    if inputs.problem.is_latent:
        return _latent(backend, flashinfer, inputs)
    (q, caches, out), batch = _operands(inputs), _Batch.of(inputs)
    return partial(_planned(flashinfer, backend, inputs, batch, inputs.problem.causal).run, q, caches, out=out)


def _latent(backend: str, flashinfer: Any, inputs: Inputs) -> Attend:
    supports(inputs, "paged", "varlen")
    problem, (q, (cache, _), out), batch = inputs.problem, _operands(inputs), _Batch.of(inputs)
    if problem.kv_heads != 1:
        raise UnsupportedError("only one latent")
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(q.device), backend=backend)
    metadata = flashinfer.mla.MLAPlanMetadata.csr(*batch.csr, batch.lengths)
    dims = {"head_dim_ckv": problem.v_dim, "head_dim_kpe": problem.head_dim - problem.v_dim}
    wrapper.plan(metadata=metadata, num_heads=problem.heads, **dims, **_settings(inputs, problem.causal))
    return partial(wrapper.run, query=q, kv_cache=cache[:, :, 0], out=out)


def _persistent(flashinfer: Any, inputs: Inputs) -> Attend:
    (q, caches, out), batch = _operands(inputs), _Batch.of(inputs)
    wrapper = flashinfer.BatchAttention("NHD", q.device)
    wrapper.float_workspace_buffer = _workspace(q.device)  # or each of the timed caches would hold 384 MiB
    wrapper.plan(*batch.csr, batch.lengths, **_heads(inputs), **_settings(inputs, inputs.problem.causal))
    return lambda: wrapper.run(q, caches, out=out)[0]


def _xqa(flashinfer: Any, inputs: Inputs) -> Attend:
    problem, (q, caches, out), batch = inputs.problem, _operands(inputs), _Batch.of(inputs)
    if max(inputs.q_lengths) > 1 or problem.page_size not in _XQA_PAGE_SIZES:
        raise UnsupportedError("only one query for each sequence, over pages of 16 to 128")
    paging = batch.table, batch.lengths, batch.table.shape[1] * batch.page_size
    decode = flashinfer.decode.xqa_batch_decode_with_kv_cache
    return partial(decode, q, caches, _workspace(q.device, "xqa"), *paging, problem.head_dim**-0.5, out=out)


def _cascade_levels(inputs: Inputs) -> list[_Batch]:
    """A batch for each level of prefixes, in which a group is one sequence; and last, the sequences' own keys."""
    problem, batch = inputs.problem, _Batch.of(inputs)
    levels, shared_keys, first = [], 0, 0
    for (_, keys), groups in zip(problem.shared, nested_groups(problem.shared, problem.batch), strict=True):
        shared_keys += keys
        table = batch.table[:, first : shared_keys // batch.page_size]
        if any(bool((table[group.start : group.stop] != table[group.start]).any()) for group in groups):
            raise UnsupportedError("only groups of neighbours that all hold the whole prefix")
        starts, first = [group.start for group in groups], first + table.shape[1]
        lengths = batch.lengths.new_full((len(starts),), table.shape[1] * batch.page_size)
        if table.numel():
            levels.append(_Batch(batch.q_offsets[[*starts, -1]], table[starts], lengths, batch.page_size))
    if not levels:
        raise UnsupportedError("only shared prefixes")
    return [*levels, batch._replace(table=batch.table[:, first:], lengths=batch.lengths - first * batch.page_size)]


def _cascade(prefix_backend: str, flashinfer: Any, inputs: Inputs) -> Attend:
    """The steps of MultiLevelCascadeAttentionWrapper, which gives no choice of kernels."""
    (q, caches, out), (*prefixes, own) = _operands(inputs), _cascade_levels(inputs)
    last = _planned(flashinfer, "fa2", inputs, own, inputs.problem.causal)
    others = [_planned(flashinfer, prefix_backend, inputs, level, False) for level in prefixes]
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    prefix_out, prefix_lse = torch.empty_like(out), torch.empty_like(lse)

    def call() -> Tensor:
        last.run(q, caches, out=out, lse=lse, return_lse=True)
        for wrapper in others:
            wrapper.run(q, caches, out=prefix_out, lse=prefix_lse, return_lse=True)
            flashinfer.merge_state_in_place(out, lse, prefix_out, prefix_lse)
        return out

    return call


def _peer(adapter: Callable[[Any, Inputs], Attend], features: tuple[str, ...], inputs: Inputs) -> Attend:
    problem = inputs.problem
    supports(inputs, "paged", "varlen", *features)
    if "cache_seqlens" not in inputs.tensors:
        raise UnsupportedError("only attention over a cache")
    if problem.window[1] >= 0:
        raise UnsupportedError("no window to the right")
    if problem.is_latent and "mla" not in features:
        raise UnsupportedError("no MLA")
    attend = adapter(importlib.import_module("flashinfer"), inputs)
    return lambda: attend().view_as(inputs.d_out)


FLASHINFER: dict[str, Peer] = {
    "flashinfer": partial(_peer, partial(_paged, "fa2"), ("window", "softcap", "mla")),
    "flashinfer-fa3": partial(_peer, partial(_paged, "fa3"), ("window", "softcap", "mla")),
    "flashinfer-persistent": partial(_peer, _persistent, ()),
    "flashinfer-xqa": partial(_peer, _xqa, ()),
    "flashinfer-cascade": partial(_peer, partial(_cascade, "fa2"), ("softcap",)),
    "flashinfer-cascade-fa3": partial(_peer, partial(_cascade, "fa3"), ("softcap",)),
}
