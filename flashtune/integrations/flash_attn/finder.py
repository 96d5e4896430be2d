"""Shows the stand-in and its metadata to some code, and hides them from the rest.

Python asks no finder for a module that is in `sys.modules`. So the stand-in leaves `sys.modules` after each import,
and the same modules are put back for the next one.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from traceback import walk_stack
from types import FrameType, ModuleType
from typing import Any

from .modules import STAND_IN, take_out_modules

_NAME = "flash_attn"
_SOURCE = str(STAND_IN / _NAME / "__init__.py")

# These never choose flash-attn by themselves: diffusers uses it only as a back end that the user names, and
# ring-flash-attn is nothing without it. PyTorch imports it only to compile or pickle code that already uses it.
_LIBRARIES = (_NAME, "diffusers", "ring_flash_attn", "torch._dynamo", "torch.serialization")


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _only_passes_on(frame: FrameType) -> bool:
    """Whether the frame is of the machinery between a question about a package and the finder."""
    name = _module_of(frame)
    is_hook = name in (__name__, "flashtune._importing", "_flashtune_importing", "importlib_metadata")
    return is_hook or name.partition(".")[0] in sys.stdlib_module_names


class Finder:
    """An entry of `sys.meta_path`. `libraries` are the installed packages that it answers."""

    def __init__(self) -> None:
        self.libraries = set(_LIBRARIES)
        self.kept: dict[str, ModuleType] = {}
        self._answered: set[tuple[str, int]] = set()  # An import inside a function comes here at every call.

    def install(self, undo: ExitStack) -> None:
        # It goes before Python's own finder, which would take FlashAttention-4's folder for the whole package.
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        undo.callback(sys.meta_path.remove, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _NAME or not self._answers():
            return None
        return spec_from_file_location(name, _SOURCE, loader=_Loader(self.kept))

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """For `importlib.metadata`. A search with no name is for every distribution."""
        name = (getattr(context, "name", None) or _NAME).lower().replace("-", "_")
        if name == _NAME and getattr(context, "path", sys.path) == sys.path and self._answers():
            from importlib.metadata import PathDistribution

            yield from map(PathDistribution, STAND_IN.glob(f"{_NAME}-*.dist-info"))

    def _answers(self) -> bool:
        frames = (frame for frame, _ in walk_stack(sys._getframe()) if not _only_passes_on(frame))
        asker = next(frames, None)
        if asker and self.kept and (asker.f_code.co_filename, asker.f_lineno) in self._answered:
            return True
        if not self.kept and self._has_real_one():
            return False
        if asker is None or f"{_module_of(asker)}.".startswith(tuple(f"{name}." for name in self.libraries)):
            return True
        from .own_files import is_answered

        if answer := is_answered([asker, *frames]):
            self._answered.add((asker.f_code.co_filename, asker.f_lineno))
        return answer

    def _has_real_one(self) -> bool:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(_NAME, None) for finder in later if hasattr(finder, "find_spec"))
        return any(spec and spec.origin for spec in specs)


class _Loader(SourceFileLoader):
    def __init__(self, kept: dict[str, ModuleType]) -> None:
        super().__init__(_NAME, _SOURCE)
        self._kept = kept

    def exec_module(self, module: ModuleType) -> None:
        if self._kept:
            sys.modules.update(self._kept)
        else:
            super().exec_module(module)
        self._hide_after_the_import()

    def _hide_after_the_import(self) -> None:
        """Python has no hook for the end of an import, so this waits for the first call that is not part of it."""
        set_hook: Any = sys.setprofile if sys.getprofile() is None else sys.settrace
        before = sys.gettrace() if sys.getprofile() else None

        def on_event(frame: FrameType, event: str, argument: object) -> None:
            if event == "call" and not _is_being_imported():
                set_hook(before)
                self._kept.update(take_out_modules())

        set_hook(on_event)


def _is_being_imported() -> bool:
    """Whether any thread is importing a part of the stand-in. Python then needs the package in `sys.modules`.

    It must leave no generator to the garbage collector. Closing one is a call, which would come here and leave more.
    """
    for top in sys._current_frames().values():
        for frame, _ in walk_stack(top):
            is_import = frame.f_code.co_filename == "<frozen importlib._bootstrap>"
            if is_import and str(frame.f_locals.get("name")).startswith(_NAME):
                return True
    return False
