"""The commands and the tuner on a real card."""

import json
import shutil
import subprocess
import sys

import pytest
from saboteur import Saboteur
from support import ROOT, environment, problem, python

from flashtune.hardware.cuda import cuda_device
from flashtune.store import files
from flashtune.tune.benchmarker import Benchmarker, check_problem
from flashtune.tune.job import Job, Target
from flashtune.tune.space import all_candidates

pytestmark = pytest.mark.gpu
WORKLOAD = "workloads: {name: '[red]x', passes: [forward, backward, decode], heads: 8, head_dim: 64, seq_len: 1k}"
EXPLAIN = """
import flashtune, torch
q = torch.zeros(1, 1024, 8, 64, device="cuda", dtype=torch.bfloat16)
print(flashtune.explain(q, q, q))
"""


@pytest.mark.alone
def test_detect_tune_bench_and_import(tmp_path):
    def run(*arguments):
        done = python("-m", "flashtune", *arguments, "--json", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    (tmp_path / "flashtune.yaml").write_text(WORKLOAD)
    card = run("detect")["devices"][0]
    assert card["shared_per_block"] > 48 * 1024 and card["sources"]["shared_per_block"] == "CUDA"
    (tuned,) = run("tune")["devices"]
    assert [result["status"] for result in tuned["results"]] == ["tuned"] * 3
    assert all(0.2 < result["pytorch_us"] / result["time_us"] < 10 for result in tuned["results"])
    for case in run("bench", "--peers", "standard,torch-varlen")["cases"]:
        assert case["profile"] == tuned["profile"]
        assert [result["status"] for result in case["results"].values()] == ["ok", "ok", "ok", "unsupported"]
    assert python("-c", EXPLAIN).stdout.count(f"{tuned['profile']} (exact entry, measured)") == 2


def test_an_illegal_access_and_a_skipped_tile_are_rejected():
    wanted, device = problem("forward", queries=1024, heads=8), cuda_device(0)
    lazy, wild = [c.choice for c in all_candidates(wanted, device) if c.kernel.family == "portable"][1:3]
    (outcome,) = Job([wanted], exhaustive=True).run([Target(device, Saboteur(0, wild, lazy))])[device]
    assert outcome.status == "tuned" and outcome.entry.choice not in (lazy, wild)
    first, second = outcome.entry.rejected
    assert first.startswith(f"{lazy}: wrong") and second.startswith(str(wild)) and "illegal memory access" in second


@pytest.mark.parametrize("dim", [40, 128, 256])
@pytest.mark.parametrize("pass_", ["forward", "backward", "decode"])
def test_every_config_meets_the_accuracy_rule(pass_, dim):
    from flashtune.core.errors import FlashtuneError

    queries = 1 if pass_ == "decode" else 129
    wanted, checked = (
        problem(pass_, queries=queries, keys=129, heads=12, kv_heads=2, dim=dim, causal=pass_ != "decode"),
        0,
    )
    for candidate in all_candidates(wanted, cuda_device(0)):
        try:
            result = Benchmarker(0).trial(wanted, candidate.choice, None)
        except FlashtuneError as error:
            assert "shared memory" in str(error)
        else:
            assert isinstance(result, float), f"{candidate.choice}: {result}"
            checked += 1
    assert checked > 1


@pytest.mark.parametrize("part", range(8))
def test_the_bundled_choices_meet_the_accuracy_rule(part):
    """On the installed Triton, which may not be the one that they were tuned with. A stale one may be gone."""
    capability = cuda_device(0).capability
    profiles = [p for _, p in files.readable_profiles(files.BUNDLED) if p.device.capability == capability]
    if not profiles:
        pytest.skip("no bundled profile is for this card")
    pairs = dict.fromkeys(
        (check_problem(e.problem), e.choice)
        for profile in profiles
        for e in profile.entries
        if e.choice in [candidate.choice for candidate in all_candidates(e.problem, profile.device)]
    )
    for wanted, choice in list(pairs)[part::8]:
        result = Benchmarker(0).trial(wanted, choice, None)
        assert isinstance(result, float), f"{wanted}, {choice}: {result}"


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("family", ["portable", "fastest"])
@pytest.mark.parametrize("part", range(3))
def test_memcheck_is_clean(family, part):
    assert_sanitizer_finds_nothing("memcheck", family, part)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("part", range(3))
def test_memcheck_and_racecheck_are_clean_on_older_cards(older_card, tool, part):
    assert_sanitizer_finds_nothing(tool, "fastest", part)


def assert_sanitizer_finds_nothing(tool, family, part):
    script = [sys.executable, ROOT / "tests/support/ragged_cases.py", family, str(part), "3"]
    options = ["--tool", tool, "--error-exitcode", "3", "--kernel-name", "regex=^flashtune_"]
    command = ["compute-sanitizer", *options, *script]
    done = subprocess.run(command, env=environment(PYTORCH_NO_CUDA_MEMORY_CACHING=1), capture_output=True, text=True)
    assert done.returncode == 0 and "SUMMARY: 0 " in done.stdout, (done.stdout + done.stderr)[:3000]
