"""DTensors: each rank attends with its own share of the batch and the heads."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..runtime.checks import check
from ..runtime.describe import result_layouts
from ..runtime.parts import seed_of_part
from ..runtime.request import Options, Tensors, axes_of, caller_name


class Sharding:
    """The queries' placements decide, and the other tensors are brought in line. A plain tensor is a replica."""

    def __init__(self, tensors: Tensors, options: Options) -> None:
        if options.score_mod or options.mask_mod:
            raise TypeError(
                "flex_attention takes no DTensor, since its functions would see each rank's own numbers for the batch "
                "and the head; pass .to_local(), and add this rank's offsets in the functions"
            )
        self.tensors, self.options, self.sizes = tensors, options, check(tensors, options)
        self.mesh = next(tensor.device_mesh for tensor in tensors.values() if isinstance(tensor, DTensor))
        splittable = ["heads"]
        if "k" not in tensors or (self._axes("k")[0] == "batch" and tensors["k"].shape[0] == self.sizes.batch):
            splittable.append("batch")
        for name in ("q", "k", "v"):
            if name in tensors and {"queries", "keys"} & set(self._sharded_axes(name)):
                raise ValueError(
                    f"{caller_name(name, tensors, options)} is sharded over the sequence, which flashtune does not "
                    "support; redistribute it over the batch or the heads"
                )
        # What each axis of the mesh splits, if anything.
        self.split = [axis if axis in splittable else "" for axis in self._sharded_axes("q")]
        head_shards = prod([self.mesh.size(index) for index, axis in enumerate(self.split) if axis == "heads"])
        self.splits_kv_heads = self.sizes.kv_heads == self.sizes.heads or self.sizes.kv_heads % head_shards == 0

    def _axes(self, name: str) -> list[str]:
        return axes_of(name, self.tensors, self.options)

    def _replicated(self, tensor: Tensor) -> DTensor:
        return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, self.mesh)

    def _sharded_axes(self, name: str) -> list[str]:
        placements: Any = self._replicated(self.tensors[name]).placements
        return ["" if p.is_replicate() or p.is_partial() else self._axes(name)[p.dim] for p in placements]

    def _placements(self, axes: list[str], shape: tuple[int, ...]) -> list[Placement]:
        axes = axes[len(axes) - len(shape) :]
        placements: list[Placement] = []
        for axis in self.split:
            if axis == "heads" and "kv_heads" in axes and self.splits_kv_heads:
                axis = "kv_heads"
            whole = axis in axes and shape[axes.index(axis)] == getattr(self.sizes, axis)  # and not broadcast
            placements.append(Shard(axes.index(axis)) if whole else Replicate())
        return placements

    def _local(self, tensor: Tensor, axes: list[str]) -> Tensor:
        placements = self._placements(axes, tensor.shape)
        # Where ranks do different work with one replica, its gradient is the sum of theirs.
        pairs = zip(self.split, placements, strict=True)
        gradient = [Partial() if axis and place.is_replicate() else place for axis, place in pairs]
        return self._replicated(tensor).redistribute(self.mesh, placements).to_local(grad_placements=gradient)

    def _local_seed(self, seed: Tensor) -> Tensor:
        """Replicas must drop the same probabilities, and shards different ones, whatever each rank's generator."""
        placements = [Replicate() if axis else Partial("max") for axis in self.split]
        shard = 0
        for index, axis in enumerate(self.split):
            shard = shard * self.mesh.size(index) + self.mesh.get_local_rank(index) if axis else shard
        return seed_of_part(DTensor.from_local(seed, self.mesh, placements).full_tensor(), shard)

    def local_tensors(self) -> Tensors:
        sizes, local = self.sizes, {}
        picks_kv_heads = not self.splits_kv_heads and sizes.kv_heads > 1
        for name, tensor in self.tensors.items():
            axes = self._axes(name)
            if name in ("k", "v") and "new_k" in self.tensors:
                wanted = self._placements(axes, tensor.shape)
                if picks_kv_heads or list(self._replicated(tensor).placements) != wanted:
                    raise ValueError(
                        f"flashtune appends in place, so {name}_cache must be sharded as q is, in whole groups of heads"
                    )
            local[name] = self._local_seed(tensor) if name == "seed" else self._local(tensor, axes)
            if picks_kv_heads and "kv_heads" in axes and tensor.shape[axes.index("kv_heads") - len(axes) :][:1] > (1,):
                # The shards cut through groups, so each of this rank's query heads gets a copy of its KV head.
                kv_head = torch.arange(sizes.heads, device=tensor.device) // (sizes.heads // sizes.kv_heads)
                position = axes.index("kv_heads") - len(axes)
                local[name] = local[name].index_select(position, self._local(kv_head, ["heads"]))
        return local

    def distributed(self, out: Tensor, lse: Any) -> tuple[Tensor, Any]:
        local, results = {"out": out, "lse": lse}, {}
        for name, whole in result_layouts("forward", self.tensors, self.options).items():
            shape, placements = torch.Size(whole.shape), self._placements(self._axes(name), whole.shape)
            results[name] = DTensor.from_local(local[name], self.mesh, placements, shape=shape, stride=whole.strides)
        return results["out"], results.get("lse")
