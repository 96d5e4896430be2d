"""The arguments of FlashAttention-3 that flashtune's kernels lack, restated as a packed batch that they do take.

Each chunk of `attention_chunk` becomes a sequence of its own. Rows that are not used become sequences with no keys.
`qv` joins the head dim of Q, and V that of K. It is all done on the device, so nothing waits for the GPU.
`given` holds a call's arguments under FlashAttention-3's names.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...api.flash_attn import flash_attn_varlen_func
from ...cpu.rotation import rotate_at
from ...runtime.request import DESCALES
from .version_3 import unpack


class _Rows(NamedTuple):
    """Where each sequence starts, and how many of its rows count. For packed rows, `starts` has the end too."""

    starts: Tensor
    used: Tensor
    longest: int
    is_sound: Tensor  # Whether the caller's numbers fit the tensors.


def attend_batch(given: Any) -> Any:
    (q, queries), (k, keys) = _packed(given.q), _packed(given.k)
    results = _attend(given, q, k, given.v.flatten(0, 1), queries, keys, None, given.deterministic)
    return _unpacked(*results, given.q, given.return_attn_probs)


def attend_qkv(given: Any) -> Any:
    given.q, given.k, given.v, given.qv = *unpack(given.qkv, given.num_heads_q), None
    return attend_batch(given)


def attend_packed(given: Any) -> Any:
    q, queries = _packed(given.q, given.cu_seqlens_q, given.max_seqlen_q, given.seqused_q)
    k, keys = _packed(given.k, given.cu_seqlens_k, given.max_seqlen_k, given.seqused_k)
    results = _attend(given, q, k, given.v, queries, keys, None, given.deterministic)
    return _unpacked(*results, given.q, given.return_attn_probs)


def attend_cache(given: Any) -> Any:
    q, queries = _packed(given.q, given.cu_seqlens_q, given.max_seqlen_q)
    table, batch = given.page_table, len(queries.used)
    if table is None:  # Each entry of the cache is then one page.
        table = _count(len(given.k_cache), q)[:, None]
    table = table[:batch] if given.cache_batch_idx is None else _entries(table, given.cache_batch_idx)
    if len(table) != batch:
        raise ValueError(f"the cache has {len(table)} sequences; expected the {batch} of q")
    capacity = table.shape[1] * given.k_cache.shape[1]
    lengths = capacity if given.cache_seqlens is None else given.cache_seqlens
    if not isinstance(lengths, Tensor):
        lengths = torch.full_like(queries.used, lengths)
    q = _widened(q)
    if any(x is not None for x in (given.k, given.v, given.rotary_cos, given.rotary_sin)):
        q, lengths = _append(given, q, queries, table, lengths)
    starts = torch.zeros_like(lengths) if given.cache_leftpad is None else given.cache_leftpad
    is_sound = (starts >= 0) & (lengths >= 0) & (lengths <= capacity)
    keys = _Rows(starts, (lengths - starts).clamp(0, capacity), capacity, is_sound)
    results = _attend(given, q, given.k_cache, given.v_cache, queries, keys, table, given.num_splits > 0)
    return _unpacked(*results, given.q, given.return_softmax_lse)


def _attend(
    given: Any, q: Tensor, k: Tensor, v: Tensor, queries: _Rows, keys: _Rows, table: Tensor | None, deterministic: bool
) -> tuple[Tensor, Tensor]:
    """With a `table`, K and V are pages."""
    chunk, more = given.attention_chunk, {name: getattr(given, name) for name in DESCALES}
    if chunk < 0:
        raise ValueError(f"attention_chunk is {chunk}; expected 0 or more")
    if q.element_size() > 1 and k.element_size() == 1 and (descale := more.pop("q_descale")) is not None:
        more["k_descale"] = descale if given.k_descale is None else descale * given.k_descale
    if given.qv is not None:
        if k.element_size() == 1:
            raise ValueError("qv needs K and V in fp16 or bf16, as in FlashAttention-3; they are in FP8")
        q, k = torch.cat([given.qv.flatten(0, -3), q], -1), torch.cat([v, k], -1)
        v = k[..., : v.shape[-1]]
        if table is None and q.shape[-1] > 512 and len(k):  # The kernels take MLA's dims only from a cache.
            k, v, table = k[None], v[None], torch.zeros_like(keys.used)[:, None]
    q_edges, k_edges = _chunk_edges(queries, keys, chunk)
    # Each sequence becomes the rows before its first chunk, its chunks, and the rows after its last.
    used, longest = pad(k_edges.diff(), (1, 1)), min(chunk or keys.longest, keys.longest)
    used = used.where((queries.is_sound & keys.is_sound)[:, None], -1)  # The kernels answer that length with NaN.
    for name, descale in more.items():
        if descale is not None:
            more[name] = descale.expand(len(used), k.shape[-2]).repeat_interleave(used.shape[1], 0)
    if table is None:
        k_offsets = _offsets(keys, k_edges)
    elif not chunk and getattr(given, "cache_leftpad", 0) is None:  # Each sequence begins with a page.
        k_offsets, more["block_table"] = None, table.repeat_interleave(used.shape[1], 0)
    else:  # A chunk may begin anywhere, so each key becomes a page.
        places = (keys.starts[: len(used), None] + pad(k_edges, (1, 0)))[..., None] + _count(max(longest, 1), q)
        k_offsets, more["block_table"] = None, _slots(table, places.flatten(1), k).view(-1, places.shape[-1])
        k, v = (x.flatten(0, 1)[:, None] for x in (k, v))
    packed = q, k, v, _offsets(queries, q_edges), k_offsets, queries.longest, keys.longest
    settings = 0.0, given.softmax_scale, given.causal, given.window_size, given.softcap, None, deterministic
    return flash_attn_varlen_func(*packed, *settings, seqused_k=used.flatten(), return_lse=True, **more)


def _chunk_edges(queries: _Rows, keys: _Rows, chunk: int) -> tuple[Tensor, Tensor]:
    """For each sequence, the rows and the keys at which its chunks begin and end. Only chunks with queries count.

    A chunk's last query stands at its last key, so causal masks and windows mean in a chunk what they did before.
    """
    q_used, k_used = queries.used[:, None], keys.used[:, None]
    if not chunk:
        return pad(q_used, (1, 0)), pad(k_used, (1, 0))
    shift, chunk = k_used - q_used, min(chunk, max(keys.longest, 1))
    numbers = shift.clamp(min=0) // chunk + _count(-(-min(queries.longest, keys.longest) // chunk) + 2, shift)
    k_edges = (numbers * chunk).minimum(k_used)
    return (k_edges - shift).clamp(min=0), k_edges


def _offsets(rows: _Rows, edges: Tensor) -> Tensor:
    return torch.cat([(rows.starts[:-1, None] + pad(edges, (1, 0))).flatten(), rows.starts[-1:]])


def _slots(table: Tensor, places: Tensor, cache: Tensor, sequences: Tensor | None = None) -> Tensor:
    """Turns token positions into slots of the flattened cache. One that is out of range stays so, on the same side."""
    pages, size = cache.shape[:2]
    sequences = _count(len(table), table)[:, None] if sequences is None else sequences
    page = table[sequences, (places // size).clamp(0, table.shape[1] - 1)].clamp(-1, pages)
    return page.where(places < table.shape[1] * size, pages) * size + places % size


def _append(given: Any, q: Tensor, queries: _Rows, table: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Writes the new keys and values into the cache. Returns Q, rotated if it is to be, and the new lengths."""
    if any(x is None for x in (given.k, given.v, given.cache_seqlens)):
        raise ValueError("an append needs all of k, v and cache_seqlens, and so do rotary_cos and rotary_sin")
    if (given.rotary_cos is None) != (given.rotary_sin is None):
        raise ValueError("rotary_cos and rotary_sin must be given together")
    (k, new), v = _packed(given.k, given.cu_seqlens_k_new), given.v.flatten(0, -3)
    for name, x, cache in (("k", k, given.k_cache), ("v", v, given.v_cache)):
        if (x.dtype, x.shape, len(new.used)) != (cache.dtype, (len(k), *cache.shape[2:]), len(table)):
            raise ValueError(f"{name} must have the sequences of q, and the dtype, heads and dim of {name}_cache")
    sequences, steps, is_owned = _places(new, len(k))
    if given.rotary_cos is not None:
        first = lengths if given.rotary_seqlens is None else given.rotary_seqlens
        rotary = _widened(given.rotary_cos), _widened(given.rotary_sin), given.rotary_interleaved
        k = rotate_at(_widened(k), first[sequences] + steps, *rotary).to(k.dtype)
        q_sequences, q_steps, _ = _places(queries, len(q))
        advances = bool(given.causal or given.attention_chunk or max(given.window_size) >= 0)
        q = rotate_at(q, first[q_sequences] + q_steps * advances, *rotary)
    pages, size = given.k_cache.shape[:2]
    slots = _slots(table, lengths[sequences] + steps, given.k_cache, sequences)
    lands = is_owned & (lengths[sequences] >= 0) & (slots >= 0) & (slots < pages * size)
    if len(k):
        # To drop tokens would need their number on the host. Each repeats the write of the first that lands instead.
        source = torch.where(lands, _count(len(k), k), lands.int().argmax())
        slots = slots[source].clamp(0, pages * size - 1)
        for cache, x in ((given.k_cache, k), (given.v_cache, v)):
            if x.element_size() == 1:  # PyTorch has few operations on FP8.
                cache, x = cache.view(torch.uint8), x.view(torch.uint8)
            at = slots // size, slots % size
            cache[at] = x.detach()[source].where(lands[source, None, None], cache[at])
    return q, lengths + new.used


def _places(rows: _Rows, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each packed token: its sequence, its place in that, and whether it has a sequence at all."""
    token = _count(tokens, rows.starts)
    sequences = torch.searchsorted(rows.starts[1:-1].contiguous(), token, right=True)
    steps = token - rows.starts[sequences]
    is_owned = (steps >= 0) & (steps < rows.used[sequences])
    return sequences, steps * is_owned, is_owned


def _packed(
    x: Tensor, offsets: Tensor | None = None, longest: int | None = None, used: Tensor | None = None
) -> tuple[Tensor, _Rows]:
    if x.ndim != (4 if offsets is None else 3):
        expected = "(batch, seq, heads, dim)" if offsets is None else "(tokens, heads, dim), as it has cu_seqlens"
        raise ValueError(f"a tensor of queries or keys has shape {tuple(x.shape)}; expected {expected}")
    if offsets is None:
        x, offsets, longest = x.flatten(0, 1), _count(len(x) + 1, x) * x.shape[1], x.shape[1]
    lengths = offsets.diff()
    if used is not None and used.shape != lengths.shape:
        raise ValueError(f"seqused has shape {tuple(used.shape)}; expected one for each of {len(lengths)} sequences")
    longest = len(x) if longest is None or isinstance(longest, Tensor) else longest
    used = lengths if used is None else used
    inside = used.minimum(lengths).clamp(0, longest)
    return x, _Rows(offsets, inside, longest, inside == used)


def _unpacked(out: Tensor, lse: Tensor, q: Tensor, wants_lse: bool) -> Any:
    """The results in the layout of the caller's `q`."""
    if q.ndim == 4:
        out, lse = out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)
    return (out, lse.contiguous()) if wants_lse else out


def _entries(table: Tensor, numbers: Tensor) -> Tensor:
    """An entry that the table lacks has pages that are out of range on the same side."""
    beyond = numbers.sign() * torch.iinfo(torch.int32).max
    inside = numbers.clamp(0, len(table) - 1)
    return table[inside].where((inside == numbers)[:, None], beyond[:, None])


def _count(end: int, like: Tensor) -> Tensor:
    return torch.arange(end, dtype=torch.int32, device=like.device)


def _widened(x: Tensor) -> Tensor:
    return x.bfloat16() if x.element_size() == 1 else x
