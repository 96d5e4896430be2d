"""Every kernel compiles for its cards, within their shared memory. This needs no GPU."""

import pytest
from ptx_checks import barrier_faults, masked_scores
from support import ROOT, python

PORTABLE, HOPPER = ["portable.forward", "portable.backward"], ["hopper.forward", "hopper.backward"]
AMPERE = ["ampere.forward", "ampere.backward"]
DECODE = ["portable.decode", "append"]
CASES = [
    *((card, "plain", AMPERE + DECODE) for card in ("a100", "rtx3090", "rtx4090", "rtx5090")),
    *((card, "defaults", AMPERE * 4) for card in ("a100", "rtx3090", "rtx4090", "rtx5090")),
    ("b200", "plain", PORTABLE + DECODE),
    ("h100", "plain", [*HOPPER, "hopper.decode", "append"]),
    ("a100", "features", AMPERE),
    ("a100", "masks", AMPERE * 2),
    ("a100", "functions", [*AMPERE, "portable.decode"]),
    ("b200", "functions", [*PORTABLE, "portable.decode"]),
    ("a100", "caches", [*DECODE, "ampere.forward"]),
    ("h100", "features", HOPPER),
    ("h100", "masks", HOPPER * 2),
    ("h100", "functions", [*HOPPER, "hopper.decode"]),
    ("h100", "caches", ["hopper.decode", "append", "hopper.forward"]),
    ("h100", "dims", ["hopper.forward", *HOPPER, *HOPPER]),
    ("h100", "uneven", HOPPER + PORTABLE),
    ("rtx4090", "caches", [*DECODE, "ampere.forward"]),
    ("rtx4090", "wide", AMPERE + PORTABLE * 2),
]


@pytest.mark.compiles
@pytest.mark.parametrize(("card", "group", "kernels"), CASES, ids=[f"{card}-{group}" for card, group, _ in CASES])
def test_compiles_from_an_empty_cache(card, group, kernels, tmp_path):
    done = python(ROOT / "tests/compile_kernels.py", card, group, TRITON_CACHE_DIR=tmp_path / "cache")
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.split() == kernels
    hopper = [ptx for path in tmp_path.glob("cache/*/*.ptx") if "setmaxnreg" in (ptx := path.read_text())]
    assert len(hopper) == sum(kernel.startswith("hopper") for kernel in kernels)
    for ptx in hopper:
        assert barrier_faults(ptx) == []
        assert masked_scores(ptx) >= (4 if ".entry decode" in ptx else 32), "a partial block is not masked"
