"""flashtune as an attention back end of vLLM. Every process of vLLM imports this file, so it loads no kernels."""

from typing import Any

from .name import NAME, backend_name


def register() -> None:
    """The entry point in `vllm.general_plugins`. It only makes the name known, and changes no default."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:  # A release this old cannot use the back end, but must still start.
        return
    path = f"{__name__}.Backend"
    if backend_name() != NAME:
        if not AttentionBackendEnum.CUSTOM.is_overridden():  # The one free name may be another plugin's.
            register_backend(AttentionBackendEnum.CUSTOM, path)
    elif NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, path)
        # vLLM pickles its config for a spawned process, which reads it before it has loaded any plugin.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (_registered_name, ())


def _registered_name() -> Any:
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    register()
    return AttentionBackendEnum[NAME]


def __getattr__(name: str) -> Any:
    """vLLM needs another class for MLA. So that one name serves all models, `Backend` is the one for this model."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    if config is not None and config.model_config is not None and config.model_config.use_mla:
        from .mla import FlashtuneMLABackend

        return FlashtuneMLABackend
    from .attention import FlashtuneBackend

    return FlashtuneBackend
