"""Compiles a launch for a card. Needs neither a GPU nor torch."""

import copy
import hashlib
import json
import re
import tempfile
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource, code_generator, make_backend
from triton.runtime.cache import get_cache_manager

from ..core.device import Device
from ..core.errors import HostError, brief, warn_once
from ..core.plan import Launch
from .cache_key import cache_key
from .fallback import can_launch
from .launcher import ABI, read_abi
from .ptx import MissedOptimisation, add_descriptors_in_halves
from .sass import miscompilation
from .signature import signature_of, variant_of

_TENSOR_MEMORY_COLUMNS = 512
_NO_CUBIN = b"not assembled"
# What Triton says when it has no cache or no tools, or when ptxas was killed or ran out of disk or memory.
_HOST_FAULTS = re.compile(
    r"locate cache dir|Cannot find (ptxas|nvdisasm)|error code -(2|9|15|25)\b"
    r"|Could not open output|No space left|Memory allocation"
)


def _retyped(value: Any) -> Any:
    is_tuple = isinstance(value, triton.language.tuple)
    return code_generator._apply_to_tuple_values(value, _retyped) if is_tuple else value


# Triton 3.6 leaves the type of a tuple argument stale, and at the first branch the constants nested in it become None.
if triton.__version__.startswith("3.6."):
    _deserialize = code_generator.ASTFunction.deserialize
    code_generator.ASTFunction.deserialize = lambda *arguments: _retyped(_deserialize(*arguments))
    # It also fails on `x is None` if x is a tuple that holds a None.
    _tuple_type = triton.language.core._type_for_tuple_values
    triton.language.core._type_for_tuple_values = lambda values, fields=None: _tuple_type(
        [triton.language.constexpr(None) if value is None else value for value in values], fields
    )


class _PtxOnly(GPUTarget):
    """Triton has no way to stop before ptxas, whose work is wasted on PTX that is then rewritten."""


_make_cubin = CUDABackend.make_cubin
CUDABackend.make_cubin = lambda backend, *arguments, **keywords: (
    _NO_CUBIN if isinstance(backend.target, _PtxOnly) else _make_cubin(backend, *arguments, **keywords)
)


@dataclass(frozen=True, eq=False)
class Binary:
    """A compiled kernel, with what it takes to launch it."""

    name: str
    cubin: bytes
    shared_bytes: int
    tensor_memory_columns: int
    abi: ABI | None  # None if this Triton's calling convention is unknown
    triton_kernel: Any = None  # then Triton's `CompiledKernel`, if that can do the launch
    miscompilation: str | None = None
    missed_optimisations: tuple[str, ...] = ()

    def refusal(self, device: Device) -> str | None:
        """Why it cannot run, if so. Compiling enforces no limit of the card's."""
        if self.shared_bytes > device.shared_per_block:
            return f"needs {self.shared_bytes} bytes of shared memory, of {device.shared_per_block}"
        if self.tensor_memory_columns > _TENSOR_MEMORY_COLUMNS:
            return f"needs {self.tensor_memory_columns} columns of tensor memory, of {_TENSOR_MEMORY_COLUMNS}"
        if self.miscompilation:
            return f"is miscompiled by Triton {triton.__version__}'s ptxas ({self.miscompilation})"
        if self.abi is None and self.triton_kernel is None:
            return f"needs flashtune's launcher, which does not know Triton {triton.__version__}'s calling convention"
        return None


_binaries: dict[Hashable, Binary] = {}
_cache_moved = threading.Lock()


def compile_launch(launch: Launch, capability: int, runs_on: int | None = None) -> Binary:
    """Compile, or fetch from this process's memory or from Triton's cache on disk.

    The PTX is for `capability`. It is assembled for `runs_on`, if that is another.
    """
    target = capability, runs_on or capability
    key = target, variant_of(launch)
    return _binaries.get(key) or _binaries.setdefault(key, _compile_anywhere(launch, *target))


def _is_host_fault(error: BaseException | None) -> bool:
    if error is None:
        return False
    damaged_cache = isinstance(error, (json.JSONDecodeError, UnicodeDecodeError))
    if damaged_cache or isinstance(error, (OSError, MemoryError)) or _HOST_FAULTS.search(str(error)):
        return True
    return _is_host_fault(error.__cause__)


def _compile_anywhere(launch: Launch, capability: int, runs_on: int) -> Binary:
    """If Triton's cache cannot be used, a temporary folder stands in for it."""
    try:
        return _compile(launch, capability, runs_on)
    except Exception as error:
        if not _is_host_fault(error):
            raise
        cause = f"cannot compile with Triton's cache in {triton.knobs.cache.dir!r} ({brief(error)})"
    try:
        with _cache_moved, tempfile.TemporaryDirectory(prefix="flashtune-") as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            binary = _compile(launch, capability, runs_on)
    except Exception as error:
        if not _is_host_fault(error):
            raise
        advice = "check free memory, and that TRITON_CACHE_DIR and TMPDIR name writable folders with room"
        raise HostError(f"flashtune {cause}, nor in a temporary folder ({brief(error)}); {advice}") from error
    advice = "Set TRITON_CACHE_DIR to a writable folder, or every process compiles its kernels again"
    warn_once("TRITON_CACHE_DIR", f"flashtune {cause}. {advice}.")
    return binary


def _compile(launch: Launch, capability: int, runs_on: int) -> Binary:
    source_class, signature = ASTSource, signature_of(launch)
    if launch.function.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as source_class  # type: ignore[no-redef]
    named = copy.copy(launch.function)
    named.repr = lambda _: launch.name
    as_compiled = not launch.rewrites and runs_on == capability
    source, key = source_class(named, *signature), cache_key(launch.function, signature, launch.name)
    source.hash = lambda: key
    options = {"num_warps": launch.warps, "num_stages": launch.stages, "maxnreg": launch.registers}
    ptxas = {"enable_fp_fusion": True, "ptx_options": launch.ptxas_options}
    compiled = triton.compile(source, (GPUTarget if as_compiled else _PtxOnly)("cuda", capability, 32), options | ptxas)
    metadata, ptx, missed = compiled.metadata, compiled.asm["ptx"], []
    for rewrite in launch.rewrites:
        try:
            ptx = rewrite(ptx)
        except MissedOptimisation as miss:
            missed.append(str(miss))
    abi = read_abi(launch, ptx, metadata)
    as_compiled &= compiled.asm["cubin"] != _NO_CUBIN  # the cache's entry may be from a launch with rewrites
    cubin = compiled.asm["cubin"] if as_compiled else _assemble(ptx, metadata, ptxas, runs_on)
    if fault := miscompilation(ptx, cubin):
        cubin, as_compiled = _assemble(add_descriptors_in_halves(ptx), metadata, ptxas, runs_on), False
        fault = miscompilation(ptx, cubin)
    return Binary(
        name=metadata.name,
        cubin=cubin,
        shared_bytes=-(-metadata.shared // 16) * 16 + launch.spare_shared,
        tensor_memory_columns=getattr(metadata, "tmem_size", None) or 0,
        abi=abi,
        triton_kernel=compiled if abi is None and as_compiled and can_launch(launch) else None,
        miscompilation=fault,
        missed_optimisations=tuple(missed),
    )


def _assemble(ptx: str, metadata: Any, options: dict[str, Any], capability: int) -> bytes:
    """With Triton's ptxas and cache. The key is the rewritten PTX itself, so it covers every edit of a rewrite."""
    cache = get_cache_manager(hashlib.sha256(f"{metadata.hash}{capability}{ptx}".encode()).hexdigest())
    if cached := cache.get_file("rewritten.cubin"):
        return Path(cached).read_bytes()
    backend = make_backend(GPUTarget("cuda", capability, 32))
    cubin: bytes = backend.make_cubin(ptx, {}, backend.parse_options(options), capability)
    cache.put(cubin, "rewritten.cubin")
    return cubin
