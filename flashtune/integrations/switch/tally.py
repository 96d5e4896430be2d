"""Counts where calls went. Under `flashtune run`, each process leaves its counts in a file when it ends."""

import atexit
import json
import os
from collections import Counter
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from multiprocessing import util
from pathlib import Path
from typing import Any

from ...program import SWITCH_VARIABLE

OURS = "flashtune"
counts: Counter[str] = Counter()  # by the reason for passing a call on, or OURS
_NOTHING = nullcontext()


def install(undo: ExitStack) -> None:
    if SWITCH_VARIABLE in os.environ:
        from ...runtime import passes

        passes.watchers.append(_count_launch)
        undo.callback(passes.watchers.remove, _count_launch)


def _count_launch(prepared: Any, tensors: dict[str, Any]) -> AbstractContextManager[None]:
    """Counting launches takes in compiled code and the stand-in too."""
    counts[OURS] += "d_out" not in tensors and "new_k" not in tensors
    return _NOTHING


def _write(folder: str) -> None:
    with suppress(OSError):  # the process has outlived `flashtune run`
        Path(folder, f"{os.getpid()}-{os.urandom(4).hex()}").write_text(json.dumps(counts))
    counts.clear()


def read_counts(folder: Path) -> Counter[str]:
    return sum((Counter(json.loads(path.read_text() or "{}")) for path in folder.iterdir()), Counter())


if _folder := os.environ.get(SWITCH_VARIABLE):
    atexit.register(_write, _folder)
    os.register_at_fork(after_in_child=counts.clear)
    # A process that multiprocessing forks skips atexit.
    util.register_after_fork(counts, lambda _: util.Finalize(None, _write, (_folder,), exitpriority=0))
