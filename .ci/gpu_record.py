"""`run ARGUMENTS` runs parts of the GPU tests, and records those that pass. `status` compares the sources with that."""

import hashlib
import itertools
import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RECORD = ROOT / ".ci/gpu-passed.json"
sys.path.append(str(ROOT / "tests/support"))
from gpu_run import PARTS  # noqa: E402

TOGETHER, ALONE = ("-n", "logical", "--dist", "worksteal", "-m", "not host and not alone"), ("-n", "0", "-m", "alone")
NO_TESTS = 5  # pytest's exit status
# The options that leave no test out, and the variables that do or that change which kernels run.
HARMLESS = re.compile(r"( (-[xqvs]+|-r\w+|-n ?\w+|--(durations|maxfail|tb|color|junitxml|timeout)[= ]\S+))*")
NARROWING = ("PYTEST_ADDOPTS", "FLASHTUNE_TEST_VARIANTS", "FLASHTUNE_KERNELS", "FLASHTUNE_EMULATE", "TRITON_INTERPRET")

Record = dict[str, dict[str, Any]]  # for each part, the hash of the sources that passed, and the machine


def source_hash(part: str) -> str:
    """It needs no git. What is reached through a symlink counts once, under its real name."""
    digest = hashlib.sha256()
    for path in sorted({path.resolve() for pattern in PARTS[part].sources for path in ROOT.glob(pattern)}):
        content = hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
        digest.update(f"{content} {path.relative_to(ROOT).as_posix()}\n".encode())
    return digest.hexdigest()


def read_record() -> Record:
    """A file that cannot be read, as after a merge conflict, counts as no record."""
    try:
        return {part: entry for part, entry in json.loads(RECORD.read_text()).items() if part in PARTS}
    except (OSError, ValueError):
        return {}


def write_record(record: Record) -> None:
    temporary = RECORD.with_suffix(".tmp")
    temporary.write_text(json.dumps({part: record[part] for part in PARTS if part in record}, indent=2) + "\n")
    temporary.replace(RECORD)


def current_record() -> Record:
    return {part: entry for part, entry in read_record().items() if entry["sources"] == source_hash(part)}


def run(arguments: list[str]) -> int | str:
    import torch
    import triton

    named = list(itertools.takewhile({*PARTS, "all"}.__contains__, arguments))
    arguments = arguments[len(named) :]
    if arguments and arguments[0].isalpha() and not (ROOT / arguments[0]).exists():
        return f"There is no part {arguments[0]!r}; choose from {', '.join(PARTS)} and all"
    if not torch.cuda.is_available():
        return f"{sys.executable} sees no GPU, so every GPU test would skip; `flashtune detect` says why"
    machine = {
        "card": torch.cuda.get_device_name(),
        "capability": "{}.{}".format(*torch.cuda.get_device_capability()),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "cuda": torch.version.cuda,
    }
    is_whole = HARMLESS.fullmatch("".join(f" {word}" for word in arguments)) and not any(map(os.environ.get, NARROWING))
    if named or not is_whole:
        parts = [part for part in PARTS if part in named or "all" in named or not named]
    else:
        passed = [part for part, entry in current_record().items() if entry["capability"] == machine["capability"]]
        parts = [part for part in PARTS if part not in passed]
    print(f"Parts to run: {', '.join(parts) or 'none; `.ci/gpu all` runs them again'}", flush=True)
    if not is_whole:
        print("Not recorded: an argument or a variable may leave tests out.", flush=True)

    together, alone = [part for part in parts if part != "alone"], [part for part in parts if part == "alone"]
    statuses = []
    for chosen, words in (together, [*TOGETHER, *arguments]), (alone, [*arguments, *ALONE]):
        if chosen:
            entries = {part: {"sources": source_hash(part), **machine} if is_whole else None for part in chosen}
            paths = os.pathsep.join(filter(None, [str(ROOT / ".ci"), os.environ.get("PYTHONPATH")]))
            variables = os.environ | {"PYTHONPATH": paths, "FLASHTUNE_TEST_PARTS": json.dumps(entries)}
            command = [sys.executable, "-m", "pytest", "-p", "gpu_plugin", *words]
            statuses.append(abs(subprocess.run(command, cwd=ROOT, env=variables).returncode))
    print(status())
    return max((one for one in statuses if one != NO_TESTS), default=NO_TESTS if statuses else 0)


def status() -> str:
    record, lines = current_record(), []
    for part in PARTS:
        where = part in record and "{card} with torch {torch} and Triton {triton}".format(**record[part])
        lines.append(f"{part:10} " + (f"passed on {where}" if where else "has not passed with these sources"))
    return "\n".join(["GPU tests:", *lines, *["Run .ci/gpu on a Hopper card."] * (len(record) < len(PARTS))])


if __name__ == "__main__":
    if sys.argv[1:2] == ["run"]:
        sys.exit(run(sys.argv[2:]))
    print(status())
