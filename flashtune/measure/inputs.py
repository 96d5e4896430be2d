"""Random tensors for a problem, and the public call that takes them."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..api.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ..api.flex import attend_under_mask, flex_attention
from ..api.topk import topk_attention, topk_indices
from ..core.prefixes import shared_pages
from ..core.problem import DERIVATIVE_PASSES, FP8, Problem
from ..runtime.describe import block_density, input_layouts
from ..runtime.request import BLOCK_LISTS, FUNCTION_INPUTS
from .functions import Functions, Mod, block_lists, functions_of, stand_in
from .topk import random_indices


@dataclass
class Inputs:
    """`tensors` are named as the public function's arguments, but for q, k and v, which come first."""

    problem: Problem
    tensors: dict[str, Tensor]
    q_lengths: list[int]
    k_lengths: list[int]
    d_out: Tensor
    extra: dict[str, Any] = field(default_factory=dict)  # more arguments, such as softmax_scale
    functions: Functions = field(default_factory=Functions)
    tangents: dict[str, Tensor] = field(default_factory=dict)  # of some tensors, for the JVP and the double backward

    @property
    def cached(self) -> bool:
        return "cache_seqlens" in self.tensors and not self.problem.varlen

    @property
    def leaves(self) -> dict[str, Tensor]:
        derived = "v" if self.problem.k_is_v else None  # Its gradient is part of K's.
        return {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad and name != derived}

    @property
    def density(self) -> float:
        """Of the mask in these very tensors: the share of a BlockMask's blocks, or of a bool dense mask's scores."""
        if counts := [tensor for name, tensor in self.tensors.items() if name.endswith("kv_num_blocks")]:
            return float(block_density(self.problem, counts))
        is_bool = self.problem.mask == "dense" and self.tensors["attn_mask"].dtype == torch.bool
        return int(self.tensors["attn_mask"].count_nonzero()) / self.tensors["attn_mask"].numel() if is_bool else 1.0

    @property
    def mods(self) -> tuple[Mod | None, Mod | None]:
        score_mod, mask_mod = (reader and reader(self.tensors) for reader in self.functions)
        return score_mod, mask_mod

    def block_mask(self, by_keys_too: bool = False) -> Any:
        from torch.nn.attention.flex_attention import BlockMask

        if "kv_indices" not in self.tensors:
            return None
        problem = self.problem
        named: dict[str, Any] = {name: self.tensors[name] for name in BLOCK_LISTS}
        named |= {"BLOCK_SIZE": problem.block_size, "seq_lengths": (problem.queries, problem.keys)}
        return BlockMask.from_kv_blocks(**named, mask_mod=self.mods[1], compute_q_blocks=by_keys_too)

    def public_call(self) -> tuple[Callable[..., Any], list[Tensor], dict[str, Any]]:
        problem, named = self.problem, {n: tensor for n, tensor in self.tensors.items() if n not in FUNCTION_INPUTS}
        positional = [named.pop(name) for name in "qkv"]
        if problem.topk:
            return self._topk_call(positional, named | self.extra)
        if self.functions.score_mod or "kv_indices" in self.tensors:
            functions = {"score_mod": self.mods[0], "block_mask": self.block_mask()}
            return _flex_attention, positional, functions | self.extra
        if self.functions.mask_mod:
            named |= {"mask_mod": self.mods[1], "dropout_p": problem.dropout, "softcap": problem.softcap}  # type: ignore[dict-item]
            return attend_under_mask, positional, named | {"deterministic": problem.deterministic} | self.extra
        keywords: dict[str, Any] = {"causal": problem.causal, "window_size": problem.window}
        keywords |= {term.argument: getattr(problem, term.name) for term in problem.score_terms if not term.axes}
        keywords |= named | self.extra
        if self.cached:
            return flash_attn_with_kvcache, positional, keywords
        keywords |= {"dropout_p": problem.dropout, "deterministic": problem.deterministic}
        if problem.varlen:
            keywords |= {"max_seqlen_q": problem.queries, "max_seqlen_k": problem.keys}
            keywords |= {"seqused_k": keywords.pop("cache_seqlens", None), "cu_seqlens_k": named.get("cu_seqlens_k")}
        return flash_attn_varlen_func if problem.varlen else flash_attn_func, positional, keywords

    def _topk_call(self, qkv: list[Tensor], named: dict[str, Any]) -> tuple[Callable[..., Any], list[Any], Any]:
        problem, (q, k, v) = self.problem, qkv
        named |= {"causal": problem.causal, "block_size": problem.topk_block}
        if problem.indexer:
            named |= {"compress_ratio": problem.compress_ratio, "local_blocks": problem.local_blocks}
            return topk_indices, [q, k[:, :, 0], named.pop("weights", None), problem.topk], named
        if problem.k_is_v:
            v = k if problem.head_dim == problem.v_dim else k[..., : problem.v_dim]
        return topk_attention, [q, k, v], named | {"deterministic": problem.deterministic}

    def run(self, **more: Any) -> Any:
        function, positional, keywords = self.public_call()
        return function(*positional, **keywords, **more)


@wraps(flex_attention)
def _flex_attention(q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, **keywords: Any) -> Any:
    """With flash-attn's axes."""
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    found = flex_attention(q, k, v, scale=softmax_scale, enable_gqa=True, **keywords)
    return (found[0].transpose(1, 2), found[1]) if isinstance(found, tuple) else found.transpose(1, 2)


def raise_scores(inputs: Inputs, nats: Tensor) -> None:
    """Give each key a lead of its `nats`, for every query."""
    with torch.no_grad():
        inputs.tensors["q"][..., 0] = inputs.problem.head_dim**0.5
        inputs.tensors["k"][..., 0] = nats[:, None]


def give_bias(inputs: Inputs, kind: str) -> None:
    """Replace a dense mask: by a bool "triangle" for each sequence, or a "fixed" or "learned" bias for each head."""
    problem, mask = inputs.problem, inputs.tensors["attn_mask"]
    if kind == "triangle":
        mask = torch.ones_like(mask, dtype=torch.bool).tril()
    else:
        generator = torch.Generator(mask.device).manual_seed(0)
        mask = mask.new_empty(1, problem.heads, problem.queries, problem.keys).normal_(generator=generator)
    inputs.tensors["attn_mask"] = mask.requires_grad_(kind == "learned")


def shuffle_sequences(inputs: Inputs, seed: int = 0) -> None:
    """Put the sequences of a paged batch in a random order. Each keeps its lengths and its pages."""
    tensors, batch = inputs.tensors, inputs.problem.batch
    order = random.Random(seed).sample(range(batch), batch)
    inputs.q_lengths, inputs.k_lengths = [inputs.q_lengths[n] for n in order], [inputs.k_lengths[n] for n in order]
    tensors |= {name: tensors[name][order] for name in ("block_table", "cache_seqlens")}
    if inputs.problem.varlen:
        tensors["cu_seqlens_q"] = tensors["cu_seqlens_q"].new_tensor([0, *accumulate(inputs.q_lengths)])


def _with_shared_pages(table: Tensor, problem: Problem, lengths: list[tuple[int, int]]) -> Tensor:
    shared = table.cpu()
    for sequence, owner, columns in shared_pages(problem.shared, lengths, problem.page_size):
        shared[sequence, columns.start : columns.stop] = shared[owner, columns.start : columns.stop]
    return shared.to(table.device)


def uneven_lengths(count: int, longest: int) -> list[int]:
    """From `longest` down to a quarter of it, evenly."""
    return [max(1, round(longest * (1 - 0.75 * n / max(count - 1, 1)))) for n in range(count)]


def _random_trees(count: int, tokens: int, generator: torch.Generator) -> Tensor:
    """Each token sees itself and what its parent sees."""
    seen = torch.eye(tokens, dtype=torch.bool, device=generator.device).repeat(count, 1, 1)
    for token in range(1, tokens):
        parents = torch.randint(token, (count,), generator=generator, device=generator.device)
        seen[:, token] |= seen[torch.arange(count), parents]
    return seen


def memory_needed(problem: Problem) -> int:
    """Bytes that it takes to time a problem, generously."""
    queries = sum(count * queries for count, queries, _ in problem.step) or problem.batch * problem.queries
    rows = queries * problem.heads + problem.batch * problem.keys * problem.kv_heads
    mask = problem.batch * problem.queries * problem.keys * problem.item_bytes if problem.mask == "dense" else 0
    copies = {"backward": 6, "jvp": 6, "double_backward": 12}.get(problem.pass_, 3)
    return copies * rows * (problem.head_dim + problem.v_dim) * problem.item_bytes + mask


def make_inputs(
    problem: Problem, device: torch.device | str, lengths: list[int] | None = None, seed: int = 0, spread: float = 1.0
) -> Inputs:
    """`lengths` are the keys of each sequence of a packed, padded or cached batch; `spread` sharpens the scores."""
    generator, batch, keys = torch.Generator(device).manual_seed(seed), problem.batch, problem.keys
    k_lengths = lengths or (uneven_lengths(batch, keys) if problem.varlen or problem.mask == "keys" else [keys] * batch)
    q_lengths = [problem.queries] * batch
    if problem.step:
        q_lengths, k_lengths = map(list, zip(*problem.lengths, strict=True))
    elif problem.varlen:
        q_lengths = [min(problem.queries, -(-length * problem.queries // keys)) for length in k_lengths]
    known = {term.argument: term.sample(problem) for term in problem.score_terms if term.sample}
    known |= {"cu_seqlens_q": [0, *accumulate(q_lengths)], "cu_seqlens_k": [0, *accumulate(k_lengths)]}
    known["cache_seqlens"] = k_lengths

    def normal(shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=getattr(torch, dtype))

    def sample(name: str, shape: tuple[int, ...], dtype: str) -> Tensor:
        if name in known:
            return torch.tensor(known[name], dtype=getattr(torch, dtype), device=device)
        if name in BLOCK_LISTS:
            return torch.empty(shape, dtype=torch.int32, device=device)
        if name in FUNCTION_INPUTS:
            return stand_in(problem, shape, getattr(torch, dtype), generator)
        if name == "block_table":
            table = torch.randperm(prod(shape), generator=generator, device=device).int().view(shape)
            return _with_shared_pages(table, problem, list(zip(q_lengths, k_lengths, strict=True)))
        if name == "indices":
            return random_indices(problem, shape, generator)
        if name == "draft_mask":
            return _random_trees(batch, problem.queries, generator)
        if dtype == "bool":  # a key mask
            return (torch.arange(keys, device=device) < torch.tensor(k_lengths, device=device)[:, None]).view(shape)
        if dtype == FP8:
            return normal(shape, problem.dtype).mul_(16).to(torch.float8_e4m3fn)
        return (normal(shape, dtype).sigmoid() + 0.5) / 16 if name.endswith("descale") else normal(shape, dtype)

    layouts = input_layouts(problem, (sum(q_lengths), sum(k_lengths)))
    own = {name: view for name, view in layouts.items() if name == view.buffer != "seed"}
    tensors = {name: sample(name, view.shape, view.dtype) for name, view in own.items()}
    if problem.shared:  # A page has one scale, whichever sequence reads it.
        tensors |= {name: tensors[name][:1].repeat(batch, 1) for name in {"k_descale", "v_descale"} & tensors.keys()}
    tensors.setdefault("v", tensors["k"][..., : problem.v_dim])
    tensors.get("q_descale", tensors["q"]).mul_(spread)
    varied: list[str] = [name for name in ("q", "k", "v", "sinks") if name in tensors]
    if problem.pass_ in ("backward", "double_backward"):
        for name in varied:
            tensors[name].requires_grad_()
    d_out = normal((*tensors["q"].shape[:-1], problem.v_dim), problem.dtype)
    functions = functions_of(problem)
    if functions.mask_mod and "kv_indices" in tensors:
        tensors |= block_lists(problem, functions.mask_mod(tensors), tensors["kv_indices"])
    has_tangents = problem.pass_ in DERIVATIVE_PASSES
    tangents = {name: normal(own[name].shape, own[name].dtype) for name in varied if has_tangents}
    return Inputs(problem, tensors, q_lengths, k_lengths, d_out, functions=functions, tangents=tangents)
