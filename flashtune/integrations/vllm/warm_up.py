"""Compiles, while the engine starts, every kernel that its steps can need.

Lengths are not compiled in, but they choose the pass and the config. So the layers' own calls are planned, on tensors
without memory, for steps of all sizes that the scheduler allows.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor

from ...core.call import Call
from ...core.plan import ceil_div
from ...explanation import request_of
from ...runtime import ahead, dispatch, passes
from ...runtime.describe import calls_of
from .steps import Step

Attend = Callable[[], Any]  # It makes one call of a public function.


def stand_in(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _sizes(most: int) -> list[int]:
    """Each up to 8, and then two in every octave."""
    rounder = (factor << power for power in range(2, most.bit_length()) for factor in (3, 4))
    return sorted({min(size, most) for size in (*range(1, 9), *rounder)})


def possible_steps(builder: Any, causal: bool = True) -> Iterator[Step]:
    scheduler, keys = builder.vllm_config.scheduler_config, builder.vllm_config.model_config.max_model_len
    most_tokens, pages = scheduler.max_num_batched_tokens, ceil_div(keys, builder.kv_cache_spec.block_size)
    for batch, queries in product(_sizes(scheduler.max_num_seqs), _sizes(min(most_tokens, keys))):
        offsets, lengths, table = (stand_in(torch.int32, *shape) for shape in ([batch + 1], [batch], [batch, pages]))
        yield Step(min(batch * queries, most_tokens), queries, offsets, lengths, table, causal)


def compile_for_layers(layer_names: list[str], builder: Any) -> None:
    """Layers whose first possible calls are alike differ in nothing that is compiled in."""
    layers, kinds = builder.vllm_config.compilation_config.static_forward_context, {}
    for layer in (layers[name] for name in layer_names):
        tensors, options = request_of(next(layer.impl.possible_calls(layer, builder)))
        kinds[options, tuple((name, tensor.dtype, tensor.shape) for name, tensor in tensors.items())] = layer
    calls = (layer.impl.possible_calls(layer, builder) for layer in kinds.values())
    compile_for(chain.from_iterable(calls), builder.device)


def compile_for(attends: Iterable[Attend], where: torch.device) -> None:
    here = torch.empty(0, device=where)  # It has the index of the current GPU, if `where` has none.
    if passes.uses_kernels(here) and not dispatch.INTERPRETED:
        ahead.compile_now([call for attend in attends for call in _calls_of(attend)], dispatch.device_of(here.device))


def _calls_of(attend: Attend) -> list[Call]:
    tensors, options = request_of(attend)
    return calls_of({name: tensor.to("meta") for name, tensor in tensors.items()}, options)
