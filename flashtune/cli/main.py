"""The command line. Commands import torch only once they run, so that `--help` is quick."""

import contextlib
import io
import os
import sys
import warnings
from typing import Annotated

import typer

from .. import __version__
from ..core.errors import FlashtuneError, UsageError, brief
from ..integrations import switch
from ..program import SWITCH_VARIABLE
from . import profiles
from .bench import bench
from .compile import compile
from .detect import detect
from .explain import explain
from .output import remark, warn
from .run import run
from .trace import trace
from .tune import tune

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (detect, tune, compile, explain, bench):
    app.command()(command)
for wrapper in (run, trace):
    app.command(context_settings={"allow_interspersed_args": False})(wrapper)
app.add_typer(profiles.app, name="profiles")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"flashtune {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    debug: Annotated[bool, typer.Option("--debug", help="Show a traceback on failure.")] = False,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Exact, fused attention for NVIDIA GPUs, tuned for your card."""


def main() -> None:
    arguments = sys.argv[1:]
    own = (*arguments, "--").index("--")
    debug = "--debug" in arguments[:own]
    if not {"run", "trace"} & set(arguments[:2]):  # it may stand anywhere, but a program's words are its own
        arguments = [word for word in arguments[:own] if word != "--debug"] + arguments[own:]
        if os.environ.pop(SWITCH_VARIABLE, None):  # or flashtune would be timed against itself
            switch.disable()
    warnings.showwarning = lambda message, *_, **__: warn(str(message))
    warnings.filterwarnings("ignore", "Failed to initialize NumPy|Attempting to run cuBLAS|CUDA initialization")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        app(arguments, prog_name="flashtune")
    except Exception as error:
        if debug:
            raise

        known = isinstance(error, FlashtuneError)
        with contextlib.suppress(OSError):
            remark(f"error: {error}" if known else f"error: {brief(error)} (--debug shows where)", "red")
        sys.exit(2 if isinstance(error, UsageError) else 1)
