"""The CUDA driver: contexts, and what is loaded and allocated in each.

It is called through ctypes. With cuda-bindings 12.9 and 13.0, which torch 2.10 and 2.11 bring, encoding a TMA
descriptor takes about 0.8 µs longer, and a forward call encodes up to four.
"""

import ctypes
import functools
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

from ..core.errors import FlashtuneError

if TYPE_CHECKING:
    from .compile import Binary

_MAX_DYNAMIC_SHARED, _PREFER_SHARED = 8, 1  # from cuda.h: CUfunction_attribute and CUfunc_cache


@functools.cache
def libcuda() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int, doing: str) -> None:
    if status:
        text = ctypes.c_char_p()
        libcuda().cuGetErrorString(status, byref(text))
        raise FlashtuneError(f"CUDA error {status} while {doing}: {(text.value or b'unknown').decode()}")


class Context:
    """What flashtune holds in one CUDA context. The context must be current whenever a method is called."""

    def __init__(self) -> None:
        self.loaded: dict[Binary, Any] = {}  # a CUfunction, or Triton's kernel for the fallback
        self._counters: dict[int, int] = {}

    def load(self, binary: "Binary") -> c_void_p:
        cuda, module, function, doing = libcuda(), c_void_p(), c_void_p(), f"loading {binary.name}"
        check(cuda.cuModuleLoadData(byref(module), binary.cubin), doing)
        check(cuda.cuModuleGetFunction(byref(function), module, binary.name.encode()), doing)
        if binary.launch_bytes > 48 * 1024:
            check(cuda.cuFuncSetCacheConfig(function, _PREFER_SHARED), doing)
            check(cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED, binary.launch_bytes), doing)
        self.loaded[binary] = function
        return function

    def counter(self, stream: int) -> int:
        """The address of the tile scheduler's counter for `stream`, a zeroed int32. Each context has its own stream 0.

        It is not PyTorch's memory, since compiled code may run with a graph's pool as the allocator.
        """
        if stream not in self._counters:
            address, one = c_uint64(), ctypes.c_size_t(1)
            check(libcuda().cuMemAlloc_v2(byref(address), ctypes.c_size_t(4)), "allocating a counter")
            check(libcuda().cuMemsetD32Async(address, 0, one, c_void_p(stream)), "clearing a counter")
            self._counters[stream] = address.value
        return self._counters[stream]


def is_capturing(stream: int) -> bool:
    status = c_int()
    if stream:
        check(libcuda().cuStreamIsCapturing(c_void_p(stream), byref(status)), "asking about graph capture")
    return status.value != 0


class Gpu:
    """A device and its contexts. Entering makes the primary one, which PyTorch uses by default, current."""

    def __init__(self, index: int) -> None:
        self._get_current, self._device, self._primary_handle = libcuda().cuCtxGetCurrent, c_int(), c_void_p()
        check(libcuda().cuInit(0) or libcuda().cuDeviceGet(byref(self._device), index), f"opening GPU {index}")
        check(libcuda().cuDevicePrimaryCtxRetain(byref(self._primary_handle), self._device), f"opening GPU {index}")
        self.primary = Context()
        self._others: dict[tuple[int, int], Context | None] = {}

    def current_context(self) -> Context | None:
        """None if this thread has no context, or one of another device."""
        handle = c_void_p()
        self._get_current(byref(handle))
        if handle.value == self._primary_handle.value:
            return self.primary
        if handle.value is None:
            return None
        # A destroyed context's handle can be given out again, but not its id.
        unique, device = c_uint64(), c_int()
        check(libcuda().cuCtxGetId(handle, byref(unique)), "identifying the current context")
        key = handle.value, unique.value
        if key not in self._others:
            check(libcuda().cuCtxGetDevice(byref(device)), "identifying the current context")
            self._others[key] = Context() if device.value == self._device.value else None
        return self._others[key]

    def __enter__(self) -> None:
        check(libcuda().cuCtxPushCurrent_v2(self._primary_handle), "selecting the GPU")

    def __exit__(self, *error: object) -> None:
        libcuda().cuCtxPopCurrent_v2(byref(c_void_p()))


open_gpu = functools.cache(Gpu)
