"""Whether a file that is not of a listed library may see the stand-in.

A plain `import flash_attn` in the program's own files always may, since it would fail otherwise. Anything else is a
*probe*: the program has another way to run. That is answered only if the program cannot be worse off for it.
"""

import functools
import os
import sys
from pathlib import Path
from types import FrameType

from ...hardware import nvml
from .sources import Source, read_source

_FLASHTUNE = Path(__file__).parents[2]
_FAST_GENERATIONS = (8, 9, 12)  # The kernels' registry knows these too, but loads Triton.


def is_answered(frames: list[FrameType]) -> bool:
    """`frames` begins with the one that asks."""
    files = [frame.f_code.co_filename for frame in frames]
    if _is_installed(files[0]) or str(frames[0].f_globals.get("__name__")).startswith("transformers_modules."):
        return False
    own = [(frame, read_source(file)) for frame, file in zip(frames, files, strict=True) if not _is_installed(file)]
    is_import = frames[0].f_lineno in own[0][1].import_lines
    if is_import and not any(frame.f_lineno in source.guarded_lines for frame, source in own):
        return True
    return not _is_borrowed(files[0]) and cards_are_fast() and not _needs_more(tuple(source for _, source in own))


@functools.cache
def cards_are_fast() -> bool:
    """Whether every card has fast kernels. NVML says so without initialising CUDA."""
    return all(capability // 10 in _FAST_GENERATIONS for capability in nvml.capabilities())


def _holds_the_program(folder: Path) -> bool:
    script = getattr(sys.modules["__main__"], "__file__", None) or "."
    return folder == Path.cwd() or Path(script).resolve().is_relative_to(folder)


def _other_folders(file: str, folders: list[str]) -> list[Path]:
    """Those of `folders` that hold the file, but not the program."""
    above = {Path(folder).resolve() for folder in folders}.intersection(Path(file).resolve().parents)
    return [folder for folder in above if not _holds_the_program(folder)]


@functools.cache
def _is_installed(file: str) -> bool:
    if {"site-packages", "dist-packages"}.intersection(Path(file).parts) or Path(file).is_relative_to(_FLASHTUNE):
        return True
    return any(any(folder.glob("*.dist-info")) for folder in _other_folders(file, sys.path))


@functools.cache
def _is_borrowed(file: str) -> bool:
    """A folder on PYTHONPATH may be the program's or a library's."""
    return bool(_other_folders(file, os.environ.get("PYTHONPATH", "").split(os.pathsep)))


@functools.cache
def _needs_more(roots: tuple[Source, ...]) -> bool:
    """Whether these files, or own files that they import, use a part of flash-attn that the stand-in lacks."""
    standard_library = os.path.dirname(os.__file__)
    folders = [Path(path) for path in sys.path if not (path.startswith(standard_library) or _is_installed(f"{path}/_"))]
    seen, waiting = set(roots), list(roots)
    while waiting:
        if (source := waiting.pop()).needs_more:
            return True
        found = {read_source(file) for file in source.imported_files(folders) if not _is_installed(file)}
        waiting += found - seen
        seen |= found
    return False
