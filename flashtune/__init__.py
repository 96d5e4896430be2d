"""Exact, fused attention for NVIDIA GPUs. `hf.enable`, `distributed` and `__all__` are the whole public interface."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from . import _importing

if TYPE_CHECKING:
    from .api.flash_attn import (
        flash_attn_func,
        flash_attn_kvpacked_func,
        flash_attn_qkvpacked_func,
        flash_attn_varlen_func,
        flash_attn_varlen_kvpacked_func,
        flash_attn_varlen_qkvpacked_func,
        flash_attn_with_kvcache,
    )
    from .api.flex import flex_attention
    from .api.merge import merge_attention
    from .api.sdpa import scaled_dot_product_attention
    from .api.topk import topk_attention, topk_indices
    from .explanation import explain
    from .integrations.switch import disable, enable, stats

__version__ = "0.3.0"

__all__ = [
    "disable",
    "enable",
    "explain",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "merge_attention",
    "scaled_dot_product_attention",
    "stats",
    "topk_attention",
    "topk_indices",
]
_HOMES = {
    **dict.fromkeys(__all__, "api.flash_attn"),
    **dict.fromkeys(("disable", "enable", "stats"), "integrations.switch"),
    "explain": "explanation",
    "flex_attention": "api.flex",
    "merge_attention": "api.merge",
    "scaled_dot_product_attention": "api.sdpa",
    **dict.fromkeys(("topk_attention", "topk_indices"), "api.topk"),
}


def __getattr__(name: str) -> Any:
    """Resolve public names on first use, so that the command line starts without torch."""
    if name in ("hf", "distributed"):  # not in __all__, since they need transformers and torch.distributed
        return importlib.import_module(f".{name}", __name__)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name] != "integrations.switch":
        importlib.import_module("torch")  # first, since the switch then imports the very modules that need it
    value = globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _register_operators() -> None:
    """A saved program names flashtune's operators, so PyTorch must know them before any function is used."""
    # If one of the packages that they need is what imports torch, it is only half loaded.
    if not any(f"{__name__}.{package}" in sys.modules for package in ("ops", "runtime", "cpu")):
        importlib.import_module(".ops", __name__)


def _register_provider() -> None:
    """For `torch.nn.attention.activate_flash_attention_impl("flashtune")`."""

    def activate() -> Any:
        return importlib.import_module(".integrations.switch.flash_operators", __name__).provide()

    sys.modules["torch.nn.attention._registry"].register_flash_attention_impl("flashtune", register_fn=activate)


_importing.when_imported("torch", _register_operators)
_importing.when_imported("torch.nn.attention._registry", _register_provider)
