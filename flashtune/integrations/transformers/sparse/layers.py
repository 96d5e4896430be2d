"""Stand-ins for the `self` of a sparse attention layer, for one call. Tensors are (batch, positions, heads, dim)."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ....api.attend import is_captured
from ....api.topk import attend_to_latent, topk_attention, topk_indices
from ..pattern import Pattern
from .scores import run_indexer

# transformers builds no mask from the indices for an attention function with "flash" in its name.
INTERFACE = "flashtune_sparse"


class Overlay:
    """Has the attributes of `original`, but for those that it is given or defines."""

    def __init__(self, original: Any, **own: Any) -> None:
        self.original = original
        for name, value in own.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


class SparseLayer(Overlay):
    def __init__(self, layer: Any) -> None:
        super().__init__(layer, config=Overlay(layer.config, _attn_implementation=INTERFACE))

    @property
    def indexer(self) -> Any:
        return None if self.original.indexer is None else partial(run_indexer, self.original.indexer)

    @property
    def budget(self) -> int:
        """The keys that a query picks."""
        return int(self.config.index_topk)

    def arguments(self, given: dict[str, Any]) -> dict[str, Any] | None:
        """The keywords for the layer's `forward`, or None if this call is not for top-k attention."""
        return given

    def attend(self, q: Tensor, k: Tensor, v: Tensor, more: dict[str, Any]) -> Tensor:
        """`more` has the keywords that the layer gives its attention function."""
        q, k, v = _in_one_dtype(q, k, v)
        return topk_attention(q, k, v, more["indices"], more["scaling"])


def _in_one_dtype(*tensors: Tensor) -> tuple[Tensor, ...]:
    """That of the last, as some norms give fp32. Under autocast, attention casts them itself."""
    if not tensors[0].is_meta and torch.is_autocast_enabled(tensors[0].device.type):
        return tensors
    return tuple(tensor.to(tensors[-1].dtype) for tensor in tensors)


class TokenLayer(SparseLayer):
    """Qwen4's."""

    @property
    def budget(self) -> int:
        return int(self.config.indexer_budget)


class LatentLayer(SparseLayer):
    """DeepSeek V3.2's. The projection that would expand the latent into K and V is applied to Q and O instead."""

    def expand_kv(self, latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor | None]:
        parts = self.kv_b_proj.modules()
        if self.training and any(isinstance(part, nn.Dropout) and part.p > 0 for part in parts):  # no fixed matrix
            return self.original.expand_kv(latent, rotated)
        return torch.cat([latent, rotated.to(latent.dtype)], -1), None

    def _expansion(self, like: Tensor) -> Tensor:
        """(heads, dims of K and V, latent). An adapter or a quantised layer shows its matrix on the identity."""
        projection, rank = self.kv_b_proj, self.kv_lora_rank
        is_plain = type(projection) is nn.Linear and type(projection.weight) is nn.Parameter
        is_hooked = projection._forward_hooks or projection._forward_pre_hooks or "forward" in vars(projection)
        if is_plain and not is_hooked:
            matrix = projection.weight
        else:
            matrix = projection(torch.eye(rank, dtype=like.dtype, device=like.device)).T
        return matrix.reshape(-1, self.qk_nope_head_dim + self.v_head_dim, rank)

    def attend(self, q: Tensor, k: Tensor, v: Tensor | None, more: dict[str, Any]) -> Tensor:
        if v is not None:
            return super().attend(q, k, v, more)
        plain = self.qk_nope_head_dim
        to_keys, to_values = self._expansion(k).split([plain, self.v_head_dim], 1)
        absorbed = torch.einsum("bshd,hdr->bshr", q[..., :plain].to(k.dtype), to_keys)
        q, k = _in_one_dtype(torch.cat([absorbed, q[..., plain:].to(absorbed.dtype)], -1), k)
        out = attend_to_latent(q, k, self.kv_lora_rank, more["indices"], more["scaling"])
        return torch.einsum("bshr,hdr->bshd", out, to_values)


class CompressedLayer(SparseLayer):
    """DeepSeek V4's: a window of tokens, then compressed entries. The layer joins two masks, and gets empty ones."""

    window: Pattern
    entries: Tensor | None = None  # the indices of each query's compressed entries

    def arguments(self, given: dict[str, Any]) -> dict[str, Any] | None:
        masks = given.get("attention_mask")
        window = masks.get("sliding_attention") if isinstance(masks, dict) else None
        if not isinstance(window, Pattern) or not _has_indices(window):
            return None
        if self.training and self.attention_dropout:
            return None
        self.window, empty = window, torch.empty(*window.shape[:3], 0, dtype=window.dtype, device=window.device)
        return given | {"attention_mask": {**given["attention_mask"], "sliding_attention": empty}}

    @property
    def compressor(self) -> Any:
        return None if self.original.compressor is None else self._compress

    def _compress(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        compressor = self.original.compressor
        if compressor.indexer is None:  # Each query sees all the entries before it, of which there are few.
            entries, visible = compressor(*args, **kwargs)
            self.entries = _places_of(visible)
        else:
            entries, _ = type(compressor).forward(Overlay(compressor, indexer=self._pick), *args, **kwargs)
        return entries, torch.empty(len(entries), self.window.shape[2], 0, dtype=torch.bool, device=entries.device)

    def _pick(self, *args: Any, **kwargs: Any) -> Tensor:
        """Gives no rows, so that the compressor builds no mask."""
        indices = run_indexer(self.original.compressor.indexer, *args, **kwargs)
        self.entries = indices.int()
        return indices[:, :0]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, more: dict[str, Any]) -> Tensor:
        indices = _window_indices(self.window.to(q.device))
        if self.entries is not None:
            indices = torch.cat([indices, torch.where(self.entries < 0, -1, self.entries + self.window.shape[3])], -1)
        q, k = _in_one_dtype(q, k)
        return topk_attention(q, k, k, indices, more["scaling"], sinks=more["s_aux"])


def _places_of(visible: Tensor) -> Tensor:
    return torch.where(visible, torch.arange(visible.shape[-1], dtype=torch.int32, device=visible.device), -1)


def _has_indices(window: Pattern) -> bool:
    """Whether `_window_indices` can tell which keys it shows. One query's row of a bool mask costs nothing."""
    if window.full is not None:
        return window.full.dtype == torch.bool and window.shape[2] == 1
    return window.function is None and window.causal and window.window[0] >= 0


def _window_indices(window: Pattern) -> Tensor:
    batch, _, queries, keys = window.shape
    if window.full is not None:
        return _places_of(window.full[:, 0]).expand(batch, 1, keys)
    used: Any = (window.used_keys or keys) if window.cache_lengths is None else window.cache_lengths[:, None, None]
    positions = torch.arange(queries, device=window.device)[:, None] + (used - queries)
    distances = torch.arange(min(window.window[0] + 1, keys), device=window.device)
    indices = (positions - distances).expand(batch, queries, -1)
    visible, sequences = indices >= 0, torch.arange(batch, device=window.device)[:, None, None]
    if window.key_mask is not None:
        visible = visible & window.key_mask[:, 0, 0][sequences, indices.clamp(0, keys - 1)]
    if window.documents is not None:
        own, theirs = (
            torch.bucketize(sequences * keys + at, window.documents, right=True) for at in (positions, indices)
        )
        visible = visible & (own == theirs)
    return torch.where(visible, indices, -1).int()


class BlockLayer(SparseLayer):
    """MiniMax M3's. Its indexer would build a dense mask before its scores, so its steps are redone here."""

    indices: Tensor
    keys_in_blocks: int = 0  # if `indices` names blocks, the keys that a cache holds so far

    @property
    def indexer(self) -> Any:
        return self._pick

    @property
    def budget(self) -> int:
        return int(self.config.index_topk_blocks * self.config.index_block_size)

    def arguments(self, given: dict[str, Any]) -> dict[str, Any] | None:
        return None if self.original.indexer is None else given

    def _pick(self, states: Tensor, rotation: Any, counts: Tensor, cache: Any = None, **_: Any) -> tuple[None, None]:
        with torch.no_grad():  # torch.compile cannot follow this method if it is decorated instead.
            self._find_indices(states, rotation, counts, cache)
        return None, None

    def _find_indices(self, states: Tensor, rotation: Any, counts: Tensor, cache: Any) -> None:
        """`counts` has the real tokens before each position. Before those come negative numbers, in a static cache."""
        indexer, queries = self.original.indexer, states.shape[1]
        parts = (indexer.q_norm, indexer.q_proj), (indexer.k_norm, indexer.k_proj)
        q, k = (norm(project(states).unflatten(2, (-1, indexer.head_dim))).transpose(1, 2) for norm, project in parts)
        rotate = sys.modules[type(indexer).__module__].apply_rotary_pos_emb
        q, k = rotate(q, k, *(part[..., : indexer.head_dim] for part in rotation))
        q, k, lengths = q.transpose(1, 2), k[:, 0], torch.arange(counts.shape[1], device=counts.device) + counts[:, :1]
        if cache is not None:
            k = cache.update_compressed_states(k, indexer.layer_idx, lengths, queries)

        columns = torch.arange(k.shape[1], device=k.device) - counts[:, :1]
        is_real = functional.pad(counts.diff(), (0, 1)).gather(1, columns.clamp(max=counts.shape[1] - 1)) > 0
        may_wait = queries > 1 and not torch.compiler.is_compiling() and not is_captured(k)
        is_unpadded = may_wait and bool((is_real[:, 1:] <= is_real[:, :-1]).all())  # or padded only on the right
        first, ends = (is_real.cumsum(1) == 0).sum(1, keepdim=True), lengths[:, -queries:]
        key_range = torch.stack([first.expand_as(ends), ends], -1).int()
        q, k = _in_one_dtype(q, k)
        if not is_unpadded:
            q, k = _ranking_padding_last(q, k, is_real)
        sizes = {"block_size": indexer.block_size, "local_blocks": min(indexer.local_blocks, indexer.topk_blocks)}
        self.indices = topk_indices(q, k, None, indexer.topk_blocks, key_range=key_range, **sizes)
        if is_unpadded:
            self.keys_in_blocks = int(ends[0, -1])
        else:
            self.indices = _real_tokens(self.indices, indexer, is_real, ends)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, more: dict[str, Any]) -> Tensor:
        (q, k, v), used = _in_one_dtype(q, k, v), self.keys_in_blocks
        if not used:
            return topk_attention(q, k, v, self.indices, more["scaling"])
        size = self.original.indexer.block_size
        return topk_attention(q, k[:, :used], v[:, :used], self.indices, more["scaling"], True, block_size=size)


def _ranking_padding_last(q: Tensor, k: Tensor, is_real: Tensor) -> tuple[Tensor, Tensor]:
    """Eight more columns, which keep the rows aligned, take about 2^33 off a padding key's score."""
    penalty = torch.where(is_real, 0.0, -(2.0**15)).to(k.dtype)[..., None].expand(-1, -1, 8)
    return functional.pad(q, (0, 8), value=2.0**15), torch.cat([k, penalty], -1)


def _real_tokens(blocks: Tensor, indexer: Any, is_real: Tensor, ends: Tensor) -> Tensor:
    """Attention over a block would see its padding too, so the tokens are named one by one."""
    size, (batch, keys) = indexer.block_size, is_real.shape
    by_block = functional.pad(is_real, (0, -keys % size)).unflatten(1, (-1, size))
    sequences = torch.arange(batch, device=blocks.device)[:, None, None, None]
    tokens = blocks[..., None] * size + torch.arange(size, dtype=torch.int32, device=blocks.device)
    visible = by_block[sequences, blocks] & (tokens >= 0) & (tokens < ends[:, :, None, None, None])
    if indexer.local_blocks > 1:  # Such a block would be taken for being local, and cost a real query another.
        is_local = blocks > ((ends - 1) // size - indexer.local_blocks)[:, :, None, None]
        is_wasted = is_local & (blocks >= 0) & ~visible.any(-1) & is_real.gather(1, ends - 1)[:, :, None, None]
        torch._assert_async(~is_wasted.any(), "flashtune cannot skip a whole local block of padding; pad on the left")
    return torch.where(visible, tokens, -1).flatten(-2)
