"""The switch: flashtune in place of PyTorch's attention and of flash-attn, for a whole process."""

import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack

from ..._importing import when_imported
from .. import flash_attn

_undo: ExitStack | None = None  # None while the switch is off


def enable() -> None:
    """From now on, run this process's attention on flashtune's kernels wherever that does no harm.

    That covers PyTorch's `scaled_dot_product_attention`, torch.nn's modules, `varlen_attn`, `flex_attention` and
    `flash_attn`. A call that flashtune cannot take or cannot speed up stays with PyTorch.
    """
    global _undo
    if _undo is not None:
        return
    undo = _undo = ExitStack()

    def take_over(theirs: str, action: Callable[[ExitStack], None]) -> None:
        when_imported(theirs, lambda: action(undo) if _undo is undo else None)

    flash_attn.offer(undo, take_over)
    take_over("torch", _installer("sdpa", "multi_head", "tally"))
    take_over("torch.nested._internal.ops", _installer("jagged"))
    take_over("torch.nn.attention.varlen", _installer("flash_operators"))
    take_over("torch.nn.attention.flex_attention", _installer("flex"))
    take_over("torch._dynamo", _separate_compiled_code)


def disable() -> None:
    """Undo `enable`. Functions that were imported from the stand-in for `flash_attn` keep working."""
    global _undo
    undo, _undo = _undo, None
    if undo is not None:
        undo.close()


def is_on() -> bool:
    return _undo is not None


def _installer(*modules: str) -> Callable[[ExitStack], None]:
    def install(undo: ExitStack) -> None:
        for module in modules:
            importlib.import_module(f".{module}", __name__).install(undo)

    return install


def _separate_compiled_code(undo: ExitStack) -> None:
    """torch.compile keys its caches by the Python code, which is the same with the switch on and off."""
    from ... import __version__

    config, dynamo = importlib.import_module("torch.compiler.config"), sys.modules["torch._dynamo"]
    undo.callback(setattr, config, "cache_key_tag", config.cache_key_tag)
    undo.callback(dynamo.reset_code_caches)
    config.cache_key_tag += f"flashtune {__version__}"  # type: ignore[attr-defined]
    dynamo.reset_code_caches()
