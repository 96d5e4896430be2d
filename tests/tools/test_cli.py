"""The command line, on a machine with no GPU."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import entry, environment, problem, python

from flashtune.cli import tune
from flashtune.core.profile import Profile
from flashtune.hardware import nvml
from flashtune.hardware.cards import CARDS
from flashtune.store import codec, files

TINY = "workloads: {name: '[red]x[/]', passes: decode, batch: [1, 2, 3, 100000], heads: 4, head_dim: 32, seq_len: 8k}"


def flashtune(*arguments, **options):
    return python("-m", "flashtune", *arguments, CUDA_VISIBLE_DEVICES="", **options)


def test_help_imports_nothing_heavy():
    done = python("-X", "importtime", "-m", "flashtune", "--help")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "detect" in done.stdout and "typer" in imported and "..." not in done.stdout.partition("Commands:")[2]
    assert not imported & {"torch", "triton", "pydantic", "pydantic_core", "chardet", "huggingface_hub"}


def test_detect_explains_that_there_is_no_gpu():
    done = flashtune("detect", "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["devices"] == [] and json.loads(done.stdout)["reason"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["tune", "--quick"], 1, "--target"),
        (["bench", "--suite", "forward"], 1, "no usable GPU"),
        (["tune", "--config", "absent.yaml"], 1, "cannot read absent.yaml"),
        (["tune", "--model", "flashtune.yaml"], 1, "--config"),
        (["tune", "--target", "voodoo"], 2, "choose one of a100"),
        (["tune", "--budget", "soon"], 2, "--budget"),
        (["tune", "--quick", "--model", "x"], 2, "only one"),
        (["bench", "--suite", "sideways"], 2, "choose from forward"),
        (["bench", "--suite", "gaps", "--seed", "1"], 2, "pass --suite sweep too"),
        (["profiles", "show", "absent"], 1, "no profile 'absent'"),
        (["tune", "--nonsense"], 2, "--nonsense"),
        (["tune", "mine.yaml"], 2, "--config before a workload file"),
        (["tune", "--quick", "--", "true"], 2, "only one"),
        (["tune", "--", "echo", "ran"], 1, "--target"),
        (["tune", "--target", "l4", "--", "false", "--debug"], 1, "status 1, and made no attention call"),
        (["explain", "--quick"], 1, "--target"),
        (["compile", "--", "echo", "ran"], 1, "--target"),
    ],
)
def test_failures_are_one_clear_message(arguments, status, message):
    done = flashtune(*arguments)
    assert (done.returncode, done.stdout) == (status, "") and message in done.stderr and "Traceback" not in done.stderr


def test_debug_shows_the_traceback():
    assert "Traceback" in flashtune("tune", "--config", "absent.yaml", "--debug").stderr


def test_a_traced_command_keeps_its_own_debug_flag(tmp_path):
    assert flashtune("trace", "--debug", "echo", "--debug", "--", "x", cwd=tmp_path).stdout.startswith("--debug -- x")


def test_dry_run_reads_the_current_folder_and_prints_names_as_text(tmp_path):
    (tmp_path / "flashtune.yaml").write_text(TINY)
    assert "[red]x[/]" in flashtune("tune", "--dry-run", cwd=tmp_path).stdout
    assert len(json.loads(flashtune("tune", "--dry-run", "--json", cwd=tmp_path).stdout)["problems"]) == 4


@pytest.mark.compiles
def test_two_ranks_share_the_work_and_end_with_the_same_profile(tmp_path):
    """Each rank has a store of its own, as on two machines."""
    (tmp_path / "flashtune.yaml").write_text(TINY)
    rank = f"FLASHTUNE_PROFILE_DIR=store$RANK exec '{sys.executable}' -m flashtune tune --target l4 --json 2>log$RANK"
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2 --no-python".split()
    done = subprocess.run(
        [sys.executable, *torchrun, "sh", "-c", rank], cwd=tmp_path, env=environment(), capture_output=True, timeout=300
    )
    logs = [(tmp_path / f"log{number}").read_text() for number in range(2)]
    assert done.returncode == 0, logs
    (card,) = json.loads(done.stdout)["devices"]
    assert [result["status"] for result in card["results"]] == ["estimated"] * 3 + ["skipped"]
    assert [log.count(": estimated") for log in logs] == [2, 1]
    first, second = (files.read(tmp_path / f"store{number}/nvidia-l4.json") for number in range(2))
    assert set(first.entries) == set(second.entries) and not any(stored.measured for stored in first.entries)


PROGRAM = """
import flashtune, torch
q, cache = torch.zeros(2, 1, 4, 32).bfloat16(), torch.zeros(2, 8192, 4, 32).bfloat16()
call = flashtune.flash_attn_with_kvcache, q, cache, cache
if __name__ == "__main__":
    call[0](*call[1:], return_softmax_lse=True)
"""
SELECT = """
from program import call
from flashtune.explanation import request_of
from flashtune.runtime.describe import calls_of
from flashtune.hardware.cards import CARDS
from flashtune.runtime.dispatch import select
for keys in (8192, 100):
    cache = call[2][:, :keys]
    for lse in (True, False):
        select(*calls_of(*request_of(*call[:2], cache, cache, return_softmax_lse=lse), None), CARDS["l4"].device)
"""


@pytest.mark.compiles
def test_tune_and_compile_leave_kernels_in_a_movable_cache_and_explain_tells_of_them(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = {"cwd": tmp_path, "TRITON_CACHE_DIR": tmp_path / "cache"}
    done = flashtune("tune", "--target", "l4", "--", sys.executable, "program.py", **options)
    assert "In the whole run, tuning saves" in done.stdout, done.stderr
    (tmp_path / "flashtune.yaml").write_text(TINY.replace("[1, 2, 3, 100000]", "2"))
    report = json.loads(flashtune("compile", "--target", "l4", "--json", **options).stdout)
    assert {*report["kernels"]} == {"flashtune_portable_decode_bf16_d32", "flashtune_combine"} and not report["errors"]
    options["TRITON_CACHE_DIR"] = moved = tmp_path / "moved"
    moved.mkdir()
    Path(report["cache"]).rename(moved / "flashtune")
    compiled = set(moved.rglob("*"))
    assert python("-c", SELECT, **options).returncode == 0 and set(moved.rglob("*")) == compiled

    (result,) = json.loads(flashtune("explain", "--target", "l4", "--json", **options).stdout)["results"]
    main, (stored,) = result["launches"][0], files.read(files.profile_path(CARDS["l4"].device)).entries
    assert (result["source"], result["bound"], main["name"]) == (
        "exact",
        "memory",
        "flashtune_portable_decode_bf16_d32",
    )
    assert len(result["trials"]) > 1 and result["trials"][str(stored.choice)] == round(stored.time_us, 2)
    assert 16 < main["registers"] < 256 and main["waves"] == round(main["tiles"] / 58 / main["blocks_per_sm"], 2)
    assert f"{main['registers']} registers" in flashtune("explain", "--target", "l4", **options).stdout
    assert result["borrowed_from"] is None
    files.update(replace(CARDS["l4"].device, name="Twin"), [replace(stored, measured=True)])
    assert "its own entry, measured on the Twin" in flashtune("explain", "--target", "l4", **options).stdout


def test_tunes_table_fits_100_columns(capsys):
    case = str(problem("backward", 128, 131072, heads=128, kv_heads=8, window=(4096, 0), softcap=1.0, dropout=0.1))
    result = {"workload": "a model with a long name " * 3, "case": case, "status": "not reached", "reason": None}
    result |= {"time_us": 1234567.8, "untuned_us": 2345678.9}
    tune._show({"devices": [{"name": "card", "results": [result], "profile": None}], "seconds": 1})
    assert "2,345,678.9" in (text := capsys.readouterr().out) and max(map(len, text.splitlines())) <= 100


def test_profiles_merge_list_show_remove(tmp_path, profile_dir):
    card = replace(CARDS["l4"].device, name="[bold]Card/1")
    for batch in (1, 2):
        (tmp_path / f"{batch}.json").write_text(codec.dumps(Profile(card, (entry(problem(batch=batch)),))))
    assert flashtune("profiles", "merge", tmp_path / "1.json", tmp_path / "2.json").returncode == 0
    own = json.loads(flashtune("profiles", "list", "--json").stdout)["profiles"][0]
    assert (own["device"], own["measured"], own["stale"], own["bundled"]) == (card.name, 2, 2, False)
    assert card.name in flashtune("profiles", "show").stdout
    kept = json.loads(flashtune("profiles", "remove", card.name, "--json").stdout)["kept_as"]
    assert not files.profile_files(profile_dir)
    flashtune("profiles", "merge", kept)
    assert len(files.read(files.profile_path(card)).entries) == 2
    assert flashtune("profiles", "remove", files.profile_files(files.BUNDLED)[0].stem).returncode == 1


def test_nvml_readings_survive_unsupported_queries(monkeypatch):
    library = SimpleNamespace(
        nvmlDeviceGetHandleByUUID={"GPU-1": "handle"}.__getitem__,
        nvmlDeviceGetMemoryBusWidth=lambda handle: 5120,
        nvmlDeviceGetMaxClockInfo=lambda handle, clock: {2: 2619}[clock],
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda handle: 0x4 | 0x20,
        nvmlDeviceGetComputeRunningProcesses=lambda handle: [1, 2],
    )
    monkeypatch.setattr(nvml, "_library", lambda: library)
    assert round(nvml.readings("1").bandwidth_gbs) == 3352 and nvml.readings("1").sm_clock_mhz is None
    assert nvml.readings("2") == nvml.Readings()
    assert nvml.disturbances("1") == ["thermal throttling is slowing the GPU", "another process is using the GPU"]
