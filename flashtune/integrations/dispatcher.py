"""Puts Python functions into PyTorch's dispatcher, where every caller meets them."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch._C._dynamo import eval_frame

Arguments = dict[str, Any]


def register(operator: Any, kernel: Callable[..., Any], key: str, undo: ExitStack, with_keyset: bool = False) -> None:
    """torch.compile's own dispatcher remembers which keys have kernels. Stale, it would drop gradients in silence."""
    # This keeps torch.compile out of the kernel, as torch.compiler.disable does at a cost for each call.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    library = torch.library.Library(operator.namespace, "IMPL")
    undo.callback(operator._dispatch_cache.clear)
    undo.callback(library._destroy)
    library.impl(operator, kernel, key, with_keyset=with_keyset)
    operator._dispatch_cache.clear()


def surround(operator: Any, around: Callable[[Arguments, Callable[[], Any]], Any], undo: ExitStack) -> None:
    """`around` gets the arguments by name, and a function that runs the operator's own kernel on them."""
    names, key = [argument.name for argument in operator._schema.arguments], torch.DispatchKey.BackendSelect

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        theirs = partial(operator.redispatch, keys.remove(key), *args, **kwargs)
        return around(dict(zip(names, args, strict=False), **kwargs), theirs)

    register(operator, kernel, key.name, undo, with_keyset=True)


def intercept(operator: Any, ours: Callable[[Arguments], Any], undo: ExitStack) -> None:
    """`ours` runs just before the operator's own kernel. By giving None it passes."""
    surround(operator, lambda arguments, theirs: theirs() if (result := ours(arguments)) is None else result, undo)
