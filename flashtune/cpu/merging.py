"""The merge of partial results in plain PyTorch."""

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    logits = torch.stack(list(lses))
    absent = logits.isinf()
    empty = absent.all(0)
    logits = logits.masked_fill(absent, -inf).masked_fill(empty, 0.0)
    values = torch.stack([out.to(logits.dtype) for out in outs]).masked_fill(absent.mT[..., None], 0.0)
    out = (logits.softmax(0).mT[..., None] * values).sum(0)
    return out.to(outs[0].dtype), logits.logsumexp(0).masked_fill(empty, -inf)
