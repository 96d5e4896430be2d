"""Checks that a request's tensors fit together, and that the problem which they pose keeps the rules of `Problem`.

An error uses the names of the caller's arguments.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from ..core.problem import DTYPES, LATENT_LIMITS, MAX_HEAD_DIM, Problem
from ..core.score_terms import MASK, SCORE_TERMS
from ..formulas.graph import loads_of
from ..formulas.text import parse
from .request import BLOCK_LISTS, OPERANDS, Options, Tensors, caller_name, dtype_name, has_fp8_keys, output_dtype

_FLOATS = tuple(getattr(torch, name) for name in DTYPES)
# The argument that sets a field of `Problem`, where the rules' messages do not name it.
_ARGUMENTS = {
    "mask": "attn_mask",
    "page_size": "block_table",
    "draft": "draft_mask",
    "block_size": "block_mask",
    **dict.fromkeys(("batch", "heads", "queries", "fp8_queries"), "q"),
    **dict.fromkeys(("keys", "pass_"), "k"),
}


def _unpacked_shapes(tensors: Tensors) -> list[tuple[int, ...]]:
    shapes = [tuple(tensors[name].shape) for name in "qkv" if name in tensors]
    if len(shapes) < 3:
        shapes[-1:] = [shapes[-1][:-3] + shapes[-1][-2:]] * (4 - len(shapes))
    return shapes


def _qkv_shapes(tensors: Tensors, options: Options) -> list[tuple[int, ...]]:
    """Each as (batch, positions, heads, dim)."""
    shapes = [shape if len(shape) == 4 else (1, *shape) for shape in _unpacked_shapes(tensors)]
    return [(s[0], s[2], s[1], s[3]) for s in shapes] if options.sdpa else shapes


def sizes_of(tensors: Tensors, options: Options) -> Problem:
    """The problem that Q, K and V alone pose, with no feature on. It checks nothing, so any program's call has one."""
    q, k, v = _qkv_shapes(tensors, options)
    return Problem("forward", dtype_name(tensors["q"].dtype), q[0], q[2], k[2], q[1], k[1], q[3], v[3])


class Expect:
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
    """Gives the problem, whose sizes may be symbolic. `problem_of` adds its pass, its window and its kind of mask."""
    expect = Expect(tensors, options)
    _check_options(options)
    _check_kinds(expect)
    sizes = _with_features(_check_qkv(expect), tensors, options)
    _check_rules(expect, sizes)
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


def _with_features(sizes: Problem, tensors: Tensors, options: Options) -> Problem:
    numbers = dict(options.score_numbers)
    terms: dict[str, Any] = {
        term.name: term.argument in tensors if term.axes else numbers.get(term.argument, 0.0) for term in SCORE_TERMS
    }
    terms[MASK.name] = "dense" if MASK.argument in tensors else "none"
    return replace(
        sizes,
        dropout=options.dropout,
        sinks="sinks" in tensors,
        varlen="cu_seqlens_q" in tensors,
        page_size=tensors["k"].shape[1] if "block_table" in tensors else 0,
        fp8_cache=has_fp8_keys(tensors, options),
        fp8_queries=tensors["q"].dtype == torch.float8_e4m3fn,
        draft="draft_mask" in tensors,
        score_mod=options.score_mod,
        mask_mod=options.mask_mod,
        block_size=(options.block_q, options.block_k),
        **terms,
    )


def _check_rules(expect: Expect, problem: Problem) -> None:
    """The pass is chosen later, by the sizes. So a call that reads a cache may do whatever decoding may."""
    tensors, options = expect.tensors, expect.options
    if "d_out" in tensors or "t_q" in tensors:
        problem = replace(problem, pass_="jvp" if "t_q" in tensors else "backward")
    elif (options.cached or "block_table" in tensors) and not options.dropout:
        problem = replace(problem, pass_="decode")
    if options.topk:  # It takes MLA's latent in any pass. Its other rules come later.
        problem = replace(problem, topk=1)
    if options.sdpa and options.dropout == 1:  # PyTorch's function, unlike flash-attn's, may drop everything.
        problem = replace(problem, dropout=0.0)
    if (violation := problem.violation(tensors["q"].is_cuda)) is None:
        return
    field, message = violation
    if field == "kv_heads":
        expect.shape("k", False, f"a number of heads that divides the {problem.heads} of {expect.name('q')}")
    if field in ("head_dim", "v_dim"):
        dims = f"a head dim from 1 to {MAX_HEAD_DIM}, or MLA's 576 and a V dim of 512, {LATENT_LIMITS}"
        expect.shape("q" if field == "head_dim" else "v", False, dims)
    if field == "dtype":
        raise TypeError(f"{expect.name('q')} has dtype {tensors['q'].dtype}, but {message}")
    if field == "dropout":
        raise ValueError(f"dropout_p is {options.dropout}, but {message}")
    raise ValueError(f"{expect.name(_ARGUMENTS[field])}: {message}" if field in _ARGUMENTS else message)


def _check_options(options: Options) -> None:
    if options.scale is not None and not -math.inf < options.scale < math.inf:
        raise ValueError(f"{'scale' if options.sdpa else 'softmax_scale'} is {options.scale}; expected a finite number")
    for name, value in (("max_seqlen_q", options.max_seqlen_q), ("max_seqlen_k", options.max_seqlen_k)):
        if isinstance(value, int) and value < 0:  # a symbolic one may have no value until the graph runs
            raise ValueError(f"{name} is {value}; expected 0 or more")


def _check_kinds(expect: Expect) -> None:
    tensors, q = expect.tensors, expect.tensors["q"]
    if q.device.type not in ("cuda", "cpu", "meta"):
        raise ValueError(f"{expect.name('q')} is on {q.device}; flashtune runs on CUDA and CPU tensors")
    for name, tensor in tensors.items():
        if tensor.device != q.device:
            raise ValueError(f"{expect.name(name)} is on {tensor.device}, but {expect.name('q')} is on {q.device}")
    floats = _FLOATS if q.is_cuda else (*_FLOATS, torch.float64)
    fp8, is_fp8 = has_fp8_keys(tensors, expect.options), q.dtype == torch.float8_e4m3fn and not expect.options.sdpa
    if not fp8:
        expect.dtype("q", floats, ", unless the keys and values are FP8 too" * is_fp8)
    elif is_fp8 and expect.options.cached:  # That function has no q_descale.
        expect.dtype("q", (torch.float16, torch.bfloat16), " with an FP8 cache")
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


def _check_qkv(expect: Expect) -> Problem:
    tensors, options = expect.tensors, expect.options
    varlen, paged = "cu_seqlens_q" in tensors, "block_table" in tensors
    for name, last in (("q", "k"), ("k", "v"), ("v", None)):
        if name in tensors:
            leading = ["pages", "page_size"] if paged and name != "q" else ["tokens"] if varlen else ["batch", "seq"]
            packing = [] if last is None or last in tensors else ["3" if name == "q" else "2"]
            axes, shape = [*leading, *packing, "heads", "dim"], tensors[name].shape
            fits = len(shape) == len(axes) and (not packing or shape[-3] == int(packing[0]))
            expect.shape(name, fits, f"({', '.join(axes)})")
    q, k, v = _qkv_shapes(tensors, options)
    q_name, k_name = expect.name("q"), expect.name("k")
    expect.shape("k", k[3] == q[3], f"the head dim of {q_name}")
    expect.shape("v", v[:3] == k[:3], f"the batch, length and heads of {k_name}")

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
    dtype = output_dtype(tensors["q"].dtype)
    return replace(sizes_of(tensors, options), dtype=dtype, batch=batch, queries=queries, keys=keys)


def _check_append(expect: Expect, sizes: Problem) -> None:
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


def _check_functions(expect: Expect, sizes: Problem) -> None:
    tensors, options = expect.tensors, expect.options
    for role, text in (("score_mod", options.score_mod), ("mask_mod", options.mask_mod)):
        for load in loads_of(parse(text)) if text else ():
            name = f"{role}_{load.value[0]}"
            expect.dtype(name, (getattr(torch, load.value[1]),))
            shape, least = tensors[name].shape, 1 if sizes.batch * sizes.queries * sizes.keys > 0 else 0
            fits = len(shape) == len(load.inputs) and all(least <= size < 2**31 for size in shape)
            expect.shape(name, fits, "one from 1 to 2^31 - 1 for each of its indices")
    if "kv_indices" in tensors and sizes.block_size == (0, 0):
        raise ValueError("block_mask has lists of blocks, but no block size")
    for name in BLOCK_LISTS.keys() & tensors.keys():
        shape, rows = tensors[name].shape, -(-sizes.queries // options.block_q)
        fits = len(shape) == len(BLOCK_LISTS[name].axes) and shape[2] >= rows
        fits = fits and (shape[0] == 1 or shape[0] == sizes.batch) and (shape[1] == 1 or shape[1] == sizes.heads)
        if not fits:
            expect.shape(name, False, f"one that starts ({sizes.batch} or 1, {sizes.heads} or 1, {rows})")
