"""Puts Python functions into PyTorch's dispatcher, where every caller meets them."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch._C._dynamo import eval_frame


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


def intercept(operator: Any, ours: Callable[[dict[str, Any]], Any], undo: ExitStack) -> None:
    """`ours` runs just before the operator's own kernel, with the arguments by name. By giving None it passes."""
    names = [argument.name for argument in operator._schema.arguments]

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = ours(dict(zip(names, args, strict=False), **kwargs))
        if result is None:
            return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)
        return result

    register(operator, kernel, "BackendSelect", undo, with_keyset=True)
