"""Attention as the textbook has it, in any precision. It shares no code with the kernels."""

from collections.abc import Iterator
from math import inf

import torch
from torch import Tensor

from ..core.score_terms import MASK, SCORE_TERMS
from ..runtime.request import FUNCTION_INPUTS
from .functions import listed_scores
from .inputs import Inputs
from .topk import named_keys

_Slices = tuple[slice, ...]
_SCORES_IN_A_BLOCK = 2**26


def dropout_keeps(seed: list[int], flat_head: Tensor, query: Tensor, key: Tensor, rate: float) -> Tensor:
    """The kernels' dropout mask (kernels/common/dropout.py), in int64 arithmetic. The tensors broadcast."""
    low32 = 2**32 - 1
    round_key, x, y = (seed[0] ^ flat_head) & low32, (seed[1] + (query & ~8)) & low32, (seed[2] + (key & ~8)) & low32
    for _ in range(7):
        product = x * 0xD256D193  # wraps, which leaves the bits as they are
        x, y = (product >> 32 & low32) ^ round_key ^ y, product & low32
        round_key = (round_key + 0x9E3779B9) & low32
    word = torch.where(query & 8 == 0, x, y)
    return torch.where(key & 8 == 0, word >> 16, word & 0xFFFF) >= min(round(rate * 2**16), 2**16 - 1)


def _blocks(inputs: Inputs, tensors: dict[str, Tensor]) -> Iterator[tuple[_Slices, _Slices, list[Tensor]]]:
    """Some queries of sequences of equal lengths: their place in the output and in the scores, and their Q, K and V."""
    problem, (q, k, v) = inputs.problem, (tensors[name] for name in "qkv")
    v = k[..., : problem.v_dim] if problem.k_is_v else v
    alone = problem.varlen or inputs.cached or problem.topk > 0
    together = 1 if alone else max(1, _SCORES_IN_A_BLOCK // max(problem.heads * problem.queries * problem.keys, 1))
    q_start = k_start = 0
    for first in range(0, problem.batch, together):
        entries = slice(first, min(first + together, problem.batch))
        queries, keys = inputs.q_lengths[first], inputs.k_lengths[first] if alone else problem.keys
        if problem.page_size:
            pages = tensors["block_table"][first, : -(-keys // problem.page_size)].long()
            kv = [cache[pages].flatten(0, 1)[None, :keys] for cache in (k, v)]
        else:
            kv = [t[None, k_start : k_start + keys] if problem.varlen else t[entries, :keys] for t in (k, v)]
        if problem.fp8_cache:
            scales = (inputs.tensors[f"{name}_descale"].expand(problem.batch, problem.kv_heads) for name in "kv")
            kv = [(t * scale[entries, None, :, None]).to(q.dtype) for t, scale in zip(kv, scales, strict=True)]
        step = max(1, _SCORES_IN_A_BLOCK // max(problem.heads * keys, 1))
        for row in range(0, queries, step):
            end = min(row + step, queries)
            at = (slice(q_start + row, q_start + end),) if problem.varlen else (entries, slice(row, end))
            scores_at = entries, slice(None), slice(row, end), slice(0, keys)
            rows = q[at][None] if problem.varlen else q[at]
            if problem.fp8_queries:
                scale = inputs.tensors["q_descale"].expand(problem.batch, problem.kv_heads)[entries, None, :, None]
                rows = (rows * scale.repeat_interleave(problem.group, 2)).to(q.dtype)
            yield at, scores_at, [rows, *kv]
        q_start += queries
        k_start = int(tensors["cu_seqlens_k"][first + 1]) if "cu_seqlens_k" in tensors else 0


def _attend(
    inputs: Inputs, tensors: dict[str, Tensor], at: _Slices, qkv: list[Tensor], seed: list[int] | None
) -> tuple[Tensor, Tensor]:
    problem, q = inputs.problem, qkv[0].transpose(1, 2)
    k, v = (tensor.transpose(1, 2).repeat_interleave(problem.group, 1) for tensor in qkv[1:])
    numbers, rows, key = (torch.arange(at[axis].start, at[axis].stop, device=q.device) for axis in (0, 2, 3))
    scores = q @ k.mT * inputs.extra.get("softmax_scale", problem.head_dim**-0.5)
    distance = key - (rows[:, None] + len(key) - inputs.q_lengths[at[0].start])
    left, right = problem.window_size
    visible = (distance <= right) | (right < 0)
    if "cache_leftpad" in tensors:
        visible = visible & (key >= tensors["cache_leftpad"][numbers])
    if problem.topk:
        visible = visible & named_keys(problem, tensors["indices"][at[0], at[2]])
    if problem.draft:
        draft = tensors["draft_mask"].expand(problem.batch, problem.queries, problem.queries)[numbers, None]
        seen = torch.cat([draft.new_ones(*draft.shape[:3], len(key)), draft], 3)[..., problem.queries :]
        depths = (draft.tril(-1) | (draft & ~draft.mT)).sum(-1)
        levels = torch.cat([(key - len(key)).expand(len(draft), 1, -1), depths], 2)[..., problem.queries :]
        visible, distance = visible & seen[:, :, rows], levels[:, :, None] - depths[:, :, rows, None]
    visible = visible & ((distance >= -left) | (left < 0))
    for term in SCORE_TERMS:
        value = tensors.get(term.argument) if term.axes else getattr(problem, term.name) or None
        if value is None:
            continue
        value = term.block_of(value, at) if term.axes else value
        scores = term.apply(scores, value, distance)
        if term is MASK:
            visible = visible & (value != -inf if value.is_floating_point() else value)
    positions = numbers[:, None, None, None], torch.arange(problem.heads, device=q.device)[:, None, None], rows[:, None]
    if inputs.functions.score_mod:
        changed = inputs.functions.score_mod(tensors)(scores, *positions, key)
        scores = changed.to(torch.promote_types(changed.dtype, scores.dtype)).expand_as(scores)
        visible = visible & (scores != -inf)
    if inputs.functions.mask_mod:
        shown = inputs.functions.mask_mod(tensors)(*positions, key)
        if problem.density < 1 and "kv_indices" in tensors:  # the blocks may be made up
            partial, full = (listed_scores(problem, tensors, prefix, rows, key) for prefix in ("", "full_"))
            partial, full = (one if len(one) == 1 else one[numbers] for one in (partial, full))
            shown = full | (partial & shown)
        visible = visible & shown

    # A last column holds the sink. Where a row has neither sink nor key, it soaks up the probability.
    empty = ~visible.any(-1, keepdim=True).expand(*scores.shape[:-1], 1)
    last = tensors["sinks"][:, None, None] if "sinks" in tensors else torch.where(empty, 0.0, -inf).to(q.dtype)
    logits = torch.cat([scores.where(visible, -inf), last.expand_as(empty)], -1)
    probabilities, lse = logits.softmax(-1)[..., :-1], logits.logsumexp(-1)
    if problem.dropout:
        assert seed is not None
        flat_head = numbers[:, None] * problem.heads + torch.arange(problem.heads, device=k.device)
        keeps = dropout_keeps(seed, flat_head[:, :, None, None], rows[:, None], key, problem.dropout)
        probabilities = probabilities * keeps / (1 - problem.dropout)
    lse = lse if "sinks" in tensors else lse.where(~empty[..., 0], -inf)
    return (probabilities.to(v.dtype) @ v).transpose(1, 2), lse.transpose(1, 2)


def reference(
    inputs: Inputs, dtype: torch.dtype, seed: list[int] | None = None, d_lse: Tensor | None = None
) -> dict[str, Tensor]:
    """out, lse, and d_<name> for each input that requires a gradient, all computed in `dtype`.

    If the inputs have tangents there is also t_out, and the gradients are those of d_out · t_out.
    """
    tensors = {n: t.detach().to(dtype) if t.is_floating_point() else t for n, t in inputs.tensors.items()}
    wide = torch.promote_types(dtype, torch.float32)
    for term in SCORE_TERMS:
        if term.argument in tensors and term is not MASK:  # models keep these in fp32
            tensors[term.argument] = inputs.tensors[term.argument].to(wide)
    for name in FUNCTION_INPUTS.keys() & tensors.keys():
        if (given := inputs.tensors[name]).is_floating_point():
            tensors[name] = given.detach().to(torch.promote_types(dtype, given.dtype))
    leaves = {name: tensors[name].requires_grad_() for name in inputs.leaves}
    results = {f"d_{name}": torch.zeros_like(leaf, dtype=wide) for name, leaf in leaves.items()}
    varied = [tensors[name].requires_grad_() for name in inputs.tangents]
    tangents = [tangent.to(dtype) for tangent in inputs.tangents.values()]
    out = torch.zeros_like(inputs.d_out, dtype=dtype)
    results |= {"t_out": torch.zeros_like(out)} if tangents else {}
    lse = torch.full_like(out[..., 0], -inf)
    for at, scores_at, qkv in _blocks(inputs, tensors):
        parts = [part[0] if inputs.problem.varlen else part for part in _attend(inputs, tensors, scores_at, qkv, seed)]
        out[at], lse[at] = (part.detach() for part in parts)
        if tangents:
            d_out = inputs.d_out[at].to(dtype).detach().requires_grad_()
            first = torch.autograd.grad(parts[0], varied, d_out, create_graph=True)
            results["t_out"][at], *gradients = torch.autograd.grad(
                first, [d_out, *leaves.values()], tangents, retain_graph=True, materialize_grads=True
            )
        elif leaves:
            upstream = [inputs.d_out, *([] if d_lse is None else [d_lse.mT])]
            incoming = [gradient[at].to(part.dtype) for gradient, part in zip(upstream, parts, strict=False)]
            [*gradients] = torch.autograd.grad(
                parts[: len(incoming)], list(leaves.values()), incoming, retain_graph=True, materialize_grads=True
            )
        for place, name in enumerate(leaves):
            results[f"d_{name}"] += gradients[place]
    return {"out": out, "lse": lse.mT} | {name: total.to(dtype) for name, total in results.items()}
