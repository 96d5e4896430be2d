"""Suite `sweep`: what it draws, how a draw reaches each public function, and the order of its report."""

import json
from dataclasses import replace

import pytest
import torch
from support import assert_accurate, problem, python

import flashtune
from flashtune.bench import run
from flashtune.bench.interfaces import INTERFACES
from flashtune.bench.peers import present_peers
from flashtune.bench.run import CaseReport, Result, posed, run_case
from flashtune.bench.suites import SUITES, Case
from flashtune.bench.sweep import KINDS, sweep
from flashtune.cli.bench import bench
from flashtune.core.errors import FlashtuneError
from flashtune.core.problem import step_sizes
from flashtune.explanation import request_of
from flashtune.hardware.cards import CARDS
from flashtune.measure.ceilings import Ceilings
from flashtune.measure.inputs import make_inputs
from flashtune.measure.timing import Timing
from flashtune.runtime.describe import call_of, input_layouts
from flashtune.runtime.dispatch import first_candidate

pytestmark = pytest.mark.usefixtures("cpu_path")

CEILINGS = Ceilings(3000.0, 800.0)
DRAWN = sweep(0, 400)


def shrunk(case):
    """Two short sequences and few heads, with all else as drawn. The CPU path's dropout mask is not the reference's."""
    big = case.problem
    keys = 150 if big.block_size[0] else 40
    sizes = {"batch": 2, "keys": keys, "queries": keys if big.queries == big.keys else min(big.queries, 9)}
    if big.step:
        sizes = {"step": (step := ((1, 9, 40), (2, 1, 30))), **step_sizes(step)}
    small = replace(big, heads=min(big.group, 2), kv_heads=1, dropout=0.0, **sizes)
    return case._replace(problem=small, lengths=case.lengths and (keys, 17))


def inputs_of(case):
    return posed(case, make_inputs(case.problem, "cpu", list(case.lengths or ())))


def test_a_problem_depends_on_its_seed_and_its_number_alone():
    assert sweep(0, 30) == DRAWN[:30]
    assert not {case.problem for case in sweep(1, 30)} & {case.problem for case in DRAWN[:30]}
    shown = "from flashtune.bench.sweep import sweep; print(*sweep(0, 30))"
    assert python("-c", shown, PYTHONHASHSEED=7).stdout.split() == " ".join(map(str, DRAWN[:30])).split()


def test_the_draws_are_valid_and_have_every_kind_and_feature():
    assert [str(case) for case in DRAWN if case.problem.refusal()] == []
    assert {case.title.partition(": ")[2] for case in DRAWN[:20]} == KINDS.keys()
    wanted = "causal window dropout softcap alibi sinks varlen key-mask dense-mask score-mod mask-mod paged fp8"
    wanted += " fp8-queries deterministic"
    assert {name for case in DRAWN for name in case.problem.features} == set(wanted.split())


@pytest.mark.parametrize("card", ["h100", "a100", "rtx4090"])
def test_every_draw_can_be_planned(card, monkeypatch):
    monkeypatch.setattr("flashtune.kernels.common.gluon_base.INTERPRETED", False)
    for case in DRAWN[:100]:
        call, device = call_of(case.problem), CARDS[card].device
        kernel, config = first_candidate(call, device)
        assert any(launch.label for launch in kernel.plan(call, config, device).launches), case


@pytest.mark.parametrize("card", ["h100", "a100"])
@pytest.mark.parametrize(("tokens", "is_split"), [(8192, True), (60_000, False)])
def test_a_packed_batch_splits_its_heads_by_the_tokens_that_it_really_has(card, tokens, is_split, monkeypatch):
    monkeypatch.setattr("flashtune.kernels.common.gluon_base.INTERPRETED", False)
    wanted = problem(batch=60, queries=1024, heads=8, kv_heads=1, dim=128, causal=True, varlen=True)
    call, device = call_of(wanted, input_layouts(wanted, (tokens, tokens))), CARDS[card].device
    kernel, config = first_candidate(call, device)
    assert not config.split_heads
    assert any("sum_heads" in launch.name for launch in kernel.plan(call, config, device).launches) == is_split


def test_the_draws_reach_every_dense_attention_function_and_are_right_through_it():
    unlike = {(c.interface, c.problem.pass_, c.problem.varlen, c.problem.mask, c.bias, c.name): c for c in DRAWN}
    called = set()
    for case in unlike.values():
        inputs = inputs_of(shrunk(case))
        assert_accurate(inputs)
        called.add(inputs.public_call()[0].__name__)
    assert called == {"flex_attention", "scaled_dot_product_attention"} | {
        name for name in flashtune.__all__ if name.startswith("flash_attn_")
    }


@pytest.mark.parametrize("interface", INTERFACES)
def test_flashtune_gets_the_very_memory_that_the_peers_do(interface):
    inputs = inputs_of(Case(problem(queries=10), interface=interface))
    function, tensors, options = inputs.public_call()
    request = request_of(function, *tensors, **options)[0]
    assert len(request) == {"qkvpacked": 1, "kvpacked": 2}.get(interface, 3)
    assert all(tensor.data_ptr() == inputs.tensors[name].data_ptr() for name, tensor in request.items())
    assert request["q"].is_contiguous() == (interface != "sdpa")


def test_sdpa_is_not_given_a_problem_that_it_would_read_otherwise():
    with pytest.raises(ValueError, match="no call of scaled_dot_product_attention means"):
        inputs_of(Case(problem(queries=4, keys=10, causal=True), interface="sdpa"))


@pytest.fixture
def timed_on_the_cpu(monkeypatch):
    """Each rival runs once, and takes as many microseconds as its name has letters."""

    def race(rivals):
        return {name: (work(), Timing(len(name), 0.0))[1] for name, work in rivals.items()}

    monkeypatch.setattr(run, "race", race)
    monkeypatch.setattr(run, "_peak_bytes", lambda *_: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**40, 2**40))
    peers = {"standard": present_peers()["standard"]}
    return lambda case, **failures: run_case(case, torch.device("cpu"), peers, CEILINGS, failures)


@pytest.mark.parametrize("interface", INTERFACES)
def test_a_case_is_raced_through_its_function(timed_on_the_cpu, interface):
    report = timed_on_the_cpu(Case(problem(queries=10), with_forward=True, interface=interface))
    assert report.speedup == len("standard") / len("tuned"), report.results
    assert interface.partition("-")[0].replace("sdpa", "scaled_dot") in report.function


def test_a_failure_costs_only_its_own_result(timed_on_the_cpu, monkeypatch):
    case = Case(problem(queries=10))
    results = timed_on_the_cpu(case, tuned="crashed", standard="hung").results
    assert [result.status for result in results.values()] == ["failed", "ok", "unsupported"]
    monkeypatch.setattr(run, "flashtune_work", lambda *_: 1 / 0)
    results = timed_on_the_cpu(case).results
    assert "division by zero" in results["tuned"].reason and results["standard"].status == "ok"


@pytest.fixture
def made_up_times(monkeypatch):
    """Problem 0 wins, 1 has no peer, 2 loses and 3 fails."""

    def timed(case, *_):
        speedup = (1.5, None, 0.7, None)[number := int(case.title[0])]
        ours = Result("failed", "crashed") if number == 3 else Result("ok", None, 10.0, 0.0, 1.0, 1.0, 0.5, 0, 1.0)
        peer = replace(ours, time_us=10 * speedup, speedup=speedup) if speedup else Result("unsupported", "no")
        return CaseReport(case, 1.0, 1.0, "compute", {"tuned": ours, "untuned": ours, "cudnn": peer})

    monkeypatch.setattr(run, "run_case", timed)
    monkeypatch.setattr("flashtune.bench.rehearsal.rehearse", lambda *_: {})
    monkeypatch.setattr("flashtune.hardware.survey.chosen_gpus", lambda *_: [0])
    monkeypatch.setattr("flashtune.hardware.survey.require_compiler", lambda: None)
    monkeypatch.setattr("flashtune.hardware.cuda.uuid_of", lambda _: "")
    monkeypatch.setattr("flashtune.hardware.nvml.disturbances", lambda _: [])
    monkeypatch.setattr("flashtune.measure.ceilings.measure_ceilings", lambda _: CEILINGS)
    monkeypatch.setattr("flashtune.runtime.dispatch.device_of", lambda _: CARDS["h100"].device)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)


def test_the_report_lists_the_worst_first(made_up_times, capsys):
    bench(suites=["sweep"], seed=5, count=3, as_json=True)
    report, drawn = json.loads(capsys.readouterr().out), sweep(5, 4)
    assert report["sweep"] == {"seed": 5, "count": 3}
    assert [(case["case"], case["speedup"]) for case in report["cases"]] == [
        (str(drawn[number]), speedup) for number, speedup in ((2, 0.7), (0, 1.5), (1, None))
    ]
    with pytest.raises(FlashtuneError, match="failed or broke the accuracy rule"):
        bench(suites=["sweep"], seed=5, count=4)
    shown = capsys.readouterr().out
    assert sorted(range(4), key=lambda number: shown.index(drawn[number].title)) == [3, 2, 0, 1]
    assert "4 problems of seed 5" in shown and "tuned FAILED (crashed)" in shown


@pytest.mark.gpu
@pytest.mark.alone
def test_a_short_sweep_and_a_graphed_forward_pass_run_on_a_gpu():
    done = python("-m", "flashtune", "bench", "--suite", "sweep", "--count", 9, "--peers", "fa2,sdpa-mask", "--json")
    assert done.returncode == 0, done.stderr
    assert [case["results"]["tuned"]["status"] for case in json.loads(done.stdout)["cases"]] == ["ok"] * 9
    graphed = next(case for case in SUITES["gaps"] if case.graphed)
    assert run_case(graphed, torch.device("cuda", 0), {"fa2": present_peers()["fa2"]}, CEILINGS).speedup
