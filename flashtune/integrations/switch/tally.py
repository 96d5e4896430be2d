"""Under `flashtune run`, each process leaves the counts of its calls in a file when it ends."""

import atexit
import functools
import json
import os
from collections import Counter
from contextlib import ExitStack, suppress
from multiprocessing import util
from pathlib import Path

from ...core.counts import counts
from ...program import SWITCH_VARIABLE


def _write(folder: str) -> None:
    with suppress(OSError):  # the process has outlived `flashtune run`
        Path(folder, f"{os.getpid()}-{os.urandom(4).hex()}").write_text(json.dumps(counts))
    counts.clear()


def read_counts(folder: Path) -> Counter[str]:
    return sum((Counter(json.loads(path.read_text() or "{}")) for path in folder.iterdir()), Counter())


@functools.cache
def report_at_exit(folder: str) -> None:
    atexit.register(_write, folder)
    os.register_at_fork(after_in_child=counts.clear)
    # A process that multiprocessing forks skips atexit. That may be this one, or one that it forks later.
    util.Finalize(None, _write, (folder,), exitpriority=0)
    util.register_after_fork(counts, lambda _: util.Finalize(None, _write, (folder,), exitpriority=0))


def install(undo: ExitStack) -> None:
    if folder := os.environ.get(SWITCH_VARIABLE):
        report_at_exit(folder)
