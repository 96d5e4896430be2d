"""Compiles, while the engine starts, the kernels that its steps need.

Lengths are not compiled in, but they choose the pass and the config. So the layers' own calls are planned, on tensors
without memory, for a fine grid of the sizes that the scheduler allows.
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
from ...runtime.describe import call_of, decode_call, layouts_of, problem_of
from .steps import Step

Attend = Callable[[], Any]  # It makes one call of a public function.
_TABLE_KEYS = 128  # vLLM rounds the width of a block table up to a multiple of so many keys.


def stand_in(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def sizes(most: int, in_an_octave: int = 4) -> list[int]:
    """From 1 to `most`. The spacing doubles with each octave, but is 1 in the first few."""
    spaced = (factor << power for power in range(most.bit_length()) for factor in range(1, 2 * in_an_octave + 1))
    return sorted({min(size, most) for size in (*spaced, *range(1, 4 * in_an_octave))})


def possible_steps(builder: Any, causal: bool = True, other_keys: int | None = None) -> Iterator[Step]:
    """A block table holds the model's longest sequence, or for some layers `other_keys`."""
    scheduler, longest = builder.vllm_config.scheduler_config, builder.vllm_config.model_config.max_model_len
    most_tokens = scheduler.max_num_batched_tokens
    capacities = {ceil_div(keys, _TABLE_KEYS) * _TABLE_KEYS for keys in (longest, other_keys or longest)}
    widths = [ceil_div(keys, builder.kv_cache_spec.block_size) for keys in capacities]
    for batch, queries, pages in product(sizes(scheduler.max_num_seqs), sizes(min(most_tokens, longest)), widths):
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
    tensors = {name: tensor.to("meta") for name, tensor in tensors.items()}
    call = call_of(problem_of(tensors, options), layouts_of(tensors), options)
    return [*filter(None, (call, decode_call(call)))]
