"""The switch: flashtune in place of PyTorch's attention and of flash-attn, for a whole process."""

import importlib
import re
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, get_args

from ..._importing import when_imported
from ...core.counts import OURS, counts
from .flash_attn import Mode, offer

_GRAPH_CACHE = "torch._functorch._aot_autograd.autograd_cache"
_mode: Mode | None = None  # None while the switch is off
_undo = ExitStack()


def enable(flash_attn: Mode | None = None) -> AbstractContextManager[Any]:
    """From now on, run this process's attention on flashtune's kernels wherever that does no harm.

    That covers PyTorch's `scaled_dot_product_attention`, torch.nn's modules, `varlen_attn`, `flex_attention` and
    `flash_attn`. A call that flashtune cannot take or cannot speed up stays with PyTorch. At the end of a
    `with enable():` block, the switch goes back to how it was.

    Args:
        flash_attn: who finds flashtune's stand-in for flash-attn. "auto" is the program's own files, and libraries
            that the user asks to use flash-attn. "all" is all code, and adds FlashAttention-3's names. "none" is no
            one, and leaves a real flash-attn alone too. The default is "auto", or what the switch is already on with.
    """
    if flash_attn not in (None, *get_args(Mode)):
        raise ValueError(f"flash_attn is {flash_attn!r}; expected 'auto', 'all' or 'none'")
    restore = ExitStack()
    restore.callback(_switch_to, _mode)
    _switch_to(flash_attn or _mode or "auto")
    return restore


def _switch_to(mode: Mode | None) -> None:
    global _mode
    if mode == _mode:
        return
    disable()
    if mode is None:
        return
    _mode = mode

    def take_over(theirs: str, action: Callable[[ExitStack], None]) -> None:
        _undo.callback(when_imported(theirs, lambda: action(_undo)))

    offer(mode, _undo, take_over)
    take_over("torch", _installer("sdpa", "multi_head", "tally"))
    take_over("torch.nested._internal.ops", _installer("jagged"))
    take_over("torch.nn.attention.varlen", _installer("flash_operators"))
    take_over("torch.nn.attention.flex_attention", _installer("flex"))
    take_over("transformers.modeling_utils", _take_over_transformers)
    take_over("diffusers.models.attention_processor", _installer("deferred", "diffusers"))
    take_over("diffusers.models.attention", _installer("diffusers"))
    take_over("torch._dynamo", _compile_again)
    take_over(_GRAPH_CACHE, _tag_cached_graphs)


def disable() -> None:
    """Undo `enable`. Functions that were imported from the stand-in for `flash_attn` keep working."""
    global _mode
    _mode = None
    _undo.close()


def stats() -> dict[str, Any]:
    """Where this process's attention calls have gone so far, as `flashtune run` reports at the end.

    "ran" is the number of calls that flashtune ran, by name or under the switch. "passed_on" has, for each reason, the
    number that the switch left to PyTorch.
    """
    return summarise(counts)


def summarise(calls: Counter[str]) -> dict[str, Any]:
    reasons = dict(calls.most_common())
    return {"ran": reasons.pop(OURS, 0), "passed_on": reasons}


def is_on() -> bool:
    return _mode is not None


def _installer(*modules: str) -> Callable[[ExitStack], None]:
    def install(undo: ExitStack) -> None:
        for module in modules:
            importlib.import_module(f".{module}", __name__).install(undo)

    return install


def _take_over_transformers(undo: ExitStack) -> None:
    """In an older release, or one that has moved what these modules use, only the calls of SDPA are taken over."""
    if [*map(int, re.findall(r"\d+", sys.modules["transformers"].__version__)[:2])] >= [5, 17]:
        with suppress(ImportError, AttributeError):
            _installer("ftune", "deferred", "transformers", "sparse_models")(undo)


def _compile_again(undo: ExitStack) -> None:
    """torch.compile keys its caches by the Python code, which is the same with the switch on and off."""
    forget = sys.modules["torch._dynamo"].reset_code_caches
    forget()
    undo.callback(forget)


def _tag_cached_graphs(undo: ExitStack) -> None:
    """`cache_key_tag` will not do: a setting holds for one thread only, and the program may set its own."""
    from ... import __version__

    details = sys.modules[_GRAPH_CACHE].AOTAutogradCacheDetails
    describe = details.__init__

    def describe_and_tag(self: Any, *args: Any, **kwargs: Any) -> None:
        describe(self, *args, **kwargs)
        self.flashtune = __version__

    undo.callback(setattr, details, "__init__", describe)
    details.__init__ = describe_and_tag
