"""Starts the program, and passes on its signals and its exit status."""

import os
import signal
import subprocess
from pathlib import Path

from ..core.errors import FlashtuneError

_STARTUP = Path(__file__).resolve().parent / "startup"


def run_program(command: list[str], variables: list[str], folder: Path, output_to_stderr: bool = False) -> int:
    """Returns the exit status as a shell would give it. The logs are left in `folder`."""
    paths = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths} | dict.fromkeys(variables, str(folder))
    try:
        program = subprocess.Popen(command, env=environment, stdout=2 if output_to_stderr else None)
    except OSError as error:
        hint = f"; try `python {command[0]}` as the command" if command[0].endswith(".py") else ""
        raise FlashtuneError(f"cannot run {command[0]}: {error.strerror}{hint}") from None
    # The terminal sends Ctrl-C to the program too. Either way its calls so far are still reported.
    before = {
        signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: program.terminate()),
    }
    try:
        status = program.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status
