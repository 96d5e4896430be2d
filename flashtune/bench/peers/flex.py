"""Compiled FlexAttention as a peer. Its block mask is built once, outside the timing."""

from typing import Any

from torch import Tensor

from ...measure.inputs import Inputs
from ...measure.work import Attend
from .contract import UnsupportedError, supports

_FEATURES = ("window", "softcap", "alibi", "sinks", "varlen", "key-mask", "dense-mask", "score-mod", "mask-mod")


def flex(inputs: Inputs, backend: str | None = None) -> Attend:
    """With `backend` "FLASH", PyTorch hands the functions to FlashAttention-4."""
    import torch._functorch.config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    supports(inputs, *_FEATURES)
    problem, tensors = inputs.problem, inputs.tensors
    q, k, v = ((tensors[name][None] if problem.varlen else tensors[name]).transpose(1, 2) for name in "qkv")
    (left, right), shift = problem.window_size, k.shape[2] - q.shape[2]
    mask = tensors.get("attn_mask")
    is_bias = mask is not None and mask.is_floating_point()

    def mask_at(*at: Tensor) -> Tensor:
        whole = tensors["attn_mask"]
        return whole[tuple(index if size > 1 else 0 for index, size in zip(at, whole.shape, strict=True))]

    if problem.varlen:
        if inputs.q_lengths != inputs.k_lengths:
            raise UnsupportedError("packed queries and keys of different lengths")
        sequence = torch.repeat_interleave(torch.tensor(inputs.k_lengths, device=q.device))

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        visible = key >= 0
        if left >= 0:
            visible = visible & (query + shift - key <= left)
        if right >= 0:
            visible = visible & (key - query - shift <= right)
        if problem.varlen:
            visible = visible & (sequence[query] == sequence[key])
        return visible & mask_at(batch, head, query, key) if mask is not None and not is_bias else visible

    def score_mod(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if problem.softcap:
            score = torch.tanh(score / problem.softcap) * problem.softcap
        if is_bias:
            score = score + mask_at(batch, head, query, key)
        return score - tensors["alibi_slopes"][head] * (query + shift - key).abs() if problem.alibi else score

    options: dict[str, Any] = {"enable_gqa": problem.group > 1}
    if problem.softcap or problem.alibi or is_bias:
        options["score_mod"] = score_mod
    if (left, right) != (-1, -1) or problem.varlen or (mask is not None and not is_bias):
        batch, heads = (None, None) if mask is None or is_bias else mask.shape[:2]
        options["block_mask"] = create_block_mask(mask_mod, batch, heads, q.shape[2], k.shape[2], device=q.device)
    if inputs.functions.score_mod:
        options["score_mod"] = inputs.mods[0]
    if given := inputs.mods[1]:
        sizes = problem.batch, problem.heads, problem.queries, problem.keys
        options["block_mask"] = inputs.block_mask(True) or create_block_mask(given, *sizes, device=q.device)
    if backend:
        options["kernel_options"] = {"BACKEND": backend}

    def with_sinks(q: Tensor, k: Tensor, v: Tensor, **named: Any) -> Tensor:
        """A sink takes its share of each row's sum, which only scales the row."""
        out, lse = flex_attention(q, k, v, return_lse=True, **named)
        return (out * torch.sigmoid(lse - tensors["sinks"][:, None])[..., None]).to(out.dtype)

    torch._functorch.config.donated_buffer = False  # the backward pass is timed again and again on one graph
    function: Any = with_sinks if problem.sinks else flex_attention
    compiled = torch.compile(function, dynamic=False)

    def call() -> Tensor:
        out: Any = compiled(q, k, v, **options)
        return out[0].transpose(0, 1) if problem.varlen else out.transpose(1, 2)

    return call
