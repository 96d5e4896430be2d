"""A step of the engine, as the ordinary paged call takes it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import AttentionMetadata

from ...api.flash_attn import flash_attn_varlen_func


@dataclass
class Step(AttentionMetadata):
    """It is built once for all layers, with the names of vLLM's own back ends, which some models read.

    The tensors are views of buffers that vLLM refills, so a captured graph sees each step's values.
    """

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    causal: bool = True


def attend_over_pages(step: Step, q: Tensor, k: Tensor, v: Tensor, **settings: Any) -> Tensor:
    """The kernels find the real lengths on the device. A bound that never changes spares the host a new plan."""
    capacity = step.block_table.shape[1] * k.shape[1]
    settings |= {"causal": step.causal, "block_table": step.block_table, "seqused_k": step.seq_lens}
    return flash_attn_varlen_func(q, k, v, step.query_start_loc, None, step.max_query_len, capacity, **settings)
