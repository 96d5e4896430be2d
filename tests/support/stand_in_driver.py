"""A CUDA driver in Python that records what it is asked. Calls reach it through C's calling convention."""

import ctypes
import itertools
import re
import struct
import subprocess
import threading
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from pathlib import Path
from types import SimpleNamespace

INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE = 1, 201, 400
_MESSAGE = ctypes.create_string_buffer(b"stand-in failure")
_SIGNATURES = {
    "cuInit": [c_uint],
    "cuGetErrorString": [c_int, c_void_p],
    "cuDeviceGet": [c_void_p, c_int],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuDeviceGetAttribute": [c_void_p, c_int, c_int],
    "cuFuncGetAttribute": [c_void_p, c_int, c_void_p],
    "cuCtxGetCurrent": [c_void_p],
    "cuCtxGetDevice": [c_void_p],
    "cuCtxGetId": [c_void_p, c_void_p],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [c_void_p],
    "cuModuleLoadData": [c_void_p, c_char_p],
    "cuModuleGetFunction": [c_void_p, c_void_p, c_char_p],
    "cuFuncSetCacheConfig": [c_void_p, c_int],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuMemAlloc_v2": [c_void_p, c_size_t],
    "cuMemsetD32Async": [c_uint64, c_uint, c_size_t, c_void_p],
    "cuPointerGetAttribute": [c_void_p, c_int, c_uint64],
    "cuStreamIsCapturing": [c_void_p, c_void_p],
    "cuTensorMapEncodeTiled": [c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4],
    "cuTensorMapReplaceAddress": [c_void_p] * 2,
    "cuLaunchKernelEx": [c_void_p] * 4,
}


def _put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def _read(form, address):
    return struct.unpack(form, ctypes.string_at(address, struct.calcsize(form)))


class StandInDriver:
    """`library` stands in for libcuda. `formats` gives each kernel's parameters, in the letters of `struct`."""

    def __init__(self):
        self.formats, self.failing, self.capturing = {}, {}, set()
        self.launches, self.tensor_maps, self.functions, self.memory = [], [], {}, {}
        self._numbers = itertools.count(0x7F00_0000_0000, 256)  # past 32 bits, so that a truncated one shows
        self._contexts, self._modules, self._stacks = {}, {}, {}
        self.primary = [self.create_context(device) for device in range(2)]
        self._callbacks = {
            name: ctypes.CFUNCTYPE(c_int, *types)(self._guarded(name)) for name, types in _SIGNATURES.items()
        }
        untyped = ctypes.CFUNCTYPE(c_int)  # as a function of a loaded library is
        self.library = SimpleNamespace(**{name: ctypes.cast(f, untyped) for name, f in self._callbacks.items()})

    def _guarded(self, name):
        return lambda *arguments: self.failing.get(name) or getattr(self, name)(*arguments) or 0

    def install(self, folder, callers):
        """Build and load a libcuda.so.1 that forwards to this driver, for C code such as Triton's launcher.

        Any other function that the source files `callers` name succeeds and does nothing.
        """
        named = {name for path in callers for name in re.findall(r"\b(cu[A-Z]\w+)\(", Path(path).read_text())}
        words = ", ".join(f"long a{number}" for number in range(12))  # each argument fits a register or a stack slot
        lines = [f"int {name}() {{ return 0; }}" for name in named - _SIGNATURES.keys()]
        for name, callback in self._callbacks.items():
            target = f"((int (*)({words})){ctypes.cast(callback, c_void_p).value}L)"
            lines.append(f"int {name}({words}) {{ return {target}({words.replace('long ', '')}); }}")
        library = Path(folder, "libcuda.so.1")
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, "-xc", "-"]
        subprocess.run(command, input="\n".join(lines), text=True, check=True)
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)

    def create_context(self, device, handle=None):
        """With `handle`, it takes the place of a context that was destroyed."""
        context = SimpleNamespace(handle=handle or next(self._numbers), id=next(self._numbers), device=device)
        self._contexts[context.handle] = context
        return context

    @property
    def stack(self):
        """This thread's contexts; the last is current."""
        return self._stacks.setdefault(threading.current_thread(), [])

    def cuInit(self, flags):
        pass

    def cuGetErrorString(self, status, text):
        _put(text, ctypes.addressof(_MESSAGE))

    def cuDeviceGet(self, device, index):
        _put(device, index, c_int)

    def cuDevicePrimaryCtxRetain(self, handle, device):
        _put(handle, self.primary[device].handle)

    def cuDeviceGetAttribute(self, value, attribute, device):
        _put(value, 232448, c_int)  # Triton reads only the limit on shared memory

    def cuFuncGetAttribute(self, value, attribute, function):
        _put(value, 1024 if attribute == 0 else 0, c_int)  # CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK

    def cuCtxGetCurrent(self, handle):
        _put(handle, self.stack[-1].handle if self.stack else 0)

    def cuCtxGetDevice(self, device):
        _put(device, self.stack[-1].device, c_int)

    def cuCtxGetId(self, handle, unique):
        _put(unique, self._contexts[handle].id)

    def cuCtxPushCurrent_v2(self, handle):
        self.stack.append(self._contexts[handle])

    def cuCtxPopCurrent_v2(self, handle):
        _put(handle, self.stack.pop().handle)

    def cuModuleLoadData(self, module, image):
        if not self.stack:
            return INVALID_CONTEXT
        self._modules[handle := next(self._numbers)] = self.stack[-1]
        _put(module, handle)

    def cuModuleGetFunction(self, function, module, name):
        loaded = SimpleNamespace(name=name.decode(), context=self._modules[module], most_shared=48 * 1024)
        self.functions[handle := next(self._numbers)] = loaded
        _put(function, handle)

    def cuFuncSetCacheConfig(self, function, preference):
        pass

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute != 8:  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            return INVALID_VALUE
        self.functions[function].most_shared = value

    def cuMemAlloc_v2(self, pointer, size):
        self.memory[address := next(self._numbers)] = SimpleNamespace(context=self.stack[-1], size=size, filled=None)
        _put(pointer, address)

    def cuMemsetD32Async(self, address, value, count, stream):
        self.memory[address].filled = value, count, stream or 0

    def cuPointerGetAttribute(self, value, attribute, pointer):
        _put(value, pointer)  # Triton asks only for the address on the device

    def cuStreamIsCapturing(self, stream, status):
        _put(status, stream in self.capturing, c_int)

    def cuTensorMapEncodeTiled(self, target, dtype, rank, base, shape, strides, box, steps, interleave, swizzle, *more):
        """The descriptor's first word is its index in `tensor_maps`."""
        if target % 64 or base % 16 or interleave or set(_read(f"{rank}I", steps)) != {1}:
            return INVALID_VALUE
        _put(target, len(self.tensor_maps))
        sizes = {"shape": _read(f"{rank}Q", shape), "strides": _read(f"{rank - 1}Q", strides)}
        sizes["box"] = _read(f"{rank}I", box)
        self.tensor_maps.append(dict(dtype=dtype, base=base, **sizes, swizzle=swizzle, promotion_and_fill=more))

    def cuTensorMapReplaceAddress(self, target, base):
        if base % 16:
            return INVALID_VALUE
        self.tensor_maps.append(self.tensor_maps[_read("Q", target)[0]] | {"base": base})
        _put(target, len(self.tensor_maps) - 1)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        *sizes, shared, stream, attributes, attribute_count = _read("7IPPI", config)
        loaded = self.functions.get(function)
        if loaded is None or not self.stack or loaded.context is not self.stack[-1]:
            return INVALID_HANDLE
        if shared > loaded.most_shared or extra:
            return INVALID_VALUE
        forms = self.formats[loaded.name]
        places = _read(f"{len(forms)}P", parameters)
        launch = SimpleNamespace(
            name=loaded.name,
            context=loaded.context,
            stream=stream,
            grid=tuple(sizes[:3]),
            block=tuple(sizes[3:]),
            shared=shared,
            attributes=[_read("i4xi", attributes + 72 * number) for number in range(attribute_count)],
            parameters=[_read(form, place)[0] for form, place in zip(forms, places, strict=True)],
        )
        self.launches.append(launch)
