"""A compiled kernel, and its file in the cache. The file names no path, so a cache can be moved."""

import fcntl
import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton

from ..core.device import Device
from .launcher import ABI

_TENSOR_MEMORY_COLUMNS = 512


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
    padding_bytes: int = 0  # of shared memory that it never touches, which keeps other programs off its SM

    @property
    def launch_bytes(self) -> int:
        """The shared memory that a launch asks for."""
        return self.shared_bytes + self.padding_bytes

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


def cache_folder() -> Path:
    """It lies in Triton's cache. torch.compile moves that in mid-run, to a folder for each GPU, and it stays behind."""
    folder, inductors = Path(triton.knobs.cache.dir), os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if inductors and folder.parent == Path(inductors, "triton"):
        folder = Path(triton.knobs.cache.get_triton_dir("cache"))
    return folder / "flashtune"


def read_binary(path: Path) -> Binary | None:
    """None if the file is missing or damaged, which a zip archive's checksums show."""
    try:
        with zipfile.ZipFile(path) as archive:
            cubin, fields = archive.read("kernel.cubin"), json.loads(archive.read("binary.json"))
    except (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None
    typed = {"abi": ABI(*fields["abi"]), "missed_optimisations": tuple(fields["missed_optimisations"])}
    return Binary(cubin=cubin, **fields | typed)


def write_binary(path: Path, binary: Binary) -> None:
    """A reader sees the whole file or none of it."""
    fields, unfinished = dict(vars(binary)), path.with_name(f".{uuid.uuid4().hex}")
    try:
        with zipfile.ZipFile(unfinished, "w") as archive:
            archive.writestr("kernel.cubin", fields.pop("cubin"))
            archive.writestr("binary.json", json.dumps(fields))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Waits while another process makes the file.

    A POSIX lock works over NFS, is not inherited by a fork, and ends when its holder does. Where a file system has
    no locks, several processes may make the file, which only wastes their time.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_suffix(".lock")
    with ExitStack() as files:
        with suppress(OSError):
            fcntl.lockf(files.enter_context(lock.open("a")), fcntl.LOCK_EX)
        yield
        with suppress(OSError):
            lock.unlink()
