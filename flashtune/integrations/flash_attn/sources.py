"""Reads from a Python file what it imports, and which parts of flash-attn it uses."""

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from .modules import STAND_IN

# flash-attn's compiled extensions are packages of their own.
_EXTENSIONS = {"flash_attn_2_cuda", "flash_attn_cuda", "dropout_layer_norm", "fused_dense_lib", "xentropy_cuda_lib"}
_IMPORT_ERRORS = re.compile(r"ImportError|ModuleNotFoundError|Exception\b")


class Source:
    def __init__(self, file: str, text: str) -> None:
        self.import_lines: set[int] = set()
        self.guarded_lines: set[int] = set()  # An ImportError on one of these is caught.
        self._folder, self._imports = Path(file).parent, set[tuple[int, str]]()
        try:
            nodes = list(ast.walk(ast.parse(text)))
        except (SyntaxError, ValueError):
            nodes = []
        probes, aliases, used = set[ast.AST](), dict[str, str](), set[str]()
        for node in nodes:
            if body := _guarded_body(node):
                probes.add(body[0])
                self.guarded_lines.update(_lines(body[0], body[-1]))
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                self.import_lines.update(_lines(node, node))
                level, module = getattr(node, "level", 0), getattr(node, "module", None)
                for alias in node.names:
                    name = f"{module}.{alias.name}" if module else alias.name
                    self._imports.add((level, name))
                    if not level and (module or alias.asname):
                        aliases[alias.asname or alias.name] = name
                    if not level and node not in probes:  # If a probe fails, the program knows what to do.
                        used.add(name)
        if "flash_attn" in text:
            used.update(_other_uses(nodes, aliases))
        self.needs_more = any(map(_is_lacking, used))

    def imported_files(self, folders: list[Path]) -> Iterator[str]:
        """The files that it imports from `folders`, and those that its relative imports name."""
        for level, name in self._imports:
            for folder in [self._folder.joinpath(*[".."] * (level - 1)).resolve()] if level else folders:
                yield from map(str, _files_along(folder, name.split(".")))


@functools.cache
def read_source(file: str) -> Source:
    is_command = file == "<string>" and sys.argv[:1] == ["-c"]
    return Source(file, sys.orig_argv[-len(sys.argv)] if is_command else "".join(linecache.getlines(file)))


def _lines(first: ast.stmt, last: ast.stmt) -> range:
    return range(first.lineno, (last.end_lineno or last.lineno) + 1)


def _guarded_body(node: ast.AST) -> list[ast.stmt]:
    """The statements that `node` lets fail on an import, by `except` or by `contextlib.suppress`."""
    if not isinstance(node, (ast.Try, ast.With)):
        return []
    if isinstance(node, ast.With):
        caught = [ast.unparse(item) for item in node.items]
    else:
        handlers = [handler for handler in node.handlers if not isinstance(handler.body[-1], ast.Raise)]
        caught = [ast.unparse(handler.type) if handler.type else "Exception" for handler in handlers]
    return node.body if any(map(_IMPORT_ERRORS.search, caught)) else []


def _other_uses(nodes: list[ast.AST], aliases: dict[str, str]) -> Iterator[str]:
    """The dotted names in attributes, and in calls that import by name."""
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            # The package itself has all of flash-attn's functions, and a variable may share its name.
            if (name := f"{aliases.get(first, first)}.{rest}").count(".") > 1:
                yield name
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            if ast.unparse(node.func).endswith(("import_module", "__import__")):
                yield str(node.args[0].value)


def _files_along(folder: Path, parts: list[str]) -> Iterator[Path]:
    """The packages and the module that a dotted name passes through."""
    for part in parts:
        yield from (file for file in (folder / part / "__init__.py", folder / f"{part}.py") if file.is_file())
        if not (folder := folder / part).is_dir():
            return


def _is_lacking(name: str) -> bool:
    parts = name.split(".")
    if parts[0] != "flash_attn":
        return parts[0] in _EXTENSIONS
    files = list(_files_along(STAND_IN, parts))
    attribute = next(iter(parts[len(files) :]), "*")
    if attribute == "*" or attribute.startswith("__"):
        return False
    module = files[-1] if len(files) > 1 else files[0].with_name("flash_attn_interface.py")
    return attribute not in re.findall(r"\w+", module.read_text())
