"""The merge of partial results as a PyTorch custom op."""

from typing import Any

import torch
from torch import Tensor

from ..runtime import merging

# Their schemas follow from these functions' signatures, and saved programs rely on them.
merge = torch.library.custom_op("flashtune::merge", merging.merge, mutates_args=())
_merge_backward = torch.library.custom_op("flashtune::merge_backward", merging.merge_gradients, mutates_args=())


def _save(ctx: Any, inputs: tuple[list[Tensor], list[Tensor]], output: Any) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1])


def _backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    saved = list(ctx.saved_tensors)
    count = len(saved) // 2
    gradients = _merge_backward(d_out, d_lse, saved[:count], saved[count:])
    return gradients[:count], gradients[count:]


merge.register_fake(lambda outs, lses: tuple(merging.blanks([outs[0], lses[0]])))
_merge_backward.register_fake(lambda d_out, d_lse, outs, lses: merging.blanks([*outs, *lses]))
merge.register_autograd(_backward, setup_context=_save)
