"""Profiles as JSON, format 3 (docs/profiles.md). Older ones have fewer fields. Reading checks each, and runs no code.

The schema is written for pydantic's core, since pydantic itself would add 0.1 s to a process's first call.
"""

import functools
import json
from collections.abc import Callable
from dataclasses import MISSING, asdict, fields
from typing import Any

from pydantic_core import SchemaValidator, ValidationError
from pydantic_core import core_schema as schema

from ..core.device import Device
from ..core.errors import FlashtuneError
from ..core.kernel import Choice
from ..core.prefixes import Prefixes
from ..core.problem import Problem, Step
from ..core.profile import Entry, Profile
from .migration import migrate_config

FORMAT = 3

_JSON_NAMES = {"pass_": "pass", "measured": "source"}
_INT, _BOOL, _STR = schema.int_schema(strict=True), schema.bool_schema(strict=True), schema.str_schema()
_FLOAT = schema.float_schema(strict=True, allow_inf_nan=False)
_SCHEMAS: dict[Any, Any] = {
    int: _INT,
    bool: _BOOL,
    str: _STR,
    float: _FLOAT,
    tuple[int, int]: schema.tuple_schema([_INT, _INT]),
    Step: schema.tuple_schema([schema.tuple_schema([_INT] * 3)], variadic_item_index=0),
    Prefixes: schema.tuple_schema([schema.tuple_schema([_INT] * 2)], variadic_item_index=0),
    tuple[str, ...]: schema.tuple_schema([_STR], variadic_item_index=0),
    tuple[tuple[str, float], ...]: schema.tuple_schema([schema.tuple_schema([_STR, _FLOAT])], variadic_item_index=0),
}


class DamagedError(FlashtuneError):
    """The text is not a profile."""


def problem_to_json(problem: Problem) -> dict[str, Any]:
    """Features that are off are left out."""
    changed = (field for field in fields(Problem) if getattr(problem, field.name) != field.default)
    return {_JSON_NAMES.get(field.name, field.name): getattr(problem, field.name) for field in changed}


def entry_to_json(entry: Entry) -> dict[str, Any]:
    return {
        "problem": problem_to_json(entry.problem),
        "kernel": entry.choice.kernel,
        "config": dict(entry.choice.settings),
        "time_us": round(entry.time_us, 2),
        "untuned_us": round(entry.untuned_us, 2),
        "source": "measured" if entry.measured else "estimated",
        **{name: getattr(entry, name) for name in ("exhaustive", "torch", "triton", "source_hash", "tuned_at")},
        **({"rejected": entry.rejected} if entry.rejected else {}),
        **({"pytorch_us": round(entry.pytorch_us, 2)} if entry.pytorch_us else {}),
        **({"trials": entry.trials} if entry.trials else {}),
    }


def dumps(profile: Profile) -> str:
    """One entry a line, so that a changed profile makes a readable diff."""
    entries = ",\n".join("    " + json.dumps(entry_to_json(entry)) for entry in profile.entries)
    device = json.dumps(asdict(profile.device))
    return f'{{\n  "format": {FORMAT},\n  "device": {device},\n  "entries": [\n{entries}\n  ]\n}}\n'


def _record(kind: Any, build: Callable[..., Any], extra: Any = "forbid", **own: Any) -> Any:
    """The schema of an object with the plain fields of the dataclass `kind`, and with `own`. `build` gets them all."""
    plain = {field.name: _SCHEMAS[field.type] for field in fields(kind) if field.type in _SCHEMAS}
    optional = {field.name for field in fields(kind) if field.default is not MISSING} - own.keys()
    members = {
        name: schema.typed_dict_field(member, required=name not in optional, validation_alias=_JSON_NAMES.get(name))
        for name, member in (plain | own).items()
    }
    checked = schema.typed_dict_schema(members, extra_behavior=extra)
    return schema.no_info_after_validator_function(lambda values: build(**values), checked)


def _problem(**values: Any) -> Problem:
    if refusal := (problem := Problem(**values)).refusal():
        raise ValueError(refusal)
    return problem


@functools.cache
def _reader(is_format_1: bool) -> SchemaValidator:
    def build_entry(kernel: str, config: dict[str, Any], measured: str, **values: Any) -> Entry:
        choice = Choice.from_dict(kernel, migrate_config(kernel, config) if is_format_1 else config)
        return Entry(choice=choice, measured=measured == "measured", **values)

    # An unknown field of a problem might be a feature, and the entry then be taken for another problem's.
    problem, source = _record(Problem, _problem), schema.literal_schema(["measured", "estimated"])
    config = schema.dict_schema(_STR, schema.union_schema([_INT, _BOOL, _STR]))
    entry = _record(Entry, build_entry, "ignore", problem=problem, kernel=_STR, config=config, measured=source)
    version, device, entries = schema.int_schema(strict=True, ge=1), _record(Device, Device), schema.list_schema(entry)
    return SchemaValidator(_record(Profile, dict, "ignore", format=version, device=device, entries=entries))


def loads(text: str | bytes) -> Profile:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"it is not JSON ({error})" if text.strip() else "it is empty") from None
    version = data.get("format") if isinstance(data, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise FlashtuneError(f"it has format {version}, and this flashtune reads up to {FORMAT}; upgrade flashtune")
    try:
        profile = _reader(version == 1).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
        raise DamagedError(f"{place or 'the top level'}: {first['msg']}; correct that, or tune again") from None
    return Profile(profile["device"], tuple(profile["entries"]))
