"""Puts Python functions into PyTorch's dispatcher, where every caller meets them."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ..runtime.routes import hidden_from_dynamo

Arguments = dict[str, Any]
Around = Callable[[Arguments, Callable[[], Any]], Any]
_surrounded: dict[Any, tuple[list[Around], ExitStack]] = {}  # The switch and `trace` share an operator's hook.


def register(operator: Any, kernel: Callable[..., Any], key: str, undo: ExitStack, with_keyset: bool = False) -> None:
    """torch.compile's own dispatcher remembers which keys have kernels. Stale, it would drop gradients in silence."""
    library = torch.library.Library(operator.namespace, "IMPL")
    undo.callback(operator._dispatch_cache.clear)
    undo.callback(library._destroy)
    library.impl(operator, hidden_from_dynamo(kernel), key, with_keyset=with_keyset)
    operator._dispatch_cache.clear()


def namer(operator: Any) -> Callable[..., Arguments]:
    """Gives all of a call's arguments by name. The dispatcher leaves out trailing ones that have their defaults."""
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return lambda *args, **kwargs: defaults | dict(zip(defaults, args, strict=False), **kwargs)


def surround(operator: Any, around: Around, undo: ExitStack) -> None:
    """`around` gets the arguments by name, and a function that runs the operator's own kernel on them."""
    by_name, key = namer(operator), torch.DispatchKey.BackendSelect
    clients, registration = _surrounded.setdefault(operator, ([], ExitStack()))

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        run: Any = partial(operator.redispatch, keys.remove(key), *args, **kwargs)
        for client in clients:
            run = partial(client, by_name(*args, **kwargs), run)
        return run()

    if not clients:
        register(operator, kernel, key.name, registration, with_keyset=True)
    clients.append(around)
    undo.callback(lambda: None if clients else registration.close())
    undo.callback(clients.remove, around)


def intercept(operator: Any, ours: Callable[[Arguments], Any], undo: ExitStack) -> None:
    """`ours` runs just before the operator's own kernel. By giving None it passes."""
    surround(operator, lambda arguments, theirs: theirs() if (result := ours(arguments)) is None else result, undo)
