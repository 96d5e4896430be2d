"""Turns transformers' mask functions into a few numbers and vectors, or a mask_mod, in place of a dense mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ...api.attend import is_captured
from ...api.tracing import Traced, trace
from .pattern import Pattern

_REMAP = "remap_positions_for_packed_sequence."
_AND = masking_utils.and_masks().__code__
# What transformers and-s together itself. Each lets a query see one unbroken run of keys.
_STOCK = (
    masking_utils.causal_mask_function.__code__,
    masking_utils.bidirectional_mask_function.__code__,
    masking_utils.sliding_window_overlay(1).__code__,
    masking_utils.sliding_window_bidirectional_overlay(1).__code__,
    masking_utils.packed_sequence_mask_function(torch.empty(0)).__code__,
    masking_utils.chunked_overlay(1, torch.empty(0)).__code__,
)


def _is_stock(function: Any) -> bool:
    if function is masking_utils.causal_mask_function or function is masking_utils.bidirectional_mask_function:
        return True
    if getattr(function, "__code__", None) is not _AND:
        return False
    # torch.compile cannot look into a closure. transformers sets `use_vmap` if it has added a model's own function.
    if torch.compiler.is_compiling():
        return True
    members = function.__closure__[0].cell_contents
    # Later releases wrap the mask of a packed batch, so that it counts from each document's start.
    members = (
        m.__closure__[0].cell_contents if getattr(m, "__qualname__", "").startswith(_REMAP) else m for m in members
    )
    return all(getattr(member, "__code__", None) in _STOCK or _is_stock(member) for member in members)


def _document_offsets(
    function: Callable[..., Any], batch: int, length: int, causal: bool, device: Any
) -> Tensor | None:
    """Into the flattened batch. A document, or a chunk, starts at each token that does not see the one before it."""
    rows, tokens = torch.arange(batch, device=device)[:, None], torch.arange(1, length, device=device)[None]
    follows = function(rows, rows * 0, tokens, tokens - 1).expand(batch, length - 1)
    if causal and torch.compiler.is_compiling():  # the one thing that `_is_stock` may have missed
        message = "flashtune cannot compile bidirectional blocks in a batch that may be packed; pass an attention_mask"
        torch._assert_async(~function(rows, rows * 0, tokens - 1, tokens).any(), message)
    starts = torch.nn.functional.pad(~follows, (1, 0), value=True).flatten().nonzero()[:, 0]
    if not torch.compiler.is_compiling() and len(starts) == batch:
        return None
    return torch.nn.functional.pad(starts, (0, 1), value=batch * length).int()


def compact(
    pattern: Pattern, function: Callable[..., Any], padding: Any, q_offset: Any, kv_offset: int, more: dict[str, Any]
) -> bool:
    """Fills `pattern` in. False if numbers and vectors will not do."""
    (batch, _, queries, keys), size = pattern.shape, more.get("local_size")
    if more.get("use_vmap") or not _is_stock(function):
        return False
    causal = function is masking_utils.causal_mask_function or "allow_is_bidirectional_skip" not in more
    causal = causal and function is not masking_utils.bidirectional_mask_function
    window = (-1, -1) if size is None else (size - 1, -1) if causal else (size, size)
    if padding is not None:
        padding = masking_utils.prepare_padding_mask(padding, keys, kv_offset)
        padding = padding[:, None, None, kv_offset : kv_offset + keys]
    pattern.causal, pattern.window, pattern.key_mask = causal, window, padding
    chunked = size is not None and size == getattr(more.get("config"), "attention_chunk_size", None)
    # transformers looks for a packed batch only where there is no padding and no cache, and then forbids skipping.
    plain = function is masking_utils.causal_mask_function or function is masking_utils.bidirectional_mask_function
    skips = more.get("allow_is_causal_skip") or more.get("allow_is_bidirectional_skip")
    if not plain and (chunked or not skips) and padding is None and not isinstance(q_offset, Tensor):
        if 1 < queries == keys and not q_offset:
            pattern.documents = _document_offsets(function, batch, keys, causal, pattern.device)
    if not causal and size is None:
        return True

    if chunked and kv_offset + keys > (size or 0) and (padding is not None or kv_offset or queries != keys):
        return False
    used = q_offset + (queries - kv_offset)
    if isinstance(used, Tensor):
        if queries == 1 or chunked or not causal:
            return False
        if torch.compiler.is_compiling() or is_captured(used):
            pattern.cache_lengths = used.int().expand(batch)
            return padding is None
        used = int(used)  # one wait for each prefill
    if used != keys:
        if queries == 1 or not causal or used > keys:
            return False
        pattern.used_keys = used
    return True


def _traced(
    pattern: Pattern, function: Callable[..., Any], padding: Any, q_offset: Any, kv_offset: int
) -> Traced | None:
    """None if only a dense mask will do. For one query that is a single row, which costs nothing."""
    if pattern.shape[2] == 1 or torch.compiler.is_compiling():
        return None
    padding = masking_utils.prepare_padding_mask(padding, pattern.shape[3], kv_offset)

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        visible = function(batch, head.new_zeros(()), query + q_offset, key + kv_offset)
        return visible if padding is None else visible & padding[batch, key + kv_offset].bool()

    try:
        text, tensors = trace(mask_mod, "mask_mod", pattern.device)
    except Exception:  # transformers runs it on whole tensors, so it may do anything
        return None
    # A static cache's offset moves on before the layers run.
    return Traced(text, {name: tensor.to(pattern.device, copy=True) for name, tensor in tensors.items()})


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **more: Any,
) -> Pattern:
    if isinstance(attention_mask, Pattern):  # `generate` made it ahead of the call
        return attention_mask
    pattern = Pattern(torch.Size((batch_size, 1, q_length, kv_length)), dtype, torch.device(device))
    if compact(pattern, mask_function, attention_mask, q_offset, kv_offset, more):
        return pattern
    pattern = Pattern(pattern.shape, dtype, pattern.device)
    pattern.function = _traced(pattern, mask_function, attention_mask, q_offset, kv_offset)
    if pattern.function is None:
        more |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False, "device": device}
        pattern.full = masking_utils.sdpa_mask(
            batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask, **more
        )
    return pattern
