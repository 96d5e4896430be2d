"""Checks that a request's tensors fit together. An error uses the names of the caller's arguments."""

import math
from typing import Any

import torch

from ..core.problem import LATENT_DIMS, MAX_HEAD_DIM, Problem
from ..formulas.graph import loads_of
from ..formulas.text import formula_refusal, parse
from .request import BLOCK_LISTS, OPERANDS, Options, Tensors, caller_name, dtype_name, has_fp8_keys, output_dtype

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32)


def _unpacked_shapes(tensors: Tensors) -> list[tuple[int, ...]]:
    shapes = [tuple(tensors[name].shape) for name in "qkv" if name in tensors]
    if len(shapes) < 3:
        shapes[-1:] = [shapes[-1][:-3] + shapes[-1][-2:]] * (4 - len(shapes))
    return shapes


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
