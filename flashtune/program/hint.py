"""Names `--flash-attn` when a process of the program ends for want of flash-attn."""

import re
import sys
import traceback

_NAMED = re.compile(r"(?<![/\w])flash.?att(n|ention)", re.IGNORECASE)  # A path or a longer name does not count.
_MISSING = re.compile(r"(Import|ModuleNotFound|PackageNotFound|Name|Attribute|Assertion)Error|install|available")
_ADVICE = {
    "auto": "`flashtune run --flash-attn all` shows the stand-in to every library, with FlashAttention-3's names",
    "all": "The stand-in lacks some of it, and `flashtune run --flash-attn auto` hides it from those that only probe",
    "none": "`flashtune run --flash-attn auto` or `--flash-attn all` offers a stand-in",
}


def name_the_flag(mode: str) -> None:
    """Python leaves the exception that ended the process in `sys.last_value`."""
    error, texts = getattr(sys, "last_value", None), list[str]()
    while error is not None and len(texts) < 10:
        lines = [frame.line for frame in traceback.extract_tb(error.__traceback__)[-1:]]
        texts.append(f"{type(error).__name__} {error} {lines if isinstance(error, AssertionError) else ''}")
        error = error.__cause__ or error.__context__
    if any(_NAMED.search(text) and _MISSING.search(text) for text in texts):
        print(f"flashtune: the program seems to need flash-attn. {_ADVICE[mode]}.", file=sys.stderr)
