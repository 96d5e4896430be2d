"""flashtune's imports run in one direction, those inside functions too."""

import ast
import functools
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# Each may import only those before it. The package itself gives them no more than its version.
ORDER = """
_importing formulas core worker compiler kernels hardware store cpu runtime ops api intercept distributed program
integrations.flash_attn integrations.transformers integrations.switch hf explanation integrations.vllm
measure workloads bench tune trace cli __main__
""".split()


def that_run(node):
    """All nodes of a tree, but for those that only a type checker reads."""
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield node
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):
                yield from that_run(child)


@functools.cache
def imports():
    """By module, the modules of flashtune that it imports."""
    files = {}
    for folder, package in (("flashtune", "flashtune"), ("kernels", "flashtune.kernels")):
        for path in (ROOT / folder).rglob("*.py"):
            name = ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts])
            files[name.removesuffix(".__init__")] = path, name.rpartition(".")[0]
    found = {module: set() for module in files}
    for module, (path, package) in files.items():
        for node in that_run(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                found[module].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                names = (f"{base}.{alias.name}" for alias in node.names if alias.name != "__version__")
                found[module].update(name if name in files else base for name in names)
    return {module: (targets & files.keys()) - {module} for module, targets in found.items()}


def place(module):
    """The package itself comes last, since it hands out everything."""
    places = [n for n, name in enumerate(ORDER) if f"{module}.".startswith(f"flashtune.{name}.")]
    assert places or module in ("flashtune", "flashtune.integrations"), f"add {module} to ORDER"
    return places[0] if places else len(ORDER)


def test_packages_import_in_one_direction():
    pairs = [(module, target) for module, targets in imports().items() for target in targets]
    assert len(pairs) > 500
    assert [(module, target) for module, target in pairs if place(target) > place(module)] == []


def test_no_files_import_each_other():
    order = list(TopologicalSorter(imports()).static_order())  # It raises an error that names the circle.
    assert len(order) == len(imports())
