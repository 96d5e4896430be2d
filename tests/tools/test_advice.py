"""What `trace` makes of masks and of timings, and the page that it writes. Timings are made up here."""

import json
import os
import sys
from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, problem, python

from flashtune.cli.trace import traced_workloads
from flashtune.hardware import nvml
from flashtune.hardware.cards import CARDS, card_for
from flashtune.measure.ceilings import Ceilings
from flashtune.trace import report, stopwatch, utilization
from flashtune.trace.advice import Setup, advise
from flashtune.trace.operations import WRITTEN, Operation, Recipe
from flashtune.trace.page import page
from flashtune.trace.readers import mask_reader
from flashtune.trace.remedies import remedy
from flashtune.trace.replay import Replay
from flashtune.trace.summary import Replayed, Row
from flashtune.trace.utilization import Utilization
from flashtune.workloads.file import read_workloads

CARD = CARDS["h100"].device
LARGE = problem("forward", 8, 3000, heads=16, dim=128)
AT = torch.arange(8)
TRIANGLE, RIGHT, LEFT = AT <= AT[:, None], AT < torch.tensor([[8], [3]]), AT >= torch.tensor([[0], [5]])
MASKS = {
    "a triangle": (TRIANGLE, "causal", [8, 8]),
    "a triangle repeated over heads": (TRIANGLE.expand(2, 4, 8, 8), "causal", [8, 8]),
    "an additive triangle": (torch.zeros(8, 8).masked_fill(~TRIANGLE, -1e4).bfloat16(), "causal", [8, 8]),
    "keys": (RIGHT[:, None, None], "padding", [8, 3]),
    "keys and queries": ((RIGHT[:, None] & RIGHT[..., None])[:, None], "padding", [8, 3]),
    "a triangle, padded on the right": (TRIANGLE & RIGHT[:, None, None], "causal", [8, 3]),
    "padding rows that see all": (TRIANGLE & LEFT[:, None, None] | ~LEFT[:, None, :, None], "causal", [8, 3]),
    "nothing hidden": (torch.zeros(2, 1, 8, 8), "padding", [8, 8]),
    "documents": (AT // 4 == AT[:, None] // 4, None, None),
    "causal documents": (TRIANGLE & (AT // 4 == AT[:, None] // 4), None, None),
    "a window": (TRIANGLE.triu(-3), None, None),
    "a triangle with a bias": (torch.where(TRIANGLE, AT - AT[:, None], -torch.inf), None, None),
    "a prefix": (TRIANGLE | (AT < 2), None, None),
    "a mask for each head": (torch.stack([TRIANGLE, ~TRIANGLE] * 2), None, None),
}


@pytest.mark.parametrize(("mask", "kind", "tokens"), MASKS.values(), ids=MASKS)
def test_a_mask_is_called_plain_only_if_it_is(mask, kind, tokens):
    is_causal, is_padding, *found = mask_reader(problem("forward", 2, 8, heads=4), mask)().tolist()
    assert (is_causal, is_padding) == (kind == "causal", kind == "padding") and (not kind or found == tokens)


@pytest.fixture(autouse=True)
def switch_takes_all(monkeypatch):
    monkeypatch.setattr("flashtune.integrations.switch.verdict._speed_refusal", lambda *_: None)


def row(shape=LARGE, via="sdpa efficient", us=1000.0, site="train.py:1", **more):
    samples = [[us, shape.flops, shape.bytes_moved]]
    return Row(shape, via, CARD, uuids=["a"], sites=Counter({site: 100}), samples=samples, **more)


def ranked(rows, ratios, program_us=None, busy=()):
    def watch(_, before, after):
        changed = "tune" if after.tuned else "switch" if after.problem == before.problem else "mask"
        return ratios.get(changed, 1.0)

    return [(one.kind, round(one.saves), one.measured) for one in advise(rows, Utilization(busy), program_us, watch)]


def test_advice_is_ranked_by_the_measured_saving():
    triangle = row(replace(LARGE, mask="dense"), masks=[("causal", [1.0] * 8)])
    assert ranked([triangle], {"mask": 0.2, "switch": 0.5}) == [("causal", 80_000, True), ("switch", 50_000, True)]
    assert ranked([replace(triangle, switched=True)], {"mask": None}) == [("causal", 50_000, False)]
    assert ranked([row(via="flashtune")], {"tune": 0.9}) == [("tune", 10_000, True)]


def test_a_program_that_asks_for_the_math_back_end_learns_what_it_would_gain():
    asking = row(via="sdpa math", asks_for_math=True, switched=True)
    assert ranked([asking], {"switch": 0.1}) == [("math", 90_000, True)]
    assert "second derivatives, and never stores a call's 2.3 GB of scores" in remedy("math", asking)


def test_a_mask_that_is_sometimes_more_than_a_triangle_must_stay():
    for other in (("other", []), ("causal", [0.99] * 8)):
        assert ranked([row(replace(LARGE, mask="dense"), masks=[("causal", [1.0] * 8), other])], {"mask": 0.2}) == []


def test_packing_is_timed_with_the_real_lengths():
    padded, asked = row(replace(LARGE, mask="keys"), masks=[("padding", [0.5] + [0.1] * 7)], switched=True), []
    (advice,) = advise([padded], Utilization(), None, lambda _, *setups: asked.extend(setups) or 0.1)
    assert "85% of their tokens" in advice.text and [setup.lengths for setup in asked] == [[1500] + [300] * 7] * 2
    assert asked[1].problem == replace(LARGE, varlen=True, queries=1500, keys=1500)


def test_what_saves_little_or_loses_elsewhere_is_not_advised():
    assert ranked([row()], {"switch": 0.98}) == ranked([row()], {"switch": 0.5}, program_us=1e7) == []
    rows = [row(), row(replace(LARGE, pass_="backward"), us=3000.0)]
    assert advise(rows, Utilization(), None, lambda one, *_: 0.7 if one is rows[0] else 1.2) == []


def test_a_loop_that_waits_for_the_host_gets_a_graph_and_no_faster_kernel():
    ticks = [("a", tick) for tick in range(10)]
    waiting = row(us=100.0, idle=[True] * 4, host_seconds=Counter(dict.fromkeys(ticks, 0.09)))
    assert ranked([waiting], {"switch": 0.1}, busy=dict.fromkeys(ticks, 0.2)) == [("graph", 700_200, True)]
    assert ranked([waiting], {}) == [("graph", 890_000, False)]
    assert ranked([waiting], {}, 1e6, dict.fromkeys(ticks, 0.95)) == []


def test_utilization_is_sampled_for_every_tick(monkeypatch):
    answers = iter([SimpleNamespace(gpu=50)] * 3)
    library = SimpleNamespace(nvmlDeviceGetCount=lambda: 1, nvmlDeviceGetHandleByIndex=lambda index: "handle")
    library.nvmlDeviceGetUUID, library.nvmlDeviceGetUtilizationRates = lambda _: "GPU-a", lambda _: next(answers)
    monkeypatch.setattr(nvml, "_library", lambda: library)
    with utilization.sampling() as found:
        while len(found) < 2:
            pass
    ticks = sorted(tick for _, tick in found)
    assert ticks == [*range(ticks[0], ticks[-1] + 1)] and found.busy_us(found) == pytest.approx(50_000 * len(ticks))


@pytest.mark.parametrize("pass_", ["forward", "backward"])
def test_the_timed_setups_compute_the_same(pass_):
    masked, plain = problem(pass_, 2, 24, mask="dense"), problem(pass_, 2, 24, causal=True)
    setups = [Setup(masked, via, [24, 24], "causal") for via in ("sdpa cpu", "flashtune")] + [Setup(plain, "sdpa cpu")]
    first, second, _ = (stopwatch.work_of(setup, torch.device("cpu"))() for setup in setups)
    torch.testing.assert_close(first, second, atol=0.05, rtol=0.05)
    inputs = stopwatch.input_sets(masked, torch.device("cpu"), [24, 5])[0]
    found = mask_reader(replace(masked, pass_="forward"), stopwatch.traced_mask(inputs, "causal"))()
    assert found.tolist() == [1, 0, 24, 5]


def test_the_page_has_the_advice_the_table_and_the_roofline_and_keeps_text_as_text(monkeypatch):
    monkeypatch.setattr(stopwatch.Stopwatch, "ceilings", lambda *_: Ceilings(3000.0, 700.0))
    monkeypatch.setattr(stopwatch.Stopwatch, "__call__", lambda *_: 0.5)
    hostile, tags, texts = "<script>x</script>&\"'", Counter(), []
    rows = [replace(row(site=f"{hostile}.py:3"), device=replace(CARD, name=hostile))]
    found = report.report_of(report.Trace(0, rows, 10, Utilization({("a", n): 0.4002 for n in range(10)})), print)
    assert (found["shapes"][0]["share_of_gpu_time"], found["shapes"][0]["bound"]) == (
        pytest.approx(0.25),
        "tensor cores",
    )
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.update([tag]), texts.append
    parser.feed(page(found, ["python", hostile]))
    assert (tags["script"], tags["li"], tags["tr"], tags["circle"]) == (0, 1, 2, 1)
    assert f"Saves 50 ms, or 5 ms a step (measured). At {hostile}.py:3." in texts and f"Roofline of {hostile}" in texts


SOFTMAX, SCALE = Operation("softmax", "float32"), Operation("scale", "float32")
BIAS = Operation("bias", "float32", (False, True, True, True), is_learned=True)
HIDE = Operation("mask", "float32", (False, False, True, True))


@pytest.mark.parametrize(
    ("recipe", "is_causal"),
    [
        (Recipe((SOFTMAX, Operation("average", "float32"))), True),
        (Recipe((SCALE, HIDE, SOFTMAX), is_transposed=True), True),
        (Recipe((BIAS, HIDE, SOFTMAX), is_transposed=True), False),
    ],
)
def test_a_replay_and_its_replacement_compute_the_same(recipe, is_causal):
    shape = replace(problem("backward", 2, 6, heads=4), dtype="float32", kv_heads=2)
    replay, results = Replay(shape, recipe, is_causal, torch.device("cpu")), []
    for attend in (replay.written, replay.fused):
        torch.manual_seed(0)
        results.append([attend(), *replay.work(lambda attend=attend: attend().contiguous())()])
    assert len(results[0]) == 4 + (BIAS in recipe.operations)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_written_out_attention_gets_its_time_and_its_saving_from_a_replay(monkeypatch):
    plain, biased = Recipe((SOFTMAX,)), Recipe((BIAS, SOFTMAX))
    figures = {plain: Replayed(1000, 200, 4e9, 1e6), biased: Replayed(2000, 600, 8e9, 1e6)}
    monkeypatch.setattr(stopwatch.Stopwatch, "ceilings", lambda *_: Ceilings(3000.0, 700.0))
    monkeypatch.setattr(stopwatch.Stopwatch, "_index", lambda *_: 0)
    monkeypatch.setattr(stopwatch.Worker, "call", lambda *arguments: figures[arguments[-2]])
    written = replace(row(via=WRITTEN, recipes=[plain] * 3 + [biased]), samples=[])
    halved = replace(written, grouped=True, flops=[50 * LARGE.flops], sites=Counter({"b.py:2": 100}))
    found = report.report_of(report.Trace(0, [halved, written], 0, Utilization()), print)
    assert [shape["gpu_time_us"] for shape in found["shapes"]] == [125_000, 62_500]
    advice = [(one["kind"], round(one["saves_us"]), one["measured"]) for one in found["advice"]]
    assert advice == [("fuse", 95_000, True), ("fuse", 47_500, True)]
    assert "a call 5.0 GB at its peak; fused, it would take 30 ms and 1.0 MB" in page(found, [])


@pytest.mark.parametrize("caller", ["transformers", "timm", "diffusers", "torch.nn", "other"])
def test_advice_names_no_kernel_function_to_one_who_calls_a_model(caller):
    called = row(callers=[(caller, "")])
    texts = {kind: remedy(kind, called) for kind in ("fuse", "causal", "no mask", "pack", "graph")}
    assert not [text for text in texts.values() if "flash_attn" in text or "scaled_dot_product" in text]
    assert ("DataCollatorWithFlattening" in texts["pack"]) == (caller == "transformers")


def test_a_change_that_cannot_be_measured_is_said_so():
    said = []
    found = report.report_of(
        report.Trace(0, [replace(row(), device=replace(CARD, name="x"))], 0, Utilization()), said.append
    )
    assert not found["all_measured"] and not found["advice"] and "cannot measure a change" in said[1]


def test_the_report_outlives_a_worker_that_cannot_be_started(monkeypatch):
    def refuse(_):
        raise OSError("no more processes")

    monkeypatch.setattr(stopwatch.Stopwatch, "_index", lambda *_: 0)
    monkeypatch.setattr(stopwatch.Worker, "start", refuse)
    said = []
    found = report.report_of(report.Trace(0, [row()], 0, Utilization()), said.append)
    assert len(found["shapes"]) == 1 and not found["all_measured"]
    assert said[0] == f"cannot measure the roofline of {CARD.name}: no more processes"


def test_a_gpu_that_others_use_is_said_so(monkeypatch):
    monkeypatch.setattr(stopwatch.Worker, "call", lambda _, seconds, function, *arguments: function(*arguments))
    monkeypatch.setattr(stopwatch.Stopwatch, "_index", lambda *_: 0)
    monkeypatch.setattr(stopwatch, "measure_ceilings", lambda _: Ceilings(3000.0, 700.0))
    monkeypatch.setattr(stopwatch, "uuid_of", lambda _: "a")
    monkeypatch.setattr(nvml, "_ask", lambda name, *_: [1, 2] if "Processes" in name else None)
    with stopwatch.Stopwatch((said := []).append) as watch:
        assert watch.ceilings(row()) == Ceilings(3000.0, 700.0)
    assert len(said) == 1 and said[0].startswith("another process is using the GPU")


def test_changes_are_timed_on_the_gpu_that_the_program_used(monkeypatch):
    monkeypatch.setattr(stopwatch, "device_count", lambda: 3)
    monkeypatch.setattr(stopwatch, "uuid_of", "abc".__getitem__)
    monkeypatch.setattr(stopwatch.Worker, "call", lambda _, seconds, function, *arguments: function(*arguments))
    monkeypatch.setattr(stopwatch, "_survey", lambda index: (index, []))
    monkeypatch.setattr(stopwatch, "_time_ratio", lambda index, *_: index)
    setup = Setup(LARGE, "flashtune")
    with stopwatch.Stopwatch((said := []).append) as watch:
        for uuids, index in ((["b"], 1), (["hidden", "a"], 0), (["hidden"], None)):
            traced = replace(row(), uuids=uuids)
            assert watch.ceilings(traced) == watch(traced, setup, setup) == index
    assert len(said) == 2 and all("not visible" in text for text in said)


@pytest.mark.parametrize(
    ("name", "sms", "like"),
    [
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 16, "h100"),
        ("NVIDIA H100 PCIe MIG 3g.40gb", 46, "h100-pcie"),
        ("NVIDIA H100 NVL MIG 3g.47gb", 60, "h100-pcie"),
        ("NVIDIA H200 MIG 3g.71gb", 60, "h200"),
        ("NVIDIA GH200 120GB MIG 1g.12gb", 16, "gh200"),
        ("NVIDIA H800 MIG 2g.20gb", 32, "h100-pcie"),
        ("NVIDIA H100XM-20C", 32, "h100-pcie"),
        ("NVIDIA H20 MIG 3g.48gb", 32, "h20"),
        ("NVIDIA H20-3e", 78, "h20"),
    ],
)
def test_a_slice_of_a_card_has_its_share_of_that_card(name, sms, like):
    found, whole = card_for(replace(CARD, name=name, sms=sms)), CARDS[like]
    share = sms / whole.device.sms
    assert (found.tflops, found.bandwidth_gbs) == pytest.approx((whole.tflops * share, whole.bandwidth_gbs * share))


@pytest.mark.parametrize("script", [b"caf\xe9.py", b"\xff\xfe.py", b"a\x01\xc2\x85.py", b"null.py", b"```.py", b" .py"])
def test_the_workloads_of_a_script_of_any_name_can_be_read(tmp_path, script):
    command = ["python", os.fsdecode(script)]
    (tmp_path / "w.yaml").write_text(traced_workloads([row()], command), encoding="utf-8")
    assert list(read_workloads(tmp_path / "w.yaml").problems) == [row().problem]


def first_advice(cause, folder):
    command = "-m", "flashtune", "trace", "--json", "--", sys.executable, ROOT / "benchmarks/planted.py", cause
    done = python(*command, cwd=folder)
    assert done.returncode == 0, done.stderr
    return next(iter(json.loads(done.stdout)["advice"]), None)


@pytest.mark.alone
@pytest.mark.parametrize(
    "cause", ["causal", "pack", *(pytest.param(cause, marks=pytest.mark.gpu) for cause in ("graph", "einsum"))]
)
def test_the_first_advice_names_a_planted_cause(cause, tmp_path):
    advice = first_advice(cause, tmp_path)
    assert advice["kind"] == cause.replace("einsum", "fuse") and "planted.py:" in advice["call_sites"][0]
