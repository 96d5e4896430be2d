"""Starts the program, and passes on its signals and its exit status."""

import os
import subprocess
from pathlib import Path

from ..core.errors import FlashtuneError
from .signals import Relay

_STARTUP = Path(__file__).resolve().parent / "startup"


def run_program(command: list[str], variables: list[str], folder: Path, output_to_stderr: bool = False) -> int:
    """Returns the exit status as a shell would give it. The logs are left in `folder`."""
    paths = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths} | dict.fromkeys(variables, str(folder))
    with Relay() as relay:
        try:
            # Python's own descriptors are not inheritable, so the program gets just those that this process was given.
            stdout = 2 if output_to_stderr else None
            program = subprocess.Popen(command, env=environment, stdout=stdout, close_fds=False)
        except OSError as error:
            hint = f"; try `python {command[0]}` as the command" if command[0].endswith(".py") else ""
            raise FlashtuneError(f"cannot run {command[0]}: {error.strerror}{hint}") from None
        relay.pass_on_to(program, command)
        status = program.wait()
    return status if status >= 0 else 128 - status
