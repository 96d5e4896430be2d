"""Other implementations of attention. Each takes inputs, and gives a call whose result has flashtune's layout."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..core.problem import Problem
from ..measure.inputs import Inputs
from ..measure.work import Attend
from .flex import flex


class UnsupportedError(Exception):
    """The peer has no way to run this case."""


def _only(inputs: Inputs, *features: str) -> None:
    if lacking := [name for name in inputs.problem.features if name not in (*features, "causal", "deterministic")]:
        raise UnsupportedError(f"no {lacking[0]}")
    if inputs.cached and min(inputs.k_lengths) < inputs.problem.keys and "paged" not in features:
        raise UnsupportedError("no cache lengths")


def _heads_first(inputs: Inputs) -> list[Tensor]:
    return [inputs.tensors[name].transpose(1, 2) for name in "qkv"]


def _is_causal(problem: Problem) -> bool:
    return problem.causal and problem.queries > 1


def _dense_mask(inputs: Inputs) -> Tensor | None:
    """The window, the causal edge, ALiBi and the caller's mask as one additive tensor."""
    problem, q = inputs.problem, inputs.tensors["q"]
    mask, (left, right) = inputs.tensors.get("attn_mask"), problem.reach
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, float("-inf")).to(q.dtype)
    if (left, right) == (-1, -1) and not problem.alibi:
        return mask
    key = torch.arange(problem.keys, device=q.device, dtype=torch.int32)
    ahead = (
        key - torch.arange(problem.keys - problem.queries, problem.keys, device=q.device, dtype=torch.int32)[:, None]
    )
    bias = -inputs.tensors["alibi_slopes"][:, None, None] * ahead.abs() if problem.alibi else q.new_zeros(())
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    bias = torch.where(hidden, float("-inf"), bias).to(q.dtype)
    return bias if mask is None else bias + mask


def _sdpa(inputs: Inputs, backends: list[SDPBackend], **more: Any) -> Attend:
    problem, tensors = inputs.problem, _heads_first(inputs)
    attend: Any = torch.nn.functional.scaled_dot_product_attention

    def call() -> Tensor:
        with sdpa_kernel(backends):
            return attend(*tensors, dropout_p=problem.dropout, enable_gqa=problem.group > 1, **more).transpose(1, 2)

    return call


def _backend(backend: SDPBackend, inputs: Inputs) -> Attend:
    problem = inputs.problem
    _only(inputs, "dropout")
    if _is_causal(problem) and problem.queries != problem.keys:
        raise UnsupportedError("its causal edge starts at the top left")
    return _sdpa(inputs, [backend], is_causal=_is_causal(problem))


def _masked_sdpa(inputs: Inputs) -> Attend:
    problem = inputs.problem
    _only(inputs, "dropout", "window", "alibi", "key-mask", "dense-mask")
    plain = set(problem.features) <= {"causal", "dropout"}
    if plain and (not _is_causal(problem) or problem.queries == problem.keys):
        if problem.dtype != "float32":
            raise UnsupportedError("no mask is needed")
        return _sdpa(inputs, [SDPBackend.EFFICIENT_ATTENTION], is_causal=_is_causal(problem))
    return _sdpa(inputs, [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], attn_mask=_dense_mask(inputs))


def _standard(inputs: Inputs) -> Attend:
    problem = inputs.problem
    _only(inputs, "dropout", "window", "alibi", "softcap", "key-mask", "dense-mask")
    scores_bytes = problem.batch * problem.heads * problem.queries * problem.keys * problem.item_bytes
    if scores_bytes * (5 if problem.pass_ == "backward" else 3) > torch.cuda.mem_get_info()[0]:
        raise UnsupportedError("out of memory")
    (q, k, v), mask = _heads_first(inputs), _dense_mask(inputs)

    def call() -> Tensor:
        rows = (q * problem.head_dim**-0.5).reshape(problem.batch, problem.kv_heads, -1, problem.head_dim)
        scores = (rows @ k.mT).view(problem.batch, problem.heads, problem.queries, problem.keys)
        if problem.softcap:
            scores = torch.tanh(scores / problem.softcap) * problem.softcap
        if mask is not None:
            scores += mask
        weights = torch.nn.functional.dropout(scores.softmax(-1), problem.dropout)
        return (weights.view(*rows.shape[:3], -1) @ v).view(*q.shape[:3], -1).transpose(1, 2)

    return call


def _packing(inputs: Inputs) -> list[Any]:
    return [inputs.tensors["cu_seqlens_q"], inputs.tensors["cu_seqlens_k"], inputs.problem.queries, inputs.problem.keys]


def _torch_varlen(inputs: Inputs) -> Attend:
    from torch.nn.attention.varlen import varlen_attn

    problem, (q, k, v) = inputs.problem, (inputs.tensors[name] for name in "qkv")
    _only(inputs, "varlen", "window")
    if not problem.varlen:
        raise UnsupportedError("the batch is not packed")
    packing = _packing(inputs)

    def call() -> Any:
        k_all, v_all = (
            tensor.repeat_interleave(problem.group, 1) if problem.group > 1 else tensor for tensor in (k, v)
        )
        return varlen_attn(q, k_all, v_all, *packing, window_size=problem.reach)

    return call


def _flash_attn(module_name: str, version: int, inputs: Inputs) -> Attend:
    module, problem, tensors = importlib.import_module(module_name), inputs.problem, inputs.tensors
    features = {2: ("dropout", "alibi", "paged"), 3: ("paged",), 4: ()}[version]
    _only(inputs, "window", "softcap", "varlen", *features)
    if module_name == "fa3_fwd_interface" and problem.pass_ == "backward":
        raise UnsupportedError("this build has no backward pass")
    arguments = [tensors[name] for name in "qkv"]
    window = tuple(None if version == 4 and reach < 0 else reach for reach in problem.window)
    options: dict[str, Any] = {"causal": problem.causal, "window_size": window, "softcap": problem.softcap}
    options |= {"dropout_p": problem.dropout} if problem.dropout else {}
    options |= {name: tensors[name] for name in ("alibi_slopes", "cache_seqlens", "block_table") if name in tensors}
    if version == 3 and "block_table" in options:
        options["page_table"] = options.pop("block_table")
    if inputs.cached and version < 4:
        function = module.flash_attn_with_kvcache
    elif problem.varlen:
        function, arguments = module.flash_attn_varlen_func, arguments + _packing(inputs)
    else:
        function = module.flash_attn_func
        options.pop("cache_seqlens", None)

    def call() -> Tensor:
        result = function(*arguments, **options)
        return result[0] if isinstance(result, tuple) else result

    return call


def _flex(inputs: Inputs) -> Attend:
    _only(inputs, "window", "softcap", "alibi", "varlen", "key-mask")
    return flex(inputs)


Peer = Callable[[Inputs], Attend]
_OPTIONAL = {
    "flash-attn-2": (2, ["flash_attn"]),
    "fa3": (3, ["flash_attn_interface", "fa3_fwd_interface"]),
    "fa4": (4, ["flash_attn.cute"]),
}


def _importable(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ImportError:
        return False


def present_peers() -> dict[str, Peer]:
    peers: dict[str, Peer] = {
        "cudnn": partial(_backend, SDPBackend.CUDNN_ATTENTION),
        "fa2": partial(_backend, SDPBackend.FLASH_ATTENTION),
        "flex": _flex,
        "sdpa-mask": _masked_sdpa,
        "torch-varlen": _torch_varlen,
    }
    for name, (version, modules) in _OPTIONAL.items():
        if module := next(filter(_importable, modules), None):
            peers[name] = partial(_flash_attn, module, version)
    return peers | {"standard": _standard}
