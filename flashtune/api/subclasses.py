"""Tells apart the tensor subclasses that a call may hold.

Most are handed the operator by PyTorch's own protocols, and unwrap themselves, pass it on or refuse it.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import check
from ..runtime.request import TERM_TENSORS, Options, Tensors, unknown_subclass, unpack

DENSE, DISTRIBUTED, CAUSAL_BIAS, UNKNOWN = "dense", "distributed", "causal bias", "unknown"


def _kind_of_class(cls: type[Tensor]) -> str:
    """Classes are known by name, since importing them takes seconds."""
    if cls.__name__ == "DTensor" and cls.__module__.startswith("torch.distributed"):
        return DISTRIBUTED
    if cls.__module__ == "torch.nn.attention.bias":
        return CAUSAL_BIAS
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:  # it will be handed the operator
        return DENSE
    return UNKNOWN if any(map(_singles_out_sdpa, cls.__mro__)) else DENSE


def _singles_out_sdpa(cls: type) -> bool:
    """Whether its `__torch_function__` names PyTorch's attention, or a table that holds it.

    Like a causal bias, it may then have a meaning that only that function learns, and give others its bare storage.
    """
    hook = getattr(vars(cls).get("__torch_function__"), "__func__", vars(cls).get("__torch_function__"))
    if not inspect.isfunction(hook):
        return False
    named = [*hook.__code__.co_names, *hook.__code__.co_consts, *inspect.getclosurevars(hook).nonlocals.values()]
    named += [hook.__globals__.get(name, vars(cls).get(name)) for name in hook.__code__.co_names]
    named += [key for table in named if isinstance(table, (dict, set, frozenset, tuple, list)) for key in table]
    names = (one if type(one) is str else inspect.isroutine(one) and getattr(one, "__name__", "") for one in named)
    return "scaled_dot_product_attention" in names


# This is what torch.compiler.assume_constant_result does, after importing the whole compiler.
_kind_of_class._dynamo_marked_constant = True  # type: ignore[attr-defined]


def kind_of(name: str, value: object) -> str:
    """Raises for anything that cannot be the argument called `name`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(value).__name__}")
    kind = DENSE if type(value) is Tensor else _kind_of_class(type(value))
    if kind == CAUSAL_BIAS and name == "attn_mask":
        return kind
    if kind in (UNKNOWN, CAUSAL_BIAS):
        raise unknown_subclass(name, value)
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor; for ragged batches use flash_attn_varlen_func")
    return kind


def without_causal_bias(tensors: Tensors, options: Options) -> tuple[Tensors, Options]:
    """The same request, with PyTorch's `CausalBias` as the causal flag.

    The two interfaces put the diagonal in opposite corners, so the request may come back in the other one's layout.
    """
    bias: Any = tensors.pop("attn_mask")
    if not hasattr(bias, "variant"):
        raise TypeError("attn_mask was converted or copied from a causal bias, and lost its meaning; pass the original")
    sizes = check(tensors, options)
    lengths, made_for = (sizes.queries, sizes.keys), (bias.seq_len_q, bias.seq_len_kv)
    if made_for != lengths:
        raise ValueError(f"attn_mask is a causal bias for {made_for} queries and keys, but the call has {lengths}")
    top_left = bias.variant.name == "UPPER_LEFT"
    if top_left == options.sdpa or lengths[0] == lengths[1]:
        return tensors, options._replace(causal=True)
    if options.causal or options.left >= 0 or options.right >= 0 or any(name in tensors for name in TERM_TENSORS):
        raise ValueError(
            "attn_mask is a causal bias whose diagonal lies in the other corner than this function's, so it cannot "
            "go with a causal flag, a window or a positional bias; pass a bool mask"
        )
    tensors |= {name: tensor.transpose(1, 2) for name, tensor in zip("qkv", unpack(tensors), strict=True)}
    return tensors, options._replace(causal=True, sdpa=top_left, heads_outer=False, batch_place=0)
