"""The tuner's promises, with real processes that abort, hang and are killed."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import triton
from stand_ins import Scripted, skip_compiling, small
from support import ROOT, entry, environment, problem, python

from flashtune.compiler.signature import variant_of
from flashtune.hardware.cards import CARDS, INTERPRETER
from flashtune.runtime.describe import call_of
from flashtune.store import files, lookup
from flashtune.tune.benchmarker import check_problem
from flashtune.tune.building import Builder
from flashtune.tune.job import Job, Target
from flashtune.tune.space import all_candidates, shortlist
from flashtune.workloads.file import read_workloads

SHORT_SEQUENCES = """
from stand_ins import skip_compiling
from flashtune.core.problem import Problem
from flashtune.hardware.cards import CARDS
from flashtune.tune.job import Job, Target
skip_compiling()
card, swin = CARDS["rtx4090"].device, Problem("backward", "bfloat16", 4096, 6, 6, 49, 49, 32, 32)
print(Job([swin]).run([Target(card, None)])[card][0].entry.choice.kernel)
"""


@pytest.fixture
def tune(tmp_path, monkeypatch):
    skip_compiling(monkeypatch.setattr)

    def tune(fates, problems=None, noise=0.001, cards=1, glances=0.0, **options):
        benchmarker = Scripted(tmp_path / "log", fates, noise, glances)
        outcomes = Job(problems or [small()], **options).run([Target(INTERPRETER, benchmarker)] * cards)[INTERPRETER]
        return outcomes, benchmarker.tried()

    return tune


def stored():
    return files.read(files.profile_path(INTERPRETER)).entries


def test_a_bad_candidate_costs_only_itself(tune):
    fates = 100.0, "abort", "hang", "bad memory", "raise", "wrong: out", 80.0, 90.0
    _, tried = tune(fates, exhaustive=True, trial_seconds=2)
    (best,) = stored()
    assert (best.time_us, best.untuned_us, best.pytorch_us) == (80, 100, 120) and tried[6].endswith(str(best.choice))
    reasons = "crashed: Abort", "hung", "crashed: Segmentation", "illegal instruction", "wrong: out"
    assert all(reason in line for reason, line in zip(reasons, best.rejected, strict=True))


def test_nothing_is_stored_when_every_candidate_is_wrong(tune):
    (outcome,), _ = tune(("wrong: out",))
    assert outcome.status == "failed" and not files.profile_path(INTERPRETER).exists()


def test_the_default_stays_unless_the_gain_beats_the_noise(tune):
    (outcome,), tried = tune((100.0, 97.0), noise=0.02)
    assert outcome.entry.time_us == 100 and tried[0].endswith(str(outcome.entry.choice))


def test_a_candidate_that_loses_at_a_glance_is_listed_but_never_checked_or_chosen(tune):
    (outcome,), tried = tune((100.0, 1.0), glances=120.0)
    (choice, best), *others = outcome.entry.trials
    assert len(tried) == 1 and (choice, best) == (str(outcome.entry.choice), 100) and {us for _, us in others} == {120}


def test_an_estimate_never_picks_a_kernel_that_has_a_drawback():
    done = python("-c", SHORT_SEQUENCES)
    assert done.stdout.split()[-1:] == ["portable.backward"], done.stderr


def test_an_estimate_keeps_the_default_fp32_tile(monkeypatch):
    """The model prefers another, which takes 1.4 times as long."""
    skip_compiling(monkeypatch.setattr)
    card, wanted = CARDS["a100"].device, problem("forward", 8, 1024, heads=12, dim=64, dtype="float32")
    (outcome,) = Job([wanted]).run([Target(card, None)])[card]
    assert outcome.entry.choice == all_candidates(wanted, card)[0].choice


def test_compiling_gives_way_to_timing():
    with closing(Builder(threading.Event())) as builder:
        assert builder._workers[0].call(60, os.nice, 0) == min(os.nice(0) + 10, 19)


def test_the_winner_of_a_near_problem_is_tried_first():
    candidates = all_candidates(small(), INTERPRETER)
    unlikely = next(one for one in reversed(candidates) if one not in shortlist(candidates, INTERPRETER))
    files.update(INTERPRETER, [replace(entry(small(2)), choice=unlikely.choice)])
    lookup.forget()
    assert shortlist(candidates, INTERPRETER)[:2] == [candidates[0], unlikely]


def test_a_second_run_redoes_only_what_is_new_or_stale(tune):
    tune((100.0,), [small(1), small(2)])
    files.update(INTERPRETER, [replace(stored()[1], source_hash="other")])
    outcomes, _ = tune((100.0,), [small(1), small(2), small(3), small(2000)])
    assert [outcome.status for outcome in outcomes] == ["kept", "tuned", "tuned", "skipped"]
    assert tune((100.0,), force=True)[0][0].status == "tuned"


def test_tuning_on_another_triton_adds_an_entry_and_keeps_the_old_one(tune):
    old = replace(entry(small()), triton="2.0.0")
    files.update(INTERPRETER, [old])
    assert [tune((100.0,))[0][0].status for _ in range(2)] == ["tuned", "kept"]
    assert [one.triton for one in stored()] == ["2.0.0", triton.__version__] and stored()[0] == old


def test_the_budget_is_kept_and_blames_no_candidate(tune):
    began = time.monotonic()
    outcomes, _ = tune((100.0, 90.0, "hang once"), [small(1), small(2)], budget_s=4)
    assert time.monotonic() - began < 6 and {outcome.status for outcome in outcomes} == {"not reached"}
    outcomes, _ = tune((100.0, 90.0, 50.0), [small(1), small(2)])
    assert [(outcome.entry.time_us, outcome.entry.rejected) for outcome in outcomes] == [(50, ())] * 2


def test_like_cards_share_the_work(tune):
    outcomes, tried = tune((100.0,), [small(batch) for batch in range(1, 7)], cards=2)
    assert len(stored()) == len(outcomes) == 6 and len(tried) == len(set(tried))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_same_command_resumes(tmp_path, profile_dir, ending):
    command, log = (
        [sys.executable, ROOT / "tests/support/stand_ins.py", tmp_path / "log"],
        Scripted(tmp_path / "log", ()),
    )
    process = subprocess.Popen(command, env=environment(), stderr=subprocess.DEVNULL)
    while len(log.tried()) < 3:
        assert process.poll() is None
        time.sleep(0.1)
    threads = Path(f"/proc/{process.pid}/task").iterdir()
    workers = [
        int(pid)
        for thread in threads
        if (thread / "children").exists()
        for pid in (thread / "children").read_text().split()
    ]
    os.kill(process.pid, ending)
    assert process.wait(20) != 0

    subprocess.run(command, env=environment(), check=True, timeout=120)
    tried = log.tried()
    assert len(tried) == len(set(tried)) + 1  # only the trial that was cut off is repeated
    assert [one.time_us for one in stored()] == [50, 50]
    assert not list((profile_dir / ".trials").iterdir())
    assert not any(
        Path(f"/proc/{pid}/cmdline").exists() and Path(f"/proc/{pid}/cmdline").read_bytes() for pid in workers
    )


@pytest.mark.parametrize("card", ["h200", "a100", "rtx4090", "b200"])
def test_every_candidate_can_be_checked(card, monkeypatch):
    """A config that is not offered at the check's lengths would be rejected, though it may be the best."""
    monkeypatch.setattr("flashtune.kernels.common.gluon_base.INTERPRETED", False)
    device, lengths = CARDS[card].device, (7, 49, 64, 65, 128, 129, 5000)
    shapes = product(("forward", "backward"), (1, 4096), lengths, lengths, (8, 1), (32, 128))
    problems = [problem(pass_, b, q, k, heads=8, kv_heads=g, dim=d) for pass_, b, q, k, g, d in shapes]
    derivatives = product(("jvp", "double_backward"), lengths, (128, 256), (False, True))
    problems += [problem(pass_, 4, n, n, heads=8, kv_heads=2, dim=d, causal=c) for pass_, n, d, c in derivatives]
    for path in ("profiles/workloads.yaml", "benchmarks/unbundled.yaml"):
        problems += read_workloads(ROOT / path).problems
    for wanted in problems:
        real, checked = ({one.choice for one in all_candidates(p, device)} for p in (wanted, check_problem(wanted)))
        assert real <= checked, wanted


@pytest.mark.parametrize("card", ["h200", "rtx4090"])
@pytest.mark.parametrize("keys", [64, 100, 1400, 1401, 4096])
def test_a_mask_is_checked_on_the_kernel_that_will_run(card, keys, monkeypatch):
    """The alignment of a mask's rows is compiled in."""
    monkeypatch.setattr("flashtune.kernels.common.gluon_base.INTERPRETED", False)
    device = CARDS[card].device
    for pass_, mask in product(("forward", "backward"), ("dense", "keys")):
        wanted = problem(pass_, 64, keys, keys, heads=8, kv_heads=8, dim=64, mask=mask)
        for kernel, call, config in all_candidates(wanted, device):
            plans = (kernel.plan(one, config, device) for one in (call, call_of(check_problem(wanted))))
            real, checked = ([variant_of(launch) for launch in plan.launches if launch.label] for plan in plans)
            assert real and real == checked, (wanted, config)


@pytest.mark.parametrize("card", ["h200", "a100"])
@pytest.mark.parametrize("pass_", ["forward", "backward"])
def test_a_short_fp32_sequence_gets_no_tile_that_is_half_empty(card, pass_):
    kernel, call, config = all_candidates(problem(pass_, 1024, 49, 49, dim=32, dtype="float32"), CARDS[card].device)[0]
    assert kernel.footprint(call.problem, config).block_outer <= 64
