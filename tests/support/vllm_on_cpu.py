"""Lets the CUDA build of vLLM run an engine on the CPU: its scheduler, model runner, layers and back-end selection.

Its Triton kernels run in the interpreter, and plain PyTorch stands in for its few CUDA operators. This patches
PyTorch for good, so the process is of no use to other tests.
"""

import gc
import importlib
import os
import sys
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import torch

from benchmarks.vllm_offline import start_engine
from flashtune.integrations.vllm import backend_name, register

os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1", VLLM_LOGGING_LEVEL="ERROR")
os.environ["VLLM_TARGET_DEVICE"] = "cpu"
sys.modules |= {f"vllm.{name}": ModuleType(name) for name in ("_C", "_C_stable_libtorch")}
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.silu_and_mul = torch.ops._C.gelu_tanh_and_mul = None  # Layers look these up, but never call them.


def _unpinned(allocate):
    return lambda *args, pin_memory=False, **kwargs: allocate(*args, **kwargs)


def _stored(x, cache, kv_cache_dtype, scale):
    if not kv_cache_dtype.startswith("fp8"):
        return x
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(cache.dtype)


def _write(new, cache, slots, kv_cache_dtype, scale):
    is_real, page_size = slots >= 0, cache.shape[1]
    stored = _stored(new[: len(slots)][is_real], cache, kv_cache_dtype, scale)
    cache[slots[is_real] // page_size, slots[is_real] % page_size] = stored


def reshape_and_cache_flash(key, value, key_cache, value_cache, slots, kv_cache_dtype, k_scale, v_scale):
    _write(key, key_cache, slots, kv_cache_dtype, k_scale.view(-1, 1))
    _write(value, value_cache, slots, kv_cache_dtype, v_scale.view(-1, 1))


def concat_and_cache_mla(kv_c, k_pe, kv_cache, slots, kv_cache_dtype, scale, skip_scale=False):
    _write(torch.cat([kv_c, k_pe], -1), kv_cache, slots, kv_cache_dtype, scale)


def gather_latents(src_cache, dst, block_table, cu_seq_lens, starts=None, seq_starts=None, **unused):
    starts = seq_starts if starts is None else starts
    for pages, start, first, end in zip(block_table, starts, cu_seq_lens, cu_seq_lens[1:], strict=False):
        dst[first:end] = src_cache[pages].flatten(0, 1)[start : start + end - first]


class _OwnPrefill(SimpleNamespace):
    """In place of the back end that vLLM chooses for MLA's prefill. It cannot run."""

    def clone(self):
        return self


def _configure(cls, config):
    """The CPU platform's own rules would turn chunked prefill off for MLA, and set its own block sizes."""
    config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
    config.scheduler_config.async_scheduling = False
    config.compilation_config.cudagraph_capture_sizes = []
    config.kernel_config.enable_jit_warmup = False  # of the samplers, which is slow in the interpreter


def _install():
    gc.collect = lambda generation=2: 0  # vLLM's ten collections are half of an engine's start
    platforms = importlib.import_module("vllm.platforms")
    cpu = importlib.import_module("vllm.platforms.cpu").CpuPlatform
    platforms.current_platform = cpu()
    importlib.import_module("vllm.utils.torch_utils").PIN_MEMORY = False
    importlib.import_module("vllm.utils.platform_utils").is_pin_memory_available.cache_clear()
    cuda = importlib.import_module("vllm.platforms.cuda").CudaPlatformBase
    cpu.get_attn_backend_cls = classmethod(cuda.get_attn_backend_cls.__func__)
    cpu.get_device_capability = classmethod(lambda cls, device_id=0: platforms.interface.DeviceCapability(9, 0))
    cpu.check_and_update_config = classmethod(_configure)
    operators = importlib.import_module("vllm._custom_ops")
    operators.reshape_and_cache_flash, operators.concat_and_cache_mla = reshape_and_cache_flash, concat_and_cache_mla
    operators.gather_and_maybe_dequant_cache = gather_latents
    mla = importlib.import_module("vllm.model_executor.layers.attention.mla_attention")
    if backend_name() == "CUSTOM":  # vLLM 0.26 pins some of MLA's metadata on any platform
        torch.empty, torch.zeros = _unpinned(torch.empty), _unpinned(torch.zeros)
    mla.get_mla_prefill_backend = lambda config: _OwnPrefill
    importlib.import_module("vllm.v1.sample.ops.topk_topp_sampler").HAS_TRITON = False  # the interpreter fails on it
    if hasattr(mla, "cpu_ops"):
        mla.cpu_ops.gather_mla_context_cache_cpu = gather_latents


_install()
register()


def small_settings():
    limits = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 2**22}
    eager = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    return limits | eager | {"attention_backend": backend_name(), "dtype": "float32", "block_size": 16}


@contextmanager
def engine(folder, **changes):
    try:
        yield start_engine(str(folder), **small_settings() | changes)
    finally:
        importlib.import_module("vllm.distributed").cleanup_dist_env_and_memory()
