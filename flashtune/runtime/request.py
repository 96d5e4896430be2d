"""The one form that every public function brings its arguments into, tensors by name and options, and its checks."""

import math
from collections.abc import Container
from typing import Any, NamedTuple

import torch

from ..core.problem import FP8, LATENT_DIMS, MAX_HEAD_DIM, Problem
from ..core.score_terms import MASK, SCORE_TERMS
from ..formulas.graph import MOST_TENSORS, loads_of
from ..formulas.text import formula_refusal, parse

# Without k, q is a packed QKV; without v, k is a packed KV. The gradient of a tensor is called d_<name>.
Tensors = dict[str, torch.Tensor]

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32)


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
    cache_length: int = -1  # of every sequence, if the caller gave an int
    cached: bool = False  # k and v are a cache
    appended: int = 0
    splits: int = 0
    interleaved: bool = False  # the rotary embedding pairs neighbouring columns
    sdpa: bool = False  # PyTorch's conventions: heads before positions, causal from the top left, its argument names
    heads_outer: bool = False  # lay results out with heads before positions in memory too
    batch_place: int = 0  # and with so many of those two axes before the batch
    score_mod: str = ""  # this and the next are formulas, whose tensor n is called score_mod_n or mask_mod_n
    mask_mod: str = ""
    block_q: int = 0  # the block size of a BlockMask
    block_k: int = 0
    mask_gradient: bool = False
    captured_gradients: int = 0  # a bit for each tensor of `score_mod` that needs one
    some_keys: bool = False  # a backward pass over some of the keys that its output and statistics are of
    training: bool = False  # keep what the backward pass needs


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
OPERANDS = {
    **INPUTS,
    **FUNCTION_INPUTS,
    **APPENDED,
    **dict.fromkeys(("out", "rotated_q"), Operand(_Q_ROWS)),
    **dict.fromkeys(("lse", "delta"), Operand(_PER_ROW)),
    "statistics": Operand(("parts", *_PER_ROW)),  # each row's maximum, and the logarithm of its sum
}
DIFFERENTIABLE = frozenset(("q", "k", "v", "attn_mask", "sinks", *SCORE_TENSORS))
TERM_TENSORS = tuple(term.argument for term in SCORE_TERMS if term.axes)


def axes_of(name: str, tensors: Tensors, options: Options) -> list[str]:
    """What each axis of a tensor or its gradient counts in this request. One that broadcasts may lack the first."""
    name = name.removeprefix("d_")
    axes = list(OPERANDS[name].axes)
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


def _unpacked_shapes(tensors: Tensors) -> list[tuple[int, ...]]:
    shapes = [tuple(tensors[name].shape) for name in "qkv" if name in tensors]
    if len(shapes) < 3:
        shapes[-1:] = [shapes[-1][:-3] + shapes[-1][-2:]] * (4 - len(shapes))
    return shapes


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


class _Expect:
    """Each method raises unless a tensor of the request is as it says."""

    def __init__(self, tensors: Tensors, options: Options) -> None:
        self.tensors, self.options = tensors, options

    def name(self, name: str) -> str:
        return caller_name(name, self.tensors, self.options)

    def shape(self, name: str, fits: bool, expected: str) -> None:
        if not fits:
            shape = tuple(self.tensors.get(name, self.tensors["q"]).shape)
            raise ValueError(f"{self.name(name)} has shape {shape}; expected {expected}")

    def dtype(self, name: str, allowed: tuple[torch.dtype, ...], hint: str = "") -> None:
        if name in self.tensors and self.tensors[name].dtype not in allowed:
            expected = " or ".join(map(str, allowed))
            raise TypeError(f"{self.name(name)} has dtype {self.tensors[name].dtype}; expected {expected}{hint}")

    def exactly(self, name: str, meaning: str, *shapes: tuple[int, ...]) -> None:
        shape = tuple(self.tensors[name].shape)
        if not any(len(shape) == len(allowed) and shape == allowed for allowed in shapes):
            self.shape(name, False, f"{meaning} = {' or '.join(map(str, shapes))}")

    def fits_its_axes(self, name: str, sizes: Problem) -> None:
        axes, _, fit = OPERANDS[name]
        shape, target = self.tensors[name].shape, tuple(getattr(sizes, axis) for axis in axes)
        meaning = f"({', '.join(axes)})"
        if fit == "broadcast":
            pairs = zip(reversed(shape), reversed(target), strict=False)
            if len(shape) > len(target) or not all(size == wanted or size == 1 for size, wanted in pairs):
                self.shape(name, False, f"one that broadcasts to {meaning} = {target}")
        elif fit == "any batch" and axes[0] == "batch":
            self.exactly(name, f"({', '.join(axes[1:])}) or {meaning}", target[1:], target)
        else:
            self.exactly(name, meaning, target)


def check(tensors: Tensors, options: Options) -> Problem:
    """Gives the dtype and sizes, which may be symbolic, with no feature on. An error uses the caller's names."""
    expect = _Expect(tensors, options)
    _check_options(options)
    _check_kinds(expect)
    sizes = _check_qkv(expect)
    for name in tensors:
        if name in OPERANDS and OPERANDS[name].fit:
            expect.fits_its_axes(name, sizes)
    if "out" in tensors and "d_out" not in tensors:
        check_out(tensors["out"], (*_unpacked_shapes(tensors)[0][:-1], sizes.v_dim), sizes.dtype, tensors["q"].device)
    if "new_k" in tensors:
        _check_append(expect, sizes)
    if options.score_mod or options.mask_mod:
        _check_functions(expect, sizes)
    return sizes


def check_out(out: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype | str, device: torch.device) -> None:
    if out.shape != shape or out.device != device:
        raise ValueError(f"out has shape {tuple(out.shape)} on {out.device}; expected {tuple(shape)} on {device}")
    if dtype_name(out.dtype) != dtype_name(dtype):
        raise TypeError(f"out has dtype {out.dtype}; expected torch.{dtype_name(dtype)}")


def _check_options(options: Options) -> None:
    if not (0 <= options.dropout < 1 or (options.sdpa and options.dropout == 1)):
        raise ValueError(f"dropout_p is {options.dropout}; expected a probability in [0, 1)")
    scale = "scale" if options.sdpa else "softmax_scale", 1.0 if options.scale is None else options.scale
    for name, number in (scale, *options.score_numbers):
        if not -math.inf < number < math.inf:
            raise ValueError(f"{name} is {number}; expected a finite number")
    for name, value in (("max_seqlen_q", options.max_seqlen_q), ("max_seqlen_k", options.max_seqlen_k)):
        if isinstance(value, int) and value < 0:  # a symbolic one may have no value until the graph runs
            raise ValueError(f"{name} is {value}; expected 0 or more")


def _check_kinds(expect: _Expect) -> None:
    tensors, q = expect.tensors, expect.tensors["q"]
    if q.device.type not in ("cuda", "cpu", "meta"):
        raise ValueError(f"{expect.name('q')} is on {q.device}; flashtune runs on CUDA and CPU tensors")
    for name, tensor in tensors.items():
        if tensor.device != q.device:
            raise ValueError(f"{expect.name(name)} is on {tensor.device}, but {expect.name('q')} is on {q.device}")
    floats = _FLOATS if q.is_cuda else (*_FLOATS, torch.float64)
    if fp8 := has_fp8_keys(tensors, expect.options):
        expect.dtype("q", _HALVES if expect.options.cached else (*_HALVES, torch.float8_e4m3fn), " with an FP8 cache")
    else:
        is_fp8 = q.dtype == torch.float8_e4m3fn and not expect.options.sdpa
        expect.dtype("q", floats, ", unless the keys and values are FP8 too" * is_fp8)
    kinds = {"float": floats, "mask": (torch.bool, *floats), "int32": (torch.int32,), "float32": (torch.float32,)}
    kinds["bool"] = (torch.bool,)
    for name, (axes, kind, _) in OPERANDS.items():
        if name == "out" and "d_out" not in tensors:
            continue  # `check_out` does that
        if "dim" in axes:
            model = "k" if fp8 and name in ("k", "v") and "k" in tensors else "q"
            expect.dtype(name, (tensors[model].dtype,), f", like {expect.name(model)}")
        elif kind != "any":
            expect.dtype(name, kinds[kind], "; convert it with .int()" if kind == "int32" else "")
    for name in ("k_descale", "v_descale"):
        if name in tensors and not fp8:
            found = f"{expect.name('k')} has dtype {tensors.get('k', q).dtype}"
            raise ValueError(f"{name} is for a torch.float8_e4m3fn cache, but {found}")
    if "q_descale" in tensors and q.dtype != torch.float8_e4m3fn:
        raise ValueError(f"q_descale is for torch.float8_e4m3fn queries, but {expect.name('q')} has dtype {q.dtype}")
    if "block_table" in tensors and "cache_batch_idx" in tensors:
        raise ValueError("cache_batch_idx cannot go with block_table; select the rows of block_table instead")


def _check_qkv(expect: _Expect) -> Problem:
    tensors, options = expect.tensors, expect.options
    varlen, paged = "cu_seqlens_q" in tensors, "block_table" in tensors
    for name, last in (("q", "k"), ("k", "v"), ("v", None)):
        if name in tensors:
            leading = ["pages", "page_size"] if paged and name != "q" else ["tokens"] if varlen else ["batch", "seq"]
            packing = [] if last is None or last in tensors else ["3" if name == "q" else "2"]
            axes, shape = [*leading, *packing, "heads", "dim"], tensors[name].shape
            fits = len(shape) == len(axes) and (not packing or shape[-3] == int(packing[0]))
            expect.shape(name, fits, f"({', '.join(axes)})")
    shapes = [shape if len(shape) == 4 else (1, *shape) for shape in _unpacked_shapes(tensors)]
    q, k, v = ((s[0], s[2], s[1], s[3]) for s in shapes) if options.sdpa else shapes  # (batch, positions, heads, dim)
    q_name, k_name = expect.name("q"), expect.name("k")
    expect.shape("k", k[3] == q[3], f"the head dim of {q_name}")
    expect.shape("v", v[:3] == k[:3], f"the batch, length and heads of {k_name}")
    divides = q[2] == k[2] or (k[2] > 0 and q[2] % k[2] == 0)
    expect.shape("k", divides, f"a number of heads that divides the {q[2]} of {q_name}")
    for name, dim in (("q", q[3]), ("v", v[3])):
        is_latent = (options.cached or paged) and not options.dropout and (q[3], v[3]) == LATENT_DIMS
        fits = dim > 0 and (dim <= MAX_HEAD_DIM or is_latent or not tensors["q"].is_cuda)
        expect.shape(name, fits, f"a head dim from 1 to {MAX_HEAD_DIM}, or over a cache 576 with a V dim of 512")

    batch = q[0]
    queries: Any = q[1]  # symbolic under torch.compile
    keys: Any = k[1]
    if varlen:
        offsets = tensors["cu_seqlens_q"].shape
        expect.shape("cu_seqlens_q", len(offsets) == 1 and offsets[0] > 0, "(sequences + 1,)")
        if "cu_seqlens_k" in tensors:
            expect.shape("cu_seqlens_k", tensors["cu_seqlens_k"].shape == offsets, "the shape of cu_seqlens_q")
        elif not (paged and "cache_seqlens" in tensors):
            raise TypeError("cu_seqlens_k may be None only with both seqused_k and block_table")
        batch = offsets[0] - 1
        queries, keys = torch.sym_min(options.max_seqlen_q, queries), torch.sym_min(options.max_seqlen_k, keys)
    if paged:
        table = tensors["block_table"].shape
        expect.shape("block_table", len(table) == 2 and table[0] == batch, "(batch, pages of a sequence)")
        expect.shape("k", k[0] > 0 and k[1] > 0, "at least one page of at least one token")
        keys = table[1] * k[1]
    elif "cache_batch_idx" not in tensors:
        fits = k[0] >= q[0] if options.cached else k[0] == q[0]
        expect.shape("k", fits, f"the batch size of {q_name}")
    if options.cache_length >= 0:
        capacity, keys = keys, options.cache_length + options.appended
        if keys > capacity:
            wanted = f"cache_seqlens ({options.cache_length}) plus {options.appended} new tokens"
            raise ValueError(f"{wanted} is more than the {capacity} that the cache holds")
    return Problem("forward", output_dtype(tensors["q"].dtype), batch, q[2], k[2], queries, keys, q[3], v[3])


def _check_append(expect: _Expect, sizes: Problem) -> None:
    tensors = expect.tensors
    leading = sizes.batch, expect.options.appended, sizes.kv_heads
    expect.exactly("new_k", "(batch, new tokens, KV heads, dim)", (*leading, sizes.head_dim))
    expect.exactly("new_v", "(batch, new tokens, KV heads, dim)", (*leading, sizes.v_dim))
    if "rotary_cos" in tensors and sizes.is_latent:
        raise ValueError("rotary_cos would turn the first columns of MLA's latent; rotate its last 64 before the call")
    if "rotary_cos" in tensors:
        shape = tensors["rotary_cos"].shape
        fits = len(shape) == 2 and shape[0] > 0 and 0 < 2 * shape[1] <= sizes.head_dim
        expect.shape("rotary_cos", fits, "(positions, rotary_dim / 2), with rotary_dim at most the head dim")
        expect.exactly("rotary_sin", "that of rotary_cos", tuple(shape))
        expect.shape("rotary_cos", shape[0] >= sizes.keys, "a row for every position of the cache that may be written")


def _check_functions(expect: _Expect, sizes: Problem) -> None:
    tensors, options = expect.tensors, expect.options
    for role, text in (("score_mod", options.score_mod), ("mask_mod", options.mask_mod)):
        if text and (refusal := formula_refusal(text, role == "mask_mod")):
            raise ValueError(f"{role}: {refusal}")
        for load in loads_of(parse(text)) if text else ():
            name = f"{role}_{load.value[0]}"
            expect.dtype(name, (getattr(torch, load.value[1]),))
            shape, least = tensors[name].shape, 1 if sizes.batch * sizes.queries * sizes.keys > 0 else 0
            fits = len(shape) == len(load.inputs) and all(least <= size < 2**31 for size in shape)
            expect.shape(name, fits, "one from 1 to 2^31 - 1 for each of its indices")
    if "kv_indices" in tensors and not (0 < options.block_q <= 2**30 and 0 < options.block_k <= 2**30):
        raise ValueError(f"block_mask has a block size of {options.block_q, options.block_k}; expected 1 to 2^30")
    for name in BLOCK_LISTS.keys() & tensors.keys():
        shape, rows = tensors[name].shape, -(-sizes.queries // options.block_q)
        fits = len(shape) == len(BLOCK_LISTS[name].axes) and shape[2] >= rows
        fits = fits and (shape[0] == 1 or shape[0] == sizes.batch) and (shape[1] == 1 or shape[1] == sizes.heads)
        if not fits:
            expect.shape(name, False, f"one that starts ({sizes.batch} or 1, {sizes.heads} or 1, {rows})")
