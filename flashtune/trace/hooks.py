"""Puts the recorder around PyTorch's attention operators and flashtune's passes, inside the traced process.

PyTorch's are caught in its dispatcher, not by replacing a Python function. So nn.MultiheadAttention, compiled code
and the backward pass are seen too, and torch.compile and TorchScript find nothing changed.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..core.problem import Problem
from ..integrations.dispatcher import Arguments, register, surround
from . import flash_style
from .masks import mask_reader
from .recorder import Reader, Readers, Recorder, never_raises

_FUSED = {
    "flash_attention": "fa2",
    "cudnn_attention": "cudnn",
    "efficient_attention": "efficient",
    "flash_attention_for_cpu": "cpu",
}
_MATH = torch.ops.aten._scaled_dot_product_attention_math.default
_MATH_ARGUMENTS = [argument.name for argument in _MATH._schema.arguments]
_recorder = Recorder()
_registrations = ExitStack()  # each lasts as long as its library is kept


@never_raises
def _sdpa_problem(arguments: Arguments, backward: bool) -> Problem | None:
    """None for a call that does no work or has no one shape. It runs no operator, which a tracer would record."""
    q, k, v, mask = arguments["query"], arguments["key"], arguments["value"], _mask(arguments)
    if q.is_nested or q.is_meta or is_fake(q):
        return None
    kind = "none"
    if mask is not None:
        from ..runtime.describe import mask_kind  # not at the top: that module may be the one that is importing torch

        kind = mask_kind(mask)
    features = bool(arguments.get("is_causal")), float(arguments.get("dropout_p", 0.0)), kind
    training = backward or q.requires_grad or k.requires_grad or v.requires_grad
    return _routed((q.shape, k.shape, v.shape), q.dtype, *features, backward, training)


@functools.lru_cache(256)
def _routed(
    shapes: Any, dtype: torch.dtype, causal: bool, dropout: float, mask: str, backward: bool, training: bool
) -> Problem | None:
    if any(0 in shape for shape in shapes):
        return None
    shapes = [(1,) * (4 - len(shape)) + tuple(map(int, shape)) for shape in shapes]
    (q, k, v), pass_ = shapes, "backward" if backward else "forward"
    batch = max(prod(shape[:-3]) for shape in shapes)  # leading axes broadcast
    sizes = batch, max(q[-3], k[-3]), k[-3], q[-2], k[-2], q[-1], v[-1]
    problem = Problem(pass_, str(dtype).removeprefix("torch."), *sizes, causal=causal, dropout=dropout, mask=mask)
    return problem.routed(may_decode=not training, top_left=True)


def _mask(arguments: Arguments) -> Tensor | None:
    return arguments.get("attn_mask", arguments.get("attn_bias"))


def _watching(problem: Problem, via: str, arguments: Arguments) -> AbstractContextManager[None]:
    readers = Readers(mask=mask_reader(problem, _mask(arguments)))
    return _recorder.watching(problem, via, arguments["query"].device, readers)


def _fused(via: str, backward: bool, arguments: Arguments, run: Callable[[], Any]) -> Any:
    if (problem := _sdpa_problem(arguments, backward)) is None:
        return run()
    with _watching(problem, via, arguments):
        return run()


def _math(*args: Any, **kwargs: Any) -> Any:
    """The fallback is made of ordinary operators, so its backward pass can be counted but not timed."""
    arguments = dict(zip(_MATH_ARGUMENTS, args, strict=False), **kwargs)
    run = functools.partial(_MATH._op_dk, torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    if (problem := _sdpa_problem(arguments, False)) is None:
        return run()
    with _watching(problem, "sdpa math", arguments):
        results = run()
    if results[0].requires_grad:
        where = arguments["query"].device
        results[0].register_hook(lambda _: _recorder.count(replace(problem, pass_="backward"), "sdpa math", where))
    return results


def _count_step(optimizer: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        _recorder.write("optimizer", id(optimizer))


def watch_pytorch(undo: ExitStack = _registrations) -> None:
    undo.enter_context(register_optimizer_step_post_hook(_count_step))
    for stem, backend in _FUSED.items():
        for suffix in ("", "_backward"):
            operator = getattr(torch.ops.aten, f"_scaled_dot_product_{stem}{suffix}").default
            surround(operator, functools.partial(_fused, f"sdpa {backend}", bool(suffix)), undo)
    for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
        register(_MATH, _math, key, undo)


def _lengths(problem: Problem, tensors: dict[str, Tensor], appended: int) -> Reader | None:
    def stacked(keys: Tensor) -> Tensor:
        keys = keys.clamp(0, problem.keys).expand(problem.batch)
        return torch.stack([torch.full_like(keys, problem.queries), keys])

    def packed() -> Tensor:
        keys = tensors["cache_seqlens"] if "cache_seqlens" in tensors else tensors["cu_seqlens_k"].diff()
        return torch.stack([tensors["cu_seqlens_q"].diff(), keys]).clamp(min=0)

    if problem.varlen:
        return packed
    if "cache_seqlens" in tensors:
        return lambda: stacked(tensors["cache_seqlens"] + appended)
    if problem.mask == "keys" and tensors["attn_mask"].dtype == torch.bool:
        shape = problem.batch, problem.heads, problem.queries, problem.keys
        return lambda: stacked(tensors["attn_mask"].expand(shape)[:, 0, 0].sum(-1))
    return None


def _watch_launch(prepared: Any, tensors: dict[str, Tensor]) -> AbstractContextManager[None]:
    call = prepared.call
    if "new_k" in tensors or not (call.problem.queries and call.problem.keys):
        return nullcontext()
    from ..runtime.describe import block_density

    lengths = _lengths(call.problem, tensors, call.appended)
    counts = [tensor for name, tensor in tensors.items() if name.endswith("kv_num_blocks")]
    density = functools.partial(block_density, call.problem, counts) if counts else None
    readers = Readers(lengths, density, mask_reader(call.problem, tensors.get("attn_mask")))
    return _recorder.watching(call.problem, "flashtune", prepared.device, readers, prepared)


def watch_flashtune() -> None:
    sys.modules["flashtune.runtime.passes"].watchers.append(_watch_launch)


watch_flash_style = functools.partial(flash_style.watch, _recorder)


def watch_flex_attention() -> None:
    from .flex import watch_uncompiled

    watch_uncompiled(_recorder)


def watch_inductor() -> None:
    from .flex import watch_compiled

    _registrations.callback(watch_compiled(_recorder)._destroy)
