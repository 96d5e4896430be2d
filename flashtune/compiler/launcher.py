"""The fast launcher, and all that flashtune knows of Triton's calling convention.

Triton's own launcher inspects every argument and encodes every TMA descriptor on every call, which takes several
times as long as a small attention does. Here parameters are packed once, and a launch only patches in addresses.
"""

import ctypes
import re
import struct
import threading
from collections.abc import Iterator, Mapping
from ctypes import c_int, c_uint, c_uint32, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.plan import Launch, Pointer, Stride, TensorMap
from .driver import Context, check, libcuda
from .signature import leaves

if TYPE_CHECKING:
    from .compile import Binary

_DESCRIPTOR_BYTES = 128
# From cuda.h: CUtensorMapDataType and CUtensorMapL2promotion.
_TMA_DTYPES, _L2_PROMOTION_128B = {"bool": 0, "float8_e4m3fn": 0, "float16": 6, "float32": 7, "bfloat16": 9}, 2


class ABI(NamedTuple):
    """What the compiler settled, and the launcher must follow."""

    threads: int
    tensor_maps: list[tuple[list[int], int]]  # the box and the swizzle of each TMA descriptor


def _parameters(launch: Launch) -> Iterator[tuple[str, Any]]:
    """The calling convention: the kernel's parameters in order, each with its format for `struct`."""
    for _, leaf in leaves(launch.arguments):
        if isinstance(leaf, int):
            yield "i", leaf
        elif isinstance(leaf, float):
            yield "f", ctypes.c_float(leaf).value
        elif isinstance(leaf, Stride):
            yield "q", leaf.value
        elif isinstance(leaf, Pointer):
            yield "P", leaf
        elif isinstance(leaf, TensorMap):
            yield f"{_DESCRIPTOR_BYTES}s", leaf
            yield from (("i", size) for size in leaf.view.shape)
            yield from (("q", stride) for stride in leaf.view.strides)
    yield from [("P", 0)] * 2  # Triton's global scratch and its profiler's, which the kernel must not need


def read_abi(launch: Launch, ptx: str, metadata: Any) -> ABI | None:
    """None unless the PTX declares just the parameters that the launcher would pass, and Triton asks for no more."""
    expected = [(struct.calcsize(form), form == "P") for form, _ in _parameters(launch)]
    try:
        entry, threads = re.findall(r"\.entry[^(]*\(([^)]*)\)[^{]*\.reqntid (\d+)", ptx)[0]
        declared = re.findall(r"\.param[^,]*?\.[busf](\d+)(\s+\.ptr)?[^,\[]*(?:\[(\d+)\])?", entry)
        tensor_maps = [(one["block_size"], one["swizzle"]) for one in metadata.tensordesc_meta or ()]
        needs_more = metadata.global_scratch_size or metadata.profile_scratch_size or metadata.num_ctas != 1
    except (AttributeError, LookupError, TypeError):
        return None
    found = [(int(bits) // 8 * int(count or 1), bool(pointer)) for bits, pointer, count in declared]
    is_known = found == expected and len(tensor_maps) == found.count((_DESCRIPTOR_BYTES, False))
    return ABI(int(threads), tensor_maps) if is_known and not needs_more else None


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


_PDL = ctypes.pointer(_LaunchAttribute(6, (1,)))  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


class _Descriptor:
    """A TMA descriptor that is encoded again only when its tensor has moved."""

    def __init__(self, tensor_map: TensorMap, box: list[int], swizzle: int) -> None:
        view, rank = tensor_map.view, len(box)
        self.buffer, self._offset, self._base = view.buffer, view.offset, -1
        self._storage = ctypes.create_string_buffer(2 * _DESCRIPTOR_BYTES)
        self.address = -(-ctypes.addressof(self._storage) // _DESCRIPTOR_BYTES) * _DESCRIPTOR_BYTES
        self._head = c_void_p(self.address), _TMA_DTYPES[view.dtype], rank
        shape = (c_uint64 * rank)(*view.shape[::-1])
        strides = (c_uint64 * rank)(*(stride * view.item_bytes for stride in view.strides[-2::-1]))
        box_shape, steps = (c_uint32 * rank)(*box[::-1]), (c_uint32 * rank)(*[1] * rank)
        self._tail = shape, strides, box_shape, steps, 0, swizzle, _L2_PROMOTION_128B, 0  # no interleave; zero fill

    def point_at(self, base: int) -> None:
        if base != self._base:
            status = libcuda().cuTensorMapEncodeTiled(*self._head, c_void_p(base + self._offset), *self._tail)
            check(status, "encoding a TMA descriptor")
            self._base = base


class PackedLaunch:
    """A launch with everything but the buffers' addresses, the context and the stream filled in."""

    def __init__(self, launch: Launch, binary: "Binary", abi: ABI) -> None:
        self._binary, self._lock = binary, threading.Lock()
        self._pointers: list[tuple[str, int]] = []
        self._descriptors: list[_Descriptor] = []
        # An 8-byte cell for each parameter. Pointers fill cells from the front, so one `pack_into` sets them all.
        parameters = list(_parameters(launch))
        self._cells = (c_uint64 * len(parameters))()
        front, back, places = ctypes.addressof(self._cells), ctypes.sizeof(self._cells), []
        for form, value in parameters:
            if isinstance(value, Pointer):
                places.append(front + 8 * len(self._pointers))
                self._pointers.append((value.view.buffer, value.view.offset))
            elif isinstance(value, TensorMap):
                self._descriptors.append(_Descriptor(value, *abi.tensor_maps[len(self._descriptors)]))
                places.append(self._descriptors[-1].address)
            else:
                back -= 8
                struct.pack_into(form, self._cells, back, value)
                places.append(front + back)
        self._places = (c_void_p * len(places))(*places)
        self._pack = struct.Struct(f"{len(self._pointers)}Q").pack_into
        grid, block = (launch.programs, 1, 1), (abi.threads, 1, 1)
        self._config = _LaunchConfig(grid, block, binary.shared_bytes, None, _PDL, launch.pdl)
        self._config_pointer, self._launch = ctypes.byref(self._config), libcuda().cuLaunchKernelEx

    def __call__(self, addresses: Mapping[str, int], context: Context, stream: int) -> None:
        """`context` must be current."""
        function = context.loaded.get(self._binary) or context.load(self._binary)
        with self._lock:
            self._pack(self._cells, 0, *[addresses[buffer] + offset for buffer, offset in self._pointers])
            for descriptor in self._descriptors:
                descriptor.point_at(addresses[descriptor.buffer])
            self._config.stream = stream
            if status := self._launch(self._config_pointer, function, self._places, None):
                check(status, f"launching {self._binary.name}")
