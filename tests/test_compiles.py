"""Every kernel compiles for its cards, within their shared memory. This needs no GPU."""

import pytest
from support import ROOT, python

PORTABLE, HOPPER = ["portable.forward", "portable.backward"], ["hopper.forward", "hopper.backward"]
DECODE = ["portable.decode", "append"]
CASES = [
    *((card, "plain", PORTABLE + DECODE) for card in ("a100", "rtx4090", "b200", "rtx5090")),
    ("h100", "plain", [*HOPPER, "hopper.decode", "append"]),
    ("a100", "features", PORTABLE),
    ("h100", "features", HOPPER),
    ("h100", "masks", HOPPER + PORTABLE),
    ("h100", "caches", ["hopper.decode", "append", "hopper.forward"]),
    ("h100", "dims", ["hopper.forward", "hopper.forward", *HOPPER]),
    ("rtx4090", "caches", [*DECODE, "portable.forward"]),
    ("rtx4090", "wide", PORTABLE * 2),
]


@pytest.mark.compiles
@pytest.mark.parametrize(("card", "group", "kernels"), CASES, ids=[f"{card}-{group}" for card, group, _ in CASES])
def test_compiles_from_an_empty_cache(card, group, kernels, tmp_path):
    done = python(ROOT / "tests/compile_kernels.py", card, group, TRITON_CACHE_DIR=tmp_path / "cache")
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.split() == kernels
