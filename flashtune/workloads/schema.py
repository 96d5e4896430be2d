"""The keys of flashtune.yaml. docs/workloads.md describes them. A validator raises LineError at the first fault."""

import difflib
import functools
import unicodedata
from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, ValidationInfo, model_validator

from . import values
from .document import Keys, LineError, Node, Text, as_list
from .expand import MAX_PROBLEMS, TOO_MANY

WINDOW_HINT = "window is a number of keys, or none; for a {left, right} pair write {left: 1023, right: 0}"


def _text(node: Node, info: ValidationInfo) -> str:
    if not isinstance(node, Text):
        raise LineError(node, f"{info.field_name} must be a single value, not a list or a mapping")
    return str(node)


def _parsed(parse: Callable[[str], Any]) -> PlainValidator:
    parse = functools.lru_cache(MAX_PROBLEMS)(parse)  # aliases may repeat a long list

    def validate(node: Text, info: ValidationInfo) -> Any:
        try:
            return parse(unicodedata.normalize("NFKC", _text(node, info)))
        except ValueError as error:
            raise LineError(node, f"{info.field_name} is {node[:60]!r}; {error}") from None

    return PlainValidator(validate)


def _refuse_thousands(key: str | None, items: list[Any]) -> None:
    """YAML reads [1024, 8,192] as three numbers. [64,128] is fine."""
    pairs = list(pairwise(item for item in items if isinstance(item, Text)))
    tight = [(a, b) for a, b in pairs if b.start == a.start + len(a) + 1]
    for a, b in tight:
        if len(a) <= 3 and len(b) == 3 and (a + b).isdecimal():
            joined = int(a + b)
            is_likely = joined.bit_count() == 1 or len(tight) < len(pairs) or int(a) < 16
            if b[0] == "0" or (is_likely and key in ("seq_len", "q_len", "window")):
                fix = f"write {joined} for one number, or `{a}, {b}` with a space for two"
                raise LineError(a, f"{key} has {a},{b}; {fix}")


def _one_or_more(node: Node, info: ValidationInfo) -> list[Any]:
    if not (items := as_list(node)):
        raise LineError(node, f"{info.field_name} is an empty list; give a value, or remove the line")
    if len(items) > MAX_PROBLEMS:
        raise LineError(node, TOO_MANY)
    _refuse_thousands(info.field_name, items)
    return items


Item = TypeVar("Item")
Many = Annotated[list[Item], BeforeValidator(_one_or_more)]
Name = Annotated[str, PlainValidator(_text)]
Count = Annotated[int, _parsed(values.count)]
Amount = Annotated[float, _parsed(values.amount)]
Switch = Annotated[bool, _parsed(values.switch)]


class _Section(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, node: Node) -> Keys:
        what, known = cls.model_config["title"], list(cls.model_fields)
        if not isinstance(node, Keys):
            raise LineError(node, f"{what} must be `key: value` lines, with keys such as {', '.join(known[:3])}")
        for key in node:
            if key not in known:
                close = difflib.get_close_matches(str(key), known, 1, 0.55)
                fix = f"did you mean {close[0]}?" if close else f"expected one of {', '.join(known)}"
                raise LineError(key, f"unknown key {key!r} in {what}; {fix}")
        return node


class _Sides(_Section, title="window"):
    left: Annotated[int, _parsed(values.window_side)] = -1
    right: Annotated[int, _parsed(values.window_side)] = -1


def _window(node: Any) -> int | tuple[int, int]:
    if isinstance(node, Keys):
        sides = _Sides.model_validate(node)
        return sides.left, sides.right
    try:
        return values.count_or_off(unicodedata.normalize("NFKC", node))
    except (ValueError, TypeError):
        raise LineError(node, WINDOW_HINT) from None


def _refuse_pair(node: Any) -> Any:
    """[256, 256] and [255, 0] are flash-attn's pairs more likely than two windows."""
    if isinstance(node, list) and len(node) == 2:
        first, second = map(_window, node)
        if node[1] == "0" or (isinstance(first, int) and first > 0 and first == second):
            raise LineError(node[0], WINDOW_HINT)
    return node


class _Block(_Section, title="block_size"):
    queries: Count = 128
    keys: Count = 128


def _block_size(node: Any) -> tuple[int, int]:
    if isinstance(node, Keys):
        block = _Block.model_validate(node)
        return block.queries, block.keys
    try:
        size = values.count_or_off(unicodedata.normalize("NFKC", node))
    except (ValueError, TypeError):
        raise LineError(node, "block_size is a number, none, or {queries: 128, keys: 64}") from None
    return size, size


class Workload(_Section, title="a workload"):
    """A key that is not set takes the model's value, or else its default from `expand`."""

    name: Name | None = None
    model: Name | None = None
    batch: Many[Count] | None = None
    heads: Many[Count] | None = None
    kv_heads: Many[Count] | None = None
    head_dim: Many[Count] | None = None
    v_dim: Many[Count] | None = None
    seq_len: Many[Count] | None = None
    q_len: Many[Count] | None = None
    causal: Many[Switch] | None = None
    alibi: Many[Switch] | None = None
    sinks: Many[Switch] | None = None
    varlen: Many[Switch] | None = None
    fp8_cache: Many[Switch] | None = None
    deterministic: Many[Switch] | None = None
    dropout: Many[Amount] | None = None
    softcap: Many[Amount] | None = None
    window: Annotated[Many[Annotated[Any, PlainValidator(_window)]], BeforeValidator(_refuse_pair)] | None = None
    page_size: Many[Annotated[int, _parsed(values.count_or_off)]] | None = None
    passes: Many[Annotated[str, _parsed(values.pass_name)]] | None = None
    dtype: Many[Annotated[str, _parsed(values.dtype)]] | None = None
    mask: Many[Annotated[str, _parsed(values.mask)]] | None = None
    score_mod: Many[Annotated[str, _parsed(functools.partial(values.formula, is_mask=False))]] | None = None
    mask_mod: Many[Annotated[str, _parsed(functools.partial(values.formula, is_mask=True))]] | None = None
    block_size: Many[Annotated[Any, PlainValidator(_block_size)]] | None = None
    density: Many[Amount] | None = None
    draft: Many[Switch] | None = None
    topk: Many[Annotated[int, _parsed(values.count_or_off)]] | None = None
    topk_block: Many[Count] | None = None
    topk_per_head: Many[Switch] | None = None
    k_is_v: Many[Switch] | None = None
    overlap: Many[Amount] | None = None
    indexer: Many[Switch] | None = None
    compress_ratio: Many[Count] | None = None
    local_blocks: Many[Annotated[int, _parsed(values.count_or_off)]] | None = None
    step: Many[Annotated[Any, _parsed(values.step)]] | None = None
    shared: Many[Annotated[Any, _parsed(values.prefixes)]] | None = None


class Tune(_Section, title="tune"):
    budget: Annotated[float | None, _parsed(values.duration)] = None
    exhaustive: Switch = False


class WorkloadFile(_Section, title="the file"):
    workloads: Any = None  # one Workload, or a list of them
    tune: Tune = Field(default_factory=Tune.model_construct)
