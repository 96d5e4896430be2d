"""Takes over transformers' "sdpa" functions, so that no mask is dense and K and V are not repeated.

The model's config stays as it is. Its masks have the values that transformers would give them, and are None where
they would be. A call that the switch would not take goes to transformers' own function.
"""

import sys
from contextlib import ExitStack, suppress
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import create_position_bias_mask, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ...api.attend import attend, is_captured, route_of
from ...intercept.sdpa import arguments_of
from ...runtime import routes
from ...runtime.request import Options, Tensors
from ..transformers.masks import compact
from ..transformers.pattern import Pattern
from . import verdict
from .checkpointing import posing_as
from .deferred import Deferred, Source, can_bypass, can_defer, source_of
from .sdpa import _copy, _TwiceDifferentiable

_NO_SKIPPING: dict[str, Any] = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
# The keywords that transformers' function looks up. It warns of them or refuses them, depending on its release.
_ITS_KEYWORDS = frozenset(name for name in sdpa_attention_forward.__code__.co_consts if isinstance(name, str))


def install(undo: ExitStack) -> None:
    """If the program has registered an "sdpa" of its own, that stays."""
    tables: Any = AttentionInterface._global_mapping, AttentionMaskInterface._global_mapping
    if (tables[0]["sdpa"], tables[1]["sdpa"]) == (sdpa_attention_forward, sdpa_mask):
        for table, ours in zip(tables, (_attention, _mask), strict=True):
            table["sdpa"] = ours
            undo.callback(_give_back, table, ours)


def _give_back(table: dict[str, Any], ours: Any) -> None:
    if table["sdpa"] is ours:
        table["sdpa"] = ours.__wrapped__


@wraps(sdpa_mask)
def _mask(*args: Any, **given: Any) -> Tensor | None:
    if not (args or torch.compiler.is_compiling()):
        with suppress(Exception):  # transformers then makes the mask, or says what is wrong
            return _deferred_mask(**given)
    return sdpa_mask(*args, **given)


def _is_for_a_model() -> bool:
    """Whether a model asked one of transformers' `create_*_mask` functions. Other code may store or export its mask."""
    frame: Any = sys._getframe(3)
    if frame.f_globals is not vars(masking_utils):
        return False
    while frame.f_globals["__name__"].startswith(("transformers.masking_utils", "transformers.utils")):
        frame = frame.f_back
    return frame.f_code.co_name == "forward" or frame.f_globals["__name__"].startswith("transformers")


@routes.hidden_from_dynamo
def _deferred_mask(**given: Any) -> Tensor | None:
    batch, queries, keys = given["batch_size"], given["q_length"], given["kv_length"]
    padding, q_offset, kv_offset = given["attention_mask"], given["q_offset"], given["kv_offset"]
    size = given.get("local_size")

    def is_skipped(padding: Tensor | None) -> bool:
        if given["allow_is_causal_skip"]:
            if masking_utils._ignore_causal_mask_sdpa(padding, queries, keys, q_offset, kv_offset, size):
                return True
        may_skip = given.get("allow_is_bidirectional_skip", False)
        return may_skip and masking_utils._ignore_bidirectional_mask_sdpa(padding, keys, size)

    if padding is None and is_skipped(None):
        return None
    like = torch.empty(0, dtype=given["dtype"], device=given["device"])
    is_regular = padding is None or (type(padding) is Tensor and padding.ndim == 2 and len(padding) == batch)
    if not (is_regular and type(kv_offset) is int and can_defer(like) and _is_for_a_model()):
        return sdpa_mask(**given)
    padding = masking_utils.prepare_padding_mask(padding, keys, kv_offset)
    if padding is not None and is_skipped(padding):
        return None
    pattern = Pattern(torch.Size((batch, 1, queries, keys)), torch.bool, like.device)
    if compact(pattern, given["mask_function"], padding, q_offset, kv_offset, given):
        if pattern.key_mask is not None:
            pattern.key_mask = pattern.key_mask.clone()  # The program may refill its own before the backward pass.
        if queries > 1:
            return Deferred.of(Source(pattern, pattern.visible), pattern.shape, torch.bool, like.device)
        if size is None and pattern.key_mask is not None:
            return pattern.key_mask
    return sdpa_mask(**given | _NO_SKIPPING)


@wraps(sdpa_attention_forward)
def _attention(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    if not torch.compiler.is_compiling() and len(args) > 3 and (out := _fused(*args, **kwargs)) is not None:
        return out, None
    return sdpa_attention_forward(*args, **kwargs)


@routes.hidden_from_dynamo
def _fused(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **more: Any,
) -> Tensor | None:
    """None leaves the call to transformers, which is also right where it would hand PyTorch nothing wasteful."""
    mask, bias = attention_mask, position_bias
    if (mask is None and bias is None) or not can_bypass(query) or not query.ndim == key.ndim == value.ndim == 4:
        return None
    # With such head dims PyTorch runs its math back end, whose second derivative the switch preserves.
    if (query.size(3) | value.size(3)) % 8 or not routes.is_constant((dropout, scaling)):
        return None
    for name in _ITS_KEYWORDS.intersection(more):
        if more[name] is not None and more[name] is not False:
            return None
    shape, source = (query.size(0), 1, query.size(2), key.size(2)), None if mask is None else source_of(mask)
    run, out = partial(_run, query, key, value, bias, float(dropout), scaling), None
    if source is not None:
        pattern = source.description
        if _suits(pattern, shape, query, bias) and source.holds_for(module):
            out = run(pattern)
        mask = source.read() if out is None else mask
    if out is None and (bias is not None or query.size(1) != key.size(1)):
        if mask is None:
            causal = shape[2] > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
            if not causal or shape[2] == shape[3]:
                out = run(Pattern(torch.Size(shape), torch.bool, query.device, causal=bool(causal)))
        elif type(mask) is Tensor and mask.ndim == 4:
            # PyTorch saves a converted mask, so the program is free to change its own.
            kept = _copy(mask) if bias is None and torch.is_grad_enabled() else mask
            out = run(Pattern(torch.Size(shape), torch.bool, query.device, key_mask=kept))
    if out is None or bias is None or dropout or bias.stride(-1) == 1 or not out.requires_grad:
        return out

    # A bias with such strides sends PyTorch to its math back end.
    def theirs(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Any:
        return sdpa_attention_forward(module, q, k, v, mask, dropout, scaling, is_causal, bias)

    return _TwiceDifferentiable.apply(theirs, out, query, key, value, bias)


def _suits(pattern: Any, shape: tuple[int, ...], query: Tensor, bias: Tensor | None) -> bool:
    if not isinstance(pattern, Pattern) or (pattern.shape, pattern.device) != (shape, query.device):
        return False
    if bias is not None:  # With a bias, transformers gives a query that sees no key the mean of all values.
        is_banded = pattern.causal or pattern.window != (-1, -1)
        if pattern.documents is not None or pattern.used_keys or (is_banded and pattern.key_mask is not None):
            return False
    return not is_captured(query)


def _run(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, dropout: float, scale: float | None, pattern: Pattern
) -> Tensor | None:
    mask = pattern.key_mask
    if bias is not None:  # The fast kernels read a mask by rows.
        mask = create_position_bias_mask(bias.contiguous(), mask, False, q, k)
    if used := pattern.used_keys:
        k, v, mask = k[:, :, :used], v[:, :, :used], None if mask is None else mask[..., :used]
    if torch._C._is_any_autocast_enabled():
        q, k, v, mask = (*arguments_of(q, k, v, mask).tensors, None)[:4]  # type: ignore[assignment]
    tensors = {"q": q.transpose(1, 2), "k": k.transpose(1, 2), "v": v.transpose(1, 2)}
    options = Options(scale, pattern.causal, *pattern.window, (), dropout)
    if mask is not None:
        tensors["attn_mask"] = mask
    if pattern.documents is None:
        return _attend_unless_refused(tensors, options)
    tensors = {name: tensor.flatten(0, 1) for name, tensor in tensors.items()}
    tensors |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), pattern.documents)
    out = _attend_unless_refused(tensors, options._replace(max_seqlen_q=q.size(2), max_seqlen_k=q.size(2)))
    return None if out is None else out.unflatten(0, (q.size(0), -1))


def _attend_unless_refused(tensors: Tensors, options: Options) -> Tensor | None:
    key, inputs = (__name__, options, *tensors), (*tensors.values(),)
    if (route := routes.recall(key, inputs)) is None:
        mask_dtype = tensors.get("attn_mask", inputs[0]).dtype
        if mask_dtype not in (torch.bool, torch.float32, inputs[0].dtype) or verdict.refusal(tensors, options):
            route = _refused
        if not routes.is_plain(inputs):
            with posing_as(torch.ops.aten._scaled_dot_product_efficient_attention.default, *inputs[:3]):
                return None if route else attend(tensors, options)[0]
        route = routes.remember(key, inputs, route or route_of(tensors, options))
    return route(*inputs)[0]


def _refused(*_: Tensor) -> tuple[None]:
    return (None,)
