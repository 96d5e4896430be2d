"""The tables of figures in the manual and the README come from the stored results."""

import json
import re
import runpy
import shutil

import pytest
from support import ROOT

from flashtune.bench.report import bench_json
from flashtune.bench.run import CaseReport, Result
from flashtune.bench.suites import SUITES
from flashtune.bench.sweep import draw
from flashtune.hardware.cards import CARDS
from flashtune.measure.ceilings import Ceilings


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import tables

    return tables


@pytest.fixture
def results(tables, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "RESULTS", shutil.copytree(tables.RESULTS, tmp_path / "results"))
    return tables.RESULTS


def test_the_tables_are_those_of_the_stored_results(tables):
    assert {path.stem for path in tables.RESULTS.iterdir()} == tables.RUNS.keys()
    for path in tables.PAGES:
        page = path.read_text("utf-8")
        assert page == tables.rewritten(page), f"{path.name} is behind; run python benchmarks/tables.py"
    by_hand = re.sub("<!-- table: .*?<!-- end -->", "", page, flags=re.DOTALL)
    assert path.name == "performance.md" and "|---" not in by_hand


def test_the_output_of_bench_can_be_stored_as_it_is(tables, results):
    def timed(case):
        ours = 24.68 if case.lead else 12.34
        times = {"tuned": ours, "untuned": 99.0, "fa2": 1234.5, "fa3": 1.5 * ours}
        found = {name: Result("ok", None, us, 0.01, 567.8, 4321.2, 0.5, 1, us / ours) for name, us in times.items()}
        return CaseReport(case, 1e9, 1e6, "compute", found | {"flex": Result("unsupported", "no")})

    every_suite = SUITES | {"sweep": [draw(2, number) for number in range(20)]}
    for run, command in tables.RUNS.items():
        if suites := re.search(r"--suite (\S+)", command):
            groups = {name: list(map(timed, every_suite[name])) for name in suites[1].split(",")}
            report = bench_json(CARDS["h100"].device, Ceilings(3000.0, 800.0), groups, [])
            report["versions"]["cudnn"] = 91900
            (results / f"{run}.json").write_text(json.dumps(report))
    page = tables.rewritten(tables.PAGES[1].read_text("utf-8"))
    for row in (
        "| 16 × 1k, 32 × 64 | 568 | 568 | 568 | 1.50× |",
        "| Swin: 4,096 × 49, 6 × 32 | 12.3 | 1.50× fa3 | 12.3 | 1.50× fa3 |",
        "| fa2 | fa3 | speed-up |\n|---|---|---|---|---|\n| prefix-LM | 12.3 | 1,234 | 18.5 | 1.50× |",
        "| 4 × 4k, 16 × 128, fp16, causal | 12.3 | 2.00× | 2.00× |",
        "| the same in FP8 | 12.3 | 4,321 |",
        "| 32 drafts of 4 tokens over 4k | 12.3 | 18.5 | 1.50× fa3 |",
        "| Qwen4 | backward | 12.3 | 18.5 | 1.50× fa3 |",
        "| MLA decoding | 1 | 1.50× | 1.50× |",
        "cudnn 9.19 |\n| `models.json`",
    ):
        assert row in page
    assert "| decoding | 1.50× | 1.50× |" in tables.headlines()


def test_of_two_runs_the_one_that_is_better_for_the_peer_counts(tables, results):
    for run, speedups in {"wide": (1.2, 1.1), "ffpa": (0.9, 1.5)}.items():
        cases = [{"workload": "wide", "speedup": speedup} for speedup in speedups]
        (results / f"{run}.json").write_text(json.dumps({"cases": cases}))
    assert tables.summary(tables.cases("wide+ffpa", "wide")) == {"geometric mean": "0.99×", "worst case": "0.90×"}


def test_a_padded_batch_counts_only_beside_the_peer_that_suits_it(tables, results):
    raced = [(40.0, "keys", ["flex"]), (2.0, "keys", ["flex", "sdpa-mask"]), (0.5, "none", ["fa3"]), (None, "none", [])]
    cases = [
        {"workload": "sweep", "title": "7: vision", "speedup": speedup, "problem": {"mask": mask}, "results": peers}
        for speedup, mask, peers in raced
    ]
    (results / "sweep.json").write_text(json.dumps({"cases": cases}))
    assert tables.sweep("sweep").endswith("| vision | 2 | 1.00× | 0.50× |\n| all | 2 | 1.00× | 0.50× |")


def test_the_output_of_a_script_can_be_stored_as_it_is(tables, results, capsys):
    report = runpy.run_path(ROOT / "benchmarks/report.py")["report"]
    report("Seconds.", iter([{"cause": "none"}, {"cause": "padding", "saved": 1234.5}]))
    (results / "planted.json").write_text(capsys.readouterr().out)
    assert tables.script("planted") == "Seconds.\n\n| cause | saved |\n|---|---|\n| none | |\n| padding | 1,234.5 |"
