"""Peers for top-k attention and its indexer. Indices are brought into each one's form before the timing."""

import importlib
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...measure.inputs import Inputs
from ...measure.work import Attend
from .contract import Peer, UnsupportedError, supports

_FEATURES = ("topk", "per-head", "k-is-v")
_QUERIES_AT_ONCE = 256


def _require(holds: object, needs: str) -> None:
    if not holds:
        raise UnsupportedError(f"only {needs}")


def _tokens(inputs: Inputs) -> Tensor:
    """int32 (batch, KV heads, queries, keys named), with the causal mask applied and -1 last."""
    problem, indices = inputs.problem, inputs.tensors["indices"]
    units = (indices if indices.ndim == 4 else indices[:, :, None]).transpose(1, 2)
    tokens = (units[..., None] * problem.topk_block + torch.arange(problem.topk_block).to(units)).flatten(-2)
    positions = torch.arange(problem.queries).to(units)[:, None] + problem.first_position
    hidden = (tokens < 0) | (tokens > (positions if problem.causal else problem.keys - 1))
    return tokens.masked_fill(hidden, -1).expand(-1, problem.kv_heads, -1, -1).contiguous()


def _slots(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The indices and their number, for a kernel in whose one sequence ours and their KV heads follow each other."""
    tokens = _tokens(inputs).flatten(0, 1)
    starts = torch.arange(len(tokens)).to(tokens)[:, None, None] * inputs.problem.keys
    slots = torch.where(tokens < 0, -1, tokens + starts).flatten(0, 1)
    return slots, (slots >= 0).sum(-1, dtype=torch.int32)


def _as_latent(inputs: Inputs, fewest_heads: int = 1) -> tuple[Tensor, Tensor]:
    """Q as (batch, KV heads, queries, heads, dim) and one tensor for K and V as (batch, KV heads, keys, dim).

    Where V is not K, the latent is [V | K] and Q is [0 | Q], which gives the same scores.
    """
    problem, (q, k, v) = inputs.problem, (inputs.tensors[name] for name in "qkv")
    q = q.unflatten(2, (problem.kv_heads, -1)).transpose(1, 2)
    padding = 0 if problem.k_is_v else problem.v_dim, 0, 0, max(fewest_heads - problem.group, 0)
    q, latent = functional.pad(q, padding) if any(padding) else q, k if problem.k_is_v else torch.cat([v, k], -1)
    return q, latent.transpose(1, 2)


def _as_ours(inputs: Inputs, out: Tensor) -> Tensor:
    """From rows in the order of `_as_latent`."""
    problem = inputs.problem
    out = out.reshape(problem.batch, problem.kv_heads, problem.queries, *out.shape[-2:])
    return out[..., : problem.group, : problem.v_dim].transpose(1, 2).flatten(2, 3)


def _flat_latent(inputs: Inputs, fewest_heads: int) -> tuple[Tensor, Tensor]:
    q, latent = _as_latent(inputs, fewest_heads)
    return q.flatten(0, 2).contiguous(), latent.flatten(0, 2).contiguous()


def _latent_dim(inputs: Inputs) -> int:
    return inputs.problem.head_dim + inputs.problem.v_dim * (not inputs.problem.k_is_v)


def _is_plain_indexer(inputs: Inputs) -> bool:
    problem = inputs.problem
    is_square = problem.causal and problem.queries == problem.keys and problem.compress_ratio == 1
    return problem.indexer and is_square and not problem.topk_per_head


class _CudnnLatent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, latent: Tensor, module: Any, slots: Tensor, options: dict[str, Any]) -> Tensor:
        found = module.sparse_attention_forward_wrapper(q.detach(), latent.detach(), slots, attn_sink=None, **options)
        ctx.save_for_backward(q, latent, found["out"], found["lse"], slots)
        ctx.module, ctx.options = module, options
        return found["out"]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        q, latent, out, lse, slots = (tensor.detach() for tensor in ctx.saved_tensors)
        no_sinks, backward = lse.new_full(q.shape[1:2], -torch.inf), ctx.module.sparse_attention_backward_wrapper
        found = backward(q, latent, out, d_out.contiguous(), lse, no_sinks, slots, **ctx.options)
        return found["dq"], found["dkv"], None, None, None


def _cudnn(inputs: Inputs) -> Attend:
    """The open kernels in cuDNN's front end: DeepSeek's sparse attention and its indexer, and NSA's for blocks."""
    supports(inputs, *_FEATURES, "indexer")
    problem, module = inputs.problem, importlib.import_module("cudnn.deepseek_sparse_attention")
    if _is_plain_indexer(inputs):
        return _cudnn_indexer(module, inputs)
    _require(problem.topk and not problem.indexer, "top-k attention, and a causal indexer with weights")
    if _latent_dim(inputs) not in (512, 576):
        return _cudnn_blocks(inputs)
    slots, counts = _slots(inputs)
    options = {"topk_length": counts, "softmax_scale": problem.head_dim**-0.5}
    return lambda: _as_ours(inputs, _CudnnLatent.apply(*_flat_latent(inputs, 16), module, slots, options))


def _cudnn_indexer(module: Any, inputs: Inputs) -> Attend:
    problem, q, k = inputs.problem, inputs.tensors["q"], inputs.tensors["k"]
    weights = inputs.tensors["weights"].to(q.dtype)
    lengths = torch.arange(1, problem.keys + 1, dtype=torch.int32, device=q.device).repeat(problem.batch)

    def call() -> Tensor:
        scores = module.indexer_forward_wrapper(q, k, weights, ratio=1)["scores"].flatten(0, 1)
        found = module.indexer_top_k_wrapper(scores, lengths, problem.topk, return_val=False)
        return found["indices"].view(problem.batch, problem.queries, -1)

    return call


def _cudnn_blocks(inputs: Inputs) -> Attend:
    problem, blocks = inputs.problem, inputs.tensors["indices"][0]
    is_square = problem.causal and problem.queries == problem.keys and problem.batch == 1
    fits = problem.topk_block >= 16 and problem.group <= 16 and blocks.ndim == 3 and not inputs.leaves
    _require(is_square and fits, "a latent of 512 or 576, or the forward pass over each KV head's causal blocks")
    attend = importlib.import_module("cudnn.native_sparse_attention.selection.api").selection_attention_wrapper
    offsets, counts = blocks.new_tensor([0, problem.queries]), (blocks >= 0).sum(-1, dtype=torch.int32)
    arguments = *(inputs.tensors[name][0] for name in "qkv"), blocks, counts, offsets, offsets, problem.topk_block
    return lambda: attend(*arguments, max_s_q=problem.queries, max_s_k=problem.keys, is_causal=True)["o_tensor"][None]


def _attn_gym(inputs: Inputs) -> Attend:
    supports(inputs, *_FEATURES, "indexer")
    problem, tensors, module = inputs.problem, inputs.tensors, importlib.import_module("attn_gym.sparse")
    if _is_plain_indexer(inputs):
        operands = tensors["q"], tensors["k"][:, :, 0], tensors["weights"].to(tensors["q"].dtype)
        return partial(module.lightning_indexer, *operands, problem.topk, causal=True)
    fits = problem.topk and not problem.indexer and _latent_dim(inputs) <= 512 and problem.queries <= problem.keys
    _require(fits, "top-k attention over a latent of up to 512, and a causal indexer with weights")
    # It keeps its kernels for the tensor cores to Blackwell. The others do not compile for a large top-k.
    for name in ("forward", "backward"):
        kernels: Any = importlib.import_module(f"attn_gym.sparse.gather_attn.impl.triton.{name}")
        kernels.can_use_shared_kv_schedule = lambda *_: True
    tokens = _tokens(inputs).flatten(0, 1)
    options = {"sliding_window_size": 0, "scale": problem.head_dim**-0.5, "kernel_options": {"backend": "triton"}}

    def call() -> Tensor:
        q, latent = (tensor.flatten(0, 1) for tensor in _as_latent(inputs))
        q, latent = q.transpose(1, 2).contiguous(), latent[:, None].contiguous()
        unread = latent.detach()[:, :, : problem.queries]  # the keys of a window of 0
        return _as_ours(inputs, module.gather_attn(q, unread, latent, tokens, **options).transpose(1, 2))

    return call


def _require_latent_inference(inputs: Inputs) -> None:
    supports(inputs, *_FEATURES)
    problem = inputs.problem
    _require(problem.k_is_v and problem.is_latent and not inputs.leaves, "the forward pass over a latent with indices")


def _flash_mla(package: str, inputs: Inputs) -> Attend:
    _require_latent_inference(inputs)
    attend, (slots, _) = importlib.import_module(package).flash_mla_sparse_fwd, _slots(inputs)
    operands, scale = _flat_latent(inputs, 64), inputs.problem.head_dim**-0.5
    slots = functional.pad(slots, (0, -slots.shape[1] % 128), value=-1)
    return lambda: _as_ours(inputs, attend(operands[0], operands[1][:, None], slots[:, None], scale)[0])


def _fa3(package: str, inputs: Inputs) -> Attend:
    """Each query is a sequence, whose pages have one token."""
    _require_latent_inference(inputs)
    attend, (slots, counts) = importlib.import_module(package).flash_attn_with_kvcache, _slots(inputs)
    (q, latent), problem = _flat_latent(inputs, 1), inputs.problem
    (shared, rotated), cache = q[:, None].split(problem.v_dim, -1), latent[:, None, None].split(problem.v_dim, -1)
    options = {"page_table": slots.clamp(min=0), "cache_seqlens": counts, "softmax_scale": problem.head_dim**-0.5}
    splits = 0 if problem.queries == 1 else 1  # 0 lets it choose
    return lambda: _as_ours(inputs, attend(rotated, cache[1], cache[0], qv=shared, num_splits=splits, **options))


def _torch_indexer(inputs: Inputs) -> Attend:
    """Matmuls and `topk`, on a block of queries at a time."""
    _require(_is_plain_indexer(inputs), "a causal indexer with weights")
    problem, q, k = inputs.problem, inputs.tensors["q"], inputs.tensors["k"][:, :, 0]
    weights, positions = inputs.tensors["weights"].to(q.dtype), torch.arange(problem.keys, device=q.device)

    def call() -> Tensor:
        result = q.new_full((problem.batch, problem.queries, problem.topk), -1, dtype=torch.int32)
        for first in range(0, problem.queries, _QUERIES_AT_ONCE):
            rows = slice(first, first + _QUERIES_AT_ONCE)
            dots = (q[:, rows].flatten(1, 2) @ k[:, : rows.stop].mT).relu_().unflatten(1, (-1, problem.heads))
            scores = (weights[:, rows, None] @ dots)[:, :, 0]
            scores.masked_fill_(positions[: rows.stop] > positions[rows, None], -torch.inf)
            best = scores.topk(min(problem.topk, scores.shape[-1]), sorted=False).indices
            result[:, rows, : best.shape[-1]] = best.masked_fill_(best > positions[rows, None], -1)
        return result

    return call


def sparse_peers() -> dict[str, Peer]:
    """Those whose packages are installed. Where there are two, the later is preferred."""
    by_package: list[tuple[str, str, Peer]] = [
        ("cudnn", "cudnn-sparse", _cudnn),
        ("attn_gym", "attn-gym", _attn_gym),
        ("sgl_kernel", "flash-mla-sparse", partial(_flash_mla, "sgl_kernel.flash_mla")),
        ("flash_mla", "flash-mla-sparse", partial(_flash_mla, "flash_mla")),
        ("sgl_kernel", "fa3-sparse", partial(_fa3, "sgl_kernel.flash_attn")),
        ("flash_attn_interface", "fa3-sparse", partial(_fa3, "flash_attn_interface")),
    ]
    return {name: peer for package, name, peer in by_package if find_spec(package)} | {"torch-indexer": _torch_indexer}
