"""Random tensors for a problem, and the public call that takes them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..core.problem import Problem
from ..runtime.flash_api import flash_attn_func, flash_attn_varlen_func
from ..runtime.kvcache_api import flash_attn_with_kvcache


@dataclass
class Inputs:
    """`tensors` are named as the public function's arguments, but for q, k and v, which come first."""

    problem: Problem
    tensors: dict[str, Tensor]
    q_lengths: list[int]
    k_lengths: list[int]
    d_out: Tensor
    extra: dict[str, Any] = field(default_factory=dict)  # more arguments, such as softmax_scale

    @property
    def cached(self) -> bool:
        return "cache_seqlens" in self.tensors

    @property
    def leaves(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}

    def public_call(self) -> tuple[Callable[..., Any], list[Tensor], dict[str, Any]]:
        problem, named = self.problem, dict(self.tensors)
        positional = [named.pop(name) for name in "qkv"]
        keywords: dict[str, Any] = {"causal": problem.causal, "window_size": problem.window, "softcap": problem.softcap}
        keywords |= named | self.extra
        if self.cached:
            return flash_attn_with_kvcache, positional, keywords
        keywords |= {"dropout_p": problem.dropout, "deterministic": problem.deterministic}
        if problem.varlen:
            return (
                flash_attn_varlen_func,
                positional,
                keywords | {"max_seqlen_q": problem.queries, "max_seqlen_k": problem.keys},
            )
        return flash_attn_func, positional, keywords

    def run(self, **more: Any) -> Any:
        function, positional, keywords = self.public_call()
        return function(*positional, **keywords, **more)


def raise_scores(inputs: Inputs, nats: Tensor) -> None:
    """Give each key a lead of its `nats`, for every query."""
    with torch.no_grad():
        inputs.tensors["q"][..., 0] = inputs.problem.head_dim**0.5
        inputs.tensors["k"][..., 0] = nats[:, None]


def uneven_lengths(count: int, longest: int) -> list[int]:
    """From `longest` down to a quarter of it, evenly."""
    return [max(1, round(longest * (1 - 0.75 * n / max(count - 1, 1)))) for n in range(count)]


def memory_needed(problem: Problem) -> int:
    """Bytes that it takes to time a problem, generously."""
    rows = problem.batch * (problem.queries * problem.heads + problem.keys * problem.kv_heads)
    mask = problem.batch * problem.queries * problem.keys * problem.item_bytes if problem.mask == "dense" else 0
    return (
        rows * (problem.head_dim + problem.v_dim) * problem.item_bytes * (6 if problem.pass_ == "backward" else 3)
        + mask
    )


def make_inputs(
    problem: Problem, device: torch.device | str, lengths: list[int] | None = None, seed: int = 0, spread: float = 1.0
) -> Inputs:
    """`lengths` are the keys of each sequence of a packed, padded or cached batch; `spread` sharpens the scores."""
    device, dtype = torch.device(device), getattr(torch, problem.dtype)
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
    batch, keys = problem.batch, problem.keys

    def normal(*shape: int, kind: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=kind)

    def integers(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    k_lengths = lengths or (uneven_lengths(batch, keys) if problem.varlen or problem.mask == "keys" else [keys] * batch)
    q_lengths = [problem.queries] * batch
    q_rows: tuple[int, ...] = (batch, problem.queries)
    k_rows: tuple[int, ...] = (batch, keys)
    tensors: dict[str, Tensor] = {}
    if problem.varlen:
        q_lengths = [min(problem.queries, -(-length * problem.queries // keys)) for length in k_lengths]
        q_rows, k_rows = (sum(q_lengths),), (sum(k_lengths),)
        tensors["cu_seqlens_q"], tensors["cu_seqlens_k"] = (
            integers([0, *accumulate(n)]) for n in (q_lengths, k_lengths)
        )
    elif problem.page_size or problem.fp8_cache or (problem.pass_ == "decode" and problem.mask == "none"):
        tensors["cache_seqlens"] = integers(k_lengths)
    if problem.page_size:
        k_rows = batch * -(-keys // problem.page_size), problem.page_size
        tensors["block_table"] = torch.randperm(k_rows[0], generator=generator, device=device).int().view(batch, -1)

    tensors["q"] = normal(*q_rows, problem.heads, problem.head_dim).mul_(spread)
    for name, dim in (("k", problem.head_dim), ("v", problem.v_dim)):
        tensors[name] = normal(*k_rows, problem.kv_heads, dim)
        if problem.fp8_cache:
            tensors[name] = tensors[name].mul_(16).to(torch.float8_e4m3fn)
            tensors[f"{name}_descale"] = (normal(batch, problem.kv_heads, kind=torch.float32).sigmoid() + 0.5) / 16
    if problem.mask == "keys":
        tensors["attn_mask"] = (torch.arange(keys, device=device) < integers(k_lengths)[:, None])[:, None, None]
    elif problem.mask == "dense":
        tensors["attn_mask"] = normal(batch, 1, problem.queries, keys)
    if problem.alibi:
        tensors["alibi_slopes"] = 2 ** (-8 * torch.arange(1, problem.heads + 1, device=device) / problem.heads)
    if problem.sinks:
        tensors["sinks"] = normal(problem.heads, kind=torch.float32)
    if problem.pass_ == "backward":
        for name in {"q", "k", "v", "sinks"} & tensors.keys():
            tensors[name].requires_grad_()
    return Inputs(problem, tensors, q_lengths, k_lengths, normal(*q_rows, problem.heads, problem.v_dim))
