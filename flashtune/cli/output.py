"""Results go to stdout; progress and warnings to stderr. Everything is printed as text, never as markup."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # rich is imported on first use, so that `--help` is quick
    from rich.console import Console

_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_NUMERIC = re.compile(r"[\d,.]+ ?[×%]?|")


def _printable(value: object) -> str:
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", str(value))


def console(stderr: bool = False) -> "Console":
    """Into a pipe or a file, nothing is wrapped."""
    from rich.console import Console

    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 400
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def say(text: str = "", style: str = "", stderr: bool = False) -> None:
    if style:
        console(stderr).out(_printable(text), style=style)
    else:  # rich takes a second over a long listing
        print(_printable(text), file=sys.stderr if stderr else sys.stdout, flush=True)


def remark(text: str, style: str = "") -> None:
    say(text, style, stderr=True)


def warn(text: str) -> None:
    remark(f"warning: {text}", "yellow")


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], widest: int | None = None) -> None:
    """Columns of numbers are set flush right."""
    from rich import box
    from rich.table import Table

    cells = [[_printable(cell) for cell in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, header in enumerate(headers):
        numeric = all(_NUMERIC.fullmatch(row[number]) for row in cells)
        table.add_column(header, justify="right" if numeric else "left", overflow="fold", no_wrap=numeric)
    for row in cells:
        table.add_row(*row)
    console().print(table, width=widest)


def figure(value: float | None, digits: int = 0, unit: str = "") -> str:
    return "" if value is None else f"{value:,.{digits}f}{unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size(count: float | None) -> str:
    if count is None:
        return ""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[str], None]]:
    """A bar on a terminal, and a line for each step anywhere."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    stderr, columns = console(stderr=True), (title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=stderr, transient=True, redirect_stdout=False, disable=not stderr.is_terminal)
    task = bar.add_task(title, total=total)

    def advance(line: str) -> None:
        bar.advance(task)
        stderr.print(_printable(f"[{bar.tasks[0].completed:.0f}/{total}] {line}"), style="dim", soft_wrap=True)

    with bar:
        yield advance
