"""Turns a checked request into a `Call`: a problem, and views in the layouts that kernels expect."""

from dataclasses import replace

import torch

from ..core.call import Call, View
from ..core.problem import Problem
from .checks import Sizes
from .request import Options, Tensors, canonical, unpack

_FARTHEST_REACH = 2**30  # so that positions plus a reach stay within 32 bits


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def softmax_scale(options: Options, head_dim: int) -> float:
    return head_dim**-0.5 if options.scale is None else options.scale


def problem_of(tensors: Tensors, options: Options, sizes: Sizes, pass_: str | None = None) -> Problem:
    """Without `pass_`, the forward or the decode pass, whichever suits."""
    causal = options.causal or options.right == 0
    left, right = (min(max(reach, -1), _FARTHEST_REACH) for reach in (options.left, options.right))
    mask = "none"
    if "attn_mask" in tensors:
        full = _full_mask(tensors["attn_mask"], sizes)
        mask = "keys" if all(full.shape[axis] == 1 or full.stride(axis) == 0 for axis in (1, 2)) else "dense"
    problem = Problem(
        pass_ or "forward",
        dtype_name(tensors["q"].dtype),
        *sizes,
        causal=causal,
        window=(left, -1 if causal else right),
        dropout=options.dropout,
        softcap=options.softcap,
        alibi="alibi_slopes" in tensors,
        sinks="sinks" in tensors,
        varlen="cu_seqlens_q" in tensors,
        mask=mask,
        page_size=unpack(tensors)[1].shape[1] if "block_table" in tensors else 0,
        fp8_cache=options.cached and tensors["k"].dtype == torch.float8_e4m3fn,
        deterministic=pass_ == "backward" and (options.deterministic or torch.are_deterministic_algorithms_enabled()),
    )
    if pass_ is None and not options.training and problem.suits_decode:
        problem = replace(problem, pass_="decode")
    return problem.as_dispatched() if pass_ is None and not options.sdpa else problem


def _full_mask(mask: torch.Tensor, sizes: Sizes) -> torch.Tensor:
    return mask.expand(sizes.batch, sizes.heads, sizes.queries, sizes.keys)


def describe(tensors: Tensors, options: Options, sizes: Sizes, pass_: str | None = None) -> Call:
    """`tensors` holds the results too. Those may be on the meta device: only their layout is read."""
    views: dict[str, View] = {}

    def add(name: str, buffer: str, part: torch.Tensor) -> None:
        whole = tensors[buffer]
        offset = int(part.storage_offset() - whole.storage_offset()) * whole.element_size()
        strides = (0 if size == 1 else stride for size, stride in zip(part.shape[:-1], part.stride(), strict=False))
        aligned = (whole.data_ptr() + offset) % 16 == 0
        views[name] = View(
            buffer, dtype_name(part.dtype), tuple(part.shape), (*strides, part.stride(-1)), offset, aligned
        )

    for prefix in ("", "d_"):
        group = {name: tensors[prefix + name] for name in "qkv" if prefix + name in tensors}
        for index, part in enumerate(unpack(group) if group else ()):
            add(prefix + "qkv"[index], prefix + "qkv"[min(index, len(group) - 1)], canonical(part, options))
    for name, tensor in tensors.items():
        if name in ("out", "d_out", "new_k", "new_v", "rotated_q"):
            add(name, name, canonical(tensor, options))
        elif name == "attn_mask":
            add("mask", name, _full_mask(tensor, sizes).transpose(1, 2))
        elif name == "d_attn_mask":
            add("d_mask", name, tensor[(None,) * (4 - tensor.ndim)].transpose(1, 2))
        elif name == "statistics":
            add("row_max", name, tensor[0])
            add("log_sum", name, tensor[1])
        elif name in ("sinks", "alibi_slopes", "k_descale", "v_descale"):
            add(name, name, tensor.expand(sizes.batch, sizes.kv_heads if name.endswith("descale") else sizes.heads))
        elif name not in views:
            add(name, name, tensor)
    problem = problem_of(tensors, options, sizes, pass_)
    scale = softmax_scale(options, sizes.head_dim)
    return Call(problem, views, scale, top_left=options.sdpa, appended=options.appended, splits=options.splits)
