"""Runs written-out attention again on random tensors, beside the call of SDPA that would replace it."""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn import functional

from ..core.problem import Problem
from ..measure.timing import Work, race
from .operations import Operation, Recipe
from .summary import Replayed


class Replay:
    def __init__(self, problem: Problem, recipe: Recipe, is_causal: bool, where: torch.device) -> None:
        """`is_causal` says that a mask is a causal triangle, if the recipe has no other."""
        self._problem, self._recipe, self._where = problem, recipe, where
        self._is_causal = is_causal and sum(bool(operation.axes) for operation in recipe.operations) == 1
        self._dtype, self._trains = getattr(torch, problem.dtype), recipe.trains or problem.pass_ == "backward"
        self._q = self._draw(problem.heads, problem.queries, problem.head_dim)
        self._k = self._draw(problem.kv_heads, problem.keys, problem.head_dim)
        self._v = self._draw(problem.kv_heads, problem.keys, problem.v_dim)
        self._masks = {place: self._mask(one) for place, one in enumerate(recipe.operations) if one.axes}

    def _draw(self, heads: int, positions: int, dim: int) -> Tensor:
        rows = torch.randn(self._problem.batch, positions, heads, dim, dtype=self._dtype, device=self._where)
        tensor = rows.transpose(1, 2) if self._recipe.is_transposed else rows.transpose(1, 2).contiguous()
        return tensor.requires_grad_(self._trains)

    def _mask(self, operation: Operation) -> Tensor:
        problem, dtype = self._problem, getattr(torch, operation.dtype)
        sizes = problem.batch, problem.heads, problem.queries, problem.keys
        shape = [size if varies else 1 for size, varies in zip(sizes, operation.axes, strict=True)]
        hidden = torch.full(shape, self._is_causal, device=self._where).triu(1)
        if operation.kind == "mask":
            return hidden
        bias = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return bias.requires_grad_(self._trains and operation.is_learned)

    def _merged(self, out: Tensor) -> Tensor:
        return out.transpose(1, 2).contiguous() if self._recipe.is_transposed else out

    def written(self) -> Tensor:
        problem, operations = self._problem, self._recipe.operations
        scale, is_scaled = problem.head_dim**-0.5, any(operation.kind == "scale" for operation in operations)
        rows = (self._q if is_scaled else self._q * scale).reshape(
            problem.batch, problem.kv_heads, -1, problem.head_dim
        )
        scores = (rows @ self._k.mT).view(*self._q.shape[:3], -1)
        for place, (kind, dtype, _, _, dropout) in enumerate(operations):
            if kind in ("scale", "function"):
                scores = scores * scale
            elif kind == "bias":
                scores = scores + self._masks[place]
            elif kind == "mask":
                scores = scores.masked_fill(self._masks[place], -torch.inf)
            elif kind == "softmax":
                scores = scores.softmax(-1, dtype=getattr(torch, dtype))
            elif kind == "dropout":
                scores = functional.dropout(scores, dropout)
            elif kind == "average":
                scores.detach().mean(1)
            scores = scores.to(getattr(torch, dtype))
        out = scores.to(self._dtype).view(*rows.shape[:3], -1) @ self._v
        return self._merged(out.view(*self._q.shape[:3], -1))

    def fused(self) -> Tensor:
        masks = [] if self._is_causal else self._masks.values()
        biases = [torch.where(mask, -torch.inf, 0.0) if mask.dtype == torch.bool else mask for mask in masks]
        bias = reduce(torch.add, biases).to(self._dtype) if biases else None
        dropout = max(operation.dropout for operation in self._recipe.operations)
        attend = partial(functional.scaled_dot_product_attention, enable_gqa=self._problem.group > 1)
        return self._merged(attend(self._q, self._k, self._v, bias, dropout, self._is_causal))

    def work(self, attend: Callable[[], Tensor]) -> Work:
        """A backward pass is run alone."""
        if self._problem.pass_ != "backward":
            return attend
        leaves = [tensor for tensor in (self._q, self._k, self._v, *self._masks.values()) if tensor.requires_grad]
        return partial(torch.autograd.grad, out := attend(), leaves, torch.randn_like(out), retain_graph=True)

    def peak_bytes(self, attend: Callable[[], Tensor]) -> int:
        """Beyond the inputs. For a backward pass that includes what the forward pass has saved."""
        self.work(attend)()  # Libraries allocate their workspaces in a first call.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.work(attend)()
        return torch.cuda.max_memory_allocated() - before


def replayed(index: int, problem: Problem, recipe: Recipe, is_causal: bool) -> Replayed:
    torch.cuda.set_device(index)
    replay = Replay(problem, recipe, is_causal, torch.device("cuda", index))
    peaks = replay.peak_bytes(replay.written), replay.peak_bytes(replay.fused)
    times = race({"written": replay.work(replay.written), "fused": replay.work(replay.fused)}, rounds=5, burst_ms=3.0)
    return Replayed(times["written"].microseconds, times["fused"].microseconds, *peaks)
