"""Lets the CUDA build of vLLM run an engine on the CPU: its scheduler, model runner, layers and back-end selection.

Its Triton kernels run in the interpreter, and plain PyTorch stands in for its few CUDA operators. This patches
PyTorch for good, so the process is of no use to other tests.
"""

import os
import sys
from types import ModuleType

import torch

import benchmarks.vllm_offline  # noqa: F401

os.environ.update(
    VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1"
)
for name in ("_C", "_C_stable_libtorch"):
    sys.modules[f"vllm.{name}"] = ModuleType(name)

from vllm import _custom_ops
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.cuda import CudaPlatformBase
from vllm.platforms.interface import DeviceCapability


def _stored(x, cache, kv_cache_dtype, scale):
    if not kv_cache_dtype.startswith("fp8"):
        return x
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(cache.dtype)


def reshape_and_cache_flash(key, value, key_cache, value_cache, slots, kv_cache_dtype, k_scale, v_scale):
    is_real, page_size = slots >= 0, key_cache.shape[1]
    at = slots[is_real] // page_size, slots[is_real] % page_size
    for new, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale)):
        cache[at] = _stored(new[: len(slots)][is_real], cache, kv_cache_dtype, scale.view(-1, 1))


torch.ops._C.init_cpu_memory_env = lambda nodes: None
_custom_ops.reshape_and_cache_flash = reshape_and_cache_flash
CpuPlatform.get_attn_backend_cls = classmethod(CudaPlatformBase.get_attn_backend_cls.__func__)
CpuPlatform.get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
