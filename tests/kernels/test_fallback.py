"""Results through Triton's own launcher, as on a Triton whose calling convention flashtune does not know."""

import pytest
from support import assert_accurate, inputs_for

from flashtune.compiler import compile as compiler
from flashtune.compiler import launcher
from flashtune.core.errors import FlashtuneWarning

CASES = {
    "training": {"queries": 300, "heads": 4, "kv_heads": 2, "causal": True},
    "decode": {"pass_": "decode", "queries": 1, "keys": 4096, "heads": 8, "kv_heads": 2, "dim": 128},
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_results_are_right_through_tritons_launcher(monkeypatch, name):
    monkeypatch.setattr(launcher, "_parameters", lambda launch: [("i", 0)])
    monkeypatch.setattr(launcher.PackedLaunch, "__init__", None)
    monkeypatch.setattr(compiler, "_binaries", {})
    with pytest.warns(FlashtuneWarning, match="calling convention") as caught:
        assert_accurate(inputs_for("cuda", **CASES[name]))
    assert sum(warning.category is FlashtuneWarning for warning in caught) == 1
    assert any(binary.triton_kernel for binary in compiler._binaries.values())
