"""The one form that every public function brings its arguments into, tensors by name, and options."""

from collections.abc import Container
from typing import Any, NamedTuple

import torch

from ..core.problem import FP8
from ..core.score_terms import MASK, SCORE_TERMS
from ..formulas.graph import MOST_TENSORS

# Without k, q is a packed QKV; without v, k is a packed KV. The gradient of a tensor is called d_<name>, and its
# tangent t_<name>.
Tensors = dict[str, torch.Tensor]


class TopK(NamedTuple):
    """The options of top-k attention, and of the indexer."""

    block: int = 1
    k_is_v: bool = False  # V is K, or its first columns
    is_joint: bool = False  # and there is no d_v, since d_k includes it
    picks: int = 0  # the indices that the indexer gives each query
    compress_ratio: int = 1
    local_blocks: int = 0


class Options(NamedTuple):
    scale: float | None = None
    causal: bool = False
    left: int = -1
    right: int = -1
    score_numbers: tuple[tuple[str, float], ...] = ()  # the score terms that are on and take a number, by argument
    dropout: float = 0.0
    deterministic: bool = False
    wants_lse: bool = False
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0
    cache_length: int = -1  # This is the length of every sequence, if the caller gave cache_seqlens as an int.
    cached: bool = False  # k and v are a cache
    appended: int = 0
    splits: int = 0
    interleaved: bool = False  # the rotary embedding pairs neighbouring columns
    sdpa: bool = False  # PyTorch's conventions: heads before positions, causal from the top left, its argument names
    heads_outer: bool = False  # lay results out with heads before positions in memory too
    batch_place: int = 0  # So many of those two axes lie before the batch axis in memory.
    score_mod: str = ""  # this and the next are formulas, whose tensor n is called score_mod_n or mask_mod_n
    mask_mod: str = ""
    block_q: int = 0  # the block size of a BlockMask
    block_k: int = 0
    mask_gradient: bool = False
    captured_gradients: int = 0  # a bit for each tensor of `score_mod` that needs one
    some_keys: bool = False  # The backward pass sees only some keys, but the output and statistics of all.
    training: bool = False  # keep what the backward pass needs
    topk: TopK | None = None


class Operand(NamedTuple):
    """A tensor that a pass may take or give."""

    axes: tuple[str, ...]  # named as the sizes of a `Problem`, where they are those
    kind: str = "float"  # of dtype: any "float", "mask" for bool too, "any", or exactly "bool", "int32" or "float32"
    fit: str | None = None  # how its shape must match the axes: "exact", "any batch" or "broadcast"


_Q_ROWS, _KV_ROWS = ("batch", "queries", "heads", "dim"), ("batch", "keys", "kv_heads", "dim")
_PER_ROW = ("batch", "heads", "queries")
DESCALES = ("k_descale", "v_descale", "q_descale")
INPUTS = {
    "q": Operand(_Q_ROWS),
    "k": Operand(_KV_ROWS),
    "v": Operand(_KV_ROWS),
    **{term.argument: Operand(term.axes, fit="any batch") for term in SCORE_TERMS if term.axes},
    MASK.argument: Operand(MASK.axes, "mask", "broadcast"),
    "sinks": Operand(("heads",), fit="exact"),
    "seed": Operand(("words",), "int32"),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), Operand(("offsets",), "int32")),
    **dict.fromkeys(("cache_seqlens", "cache_batch_idx", "cache_leftpad"), Operand(("batch",), "int32", "exact")),
    "block_table": Operand(("batch", "pages"), "int32"),
    **dict.fromkeys(DESCALES, Operand(("batch", "kv_heads"), "float32", "broadcast")),
    "draft_mask": Operand(("batch", "queries", "queries"), "bool", "broadcast"),
}
APPENDED = {
    **dict.fromkeys(("new_k", "new_v"), Operand(_KV_ROWS)),
    **dict.fromkeys(("rotary_cos", "rotary_sin"), Operand(("positions", "pairs"))),
}
BLOCK_LISTS = {
    prefix + name: Operand(("batch", "heads", "rows", *more), "int32")
    for prefix in ("", "full_")
    for name, more in (("kv_num_blocks", ()), ("kv_indices", ("blocks",)))
}
SCORE_TENSORS, MASK_TENSORS = ([f"{role}_{n}" for n in range(MOST_TENSORS)] for role in ("score_mod", "mask_mod"))
FUNCTION_INPUTS = BLOCK_LISTS | dict.fromkeys((*SCORE_TENSORS, *MASK_TENSORS), Operand((), "any"))
TOPK_INPUTS = {
    "indices": Operand(("batch", "queries", "kv_heads", "topk"), "any"),
    "weights": Operand(("batch", "queries", "heads")),
    "key_range": Operand(("batch", "queries", "ends"), "int32"),
}
OPERANDS = {
    **TOPK_INPUTS,
    **INPUTS,
    **FUNCTION_INPUTS,
    **APPENDED,
    **dict.fromkeys(("out", "rotated_q"), Operand(_Q_ROWS)),
    **dict.fromkeys(("lse", "delta"), Operand(_PER_ROW)),
    "statistics": Operand(("parts", *_PER_ROW)),  # each row's maximum, and the logarithm of its sum
}
DIFFERENTIABLE = frozenset(("q", "k", "v", "attn_mask", "sinks", *SCORE_TENSORS))
WITH_TANGENTS = ("q", "k", "v", "attn_mask", "sinks")
TERM_TENSORS = tuple(term.argument for term in SCORE_TERMS if term.axes)


def stem_of(name: str) -> str:
    """The tensor whose gradient or tangent this is, if it is one."""
    return name[2:] if name[:2] in ("d_", "t_") else name


def axes_of(name: str, tensors: Tensors, options: Options) -> list[str]:
    """What each axis of a tensor or its derivative counts in this request. One that broadcasts may lack the first."""
    name = stem_of(name)
    axes = list(OPERANDS[name].axes)
    if name == "indices" and len(tensors[name].shape) == 3:
        axes.remove("kv_heads")
    if name in ("k", "v") and ("block_table" in tensors or "cache_batch_idx" in tensors):
        axes[0] = "slots"
    elif "cu_seqlens_q" in tensors and ("dim" in axes or name in ("lse", "delta", "statistics")):
        axes.remove("batch")
    if options.sdpa and "dim" in axes:
        axes[1], axes[2] = axes[2], axes[1]
    if (name == "q" and "k" not in tensors) or (name == "k" and "v" not in tensors):
        axes.insert(-2, "parts")
    return axes


def unpack(tensors: Tensors) -> tuple[torch.Tensor, ...]:
    """Q, K and V as separate views."""
    if "k" not in tensors:
        return tensors["q"].unbind(-3)
    return (tensors["q"], tensors["k"], tensors["v"]) if "v" in tensors else (tensors["q"], *tensors["k"].unbind(-3))


def has_fp8_keys(tensors: Tensors, options: Options) -> bool:
    return tensors.get("k", tensors["q"]).dtype == torch.float8_e4m3fn and not options.sdpa


def laid_out_like(q: torch.Tensor) -> dict[str, Any]:
    """The options that order the output's axes in memory as those of a (batch, heads, queries, dim) tensor are."""
    batch, heads, queries, _ = q.stride()
    batch_place = 0 if batch == 0 else (1 if heads > batch else 0) + (1 if queries > batch else 0)
    return {"heads_outer": bool(heads >= queries), "batch_place": batch_place}


def output_dtype(q_dtype: torch.dtype | str) -> str:
    name = dtype_name(q_dtype)
    return "bfloat16" if name == FP8 else name


def has_gradient(tensors: Tensors, options: Options) -> bool:
    """Whether there is a backward pass."""
    if options.topk:
        return not options.topk.picks
    return not (options.cached or "block_table" in tensors or has_fp8_keys(tensors, options))


def for_backward(options: Options, wanted: Container[str | None]) -> Options:
    """The options of a backward pass that gives the gradients of the `wanted` tensors."""
    captured = sum(1 << bit for bit, name in enumerate(SCORE_TENSORS) if name in wanted) if options.score_mod else 0
    return options._replace(mask_gradient="attn_mask" in wanted, captured_gradients=captured)


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def caller_name(name: str, tensors: Tensors, options: Options) -> str:
    """What the public function calls a tensor."""
    if name in FUNCTION_INPUTS:
        return f"block_mask.{name}" if name in BLOCK_LISTS else f"a tensor that {name.rpartition('_')[0]} reads"
    if name == "cache_seqlens" and not options.cached:
        return "seqused_k"
    if options.sdpa:
        names = {"q": "query", "k": "key", "v": "value"}
    elif options.cached:
        names = {"k": "k_cache", "v": "v_cache", "new_k": "k", "new_v": "v"}
    elif "k" not in tensors:
        names = {"q": "qkv", "k": "qkv", "v": "qkv", "cu_seqlens_q": "cu_seqlens", "cu_seqlens_k": "cu_seqlens"}
    else:
        names = {} if "v" in tensors else {"k": "kv", "v": "kv"}
    return names.get(name, name)


def unknown_subclass(name: str, value: torch.Tensor) -> TypeError:
    return TypeError(
        f"{name} is a {type(value).__name__}, a tensor subclass that flashtune does not know, so its storage may not "
        f"hold its values. Pass a plain tensor; if the storage does hold them, .as_subclass(torch.Tensor) gives one."
    )
