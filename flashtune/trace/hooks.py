"""What a traced process calls as it imports each library, and the recorder around flashtune's own passes."""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..runtime import passes
from ..runtime.describe import block_density
from . import flash_style, sdpa, written
from .readers import length_reader, mask_reader, sharing_reader
from .recorder import Readers, Watch, recorder

_registrations = ExitStack()  # each lasts as long as its library is kept


def _count_step(optimizer: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        recorder.write("optimizer", id(optimizer))


def watch_pytorch(undo: ExitStack = _registrations) -> None:
    undo.enter_context(register_optimizer_step_post_hook(_count_step))
    sdpa.watch(undo)
    written.watch(undo)
    passes.watchers.append(_watch_launch)
    undo.callback(passes.watchers.remove, _watch_launch)


def _watch_launch(bound: Any, tensors: dict[str, Tensor]) -> Watch:
    if not hasattr(bound, "traced_shape"):
        problem, bound.traced_shape = bound.call.problem, None
        if "new_k" not in tensors and problem.queries and problem.keys:
            bound.traced_shape = recorder.shape(problem, "flashtune", bound.device)
            recorder.note_layout(bound.traced_shape, bound)
    return Watch(bound.traced_shape, functools.partial(_readers, bound.call, tensors))


def _readers(call: Any, tensors: dict[str, Tensor]) -> Readers:
    counts = [tensor for name, tensor in tensors.items() if name.endswith("kv_num_blocks")]
    density = functools.partial(block_density, call.problem, counts) if counts else None
    lengths = length_reader(call.problem, tensors, call.appended)
    sharing = sharing_reader(call.problem, tensors, call.appended)
    return Readers(lengths, density, mask_reader(call.problem, tensors.get("attn_mask")), sharing)


watch_flash_style = flash_style.watch


def watch_flex_attention() -> None:
    from .flex import watch_uncompiled

    watch_uncompiled(_registrations)


def watch_inductor() -> None:
    from .flex import watch_compiled

    _registrations.callback(watch_compiled()._destroy)
