"""flashtune.yaml. docs/workloads.md describes it."""

from collections.abc import Callable
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any

from yaml import MappingNode, Node, ScalarNode

from ..core.errors import FlashtuneError, UsageError
from . import values
from .expand import DEFAULTS, MOST_PROBLEMS, Settings, Workloads, built_in
from .models import model_settings
from .nodes import LineError, mapping, members, read_root, scalar

FILE_NAME = "flashtune.yaml"
_SIZES = ("batch", "heads", "kv_heads", "head_dim", "v_dim", "seq_len", "q_len")
_PARSERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(_SIZES, values.count),
    **dict.fromkeys(("causal", "alibi", "sinks", "varlen", "fp8_cache", "deterministic"), values.switch),
    **dict.fromkeys(("dropout", "softcap"), values.amount),
    **dict.fromkeys(("window", "page_size"), values.count_or_off),
    "passes": values.pass_name,
    "dtype": values.dtype,
    "mask": values.mask,
}
_WINDOW_HINT = "window is a number of keys, or none; write flash-attn's pair as {left: 1023, right: 0}"


def choose_workloads(config: Path | None, models: list[str], quick: bool) -> Workloads:
    """What the command line's options ask for; or else the current folder's file; or else the built-in workloads."""
    if (config is not None) + bool(models) + quick > 1:
        raise UsageError("--config, --model and --quick each say what to run; pass only one")
    if models:
        workloads = Workloads(", ".join(models))
        for model in models:
            try:
                for settings in model_settings(model, Path()):
                    workloads.add(model, settings)
            except ValueError as error:
                raise FlashtuneError(f"model {model!r}: {error}") from None
        return workloads
    if config is None and (quick or not Path(FILE_NAME).exists()):
        return built_in(quick)
    return read_workloads(config or Path(FILE_NAME))


def read_workloads(path: Path) -> Workloads:
    try:
        return _read(path)
    except LineError as error:
        raise FlashtuneError(f"{path}, line {error.line}: {error}") from None


def _read(path: Path) -> Workloads:
    root = read_root(path)
    top, workloads = mapping(root, "the file", ("workloads", "tune")), Workloads(str(path))
    if "tune" in top:
        tune = mapping(top["tune"], "tune", ("budget", "exhaustive"))
        workloads.budget_s = _value("budget", tune["budget"], values.duration) if "budget" in tune else None
        workloads.exhaustive = "exhaustive" in tune and _value("exhaustive", tune["exhaustive"], values.switch)
    if "workloads" not in top or not members(top["workloads"]):
        raise LineError(top.get("workloads", root), "there is no workload; list at least one under `workloads:`")

    room = MOST_PROBLEMS
    for number, node in enumerate(members(top["workloads"]), 1):
        keys = mapping(node, "a workload", ("name", "model", *_PARSERS))
        named = keys.get("name", keys.get("model"))
        name = f"workload {number}" if named is None else scalar(named, "name")
        for settings in _settings(node, keys, path.parent):
            room -= prod(map(len, {**DEFAULTS, **settings}.values()))
            if room < 0:
                raise LineError(
                    node, f"the lists multiply out past the limit of {MOST_PROBLEMS:,} problems; shorten them"
                )
            try:
                workloads.add(name, settings)
            except ValueError as error:
                blamed = (keys[key] for key in ("kv_heads", *_PARSERS) if key in keys and key in str(error))
                raise LineError(next(blamed, node), f"{name}: {error}") from None
    return workloads


def _settings(node: Node, keys: dict[str, Node], folder: Path) -> list[Settings]:
    own = {key: _values(key, value) for key, value in keys.items() if key in _PARSERS}
    if "model" in keys:
        model = scalar(keys["model"], "model")
        try:
            parts = model_settings(model, folder, own.pop("passes", None))
        except FlashtuneError as error:
            raise LineError(keys["model"], str(error)) from None
        return [{**part, **own} for part in parts]
    if missing := [key for key in ("heads", "head_dim", "seq_len") if key not in own]:
        raise LineError(node, f"this workload needs {' and '.join(missing)}, or a `model:` to take them from")
    return [own]


def _value(key: str, node: Node, parse: Callable[[str], Any]) -> Any:
    if key == "window" and isinstance(node, MappingNode):
        sides = mapping(node, key, ("left", "right"))
        return tuple(_value(side, sides[side], values.reach) if side in sides else -1 for side in ("left", "right"))
    text = scalar(node, key)
    try:
        return parse(text)
    except ValueError as error:
        raise LineError(node, f"{key} is {text[:60]!r}; {_WINDOW_HINT if key == 'window' else error}") from None


def _values(key: str, node: Node) -> list[Any]:
    items = members(node)
    if not items:
        raise LineError(node, f"{key} is an empty list; give a value, or remove the line")
    if key == "window" and len(items) == 2 and items[1].value == "0":
        raise LineError(node, _WINDOW_HINT)
    _refuse_thousands(key, items)
    return list(dict.fromkeys(_value(key, item, _PARSERS[key]) for item in items))


def _refuse_thousands(key: str, items: list[Node]) -> None:
    """YAML reads [1024, 8,192] as three numbers. [64,128] is fine."""
    pairs = list(pairwise(item for item in items if isinstance(item, ScalarNode)))
    tight = [(a, b) for a, b in pairs if b.start_mark.index - a.end_mark.index == 1]
    for a, b in tight:
        digits = a.value + b.value
        if len(a.value) <= 3 and len(b.value) == 3 and digits.isdecimal():
            joined, is_length = int(digits), key in ("seq_len", "q_len", "window")
            if b.value[0] == "0" or (
                is_length and (joined.bit_count() == 1 or len(tight) < len(pairs) or int(a.value) < 16)
            ):
                fix = f"write {joined} for one number, or `{a.value}, {b.value}` with a space for two"
                raise LineError(a, f"{key} has {a.value},{b.value}; {fix}")
