"""benchmarks/programs.py"""

import json
import re

import pytest
from support import ROOT, python


@pytest.mark.host
def test_a_program_whose_lengths_change_has_both_baselines():
    pytest.importorskip("transformers")
    done = python(ROOT / "benchmarks/programs.py", "--only", "bert", "--seconds=0")
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["rows"]
    assert row["speed-up"] == pytest.approx(min(row["PyTorch"], row["without cuDNN"]) / row["flashtune"], rel=0.05)
    assert re.fullmatch(r"±\d+%", row["noise"])
    assert row["compiles after the first step"] == 0 and row["relative difference"] < 0.02
    assert "BERT embeddings" in done.stderr
