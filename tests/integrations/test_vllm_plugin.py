"""The entry point that every process of vLLM runs, whichever back end its user has named."""

import re

import pytest
from support import ROOT, python

pytestmark = pytest.mark.host

LOADS_IT = """
import sys
from importlib.metadata import EntryPoint
sys.modules["vllm"] = None  # as a release that has no registry of back ends
EntryPoint("flashtune", sys.argv[1], "vllm.general_plugins").load()()
print(sorted({"torch", "triton", "flashtune.runtime"} & sys.modules.keys()))
"""


def test_it_loads_nothing_and_never_stops_an_engine():
    (target,) = re.findall(r'"vllm.general_plugins"\]\nflashtune = "(.+)"', (ROOT / "pyproject.toml").read_text())
    done = python("-c", LOADS_IT, target)
    assert done.stdout == "[]\n", done.stderr
