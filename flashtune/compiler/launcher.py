"""The fast launcher, and all that flashtune knows of Triton's calling convention.

Triton's own launcher inspects every argument and encodes every TMA descriptor on every call, which takes several
times as long as a small attention does. Here parameters are packed once, and a launch only patches in addresses.
"""

import ctypes
import re
import struct
from collections.abc import Iterator, Sequence
from ctypes import c_int, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.call import View
from ..core.plan import Launch, Pointer, Stride, TensorMap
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


_PDL = _LaunchAttribute(6, (1,))  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_LAUNCH_CONFIG, _STREAM_OFFSET = "7IPPI", 32  # CUlaunchConfig: grid, block, shared bytes, stream, attributes, count


class PackedLaunch(NamedTuple):
    """What `cuLaunchKernelEx` takes."""

    config: c_void_p
    stream: c_void_p  # the config's field
    places: Any  # the address of each parameter


class ParameterBlock:
    """The memory that the driver reads the launches of a plan from.

    `memory` holds the TMA descriptors and then `numbers`: all that depends on the layout but not on the addresses.
    `addresses` has a cell for each of `views`.
    """

    def __init__(self, launches: Sequence[Launch], binaries: Sequence["Binary"]) -> None:
        parameters = [list(_parameters(launch)) for launch in launches]
        every = [value for launch in parameters for _, value in launch]
        maps = sum(isinstance(value, TensorMap) for value in every)
        room = _DESCRIPTOR_BYTES * (2 * maps + len(launches)) + 8 * len(every)
        self._storage = ctypes.create_string_buffer(room + _DESCRIPTOR_BYTES)
        skipped = -ctypes.addressof(self._storage) % _DESCRIPTOR_BYTES
        self._base, self._format = ctypes.addressof(self._storage) + skipped, f"{_DESCRIPTOR_BYTES * maps}x"
        self.addresses = (c_uint64 * len(every))()
        self.views: list[View] = []
        self.numbers: list[Any] = []
        self.descriptors: list[tuple[c_void_p, c_void_p]] = []  # what `cuTensorMapReplaceAddress` takes
        self.encodings: list[tuple[Any, ...]] = []  # what `cuTensorMapEncodeTiled` takes
        self.launches = [
            binary.abi and self._add_launch(launch, binary.launch_bytes, binary.abi, own)
            for launch, binary, own in zip(launches, binaries, parameters, strict=True)
        ]
        self.pack_numbers = struct.Struct(self._format).pack_into
        self.pack_addresses = struct.Struct(f"{len(self.views)}Q").pack_into
        self.memory = memoryview(self._storage).cast("B")[skipped : skipped + struct.calcsize(self._format)]

    def _add_launch(self, launch: Launch, shared: int, abi: ABI, parameters: list[tuple[str, Any]]) -> PackedLaunch:
        boxes, places = iter(abi.tensor_maps), []
        for form, value in parameters:
            if isinstance(value, Pointer):
                places.append(self._add_address(value.view))
            elif isinstance(value, TensorMap):
                places.append(self._add_descriptor(value.view, *next(boxes)))
            else:
                places.append(self._add_numbers(form, value))
        sizes = launch.programs, 1, 1, abi.threads, 1, 1, shared
        config = self._add_numbers(_LAUNCH_CONFIG, *sizes, 0, ctypes.addressof(_PDL), launch.pdl)
        stream = c_void_p.from_address(config + _STREAM_OFFSET)
        return PackedLaunch(c_void_p(config), stream, (c_void_p * len(places))(*places))

    def _add_numbers(self, form: str, *values: Any) -> int:
        """Like the two below, it returns the address of what it added."""
        address = self._base + struct.calcsize(self._format)
        self._format += f"{form}0q"  # padded to 8 bytes
        self.numbers += values
        return address

    def _add_address(self, view: View) -> int:
        self.views.append(view)
        return ctypes.addressof(self.addresses) + 8 * (len(self.views) - 1)

    def _add_descriptor(self, view: View, box: list[int], swizzle: int) -> int:
        descriptor, rank = self._base + _DESCRIPTOR_BYTES * len(self.descriptors), len(box)
        tensor = c_void_p.from_address(self._add_address(view))
        arrays = (
            self._add_numbers(f"{rank}Q", *view.shape[::-1]),
            self._add_numbers(f"{rank - 1}Q", *(stride * view.item_bytes for stride in view.strides[-2::-1])),
            self._add_numbers(f"{rank}I", *box[::-1]),
            self._add_numbers(f"{rank}I", *[1] * rank),
        )
        modes = 0, swizzle, _L2_PROMOTION_128B, 0  # no interleave; zero fill
        self.descriptors.append((c_void_p(descriptor), tensor))
        self.encodings.append(
            (c_void_p(descriptor), _TMA_DTYPES[view.dtype], rank, tensor, *map(c_void_p, arrays), *modes)
        )
        return descriptor
