"""`.ci/gpu` records each part that passed whole, here in a toy project with a stand-in for torch."""

import collections
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from gpu_run import PARTS, long_tests_first, part_of
from support import ROOT

TORCH = """
import os, types
__version__, version = "2.11.0", types.SimpleNamespace(cuda="13.0")
cuda = types.SimpleNamespace(is_available=lambda: "NO_GPU" not in os.environ, get_device_name=lambda: "Toy H100")
cuda.get_device_capability = lambda: os.environ.get("CAPABILITY", "90")
"""
TESTS = """
import os, pytest
def test_paged_generation(): assert "FAIL" not in os.environ
def test_memcheck(): pass
def test_every_config(): pytest.skip() if "SKIP" in os.environ else None
@pytest.mark.parametrize("device", ["ampere-a100", "portable", "hopper"])
def test_family(device):
    if device == os.environ.get("KILL"): os._exit(9)
def test_edits(): open("kernels/hopper/forward.py", "a").write(os.environ.get("EDIT", ""))
@pytest.mark.alone
def test_is_timed(): assert "FAIL_ALONE" not in os.environ
@pytest.mark.host
def test_is_left_out(): assert False
"""
FILES = {
    "site/torch.py": TORCH,
    "site/triton.py": "__version__ = '3.6.0'",
    "kernels/hopper/forward.py": "",
    "flashtune/compiler/launcher.py": "",
    "flashtune/api/sdpa.py": "",
    "tests/support/gpu_run.py": (ROOT / "tests/support/gpu_run.py").read_text(),
    "test_toy.py": TESTS,
}
EVERY = set(PARTS)


@pytest.fixture
def project(tmp_path):
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci", ignore=shutil.ignore_patterns("*.json"))
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def gpu(project, *arguments, workers=0, **variables):
    variables |= {"PATH": os.environ["PATH"], "PYTHON": sys.executable, "PYTHONPATH": str(project / "site")}
    variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "xdist.plugin"}
    command = project / ".ci/gpu", *arguments, "-n", str(workers)
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def passed(project):
    status = subprocess.check_output([sys.executable, project / ".ci/gpu_record.py", "status"], text=True)
    return {line.split()[0] for line in status.splitlines() if "passed on Toy H100 with torch 2.11.0" in line}


def test_only_the_parts_whose_sources_changed_run_again(project):
    assert not passed(project)
    done = gpu(project, "-xq", "--durations=5", workers=2)
    assert done.returncode == 0 and "7 passed" in done.stdout and passed(project) == EVERY, done.stdout + done.stderr
    assert json.loads((project / ".ci/gpu-passed.json").read_text())["hopper"]["passed"] == 2
    done = gpu(project)
    assert done.returncode == 0 and "Parts to run: none" in done.stdout
    (project / "flashtune/api/sdpa.py").write_text("causal = False")
    assert passed(project) == EVERY - {"quick"}
    assert "1 passed, 8 deselected" in gpu(project).stdout and passed(project) == EVERY
    (project / "kernels/hopper/forward.py").write_text("causal = False")
    assert passed(project) == {"ampere", "portable"}
    (project / "flashtune/compiler/launcher.py").write_text("causal = False")
    assert not passed(project)


def test_a_pass_says_nothing_of_another_architecture_and_a_later_failure_voids_it(project):
    gpu(project, "quick", "portable")
    assert passed(project) == {"quick", "portable"}
    assert "Parts to run: quick, sanitizer" in gpu(project, "-x", CAPABILITY="80", FAIL="1").stdout
    assert "quick" not in passed(project)


@pytest.mark.parametrize(
    ("arguments", "variables", "returned", "recorded"),
    [
        (["all"], {"FAIL": "1", "FAIL_ALONE": "1", "SKIP": "1"}, 1, EVERY - {"quick", "alone", "configs"}),
        (["quick", "portable", "hopper"], {"KILL": "portable"}, 9, {"quick"}),
        (["portable", "hopper"], {"KILL": "portable", "workers": 1}, 1, {"hopper"}),
        (["portable", "hopper"], {"EDIT": "#"}, 0, {"portable"}),
    ],
)
def test_a_run_that_goes_wrong_keeps_the_parts_that_passed(project, arguments, variables, returned, recorded):
    done = gpu(project, *arguments, **variables)
    assert (done.returncode, passed(project)) == (returned, recorded), done.stdout + done.stderr


def test_a_file_that_does_not_load_spoils_every_part(project):
    (project / "test_broken.py").write_text("import no_such_module")
    assert gpu(project, "quick", workers=1).returncode and not passed(project)


@pytest.mark.parametrize(
    ("arguments", "variables", "returned", "said"),
    [
        (("quick", "-k", "nothing"), {}, 5, "9 deselected"),
        (("quikc",), {}, 1, "no part 'quikc'"),
        ((), {"NO_GPU": "1"}, 1, "sees no GPU"),
        (("quick",), {"FLASHTUNE_KERNELS": "portable"}, 0, "Not recorded"),
        (("-q", "test_toy.py::test_family"), {}, 0, "3 passed"),
    ],
)
def test_no_other_run_is_recorded(project, arguments, variables, returned, said):
    done = gpu(project, *arguments, **variables)
    assert done.returncode == returned and said in done.stdout + done.stderr
    assert not (project / ".ci/gpu-passed.json").exists()


def test_the_tests_that_the_parts_name_exist():
    names = "".join(
        f"{path.name} {path.read_text()}" for path in ROOT.glob("tests/*/test_*.py") if "_ci" not in path.name
    )
    assert all(name in names for part in PARTS.values() for name in re.findall(r"test_\w+", part.tests))


@pytest.mark.parametrize(("long", "short", "workers"), [(5, 40, 4), (20, 1, 3), (2, 0, 16), (0, 9, 1)])
def test_each_worker_takes_the_parts_in_order_and_a_long_test_first(long, short, workers):
    item = collections.namedtuple("Item", "nodeid")
    items = [item(f"test_sdpa.py::{n}") for n in range(short)] + [item(f"test_examples.py::{n}") for n in range(long)]
    items += [item(f"test_end_to_end.py::{n}") for n in range(workers)]
    ordered = long_tests_first(items, workers)
    assert sorted(ordered) == sorted(items)
    assert [test for test in ordered if "sdpa" in test.nodeid] == items[:short]
    for left in range(workers, 0, -1):  # as pytest-xdist deals them
        (first, *others), ordered = ordered[: len(ordered) // left], ordered[len(ordered) // left :]
        assert part_of(first.nodeid) == "quick" and (long < workers or "examples" in others[0].nodeid)
