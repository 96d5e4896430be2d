"""`run ARGUMENTS` runs the GPU tests and records a whole run that passed. `status` compares the sources with it."""

import hashlib
import json
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RECORD = ROOT / ".ci/gpu-passed.json"
SOURCES = ("flashtune/**/*.py", "kernels/**/*.py", "profiles/*.json")

TOGETHER, ALONE = ("-n", "logical", "--dist", "worksteal", "-m", "not host and not alone"), ("-n", "0", "-m", "alone")
NO_TESTS = 5  # pytest's exit status
# The options that leave no test out, and the variables that do or that change which kernels run.
HARMLESS = re.compile(r"( (-[xqvs]+|-r\w+|-n ?\w+|--(durations|maxfail|tb|color|junitxml|timeout)[= ]\S+))*")
NARROWING = ("PYTEST_ADDOPTS", "FLASHTUNE_TEST_VARIANTS", "FLASHTUNE_KERNELS", "FLASHTUNE_EMULATE", "TRITON_INTERPRET")


def source_hash() -> str:
    """It needs no git. What is reached through a symlink counts once, under its real name."""
    digest = hashlib.sha256()
    for path in sorted({path.resolve() for pattern in SOURCES for path in ROOT.glob(pattern)}):
        content = hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
        digest.update(f"{content} {path.relative_to(ROOT).as_posix()}\n".encode())
    return digest.hexdigest()


def run(arguments: list[str]) -> int | str:
    import torch
    import triton

    if not torch.cuda.is_available():
        return f"{sys.executable} sees no GPU, so every GPU test would skip; `flashtune detect` says why"
    sources, began = source_hash(), time.monotonic()
    rounds = [*TOGETHER, *arguments], [*arguments, *ALONE]
    statuses = [subprocess.run([sys.executable, "-m", "pytest", *words], cwd=ROOT).returncode for words in rounds]
    if status := max((abs(one) for one in statuses if one != NO_TESTS), default=NO_TESTS):
        return status
    if not HARMLESS.fullmatch("".join(f" {word}" for word in arguments)) or any(map(os.environ.get, NARROWING)):
        print("Not recorded: an argument or a variable may have left tests out.")
    elif source_hash() != sources:
        print("Not recorded: the sources changed during the run.")
    else:
        record = {
            "sources": sources,
            "card": torch.cuda.get_device_name(),
            "python": platform.python_version(),
            "torch": torch.__version__,
            "triton": triton.__version__,
            "cuda": torch.version.cuda,
            "seconds": round(time.monotonic() - began),
        }
        RECORD.write_text(json.dumps(record, indent=2) + "\n")
        print(f"Recorded in {RECORD.relative_to(ROOT)}:\n{RECORD.read_text()}")
    return 0


def status() -> str:
    try:
        record = json.loads(RECORD.read_text())
        sources, where = record["sources"], "{card} with torch {torch} and Triton {triton}".format(**record)
    except (OSError, ValueError, KeyError, TypeError):
        return "No run of the GPU tests is on record. Run .ci/gpu on a Hopper card."
    if sources == source_hash():
        return f"These sources passed the GPU tests on {where}."
    return f"The sources have changed since the GPU tests passed on {where}. Run .ci/gpu on a Hopper card."


if __name__ == "__main__":
    if sys.argv[1:2] == ["run"]:
        sys.exit(run(sys.argv[2:]))
    print(status())
