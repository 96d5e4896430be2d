"""Shape classes: requests that differ only in their lengths, batch sizes and strides.

What was worked out for one request of a class is replayed for the others, so a new length is not planned afresh.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import torch

from ..core.sizes import Untraceable, record
from .describe import is_latent_view
from .request import Options, Tensors, axes_of
from .routes import Recent

Result = TypeVar("Result")
_LENGTHS = slice(Options._fields.index("max_seqlen_q"), Options._fields.index("cache_length") + 1)  # three options
_COMPILED_IN = ("heads", "kv_heads", "dim", "parts", "pairs", "words", "topk", "ends")  # axes


class Layout(NamedTuple):
    """It answers what the checks and `describe` ask of a tensor, but has no data, and its sizes may be symbolic."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    address: int  # made up: it only tells whether the tensor is aligned, and whether V is a view of K

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def data_ptr(self) -> int:
        return self.address


class Shaped:
    """A request as its shape class, which is `key`, and its `sizes`."""

    def __init__(self, tensors: Tensors, options: Options) -> None:
        kinds, self.sizes = [], [options.max_seqlen_q, options.max_seqlen_k, options.cache_length]
        for name, tensor in tensors.items():
            self.sizes += tensor.shape
            self.sizes += tensor.stride()
            kinds.append((name, tensor.ndim, tensor.dtype, tensor.device, tensor.data_ptr() & 15 != 0))
        self.key = tuple(kinds), is_latent_view(tensors), options[: _LENGTHS.start], options[_LENGTHS.stop :]

    def request(self, sizes: Sequence[int] | None = None) -> tuple[Any, Options]:
        """With a `Layout` for each tensor."""
        (kinds, latent_view, before, after), rest, layouts = self.key, iter(sizes or self.sizes), {}
        options = Options(*before, *islice(rest, _LENGTHS.stop - _LENGTHS.start), *after)  # type: ignore[arg-type]
        for name, rank, dtype, device, misaligned in kinds:
            address = 16 * (name == "v" and not latent_view) + misaligned
            layouts[name] = Layout(tuple(islice(rest, rank)), tuple(islice(rest, rank)), dtype, device, address)
        return layouts, options

    def _free(self) -> list[bool]:
        """Which of the sizes may change within the class."""
        (layouts, options), free = self.request(), [True] * (_LENGTHS.stop - _LENGTHS.start)
        for name, layout in layouts.items():
            rank = len(layout.shape)
            axes = ([""] * rank + axes_of(name, layouts, options))[-rank:] if rank else []
            fixed = (*_COMPILED_IN, "keys") if "block_table" in layouts else _COMPILED_IN  # those of a page
            free += [axis not in fixed for axis in axes] + [True] * rank
        return free

    def derive(self, work: Callable[..., Result], memory: Recent, *arguments: Hashable) -> Result:
        """`work(layouts, options, *arguments)`, which must give the same for the same request.

        It is recorded when a class comes back, and not for one that never does, since recording takes longer.
        """
        key = work, arguments, self.key
        replays = memory.get(key, ())
        for replay in replays:
            if (result := replay(*self.sizes)) is not None:
                return result
        if replays:
            with suppress(Untraceable):
                replay = record(lambda sizes: work(*self.request(sizes), *arguments), self.sizes, self._free())
                memory.keep(key, replay)
                return replay(*self.sizes)
        else:
            memory.keep(key, lambda *_: None)
        return work(*self.request(), *arguments)
