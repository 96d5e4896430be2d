"""Reads the workloads that the command line or flashtune.yaml asks for."""

import functools
from pathlib import Path
from typing import Any

from ..core.errors import FlashtuneError, UsageError
from .document import Keys, LineError, Text, as_list, parse
from .expand import Workloads, built_in
from .models import Model
from .schema import WINDOW_HINT, Workload, WorkloadFile
from .text import read_text

FILE_NAME = "flashtune.yaml"
_NOT_UNICODE = "is not UTF-8, so its letters outside ASCII may be misread"


def choose_workloads(config: Path | None, models: list[str], quick: bool) -> Workloads:
    """What the command line's options ask for; or else the current folder's file; or else the built-in workloads."""
    if (config is not None) + bool(models) + quick > 1:
        raise UsageError("--config, --model and --quick each say what to run; pass only one")
    if config or (not models and not quick and Path(FILE_NAME).exists()):
        return read_workloads(config or Path(FILE_NAME))
    workloads = Workloads(", ".join(models)) if models else built_in(quick)
    for name in models:
        try:
            workloads.add(name, *Model(name, Path(), workloads.notes).settings({}))
        except ValueError as error:
            raise FlashtuneError(f"model {name!r}: {error}") from None
    return workloads


def read_workloads(path: Path) -> Workloads:
    text, is_unicode = read_text(path, max_mib=1)
    doubts: list[LineError] = []
    try:
        workloads = _read(path, parse(text, doubts), doubts)
    except LineError as error:
        raise FlashtuneError(f"{path}, {error}" + ("" if is_unicode else f". The file {_NOT_UNICODE}")) from None
    workloads.notes += [f"{path}, {doubt}" for doubt in doubts]
    if not is_unicode and not all(name.isascii() for name in workloads.problems.values()):
        workloads.notes.append(f"{path} {_NOT_UNICODE}; Windows-1252 was assumed")
    return workloads


def _held_anchors(node: Any) -> list[Any]:
    """The anchored values within a node, if it holds nothing else."""
    if node.is_anchored or isinstance(node, Text):
        return [node] if node.is_anchored else []
    held = [_held_anchors(child) for child in (node.values() if isinstance(node, Keys) else node)]
    return [anchored for each in held for anchored in each] if all(held) else []


def _read(path: Path, root: Any, doubts: list[LineError]) -> Workloads:
    if isinstance(root, Keys) and "model_type" in root:
        raise LineError(root, "this is a model's config.json; pass it with --model")
    for key in list(root) if isinstance(root, Keys) else ():
        if key not in ("workloads", "tune") and (anchors := _held_anchors(root[key])):
            del root[key]
            if not any(anchor.is_aliased for anchor in anchors):
                doubts.append(LineError(key, f"{key} has no effect, since no alias uses it"))
    file = WorkloadFile.model_validate(root)
    if not file.workloads:
        raise LineError(root.get("workloads", root), "there is no workload; list at least one under `workloads:`")

    workloads = Workloads(str(path), budget_s=file.tune.budget, exhaustive=file.tune.exhaustive)
    model_named = functools.cache(lambda name: Model(name, path.parent, workloads.notes))
    for number, keys in enumerate(as_list(file.workloads), 1):
        workload = Workload.model_validate(keys)  # one at a time, so that the first fault ends a long file
        name = workload.name or workload.model or f"workload {number}"
        own = {str(key): getattr(workload, key) for key in keys if key not in ("name", "model")}
        if [isinstance(size, int) and size > 0 for size in workload.window or ()] == [True, True]:
            doubts.append(LineError(keys["window"], f"read as two windows; {WINDOW_HINT}"))
        needed = ("heads", "head_dim") if workload.step else ("heads", "head_dim", "seq_len")
        if not workload.model and (missing := [key for key in needed if key not in own]):
            raise LineError(keys, f"this workload needs {' and '.join(missing)}, or a `model:` to take them from")
        try:
            workloads.add(name, *(model_named(workload.model).settings(own) if workload.model else [own]))
        except FlashtuneError as error:
            raise LineError(keys["model"], str(error)) from None
        except ValueError as error:
            blamed = (keys[key] for key in ("kv_heads", *own) if key in own and key in str(error))
            raise LineError(next(blamed, keys), f"{name}: {error}") from None
    return workloads
