"""Profiles as JSON, format 1 (docs/profiles.md). Reading checks every field and runs no code."""

import json
import math
from dataclasses import MISSING, asdict, fields
from typing import Any

from ..core.device import Device
from ..core.errors import FlashtuneError
from ..core.kernel import Choice
from ..core.problem import Problem
from ..core.profile import Entry, Profile

FORMAT = 1


class DamagedError(FlashtuneError):
    """The text is not a profile."""


class LaterFormatError(FlashtuneError):
    """The profile was written by a later flashtune."""


def problem_to_json(problem: Problem) -> dict[str, Any]:
    """Features that are off are left out."""
    changed = (field for field in fields(Problem) if getattr(problem, field.name) != field.default)
    return {field.name.rstrip("_"): getattr(problem, field.name) for field in changed}


def entry_to_json(entry: Entry) -> dict[str, Any]:
    return {
        "problem": problem_to_json(entry.problem),
        "kernel": entry.choice.kernel,
        "config": dict(entry.choice.settings),
        "time_us": round(entry.time_us, 2),
        "untuned_us": round(entry.untuned_us, 2),
        "source": "measured" if entry.measured else "estimated",
        "exhaustive": entry.exhaustive,
        "torch": entry.torch,
        "triton": entry.triton,
        "source_hash": entry.source_hash,
        "tuned_at": entry.tuned_at,
    } | ({"rejected": entry.rejected} if entry.rejected else {})


def dumps(profile: Profile) -> str:
    """One entry a line, so that a changed profile makes a readable diff."""
    entries = ",\n".join("    " + json.dumps(entry_to_json(entry)) for entry in profile.entries)
    device = json.dumps(asdict(profile.device))
    return f'{{\n  "format": {FORMAT},\n  "device": {device},\n  "entries": [\n{entries}\n  ]\n}}\n'


def loads(text: str | bytes) -> Profile:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"it is not JSON ({error})" if text.strip() else "it is empty") from None
    version = _take(data, "format", int)
    if version > FORMAT:
        raise LaterFormatError(f"it has format {version}, and this flashtune reads up to {FORMAT}; upgrade flashtune")
    if version < 1:
        raise DamagedError(f"there is no format {version}")
    device = _record(Device, _take(data, "device", dict))
    return Profile(device, tuple(map(_entry, _take(data, "entries", list))))


def _take(data: Any, name: str, kind: Any) -> Any:
    value: Any = data.get(name) if isinstance(data, dict) else None
    if kind is float and type(value) is int and abs(value) < 2**53:
        value = float(value)
    if kind == tuple[int, int]:
        if type(value) is list and [type(member) for member in value] == [int, int]:
            return tuple(value)
    elif type(value) is kind and (kind is not float or math.isfinite(value)):
        return value
    raise DamagedError(f"its field {name!r} is missing or has the wrong type")


def _record(kind: Any, data: dict[str, Any]) -> Any:
    known = {field.name.rstrip("_"): field for field in fields(kind)}
    if unknown := data.keys() - known.keys():
        raise DamagedError(f"it has the unknown field {min(unknown)!r}")
    given = {key: field for key, field in known.items() if key in data or field.default is MISSING}
    return kind(**{field.name: _take(data, key, field.type) for key, field in given.items()})


def problem_from_json(data: dict[str, Any]) -> Problem:
    problem = _record(Problem, data)
    if flaw := problem.flaw():
        raise DamagedError(f"it holds an impossible problem: {flaw}")
    return problem


def _entry(data: Any) -> Entry:
    config, source = _take(data, "config", dict), _take(data, "source", str)
    if source not in ("measured", "estimated") or not all(type(value) in (int, bool, str) for value in config.values()):
        raise DamagedError("an entry has an impossible source or config")
    return Entry(
        problem=problem_from_json(_take(data, "problem", dict)),
        choice=Choice.from_dict(_take(data, "kernel", str), config),
        measured=source == "measured",
        exhaustive=data.get("exhaustive") is True,
        rejected=tuple(map(str, _take(data, "rejected", list))) if "rejected" in data else (),
        **{name: _take(data, name, float) for name in ("time_us", "untuned_us")},
        **{name: _take(data, name, str) for name in ("torch", "triton", "source_hash", "tuned_at")},
    )
