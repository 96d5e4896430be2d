"""`.ci/gpu` records only a whole run that passed, here in a toy project with a stand-in for torch."""

import collections
import json
import os
import shutil
import subprocess
import sys

import pytest
from gpu_run import long_tests_first
from support import ROOT

TORCH = """
import os, types
__version__, version = "2.11.0", types.SimpleNamespace(cuda="13.0")
cuda = types.SimpleNamespace(is_available=lambda: "NO_GPU" not in os.environ, get_device_name=lambda: "Toy H100")
"""
TESTS = """
import os, pytest
def test_passes(): assert "FAIL" not in os.environ
def test_edits(): open("kernels/forward.py", "a").write(os.environ.get("EDIT", ""))
@pytest.mark.alone
def test_is_timed(): assert "FAIL_ALONE" not in os.environ
@pytest.mark.host
def test_is_left_out(): assert False
"""
FILES = {
    "site/torch.py": TORCH,
    "site/triton.py": "__version__ = '3.6.0'",
    "kernels/forward.py": "causal = True\n",
    "flashtune/__init__.py": "",
    "test_toy.py": TESTS,
}


@pytest.fixture
def project(tmp_path):
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci", ignore=shutil.ignore_patterns("*.json"))
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def gpu(project, *arguments, **variables):
    variables |= {"PATH": os.environ["PATH"], "PYTHON": sys.executable, "PYTHONPATH": str(project / "site")}
    variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "xdist.plugin"}
    return subprocess.run([project / ".ci/gpu", "-n", "0", *arguments], env=variables, capture_output=True, text=True)


def status(project):
    return subprocess.check_output([sys.executable, project / ".ci/gpu_record.py", "status"], text=True)


def test_a_whole_run_is_recorded_until_a_source_changes(project):
    assert "No run of the GPU tests is on record" in status(project)
    done = gpu(project, "-xq", "--durations=5")
    assert done.returncode == 0 and "2 passed, 2 deselected" in done.stdout, done.stdout + done.stderr
    assert "1 passed, 3 deselected" in done.stdout
    assert json.loads((project / ".ci/gpu-passed.json").read_text())["card"] == "Toy H100"
    assert status(project) == "These sources passed the GPU tests on Toy H100 with torch 2.11.0 and Triton 3.6.0.\n"
    (project / "kernels/forward.py").write_text("causal = False\n")
    assert "have changed since" in status(project)


@pytest.mark.parametrize(
    ("arguments", "variables", "returned", "said"),
    [
        ((), {"FAIL": "1"}, 1, "1 failed"),
        ((), {"FAIL_ALONE": "1"}, 1, "1 failed"),
        (("-k", "nothing"), {}, 5, "4 deselected"),
        ((), {"NO_GPU": "1"}, 1, "sees no GPU"),
        ((), {"EDIT": "#"}, 0, "changed during the run"),
        ((), {"FLASHTUNE_KERNELS": "portable"}, 0, "Not recorded"),
        (("-k", "passes"), {}, 0, "Not recorded"),
        (("-q", "test_toy.py::test_passes"), {}, 0, "Not recorded"),
        (("--collect-only",), {}, 0, "Not recorded"),
    ],
)
def test_no_other_run_is_recorded(project, arguments, variables, returned, said):
    done = gpu(project, *arguments, **variables)
    assert done.returncode == returned and said in done.stdout + done.stderr
    assert not (project / ".ci/gpu-passed.json").exists()


@pytest.mark.parametrize(("long", "short", "workers"), [(5, 40, 4), (20, 1, 3), (2, 0, 16), (0, 9, 1)])
def test_each_worker_begins_with_a_long_test_and_none_is_lost(long, short, workers):
    item = collections.namedtuple("Item", "nodeid")
    items = [item(f"test_sdpa.py::{n}") for n in range(short)] + [item(f"test_examples.py::{n}") for n in range(long)]
    ordered = long_tests_first(items, workers)
    assert sorted(ordered) == sorted(items)
    assert [test for test in ordered if "sdpa" in test.nodeid] == items[:short]
    if long >= workers:
        assert all("examples" in ordered[n * (len(items) // workers)].nodeid for n in range(workers))
