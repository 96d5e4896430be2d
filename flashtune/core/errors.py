"""Errors and warnings that are meant for the user's eyes."""

import warnings
from typing import NamedTuple


class FlashtuneError(RuntimeError):
    """A failure whose message says what was wrong and what to do. The command line prints it and exits with 1."""


class UsageError(FlashtuneError):
    """A wrong option value. The command line exits with 2."""


class HostError(FlashtuneError):
    """The machine kept a kernel from compiling, as a full disk does. It says nothing about the kernel."""


class FlashtuneWarning(UserWarning):
    """Something was passed over, and the results are still right."""


class Violation(NamedTuple):
    """A rule that a problem breaks."""

    field: str  # of `Problem`: the one to change
    message: str


_said: set[str] = set()


def warn_once(subject: str, message: str) -> None:
    """Warn, unless this process has already warned about `subject`."""
    if subject not in _said:
        _said.add(subject)
        warnings.warn(message, FlashtuneWarning, stacklevel=2)


def brief(error: BaseException) -> str:
    """The root cause of an error in one line. Triton's messages quote source code first and the cause last."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    return f"{type(error).__name__}: {lines[-1] if lines[0].startswith('at ') else lines[0]}"[:300]
