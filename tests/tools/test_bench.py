"""The benchmark's report, plot and baseline, from made-up timings; and its peers, on a GPU."""

import json
import time
from dataclasses import replace

import pytest
import torch
from support import problem, recorded

from flashtune.bench.baseline import compare, read_baseline
from flashtune.bench.peers import present_peers
from flashtune.bench.plot import check_plottable, draw
from flashtune.bench.report import bench_json
from flashtune.bench.run import OWN, CaseReport, Result, run_case
from flashtune.bench.suites import SUITES, Case
from flashtune.cli.bench import _SUITES, _show
from flashtune.core.errors import FlashtuneError
from flashtune.hardware.cards import CARDS
from flashtune.measure.ceilings import Ceilings
from flashtune.measure.timing import Timing, race

CEILINGS = Ceilings(3000.0, 800.0)


def report(time_us=100.0, noise=0.001):
    def result(us):
        return Result("ok", None, us, noise, 500.0, 900.0, 0.6, 2**20, us / time_us)

    results = {
        "tuned": result(time_us),
        "cudnn": result(120.0),
        "fa3": result(110.0),
        "flex": Result("unsupported", "no"),
    }
    cases = [CaseReport(case, 1e12, 1e9, "compute", results) for case in SUITES["forward"]]
    return bench_json(replace(CARDS["h100"].device, name="$x^{ [red]"), CEILINGS, {"[b]suite": cases}, [])


def test_the_help_names_every_suite():
    assert _SUITES.replace(" and", ",").split(", ") == [*SUITES, "sweep"]


def test_flops_follow_the_custom():
    square = problem("forward", batch=2, queries=1000, heads=3, dim=64)
    assert square.flops == 4 * 2 * 3 * 1000**2 * 64 == 2 * replace(square, causal=True).flops
    assert replace(square, pass_="backward").flops == 2.5 * square.flops
    assert square.useful_work([(1000, 1000), (0, 0)])[0] == square.flops / 2


def test_the_table_names_the_fastest_peer_and_those_that_cannot_run(capsys):
    assert report()["speedups"]["[b]suite"]["fastest peer"]["geometric_mean"] == pytest.approx(1.1)
    _show(report())
    shown = capsys.readouterr().out
    assert "cannot run: flex (no)" in shown and "[b]suite" in shown and "$x^{ [red]" in shown


@pytest.mark.parametrize(("time_us", "noise", "slower"), [(103, 0.001, False), (110, 0.001, True), (110, 0.03, False)])
def test_a_baseline_flags_only_a_slowdown_beyond_the_noise(tmp_path, time_us, noise, slower):
    (tmp_path / "old.json").write_text(json.dumps(report()), encoding="utf-16")
    baseline = read_baseline(tmp_path / "old.json", [str(SUITES["forward"][0])])
    assert [change["slower"] for change in compare(baseline, report(time_us, noise))] == [slower] * 12


@pytest.mark.parametrize(
    ("text", "message"),
    [("[]", "not a baseline"), (json.dumps(report()), "none of these")],
    ids=["list", "other cases"],
)
def test_a_useless_baseline_is_refused(tmp_path, text, message):
    (tmp_path / "old.json").write_text(text)
    with pytest.raises(FlashtuneError, match=message):
        read_baseline(tmp_path / "old.json", ["another case"])


def test_the_plot(tmp_path):
    pytest.importorskip("matplotlib")
    draw(report(), tmp_path / "plot.svg")
    assert all(word in (tmp_path / "plot.svg").read_text() for word in ("roofline", "peak memory", "cudnn"))
    with pytest.raises(FlashtuneError, match="ends in"):
        check_plottable(tmp_path / "plot.txt")


@pytest.mark.gpu
@pytest.mark.parametrize("features", [{"varlen": True}, {"mask": "keys", "window": (70, -1)}], ids=str)
def test_peers_compute_the_same_thing(features):
    case = Case(problem(queries=512, heads=4, kv_heads=2, causal=True, **features), (512, 470), with_forward=True)
    results = run_case(case, torch.device("cuda", 0), present_peers(), CEILINGS).results
    ran = {name for name, result in results.items() if result.status == "ok"}
    able = ["torch-varlen", "fa2"] if "varlen" in features else ["sdpa-mask", "standard"]
    assert ran >= {"tuned", "flex", *able}, results


@pytest.mark.parametrize(
    ("pass_", "whole_step"), [("jvp", False), ("double_backward", False), ("double_backward", True)]
)
def test_the_derivatives_race_unfused_attention_on_the_passes_that_are_counted(
    monkeypatch, cpu_path, pass_, whole_step
):
    def run_once(rivals):
        with recorded() as ran:
            for work in rivals.values():
                work()
        assert sorted(one.call.problem.pass_ for one in ran) == sorted(2 * counted)
        return dict.fromkeys(rivals, Timing(1.0, 0.0))

    case = Case(problem(pass_, queries=12, dim=16, causal=True, dtype="float16"), with_forward=whole_step)
    counted = case.passes
    monkeypatch.setattr("flashtune.bench.run.race", run_once)
    monkeypatch.setattr("flashtune.bench.run._peak_bytes", lambda run: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**30, 2**30))
    results = run_case(case, torch.device("cpu"), present_peers(), CEILINGS).results
    assert {name: result.reason for name, result in results.items()} == dict.fromkeys((*OWN, "standard", "math"))


@pytest.mark.gpu
def test_peers_are_deterministic_when_flashtune_is():
    case, peers = Case(problem(queries=2048, causal=True, deterministic=True)), present_peers()
    chosen = {name: peers[name] for name in ("fa2", "efficient")}
    results = run_case(case, torch.device("cuda", 0), chosen, CEILINGS).results
    assert {result.status for result in results.values()} == {"ok"}, results
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.gpu
@pytest.mark.alone
def test_a_slow_hosts_time_stays_out_of_a_kernels():
    counter, pause_us = torch.zeros(1, device="cuda"), 10_000

    def work():
        time.sleep(pause_us / 1e6)
        counter.add_(1)

    assert race({"slow host": work})["slow host"].microseconds < pause_us / 10
