"""FlashAttention and FlashMLA, from whichever package has installed them."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...measure.inputs import Inputs
from ...measure.work import Attend
from .contract import Peer, UnsupportedError, supports
from .flex import flex


def _lengths(inputs: Inputs) -> dict[str, Any]:
    if not inputs.problem.varlen:
        return {}
    offsets = {name: inputs.tensors.get(name) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    return offsets | {"max_seqlen_q": inputs.problem.queries, "max_seqlen_k": inputs.problem.keys}


def _fa3_operands(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
    """Q, K, V and more keywords. For MLA it takes the columns that K shares with V apart, as `qv`."""
    problem, (q, k, v) = inputs.problem, (inputs.tensors[name] for name in "qkv")
    if problem.fp8_cache and not problem.fp8_queries:
        raise UnsupportedError("no FP8 cache with 16-bit queries")
    more: dict[str, Any] = {name: tensor for name, tensor in inputs.tensors.items() if name.endswith("descale")}
    if problem.is_latent:
        more |= {"qv": q[..., : problem.v_dim], "softmax_scale": problem.head_dim**-0.5}
        q, k = q[..., problem.v_dim :], k[..., problem.v_dim :]
    return q, k, v, more


def _flash_attn(version: int, module: Any, inputs: Inputs) -> Attend:
    problem, tensors = inputs.problem, inputs.tensors
    if problem.is_custom:
        return flex(inputs, "FLASH")
    window = tuple(None if version == 4 and size < 0 else size for size in problem.window)
    options = {"causal": problem.causal, "window_size": window, "softcap": problem.softcap} | _lengths(inputs)
    q, k, v, more = _fa3_operands(inputs) if version == 3 else (tensors["q"], tensors["k"], tensors["v"], {})
    renamed = {"alibi_slopes": "alibi_slopes", "block_table": "page_table" if version == 3 else "block_table"}
    options |= {theirs: tensors[ours] for ours, theirs in renamed.items() if ours in tensors}
    options |= {"learnable_sink": tensors["sinks"].bfloat16()} if problem.sinks else {}
    options |= {"dropout_p": problem.dropout} if problem.dropout else {}
    options |= {"deterministic": True} if problem.deterministic and inputs.leaves else {}
    if problem.varlen and problem.page_size and version == 3:  # its varlen function takes no pages
        options["cache_seqlens"] = tensors["cache_seqlens"]
        del options["cu_seqlens_k"], options["max_seqlen_k"]
        function = module.flash_attn_with_kvcache
    elif problem.varlen:
        if problem.page_size:
            options["cu_seqlens_k"] = functional.pad(tensors["cache_seqlens"].cumsum(0, dtype=torch.int32), (1, 0))
        function = module.flash_attn_varlen_func
    elif (inputs.cached and version < 4) or not hasattr(module, "flash_attn_func"):  # SGLang has no plain function
        function = partial(module.flash_attn_with_kvcache, cache_seqlens=tensors.get("cache_seqlens"))
    else:
        function = module.flash_attn_func

    def call() -> Tensor:
        result = function(q, k, v, **options, **more)
        return result[0] if isinstance(result, tuple) else result

    return call


class _Fa3Operators(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> Tensor:
        problem, (left, right) = inputs.problem, inputs.problem.window
        options = {"is_causal": problem.causal, "window_size_left": left, "window_size_right": right}
        options |= {"softmax_scale": problem.head_dim**-0.5, **_lengths(inputs)}
        cache = {"seqused_k": inputs.tensors.get("cache_seqlens"), "page_table": inputs.tensors.get("block_table")}
        splits = 0 if "cache_seqlens" in inputs.tensors else 1  # 0 lets it choose
        q, k, v, more = _fa3_operands(inputs)
        more = {"q_v" if name == "qv" else name: value for name, value in more.items()}
        out, lse, *_ = torch.ops.flash_attn_3.fwd.default(q, k, v, **options | more, **cache, num_splits=splits)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.options = options | {"deterministic": problem.deterministic}
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        gradients = [torch.empty_like(tensor) for tensor in ctx.saved_tensors[:3]]
        torch.ops.flash_attn_3.bwd.default(d_out, *ctx.saved_tensors, *gradients, **ctx.options)
        return *gradients, None


def _xformers(_module: Any, inputs: Inputs) -> Attend:
    """Importing xFormers registers FA3's operators. Its own function would add work for GQA."""
    if not hasattr(torch.ops.flash_attn_3, "bwd"):
        raise UnsupportedError("this xformers comes without FlashAttention-3")
    return partial(_Fa3Operators.apply, *(inputs.tensors[name] for name in "qkv"), inputs)


def _flash_mla(module: Any, inputs: Inputs) -> Attend:
    problem, (q, k, v) = inputs.problem, (inputs.tensors[name] for name in "qkv")
    if not inputs.cached or problem.page_size != 64 or v.data_ptr() != k.data_ptr():
        raise UnsupportedError("only MLA decoding, with V a view of K and pages of 64")
    lengths, table = inputs.tensors["cache_seqlens"], inputs.tensors["block_table"]
    schedule = module.get_mla_metadata(lengths, problem.queries * problem.group, problem.kv_heads)

    def call() -> Tensor:
        return module.flash_mla_with_kvcache(q, k, table, lengths, problem.v_dim, *schedule, causal=problem.causal)[0]

    call()  # later releases make the schedule in the first call, and a model's layers share it
    return call


class _Build(NamedTuple):
    module: str
    adapter: Callable[[Any, Inputs], Attend]
    features: tuple[str, ...]
    has_backward: bool = True
    package: str | None = None  # looked for in place of `module`, since finding a submodule imports its package


_FA3 = ("window", "varlen", "paged", "softcap")
_FP8 = ("fp8", "fp8-queries")
_FA4 = ("window", "varlen", "softcap", "sinks", "dense-mask", "score-mod", "mask-mod")
# In order of preference. Two builds of FA3's operators cannot share a process, so the fullest comes first.
_BUILDS = {
    "flash-attn-2": [_Build("flash_attn", partial(_flash_attn, 2), (*_FA3, "dropout", "alibi"))],
    "fa3": [
        _Build("flash_attn_interface", partial(_flash_attn, 3), (*_FA3, *_FP8)),
        _Build("xformers.ops", _xformers, ("window", "varlen", "paged"), package="xformers"),
        _Build(
            "sgl_kernel.flash_attn", partial(_flash_attn, 3), (*_FA3, *_FP8), has_backward=False, package="sgl_kernel"
        ),
        _Build("fa3_fwd_interface", partial(_flash_attn, 3), _FA3, has_backward=False),
    ],
    "fa4": [_Build("flash_attn.cute", partial(_flash_attn, 4), _FA4)],
    "flash-mla": [
        _Build("flash_mla", _flash_mla, ("paged",)),
        _Build("sgl_kernel.flash_mla", _flash_mla, ("paged",), package="sgl_kernel"),
    ],
}
PRECOMPILED = ("flash-attn-2", "fa3", "flash-mla", "fa3-sparse", "flash-mla-sparse")


def _is_installed(build: _Build) -> bool:
    try:
        spec = importlib.util.find_spec(build.package or build.module)
    except Exception:  # its package does not import
        return False
    return spec is not None and spec.origin is not None  # FA4 alone leaves `flash_attn` as a bare folder


def _first_able(builds: list[_Build], inputs: Inputs) -> Attend:
    reasons = []
    for build in builds:
        try:
            supports(inputs, *build.features)
            if inputs.leaves and not build.has_backward:
                raise UnsupportedError("this build has no backward pass")
            return build.adapter(importlib.import_module(build.module), inputs)
        except (UnsupportedError, ImportError, OSError) as error:
            reasons.append(error)
    raise reasons[0]


def installed_peers() -> dict[str, Peer]:
    installed = {name: list(filter(_is_installed, builds)) for name, builds in _BUILDS.items()}
    return {name: partial(_first_able, builds) for name, builds in installed.items() if builds}
