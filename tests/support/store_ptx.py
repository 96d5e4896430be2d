"""Stores the installed Triton's PTX of three Hopper kernels in data/ptx, for test_ptx.py. Run it for a new Triton."""

import lzma
import re
from pathlib import Path

import triton
from support import problem

from flashtune.compiler.compile import compile_launch
from flashtune.hardware.cards import CARDS
from flashtune.kernels.registry import kernels_for
from flashtune.runtime.describe import call_of

FOLDER = Path(__file__).parents[1] / "data/ptx"
PROBLEMS = [
    problem("forward", batch=16, queries=4096, heads=8, causal=True),
    problem("backward", queries=4096, heads=8, dim=128, causal=True),
    problem("decode", queries=1, keys=4096),
]


def store(wanted):
    def keep(ptx):
        code = re.sub(r"(?m)\s*// \S+\.py:.*$", "", ptx[: ptx.index("\t.file")])  # without the names of local files
        release = ".".join(triton.__version__.split(".")[:2])
        (FOLDER / f"{wanted.pass_}-{release}.ptx.xz").write_bytes(lzma.compress(code.encode()))
        return ptx

    device = CARDS["h100"].device
    kernel = kernels_for(device, wanted.pass_)[0]
    launch = kernel.plan(call_of(wanted), kernel.configs(wanted, device)[0], device).around_main()[1][0]
    compile_launch(launch._replace(rewrites=(keep,)), device.capability)


if __name__ == "__main__":
    for each in PROBLEMS:
        store(each)
