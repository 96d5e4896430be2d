"""Values as people type them. Each parser raises ValueError with what it expected."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal

from ..core.prefixes import Prefixes
from ..core.problem import ALL_PASSES, FP8, MASKS, Step
from ..formulas.graph import FLOATS, apply
from ..formulas.text import formula_refusal, parse, text_of

_OFF = ("false", "no", "n", "off", "0", "none", "null")
_DTYPES: dict[str, tuple[str, ...]] = {
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float32": ("fp32", "f32", "float"),
}
_DTYPES[FP8] = "fp8", "float8", "e4m3"


def count(text: str) -> int:
    """`k` is 1,024 and `M` is 1,024², as is the custom for lengths."""
    if re.fullmatch(r"\d{1,3}([,. ']\d{3})+", text):
        raise ValueError(f"write {re.sub(r'[^0-9]', '', text)} with no separator, or a list as [a, b]")
    match = re.fullmatch(r"\+?(\d{1,18}(?:\.\d{1,18})?(?:e\+?\d)?) ?(k|m|)", text.lower().replace("_", ""))
    value = Decimal(match[1]) * {"": 1, "k": 2**10, "m": 2**20}[match[2]] if match else Decimal(0)
    if not 0 < value < 2**31 or value != int(value):
        raise ValueError("expected a whole number from 1 to 2^31 - 1, such as 2048 or 8k; a list is written [a, b]")
    return int(value)


def count_or_off(text: str) -> int:
    return 0 if text.lower() in _OFF else count(text)


def window_side(text: str) -> int:
    return -1 if text == "-1" else 0 if text == "0" else count(text)


def amount(text: str) -> float:
    if text.lower() in _OFF:
        return 0.0
    if not re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?( ?%)?", text.lower()):
        raise ValueError("expected a number that is not negative, such as 0.1")
    return float(text.rstrip(" %")) / (100 if text.endswith("%") else 1)


def switch(text: str) -> bool:
    if text.lower() not in (*_OFF, "true", "yes", "y", "on", "1"):
        raise ValueError("expected true or false")
    return text.lower() not in _OFF


def one_of(spellings: Mapping[str, tuple[str, ...]]) -> Callable[[str], str]:
    def read(text: str) -> str:
        for name, others in spellings.items():
            if text.lower().removeprefix("torch.") in (name, *others):
                return name
        raise ValueError(f"expected one of {', '.join(spellings)}")

    return read


dtype = one_of(_DTYPES)
pass_name = one_of(dict(zip(ALL_PASSES, (("fwd",), ("bwd",), (), (), ("double-backward",)), strict=True)))
mask = one_of(dict(zip(MASKS, (_OFF, ("padding",), ()), strict=True)))


def formula(text: str, is_mask: bool) -> str:
    """As a call's tracing would write it."""
    if text.strip().lower() in ("none", "null", "off"):
        return ""
    if refusal := formula_refusal(text, is_mask):
        raise ValueError(refusal)
    root = parse(text)
    written = text_of(root if is_mask or root.dtype in FLOATS else apply("float32", root))[0]
    return "" if written == "score" else written


def step(text: str) -> Step:
    """As in `1 x 2k:4k + 63 x 1:4k`. A kind of sequence with no count occurs once."""
    kinds = [re.fullmatch(r"(?:([^x×*:]+)[x×*])?([^x×*:]+):([^x×*:]+)", part) for part in text.lower().split("+")]
    if not all(kinds):
        raise ValueError("expected count x queries:keys for each kind of sequence, as in 1 x 2048:4096 + 63 x 1:4096")
    return tuple(tuple(count((part or "1").strip()) for part in kind.groups()) for kind in kinds)  # type: ignore[misc, union-attr]


def prefixes(text: str) -> Prefixes:
    """As in `64 x 1k + 8 x 4k`."""
    if text.strip().lower() in _OFF:
        return ()
    levels = [re.split("[x×*]", part) for part in text.lower().split("+")]
    if any(len(level) != 2 for level in levels):
        raise ValueError("expected sequences x keys for each level of groups, as in 64 x 1024 + 8 x 4096")
    return tuple((count(size.strip()), count(keys.strip())) for size, keys in levels)


def duration(text: str) -> float:
    """In seconds, which is also the unit of a bare number."""
    part = r"(\d{1,9}(?:\.\d+)?) ?(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?|$) ?"
    text = text.strip().lower()
    parts = re.findall(part, text) if re.fullmatch(f"(?:{part}){{1,3}}", text) else []
    seconds = sum(float(number) * {"h": 3600, "m": 60}.get(unit[:1], 1) for number, unit in parts)
    if seconds <= 0:
        raise ValueError("expected a time such as 90s, 5m or 1h30m")
    return seconds
