"""The cache of binaries, and the workers that fill it."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import triton
from support import ROOT, environment
from tiny_kernel import FAILS, HANGS

from flashtune.compiler.binary import Binary, cache_folder, read_binary, write_binary
from flashtune.compiler.launcher import ABI
from flashtune.compiler.workers import worker_count
from flashtune.core.errors import UsageError

pytestmark = pytest.mark.compiles

# It notes each assembly, and stops at it while the file `hold` exists.
PTXAS = """#!/bin/sh
if [ "$1" != --version ]; then
    echo >> {folder}/assembled
    while [ -e {folder}/hold ]; do sleep 0.05; done
fi
exec {real} "$@"
"""


@pytest.fixture
def start(tmp_path):
    (ptxas := tmp_path / "ptxas").write_text(PTXAS.format(folder=tmp_path, real=triton.knobs.nvidia.ptxas.path))
    ptxas.chmod(0o755)
    (tmp_path / "assembled").touch()

    def started(*arguments, cache="cache"):
        command = [sys.executable, ROOT / "tests/support/tiny_kernel.py", *map(str, arguments)]
        variables = environment(TRITON_CACHE_DIR=tmp_path / cache, TRITON_PTXAS_PATH=ptxas, FLASHTUNE_COMPILE_WORKERS=2)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, env=variables, text=True, **pipes)

    return started


def output_of(program):
    out, err = program.communicate(timeout=120)
    assert (program.returncode, err) == (0, "main\n")
    return out


def assemblies(folder):
    return (folder / "assembled").stat().st_size


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def living(session):
    """The processes of a session, but for those that only wait to be reaped."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, its_session, *_ = path.read_text().rpartition(")")[2].split()
            found += [path] if int(its_session) == session and state != "Z" else []
    return found


def test_eight_processes_compile_each_binary_once_and_the_cache_can_be_moved(start, tmp_path):
    programs = [start("together" if rank < 2 else "alone", 1, 2, 3) for rank in range(8)]
    (cubins,) = set(map(output_of, programs))
    assert len(set(cubins.split())) == assemblies(tmp_path) == 3

    (tmp_path / "moved").mkdir()
    (tmp_path / "cache/flashtune").rename(tmp_path / "moved/flashtune")
    damaged, *_ = tmp_path.glob("moved/flashtune/*.zip")
    damaged.write_bytes(damaged.read_bytes().replace(b"ELF", b"FLE"))
    assert output_of(start("alone", 1, 2, 3, cache="moved")) == cubins and assemblies(tmp_path) == 4
    assert read_binary(damaged).cubin.startswith(b"\x7fELF")


def test_a_killed_holder_of_a_lock_blocks_no_one(start, tmp_path):
    (tmp_path / "hold").touch()
    with start("alone", 1) as holder:
        eventually(lambda: assemblies(tmp_path))
        waiter = start("alone", 1)
        holder.kill()
        eventually(lambda: assemblies(tmp_path) == 2)  # while the holder's ptxas is still there
        (tmp_path / "hold").unlink()
    assert output_of(waiter)


def test_workers_serve_a_daemonic_fork_and_go_on_past_a_failure(start, tmp_path):
    output_of(start("in_a_daemon", FAILS, 1, 2))
    assert len(list(tmp_path.glob("cache/flashtune/*.zip"))) == assemblies(tmp_path) == 2


@pytest.mark.parametrize("killed", [False, True])
def test_workers_end_with_the_program(start, killed):
    with start("until_told", HANGS, HANGS, HANGS) as program:
        session = int(program.stdout.readline())
        eventually(lambda: len(living(session)) == 3)
        if killed:
            program.kill()
    eventually(lambda: not living(session))


def test_a_stored_binary_keeps_its_abi_and_its_verdict(tmp_path):
    binary = Binary("name", b"cubin", 1024, 32, ABI(384, [[[1, 64], 3]]), None, "a fault", ("a miss",))
    write_binary(path := tmp_path / "entry.zip", binary)
    assert vars(read_binary(path)) == vars(binary) and isinstance(read_binary(path).abi, ABI)
    for length in (0, 50, path.stat().st_size - 1):
        (tmp_path / "cut.zip").write_bytes(path.read_bytes()[:length])
        assert read_binary(tmp_path / "cut.zip") is None


def test_the_number_of_workers(monkeypatch):
    monkeypatch.setenv("FLASHTUNE_COMPILE_WORKERS", "all")
    with pytest.raises(UsageError, match="FLASHTUNE_COMPILE_WORKERS is 'all'"):
        worker_count()
    monkeypatch.delenv("FLASHTUNE_COMPILE_WORKERS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    assert worker_count() == 7
    monkeypatch.setattr(sys, "executable", "/opt/frozen-app")
    assert worker_count() == 0


def test_the_cache_stays_where_it_is_when_torch_compile_moves_tritons(monkeypatch, tmp_path):
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    before = cache_folder()
    monkeypatch.setenv("TRITON_CACHE_DIR", triton_cache_dir(3))
    assert cache_folder() == before
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert cache_folder() == tmp_path / "flashtune"
