"""The examples run."""

import importlib.util
import json
import math
import runpy
import sys

import pytest
import torch
from support import ROOT, python

EXAMPLES = ROOT / "examples"


def test_train_gpt_learns():
    done = python(EXAMPLES / "train_gpt.py", "--steps=21", "--batch=2", "--tokens=32")
    first, last = (float(line.split()[-1]) for line in done.stdout.splitlines())
    assert last < first - 1


@pytest.mark.gpu
def test_training_follows_standard_attention_and_takes_64k_tokens():
    example = runpy.run_path(EXAMPLES / "train_gpt.py")
    ours, theirs = (example["train"](example[name], 200, 16, 512) for name in ("fused", "standard"))
    gap = max(abs(sum(ours[n : n + 20]) - sum(theirs[n : n + 20])) / 20 for n in range(0, 200, 20))
    (long_loss,) = example["train"](example["fused"], 1, 1, 65536)
    print(f"loss {ours[0]:.3f} to {ours[-1]:.3f}, standard {theirs[-1]:.3f}, gap {gap:.4f}; at 64k {long_loss:.3f}")
    assert gap < 0.05 and ours[-1] < ours[0] / 2 and math.isfinite(long_loss)


def test_paged_generation():
    done = python(EXAMPLES / "paged_generation.py")
    assert done.stdout.count("equals one causal forward pass") == 2, done.stderr


def test_sparse_attention(cpu_path, capsys):
    runpy.run_path(EXAMPLES / "sparse_attention.py")
    assert "query 3 names keys [0, 1, 2, 3, -1, -1]" in capsys.readouterr().out


def test_the_readmes_first_command():
    done = python("-m", "flashtune", "run", "--", sys.executable, EXAMPLES / "unchanged.py")
    assert done.returncode == 0 and done.stdout.count("loss") == 3, done.stderr
    assert f"flashtune ran {6 * torch.cuda.is_available()} attention calls" in done.stderr


def test_shared_prefix():
    done = python(EXAMPLES / "shared_prefix.py")
    assert "equals one call over all keys" in done.stdout, done.stderr


def test_derivatives(cpu_path, capsys):
    runpy.run_path(EXAMPLES / "derivatives.py")["main"](steps=20, points=4)
    spread, accuracy = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert spread < 0.6 and accuracy > 0.9


def test_custom_masks():
    done = python(EXAMPLES / "custom_masks.py")
    assert done.stdout.count("equals PyTorch's") == 5, done.stderr


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_model_benchmark():
    done = python(ROOT / "benchmarks/model_benchmark.py", "--only", "bert-padded", "--shrink=64", "--rounds=1")
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["rows"]
    assert all(row[kind] > 0 for kind in ("flashtune", "sdpa", "eager"))
