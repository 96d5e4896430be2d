"""Puts the recorder around functions with flash-attn's arguments: its three versions', and PyTorch's varlen_attn."""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.problem import FP8, Problem
from .recorder import Readers, Recorder, never_raises

_PASSES = ("_flash_attn_forward", "_flash_attn_backward")
_VARLEN_PASSES = ("_flash_attn_varlen_forward", "_flash_attn_varlen_backward")
# By module: its name among bench's peers, and the functions that its every call passes through once.
_INTERFACES = {
    "torch.nn.attention.varlen": ("torch-varlen", ("_varlen_attn", "_varlen_attn_out", "_varlen_attn_backward")),
    "flash_attn.flash_attn_interface": ("flash-attn-2", (*_PASSES, *_VARLEN_PASSES, "flash_attn_with_kvcache")),
    "flash_attn_interface": ("fa3", _PASSES),
    "flash_attn.cute.interface": ("fa4", ("_flash_attn_fwd", "_flash_attn_bwd")),
}


@never_raises
def _describe(signature: inspect.Signature, backward: bool, args: Any, kwargs: Any) -> tuple[Problem, Readers, Any]:
    given = signature.bind(*args, **kwargs).arguments

    def first(*names: str, default: Any = None) -> Any:
        return next((given[name] for name in names if given.get(name) is not None), default)

    q, k, v = first("q", "query"), first("k_cache", "k", "key"), first("v_cache", "v", "value")
    starts, pages = first("cu_seqlens_q", "cu_seq_q"), first("block_table", "page_table")
    key_starts, used = first("cu_seqlens_k", "cu_seq_k"), first("cache_seqlens", "seqused_k")
    room = k.shape[-3] * (1 if pages is None else pages.shape[1])
    window = first("window_size") or (first("window_size_left"), first("window_size_right"))
    left, right = (-1 if size is None else max(int(size), -1) for size in window)
    dtype, cache_dtype = (str(tensor.dtype).removeprefix("torch.") for tensor in (q, k))
    problem = Problem(
        "backward" if backward else "forward",
        "bfloat16" if dtype == FP8 else dtype,
        q.shape[0] if starts is None else len(starts) - 1,
        q.shape[-2],
        k.shape[-2],
        q.shape[-3] if starts is None else int(first("max_seqlen_q", "max_q", default=q.shape[0])),
        room if starts is None else int(first("max_seqlen_k", "max_k", default=room)),
        q.shape[-1],
        v.shape[-1],
        causal=bool(first("causal", "is_causal")),
        window=(left, right),
        dropout=float(first("dropout_p", default=0.0)),
        softcap=max(float(first("softcap", default=0.0)), 0.0),
        alibi=first("alibi_slopes") is not None,
        varlen=starts is not None,
        page_size=0 if pages is None else k.shape[1],
        fp8_cache=cache_dtype == FP8,
        fp8_queries=dtype == FP8,
        deterministic=bool(first("deterministic")),
    )

    def lengths() -> Tensor:
        keys = key_starts.diff() if used is None else torch.as_tensor(used).expand(problem.batch)
        return torch.stack([torch.full_like(keys, problem.queries) if starts is None else starts.diff(), keys])

    readers = Readers(lengths if used is not None or key_starts is not None else None)
    return problem.routed(may_decode=not (backward or q.requires_grad)), readers, q.device


def _watched(recorder: Recorder, via: str, function: Callable[..., Any], declared: Callable[..., Any]) -> Any:
    signature, backward = inspect.signature(declared), declared.__name__.endswith(("backward", "bwd"))

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (found := _describe(signature, backward, args, kwargs)):
            return function(*args, **kwargs)
        problem, readers, where = found
        if not (problem.batch and problem.queries and problem.keys):
            return function(*args, **kwargs)
        with recorder.watching(problem, via, where, readers):
            return function(*args, **kwargs)

    return watched


def watch(recorder: Recorder, interface: str) -> None:
    """A custom op's kernels are wrapped, so compiled code is seen too, and a call that the switch takes is not."""
    module, (via, names) = sys.modules[interface], _INTERFACES[interface]
    if Path(__file__).parents[1] in Path(module.__file__ or "").parents:  # the stand-in
        return
    for name, function in list(vars(module).items()):
        if name not in names:
            continue
        if kernels := getattr(function, "_backend_fns", None):
            kernels |= {key: _watched(recorder, via, kernel, function._init_fn) for key, kernel in kernels.items()}
        else:
            setattr(module, name, _watched(recorder, via, function, function))
