"""Finds the kernel families by folder, so that a new GPU generation is one new folder.

A family is a package with `PRIORITY` (the highest is tried first), `supports(device)` and `kernels()`.
"""

import functools
import hashlib
import importlib
import re
from pathlib import Path

import triton

from flashtune.core.device import Device
from flashtune.core.errors import brief, warn_once
from flashtune.core.kernel import Kernel
from flashtune.core.profile import Entry

_ROOT = Path(__file__).resolve().parent
# Strings are matched too, and kept, since a # in one starts no comment. With `ast`, each Python would get its own hash.
_DOCSTRING, _STRING = r'(?:\A|(?<=:)\n +)""".*?"""', r'""".*?"""|"[^"\n]*"|' + r"'[^'\n]*'"
_PROSE = re.compile(f"{_DOCSTRING}|({_STRING})|#[^\n]*", re.DOTALL)


@functools.cache
def kernels_for(device: Device, pass_: str) -> tuple[Kernel, ...]:
    """The kernels of one pass that were written for this card, the preferred one first."""
    folders = sorted(path.parent.name for path in _ROOT.glob("*/__init__.py"))
    packages = [importlib.import_module(f"{__package__}.{folder}") for folder in folders]
    families = [package for package in packages if hasattr(package, "supports") and package.supports(device)]
    found: list[Kernel] = []
    for family in sorted(families, key=lambda family: -family.PRIORITY):
        try:
            found += family.kernels()
        except Exception as error:
            if family.PRIORITY == 0 or isinstance(error, (OSError, MemoryError)):
                raise
            name = family.__name__.rpartition(".")[2]
            warn_once(name, f"The {name} kernels do not load on this Triton ({brief(error)}); using the portable ones.")
    return tuple(kernel for kernel in found if kernel.pass_ == pass_)


def bare_code(source: str) -> str:
    """The source without its comments, docstrings and blank lines."""
    return "\n".join(filter(None, map(str.rstrip, _PROSE.sub(r"\1", source).splitlines())))


@functools.cache
def source_hash(kernel_name: str) -> str:
    """Changes with the code of the kernel's family and the code that all families share, but not with comments."""
    digest, folders = hashlib.sha256(), ("common", kernel_name.partition(".")[0])
    for path in sorted(_ROOT.rglob("*.py")):
        if path.relative_to(_ROOT).parts[0] in folders:
            digest.update(bare_code(path.read_text("utf-8")).encode())
    return digest.hexdigest()[:12]


def toolchain_stamp() -> tuple[str, ...]:
    """Changes with Triton's version and with any kernel's source."""
    return triton.__version__, *(source_hash(path.parent.name) for path in sorted(_ROOT.glob("*/__init__.py")))


def is_stale(entry: Entry) -> bool:
    """A stale entry is still used, but its config may no longer be the best."""
    return entry.release_gap(triton.__version__) > 0 or entry.source_hash != source_hash(entry.choice.kernel)
