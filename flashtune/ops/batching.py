"""The operators under `torch.vmap`: the mapped axis is folded into the batch or the heads, to make one call."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import check
from ..runtime.describe import result_layouts
from ..runtime.request import TERM_TENSORS, Options, Tensors, axes_of, caller_name
from .operators import APPEND, ATTENTION, ATTENTION_PASSES, JVP, LIBRARY, Operator, as_returned

_BATCH, _HEADS = ("batch",), ("heads", "kv_heads")


def _position(axes: list[str], fold: tuple[str, ...]) -> int | None:
    return next((axes.index(axis) for axis in fold if axis in axes), None)


def _choose_fold(example: Tensors, mapped: Tensors, options: Options) -> tuple[str, ...] | None:
    """The axes that can take the mapped one, if any."""
    if "new_k" in example:  # folding may copy, and the cache must be written in place
        return None
    if options.score_mod or options.mask_mod:  # they would see other numbers for the batch or the head
        return None
    if "seed" in example and "seed" not in mapped:  # all share one dropout mask, which depends on batch and head
        return None
    if "seed" in example and "sinks" in example:  # only some passes may have them mapped, and all must fold alike
        return None

    def all_have(fold: tuple[str, ...]) -> bool:
        names = {"q", *mapped} - {"seed"}
        return all(_position(axes_of(name, example, options), fold) is not None for name in names)

    indexed = "block_table" in example or "cache_batch_idx" in example
    spare_rows = options.cached and not indexed and example["k"].shape[0] != example["q"].shape[0]
    if all_have(_BATCH) and not spare_rows:
        return _BATCH
    # A key mask that differs between heads would be a dense one, and a shared cache would be copied.
    return _HEADS if all_have(_HEADS) and "attn_mask" not in mapped and not (indexed or options.cached) else None


def _fold(tensor: Tensor, rank: int, position: int, count: int, size: int) -> Tensor:
    """Merge the first axis, of length 1 or `count`, into one of the `rank` others, of length 1 or `size`."""
    tensor = tensor[(slice(None), *[None] * (rank + 1 - tensor.ndim))]
    if tensor.dtype == torch.bool:  # a mask that was expanded is not copied at that size
        tensor = tensor[tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())]
    shape = [count, *tensor.shape[1:]]
    shape[1 + position] = size
    return tensor.expand(shape).movedim(0, position).flatten(position, position + 1)


def _in_one_call(
    operator: Operator, example: Tensors, mapped: Tensors, fold: tuple[str, ...], options: Options
) -> Tensors:
    sizes, count = check(example, options), next(iter(mapped.values())).shape[0]
    folded = example.copy()
    for name, tensor in example.items():
        axes = axes_of(name, example, options)
        position = _position(axes, fold)
        if position is None:
            continue
        shared = name not in mapped and (name == "t_attn_mask" or (name == "attn_mask" and not options.mask_gradient))
        if shared and (position < 4 - tensor.ndim or tensor.shape[position - 4] == 1):
            continue
        whole = mapped[name] if name in mapped else tensor[None]
        folded[name] = _fold(whole, len(axes), position, count, getattr(sizes, axes[position]))

    results, unfolded = operator(folded, options), {}
    for name, layout in result_layouts(operator.pass_, example, options).items():
        axes = axes_of(name, example, options)
        position = _position(axes, fold)
        assert position is not None
        result = results[name].unflatten(position, (count, getattr(sizes, axes[position]))).movedim(position, 0)
        if name == "d_attn_mask":
            result = result.sum_to_size(count, *[1] * (4 - len(layout.shape)), *layout.shape)
        unfolded[name] = result.reshape(count, *layout.shape)
    return unfolded


def _rule(operator: Operator, info: Any, in_dims: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
    tensors, options = operator.unflatten(arguments)
    dims = zip(operator.parameters, in_dims, strict=False)
    mapped = {name: tensors[name].movedim(dim, 0) for name, dim in dims if dim is not None}

    def element(index: int) -> Tensors:
        return tensors | {name: tensor[index] for name, tensor in mapped.items()}

    example = element(0) if info.batch_size else tensors | {n: t.new_empty(t.shape[1:]) for n, t in mapped.items()}
    check(example, options)
    for name in operator.written:
        if name not in mapped and mapped.keys() - {"q", "sinks", *TERM_TENSORS, *operator.written}:
            label = caller_name(name, tensors, options)
            raise ValueError(f"flashtune cannot append different tokens to one {label}; vmap over {label} too")
    layouts = result_layouts(operator.pass_, example, options)
    if not info.batch_size:
        results = {n: tensors["q"].new_empty((0, *v.shape), dtype=getattr(torch, v.dtype)) for n, v in layouts.items()}
    elif fold := _choose_fold(example, mapped, options):
        results = _in_one_call(operator, example, mapped, fold, options)
    else:
        each = [operator(element(index), options) for index in range(info.batch_size)]
        results = {name: torch.stack([one[name] for one in each]) for name in layouts}
    axes = dict.fromkeys(results, 0)
    if operator is JVP and info.batch_size and all(name.startswith("t_") for name in mapped):  # as under jacfwd
        for name in ATTENTION.results:
            results[name] = results[name][0].clone()
            del axes[name]
    out_dims = tuple(map(axes.get, operator.results))
    return as_returned(operator.results, results, tensors["q"]), out_dims if len(out_dims) > 1 else out_dims[0]


for _operator in (*ATTENTION_PASSES, APPEND):
    torch.library.register_vmap(_operator.overload, partial(_rule, _operator), lib=LIBRARY)
