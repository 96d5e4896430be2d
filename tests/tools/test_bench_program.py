"""flashtune bench -- COMMAND"""

import json
import math
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from support import python

from flashtune.bench import program
from flashtune.bench.program import Run, compare, steady_step
from flashtune.cli import bench_program
from flashtune.program import clock

TRAINING = """
import os, sys, torch
assert ("flashtune" in sys.modules) == ("FLASHTUNE_RUN_DIR" in os.environ)

class Wrapped(torch.optim.SGD):
    def step(self):
        super().step()

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(1, 2, 64, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
torch.optim.SGD([x]).step()
optimizer = Wrapped([x])
if device == "cuda":
    torch.cuda.set_sync_debug_mode("error")
for step in range(7):
    torch.nn.functional.scaled_dot_product_attention(x, x, x).sum().backward()
    optimizer.step()
"""
FORKED_BEFORE_TORCH = """
import multiprocessing, sys
child = multiprocessing.get_context("fork").Process(target=exec, args=(sys.argv[1], {}))
child.start(), child.join()
"""


def bench(*words):
    return python("-m", "flashtune", "bench", *words)


def run(step=None, wall=9.0, ready_at=1.0, first_step_at=2.0):
    return Run(wall, ready_at, first_step_at, [step] * 9 if step else [], 2**30, 2**31, Counter(flashtune=4, why=1))


def stepping(without, with_):
    return compare({"without": [*map(run, without)], "with": [*map(run, with_)]})


@pytest.mark.parametrize("launcher", [[], [FORKED_BEFORE_TORCH]], ids=["directly", "forked before torch"])
def test_a_run_gives_each_step_once(monkeypatch, launcher):
    monkeypatch.setenv("FLASHTUNE_BENCH_DIR", "")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    found = program.run_once([sys.executable, "-c", *launcher, TRAINING], "with")
    assert len(found.step_seconds) == 6 and min(found.step_seconds) > 0 and found.counts.total() == 7
    assert 0 < found.ready_at < found.first_step_at < found.wall - sum(found.step_seconds)
    assert found.host_bytes > 2**26 and bool(found.gpu_bytes) == torch.cuda.is_available()


@pytest.mark.host
def test_the_sides_take_turns_and_stdout_is_the_reports():
    done = bench("--json", "--rounds=2", "--", "sh", "-c", 'echo "${FLASHTUNE_RUN_DIR:+on}."')
    report = json.loads(done.stdout)
    assert [line for line in done.stderr.split() if line.endswith(".")] == [".", "on.", "on.", ".", ".", "on."]
    assert report["measure"] == "wall" and len(report["with"]["runs"]) == 2
    assert report["calls"] == {"ran": 0, "passed_on": {}}


@pytest.mark.host
@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--", "sh", "-c", "exit 3"], 1, "ended with status 3 without the switch"),
        (["--", "sh", "-c", '[ -z "$FLASHTUNE_RUN_DIR" ]'], 1, "ended with status 1 with the switch"),
        (["--", "no-such-program"], 1, "cannot run no-such-program"),
        (["forward"], 2, "put -- before a program"),
        (["--quick", "--", "true"], 2, "takes only --rounds and --json"),
        (["--"], 2, "name the program"),
    ],
)
def test_errors(words, status, message):
    done = bench(*words)
    assert (done.returncode, done.stdout) == (status, "") and message in done.stderr


def test_warming_up_and_a_rare_stall_are_not_steady():
    assert steady_step([9.0, 5.0, *[1.0, 3.0] * 10, 60.0, *[1.0, 3.0] * 10]) == pytest.approx(2.0)


@pytest.mark.parametrize(
    ("without", "with_", "verdict", "speedup"),
    [
        ([1.2, 1.21, 1.19], [1.0, 1.01, 0.99], "faster", 1.2),
        ([1.0, 1.01, 0.99], [1.25, 1.26, 1.24], "slower", 0.8),
        ([1.0, 1.4, 1.2], [1.0, 0.9, 1.1], "no difference", 1.2),
        ([1.01, 1.01], [1.0, 1.0], "no difference", 1.01),
    ],
)
def test_the_verdict_weighs_the_noise(capsys, without, with_, verdict, speedup):
    report = stepping(without, with_)
    assert (report["verdict"], report["speedup"], report["steps"]) == (verdict, pytest.approx(speedup), 10)
    bench_program._show(report)
    shown = capsys.readouterr().out
    assert verdict in shown.lower() and ("within the noise" in shown) == report["within_noise"]
    assert "1 GiB" in shown and "flashtune ran 4 attention calls, and passed on 1" in shown


def test_the_noise_is_students_interval():
    times = [math.exp(power) for power in (-0.1, 0, 0.1)]
    assert stepping(times, times)["noise"] == pytest.approx(math.expm1(2.78 * 0.1 * math.sqrt(2 / 3)))


def test_with_no_steps_compiling_and_importing_are_start_up():
    later = [run(wall=9.5, ready_at=1.5)] * 2
    report = compare({"without": [run()] * 3, "with": [run(wall=29.5, ready_at=1.5), *later]})
    assert (report["measure"], report["verdict"], report["with"]["seconds"]) == ("wall", "no difference", 9.0)
    assert (report["with"]["startup_seconds"], report["with"]["first_startup_seconds"]) == (1.5, 21.5)


def test_steps_on_a_gpu_are_timed_by_events_with_no_wait_before_the_end():
    now = SimpleNamespace(queued=0, finished=0)

    class Event:
        def __init__(self, enable_timing):
            self.at = now.queued

        def record(self, stream):
            now.queued += 10

        def query(self):
            return self.at <= now.finished

        def synchronize(self):
            now.finished = self.at

        def elapsed_time(self, other):
            assert self.query() and other.query()
            return other.at - self.at

    cuda = SimpleNamespace(Event=Event, is_initialized=lambda: True, current_device=int, current_stream=int)
    steps = clock._Steps()
    for _ in range(5):
        steps.mark(cuda)
    assert now.finished == 0
    steps.collect(waits=True)
    assert steps.seconds[1:] == [0.01] * 4
