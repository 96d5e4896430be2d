"""Ring attention: queries stay, and each rank's K and V go round while the ranks work on the ones before."""

from collections.abc import Iterator
from functools import partial
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.errors import FlashtuneError
from ..ops.autograd import NO_INPUT_GRADIENT, NO_SECOND_DERIVATIVE, without_gradient
from ..runtime import parts, passes
from ..runtime.request import Options, Tensors
from ._blocks import Block, Pattern, packed
from ._group import Group
from ._shards import chunk_length

_KV_TAG, _GRADIENT_TAG = 0, 2


def check(tensors: Tensors, offsets: list[int] | None, size: int) -> None:
    queries, keys = (chunk_length(name, tensors[name].shape[1], 2) for name in "qk")
    trained = {name for name, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled()}
    if "alibi_slopes" in trained:
        raise FlashtuneError(NO_INPUT_GRADIENT.format("alibi_slopes"))
    if "attn_mask" in trained:
        raise ValueError("a ring gives attn_mask no gradient; use strategy='ulysses'")
    if "alibi_slopes" in tensors and (queries != keys or "attn_mask" in tensors):
        raise ValueError(
            "on a ring, alibi_slopes need as many keys as queries and no attn_mask; use strategy='ulysses'"
        )


def attend(tensors: Tensors, options: Options, offsets: list[int] | None, ranks: Group) -> tuple[Tensor, Any]:
    q, k, v = (tensors[name] for name in "qkv")
    rest = {name: tensor for name, tensor in tensors.items() if name not in ("q", "k", "v", "sinks")}
    pattern = Pattern(ranks.size, q.shape[1] // 2, k.shape[1] // 2, options, offsets)
    out, lse = _RingAttention.apply(q, k, v, Ring(ranks, pattern, rest))
    if "sinks" in tensors:  # a sink is one more part, whose output is 0
        sinks = tensors["sinks"].to(lse.dtype)[:, None]
        empty = (lse == -inf) & (sinks == -inf)  # their difference would put NaN into the gradients
        lse = lse.masked_fill(empty, 0.0)
        out = (out * torch.sigmoid(lse - sinks).mT[..., None]).to(out.dtype)
        lse = torch.logaddexp(lse, sinks).masked_fill(empty, -inf)
    return out, lse


class _Part(NamedTuple):
    block: Block
    tensors: Tensors
    options: Options
    row_bias: Tensor | float  # what its scores lack of the true ones


class Ring(NamedTuple):
    ranks: Group
    pattern: Pattern
    rest: Tensors  # the seed, and what changes the scores

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output, its LSE and its statistics."""
        (batch, queries, heads, _), wide = q.shape, torch.promote_types(q.dtype, torch.float32)
        out = q.new_zeros(batch, queries, heads, v.shape[3], dtype=wide)
        statistics, to_log2 = parts.statistics_of(out.new_full((batch, heads, queries), -inf)), 0.0
        for visit in self._visits(q, k, v):
            for block, tensors, options, row_bias in visit:
                to_log2 = to_log2 or parts.unit_to_log2(tensors, options)
                results = passes.forward(tensors, options)
                part_statistics = results["statistics"].view(2, batch, heads, block.queries.stop - block.queries.start)
                part_statistics[0] += row_bias
                rows = out[:, block.queries], statistics[..., block.queries]
                parts.merge_into(*rows, results["out"], part_statistics, to_log2)
        return out.to(q.dtype), parts.lse_of(statistics, to_log2), statistics

    def backward(self, *given: Tensor) -> tuple[Tensor, ...]:
        """The sums of dK and dV follow their K and V round the ring, one step behind, and end at their owner."""
        q, k, v, out, statistics, d_out, d_lse = given
        d_q, *d_kv = (x.new_zeros(x.shape, dtype=statistics.dtype) for x in (q, k, v))
        arrival = d_kv.copy
        for visit in self._visits(q, k, v):
            found = []
            for block, tensors, options, row_bias in visit:
                entries = 0 if block.offsets else slice(None)
                part_statistics = statistics[..., block.queries].clone(memory_format=torch.contiguous_format)
                part_statistics[0] -= row_bias
                tensors |= {"out": out[entries, block.queries], "d_out": d_out[entries, block.queries]}
                tensors |= {"statistics": part_statistics[:, entries], "d_lse": d_lse[entries, :, block.queries]}
                results = parts.backward_of_part(tensors, options)
                d_q[:, block.queries] += results["d_q"]
                found.append((block.keys, results["d_k"], results["d_v"]))
            d_kv = arrival()
            for keys, *gradients in found:
                for total, gradient in zip(d_kv, gradients, strict=True):
                    total[:, keys] += gradient
            arrival = self.ranks.pass_on(d_kv, _GRADIENT_TAG)
        return tuple(gradient.to(q.dtype) for gradient in (d_q, *arrival()))

    def _visits(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[Iterator[_Part]]:
        """The parts of each rank's K and V in turn. The next K and V travel while the caller works."""
        rank, size = self.ranks.rank, self.ranks.size
        for step in range(size):
            arrival = self.ranks.pass_on((k, v), _KV_TAG) if step + 1 < size else None
            blocks = enumerate(self.pattern.blocks(rank, (rank - step) % size), 4 * (rank * size + step))
            yield (self._part(block, number, q, k, v) for number, block in blocks)
            if arrival:
                k, v = arrival()

    def _part(self, block: Block, number: int, q: Tensor, k: Tensor, v: Tensor) -> _Part:
        tensors = self.rest | {"q": q[:, block.queries], "k": k[:, block.keys], "v": v[:, block.keys]}
        window = {"causal": False, "left": block.left, "right": block.right}
        options = self.pattern.options._replace(**window, wants_lse=False, training=True)  # type: ignore[arg-type]
        queries, keys, row_bias = tensors["q"].shape[1], tensors["k"].shape[1], 0.0
        if "seed" in tensors:
            tensors["seed"] = parts.seed_of_part(tensors["seed"], number)
        if "attn_mask" in tensors:
            for axis, first, length in ((-2, block.first_query, queries), (-1, block.first_key, keys)):
                if (mask := tensors["attn_mask"]).ndim >= -axis and mask.shape[axis] > 1:
                    tensors["attn_mask"] = mask.narrow(axis, first, length)
        if "alibi_slopes" in tensors and block.first_query != block.first_key:
            tensors["attn_mask"], row_bias = _split_alibi(tensors.pop("alibi_slopes"), block, queries, keys)
        if block.offsets:
            tensors, options = packed(tensors, options, block.offsets)
        return _Part(block, tensors, options, row_bias)


def _split_alibi(slopes: Tensor, block: Block, queries: int, keys: int) -> tuple[Tensor, Any]:
    """Off the diagonal all keys lie on one side, so a distance is the key's to the nearest key plus the query's."""
    slopes = slopes.to(torch.promote_types(slopes.dtype, torch.float32))[..., None]
    nearest = block.first_key + (keys - 1 if block.first_key < block.first_query else 0)
    key_bias, row_bias = (
        -slopes * torch.arange(first - nearest, first - nearest + count, device=slopes.device).abs()
        for first, count in ((block.first_key, keys), (block.first_query, queries))
    )
    return key_bias[..., None, :], row_bias


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: Ring) -> tuple[Tensor, Tensor]:
        out, lse, statistics = ring.forward(q, k, v)
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, out, statistics)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        given = *ctx.saved_tensors, d_out, d_lse
        return *without_gradient(NO_SECOND_DERIVATIVE, partial(ctx.ring.backward, *given), *given), None
