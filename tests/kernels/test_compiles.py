"""Every kernel compiles for its cards, within their shared memory. This needs no GPU."""

import pytest
import triton
from ptx_checks import barrier_faults, masked_scores
from support import ROOT, python

PORTABLE, HOPPER = ["portable.forward", "portable.backward"], ["hopper.forward", "hopper.backward"]
AMPERE = ["ampere.forward", "ampere.backward"]
SHARED_BIAS = ["portable.shared_bias_forward", "portable.shared_bias_backward"]
LATENT = ["hopper.paged_topk", "hopper.latent_backward", "hopper.latent_forward"]
TOPK = ["portable.topk_forward", "portable.topk_backward"]
DECODE = ["portable.decode", "append"]
CASES = [
    *((card, "plain", AMPERE + DECODE) for card in ("a100", "rtx5090")),
    *((card, "defaults", AMPERE * 4) for card in ("a100", "rtx3090", "rtx4090", "rtx5090")),
    ("a100", "fp32-defaults", PORTABLE * 2),
    ("b200", "plain", PORTABLE + DECODE),
    ("h100", "plain", [*HOPPER, "hopper.decode", "append"]),
    ("a100", "features", AMPERE),
    ("a100", "masks", AMPERE * 2),
    ("a100", "functions", [*AMPERE, "portable.decode"]),
    ("b200", "functions", [*PORTABLE, "portable.decode"]),
    ("a100", "caches", [*DECODE, "ampere.forward", "portable.decode"]),
    ("h100", "features", HOPPER),
    ("h100", "masks", HOPPER * 2),
    ("h100", "functions", [*HOPPER, "hopper.decode"]),
    ("h100", "caches", ["hopper.decode", "append", "hopper.forward", "hopper.decode"]),
    ("h100", "serving", ["hopper.forward", "hopper.decode", *["hopper.decode", "merge"] * 2]),
    ("a100", "serving", ["ampere.forward", "portable.decode", *["portable.decode", "merge"] * 2]),
    *((card, "shared-bias", SHARED_BIAS) for card in ("h100", "rtx4090")),
    ("h100", "mla", ["hopper.decode", "append", "hopper.decode", "merge"]),
    ("h100", "fp8", [*["hopper.forward"] * 3, "hopper.decode"]),
    ("a100", "fp8", [*["portable.forward"] * 3, "portable.decode"]),
    ("rtx4090", "mla", [*DECODE, "portable.decode", "merge"]),
    ("h100", "dims", ["hopper.forward", *HOPPER * 3]),
    ("h100", "uneven", HOPPER + PORTABLE),
    ("rtx4090", "caches", [*DECODE, "ampere.forward", "portable.decode"]),
    ("h100", "fp8-latent", ["hopper.decode", "append"] * 2),
    ("h100", "topk", [*TOPK * 2, "hopper.paged_topk", *["portable.indexer"] * 2]),
    ("rtx4090", "topk", [*TOPK * 2, TOPK[0], *["portable.indexer"] * 2]),
    (
        "h100",
        "topk-wide",
        [*LATENT, "hopper.topk_forward", "hopper.topk_backward", *TOPK],
    ),
    *((card, "derivatives", ["portable.jvp", "portable.double_backward"]) for card in ("h100", "rtx4090")),
    ("h100", "d512", [*["hopper.forward", "portable.backward"] * 2, "hopper.forward", "hopper.decode"]),
    ("rtx4090", "d512", [*PORTABLE * 2, "portable.forward", "portable.decode"]),
    *((card, "few-tiles", [kernels[0]]) for card, kernels in (("h100", HOPPER), ("a100", AMPERE), ("b200", PORTABLE))),
    ("rtx4090", "wide", AMPERE + PORTABLE * 2),
]
# ptxas 12.8 miscompiles this one's dK and dV, whose tiles take turns in one buffer with two kinds of swizzling.
UNALIGNED_FP32 = """
from dataclasses import replace
from support import problem
from flashtune.compiler import compile as compiler
from flashtune.compiler.executable import compile_plan
from flashtune.compiler.sass import disassemble, find_fault
from flashtune.hardware.cards import CARDS
from flashtune.kernels.portable.backward import Backward, Config
from flashtune.runtime.describe import call_of

call = call_of(problem(batch=3, queries=205, keys=64, heads=3, kv_heads=1, dtype="float32", window=(169, -1)))
call = replace(call, views=call.views | {name: call.views[name]._replace(aligned=False) for name in "qkv"})
plan = Backward().plan(call, Config(128, 32, 8, 2, split_heads=True), CARDS["h100"].device)
plan.launches = [launch for launch in plan.launches if launch.function.__name__ == "dk_dv_kernel"]
mend, mended = compiler.add_descriptors_in_halves, []
compiler.add_descriptors_in_halves = lambda ptx: mended.append(ptx) or mend(ptx)
print(find_fault(disassemble(compile_plan(plan, CARDS["h100"].device)[0].cubin)), len(mended))
"""


@pytest.mark.compiles
@pytest.mark.parametrize(("card", "group", "kernels"), CASES, ids=[f"{card}-{group}" for card, group, _ in CASES])
def test_compiles_from_an_empty_cache(card, group, kernels, tmp_path):
    done = python(ROOT / "tests/support/compile_kernels.py", card, group, TRITON_CACHE_DIR=tmp_path / "cache")
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.split() == kernels
    hopper = [ptx for path in tmp_path.glob("cache/*/*.ptx") if "setmaxnreg" in (ptx := path.read_text())]
    assert len(hopper) == sum(kernel.startswith("hopper") and "latent" not in kernel for kernel in kernels)
    for ptx in hopper:
        assert barrier_faults(ptx) == []
        assert masked_scores(ptx) >= (4 if ".entry flashtune_hopper_decode" in ptx else 32), (
            "a partial block is not masked"
        )


@pytest.mark.compiles
def test_a_kernel_that_is_miscompiled_for_the_h100_is_assembled_anew(tmp_path):
    done = python("-c", UNALIGNED_FP32, TRITON_CACHE_DIR=tmp_path)
    assert done.returncode == 0, done.stderr[-3000:]
    fault, mended = done.stdout.split()
    assert fault == "None" and int(mended) >= triton.__version__.startswith("3.6.")
