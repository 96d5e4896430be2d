"""Attention over some of a row's keys: merging such parts, and the backward pass of one.

Parts are merged by their statistics (kernels/common/softmax.py), not by their LSE, so that huge scores stay exact.
"""

from math import inf, log

import torch
from torch import Tensor

from . import passes
from .describe import call_of, layouts_of, problem_of
from .request import Options, Tensors


def seed_of_part(seed: Tensor, number: int) -> Tensor:
    """Each partial call gets a seed of its own, or all would have the same dropout mask."""
    return seed ^ (number * 0x9E3779B1 % 2**31)


def unit_to_log2(tensors: Tensors, options: Options) -> float:
    """The factor that turns a row maximum in this request's statistics into a base-2 logit."""
    if not passes.uses_kernels(tensors["q"]):
        return 1 / log(2)
    from ..kernels.common.variant import variant_argument  # it loads Triton

    return variant_argument(call_of(problem_of(tensors, options), layouts_of(tensors), options)).to_log2


def statistics_of(lse: Tensor) -> Tensor:
    """An LSE of either infinity marks an empty row."""
    return torch.stack([torch.zeros_like(lse), torch.where(lse == -inf, inf, lse / log(2))])


def lse_of(statistics: Tensor, to_log2: float) -> Tensor:
    row_max, log_sum = statistics
    return torch.where(log_sum == inf, -inf, (row_max * to_log2 + log_sum) * log(2))


def merge_into(out: Tensor, statistics: Tensor, part_out: Tensor, part_statistics: Tensor, to_log2: float) -> None:
    """Outputs are (batch, queries, heads, dim), and statistics (2, batch, heads, queries)."""
    maxima, log_sums = torch.stack([statistics, part_statistics], 1)
    empty = log_sums == inf
    row_max = maxima.masked_fill(empty, -inf).amax(0).masked_fill_(empty.all(0), 0.0)
    sums = torch.exp2((maxima - row_max) * to_log2 + log_sums).masked_fill_(empty, 0.0)
    total = sums.sum(0)
    old_share, new_share = (sums / total).masked_fill_(empty, 0.0).mT[..., None]
    out.mul_(old_share).addcmul_(part_out, new_share)
    statistics[0], statistics[1] = row_max, total.log2().masked_fill_(empty.all(0), inf)


def backward_of_part(tensors: Tensors, options: Options) -> Tensors:
    """`passes.backward`, where out, d_out and the statistics are those of the whole rows."""
    return passes.backward(tensors, options._replace(some_keys=True, training=True))
