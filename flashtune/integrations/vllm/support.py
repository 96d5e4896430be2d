"""What both back ends declare to vLLM, and the refusals that vLLM's own checks lack."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import MultipleOf

from ...core.errors import FlashtuneError
from .name import backend_name

FP8_CACHES = ("fp8", "fp8_e4m3")


class Support:
    """vLLM refuses at start-up whatever is not declared, such as batch invariance and context parallelism."""

    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_CACHES]

    get_name = staticmethod(backend_name)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """Any size would be right. But vLLM derives sizes from this one, and odd ones cannot be loaded by TMA."""
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any, **named: Any
    ) -> str | None:
        if kv_cache_dtype in FP8_CACHES:
            return "an FP8 cache needs a float16 or bfloat16 model" if dtype == torch.float32 else None
        if kv_cache_dtype not in (None, "auto", str(dtype).removeprefix("torch.")):
            return f"a {kv_cache_dtype} cache needs a model of that dtype"
        return None


def refuse_other_masks(model_config: Any) -> None:
    """vLLM would leave the first mask out without a word, and meet the second only in a request."""
    masks = {"rswa_window": "a reference sliding window", "is_diffusion": "a causal flag for each sequence"}
    for attribute, mask in masks.items():
        if getattr(model_config, attribute, None):
            raise FlashtuneError(f"this model needs {mask}, which flashtune lacks; choose another attention back end")
