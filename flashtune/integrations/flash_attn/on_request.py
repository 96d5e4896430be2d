"""transformers finds the stand-in only once the user has asked it for `flash_attention_2`.

Before that it would move models to flash-attn by itself, and so would the libraries that ask it what is installed.
"""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from .finder import Finder

_LIBRARIES = {"transformers", "transformers_modules"}  # The second holds the code that comes with a checkpoint.


def watch_configs(finder: Finder, undo: ExitStack) -> None:
    """A config hears of the request before a checkpoint's own code is imported."""
    config = getattr(sys.modules["transformers.configuration_utils"], "PretrainedConfig", object)
    if isinstance(theirs := vars(config).get("_attn_implementation"), property) and theirs.fset:
        config._attn_implementation = theirs.setter(_watched(theirs.fset, finder, undo))  # type: ignore[union-attr]
        undo.callback(setattr, config, "_attn_implementation", theirs)


def watch_models(finder: Finder, undo: ExitStack) -> None:
    """`set_attn_implementation` checks a request before it tells the config."""
    model, name = sys.modules["transformers.modeling_utils"].PreTrainedModel, "_check_and_adjust_attn_implementation"
    if theirs := vars(model).get(name):
        setattr(model, name, _watched(theirs, finder, undo))
        undo.callback(setattr, model, name, theirs)


def _watched(function: Callable[..., Any], finder: Finder, undo: ExitStack) -> Callable[..., Any]:
    @wraps(function)
    def watched(self: object, *args: Any, **kwargs: Any) -> Any:
        if "flash_attention_2" in str((args, kwargs)) and not _LIBRARIES <= finder.libraries:
            _admit(finder, undo)
        return function(self, *args, **kwargs)

    return watched


def _admit(finder: Finder, undo: ExitStack) -> None:
    from .own_files import cards_are_fast

    # With the package `kernels`, transformers has a flash-attn of its own to download.
    if cards_are_fast() or not importlib.util.find_spec("kernels"):
        finder.libraries |= _LIBRARIES
        _forget_answers()
        undo.callback(_forget_answers)
        known = getattr(sys.modules["transformers.utils.import_utils"], "PACKAGE_DISTRIBUTION_MAPPING", {})
        known["flash_attn"] = [*known.get("flash_attn", ()), "flash_attn"]


def _forget_answers() -> None:
    for name, function in vars(sys.modules["transformers.utils.import_utils"]).items():
        if ("flash_attn" in name or "distribution" in name) and hasattr(function, "cache_clear"):
            function.cache_clear()
