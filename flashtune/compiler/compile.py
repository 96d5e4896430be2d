"""Compiles a launch for a card. Needs neither a GPU nor torch."""

import copy
import functools
import gc
import hashlib
import json
import re
import tempfile
import threading
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, get_ptxas_version
from triton.compiler import ASTSource, code_generator, compiler, make_backend

from ..core.errors import HostError, brief, warn_once
from ..core.plan import Launch
from .binary import Binary, cache_folder, read_binary, sole_writer, write_binary
from .cache_key import cache_key
from .fallback import can_launch
from .launcher import read_abi
from .ptx import MissedOptimisation, add_descriptors_in_halves
from .sass import miscompilation
from .signature import signature_of, variant_of

_TRITON_FILES = "_C/libtriton.*", "compiler/*.py", "language/*.py", "backends/nvidia/*.py", "experimental/gluon/**/*.py"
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
    b"not assembled" if isinstance(backend.target, _PtxOnly) else _make_cubin(backend, *arguments, **keywords)
)
# Triton's own key hashes half a gigabyte of its install in each process. A source from here brings a whole key.
_get_cache_key = compiler.get_cache_key
compiler.get_cache_key = lambda source, *arguments, **keywords: (
    getattr(source, "flashtune_key", None) or _get_cache_key(source, *arguments, **keywords)
)

_binaries: dict[Hashable, Binary] = {}
_cache_moved = threading.Lock()


def compile_launch(launch: Launch, capability: int, runs_on: int | None = None) -> Binary:
    """Compile, or fetch from this process's memory or from the cache on disk.

    The PTX is for `capability`. It is assembled for `runs_on`, if that is another.
    """
    target = capability, runs_on or capability
    key = target, variant_of(launch)
    return _binaries.get(key) or _binaries.setdefault(key, _compile_anywhere(launch, *target))


def is_compiled(launch: Launch, capability: int, runs_on: int) -> bool:
    """Whether `compile_launch` would only fetch."""
    key = (capability, runs_on), variant_of(launch)
    if key not in _binaries and (binary := read_binary(_path_in_cache(launch, capability, runs_on))):
        _binaries.setdefault(key, binary)
    return key in _binaries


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
        return compile_into_cache(launch, capability, runs_on)
    except Exception as error:
        if not _is_host_fault(error):
            raise
        cause = f"cannot compile with the cache in {str(cache_folder().parent)!r} ({brief(error)})"
    try:
        with _cache_moved, tempfile.TemporaryDirectory(prefix="flashtune-") as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            binary = compile_into_cache(launch, capability, runs_on)
    except Exception as error:
        if not _is_host_fault(error):
            raise
        advice = "check free memory, and that TRITON_CACHE_DIR and TMPDIR name writable folders with room"
        raise HostError(f"flashtune {cause}, nor in a temporary folder ({brief(error)}); {advice}") from error
    advice = "Set TRITON_CACHE_DIR to a writable folder, or every process compiles its kernels again"
    warn_once("TRITON_CACHE_DIR", f"flashtune {cause}. {advice}.")
    return binary


@functools.cache
def _toolchain() -> str:
    """A hash of this package and of Triton. A library's size and first megabyte, with its symbols, identify it."""
    paths = [path for pattern in _TRITON_FILES for path in sorted(Path(triton.__file__).parent.glob(pattern))]
    digest = hashlib.sha256(triton.__version__.encode())
    for path in (*paths, *sorted(Path(__file__).parent.glob("*.py"))):
        with path.open("rb") as file:
            digest.update(b"%d %b" % (path.stat().st_size, file.read(2**20)))
    return digest.hexdigest()


def _options(launch: Launch) -> dict[str, Any]:
    sizes = {"num_warps": launch.warps, "num_stages": launch.stages, "maxnreg": launch.registers}
    return sizes | {"enable_fp_fusion": True, "ptx_options": launch.ptxas_options}


def _path_in_cache(launch: Launch, capability: int, runs_on: int) -> Path:
    options = make_backend(GPUTarget("cuda", capability, 32)).parse_options(_options(launch))
    tools = _toolchain(), get_ptxas_version(runs_on), sorted(compiler.get_cache_invalidating_env_vars().items())
    source = launch.function, signature_of(launch), launch.rewrites, launch.spare_shared, read_abi
    return cache_folder() / f"{launch.name[:150]}-{cache_key(*source, options.hash(), runs_on, tools)[:32]}.zip"


def compile_into_cache(launch: Launch, capability: int, runs_on: int) -> Binary:
    """Of all the processes that share the cache and ask for a binary, one compiles it and the others read it."""
    path = _path_in_cache(launch, capability, runs_on)
    if binary := read_binary(path):
        return binary
    with sole_writer(path):
        if binary := read_binary(path):
            return binary
        was_collecting = gc.isenabled()
        gc.disable()  # Triton's front end would otherwise spend a third of its time in the garbage collector
        try:
            binary = _compile(launch, capability, runs_on, path.stem)
        finally:
            if was_collecting:
                gc.enable()
        if binary.abi is not None:  # any other needs Triton's own objects, which Triton's cache keeps
            write_binary(path, binary)
    return binary


def _compile(launch: Launch, capability: int, runs_on: int, key: str) -> Binary:
    source_class, options = ASTSource, _options(launch)
    if launch.function.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as source_class  # type: ignore[no-redef]
    named = copy.copy(launch.function)
    named.repr = lambda _: launch.name
    source, as_compiled = source_class(named, *signature_of(launch)), not launch.rewrites and runs_on == capability
    source.flashtune_key, source.hash = key, lambda: hashlib.sha256(key.encode()).hexdigest()
    compiled = triton.compile(source, (GPUTarget if as_compiled else _PtxOnly)("cuda", capability, 32), options)
    metadata, ptx, missed = compiled.metadata, compiled.asm["ptx"], []
    for rewrite in launch.rewrites:
        try:
            ptx = rewrite(ptx)
        except MissedOptimisation as miss:
            missed.append(str(miss))
    abi = read_abi(launch, ptx, metadata)
    cubin = compiled.asm["cubin"] if as_compiled else _assemble(ptx, options, runs_on)
    if fault := miscompilation(ptx, cubin):
        cubin, as_compiled = _assemble(add_descriptors_in_halves(ptx), options, runs_on), False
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


def _assemble(ptx: str, options: dict[str, Any], capability: int) -> bytes:
    backend = make_backend(GPUTarget("cuda", capability, 32))
    return backend.make_cubin(ptx, {}, backend.parse_options(options), capability)
