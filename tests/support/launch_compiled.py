"""Runs compiled kernels on the stand-in driver, with flashtune's launcher and with Triton's real one.

A script, since the test process may run Triton's interpreter, and since the stand-in becomes its libcuda.
"""

import re
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from stand_in_driver import StandInDriver
from support import problem
from triton.backends.nvidia import driver as nvidia
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from flashtune.compiler import compile as compiler
from flashtune.compiler import launcher
from flashtune.compiler.executable import make_executable
from flashtune.core.call import View
from flashtune.core.plan import Constant, Launch, Plan, Pointer, Stride, TensorMap
from flashtune.hardware.cards import CARDS
from flashtune.runtime.dispatch import select
from flashtune.tune.space import all_candidates

H100, GPU, STREAM = CARDS["h100"].device, torch.device("cuda", 0), 0x5500_0000_0100
cuda = StandInDriver()


def install(folder):
    cuda.stack.append(cuda.primary[0])
    cuda.install(folder, Path(nvidia.__file__).parent.glob("driver.*"))
    torch._C._cuda_getCurrentRawStream = lambda index: STREAM
    active = nvidia.CudaDriver()
    active.get_current_device, active.get_device_capability = lambda: 0, lambda index: (9, 0)
    active.get_current_stream = torch._C._cuda_getCurrentRawStream
    triton.runtime.driver.set_active(active)
    real_compile, compiler.read_binary = triton.compile, lambda path: None  # only Triton's own cache has the PTX

    def compile_and_declare(*arguments):
        compiled = real_compile(*arguments)
        declared = re.findall(r"^\s*\.param (.*) \w+_param_\d+", compiled.asm["ptx"], re.M)
        cuda.formats[compiled.name] = ["I" if form.endswith("32") else "Q" for form in declared]
        return compiled

    triton.compile = compile_and_declare


def run(plan, tensors):
    """What the driver saw, and the warnings."""
    cuda.launches.clear()
    cuda.tensor_maps.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        make_executable(plan() if callable(plan) else plan, H100, GPU)(tensors)
    return list(cuda.launches), [str(one.message) for one in caught if issubclass(one.category, UserWarning)]


def unknown_convention(plan, tensors):
    """All that the fast launcher knows is wrong, and it cannot be used."""
    with (
        patch.object(launcher, "_parameters", lambda launch: [("i", 0)]),
        patch.object(launcher.ParameterBlock, "_add_launch", None),
        patch.object(compiler, "_binaries", {}),
        patch("flashtune.core.errors._said", set()),
    ):
        return run(plan, tensors)


class Strided(NamedTuple):
    base: object
    stride: object
    step: object


@triton.jit
def fill(count, rows, absent, value, BLOCK):
    tl.store(rows.base + count * rows.stride + tl.arange(0, BLOCK) * rows.step, value)


def the_launchers_pass_the_same_bytes():
    rows = Strided(Pointer(View.dense("x", "float32", (8,), offset=4)), Stride(-(2**40)), Constant(1))
    plan, tensors = Plan([Launch(fill, 70_000, (-3, rows, None, 0.1, Constant(8)), warps=2)]), {"x": torch.empty(9)}
    fast, slow = run(plan, tensors), unknown_convention(plan, tensors)
    assert fast[0] == slow[0] and fast[0][0].parameters[1] == tensors["x"].data_ptr() + 4, (fast, slow)
    assert not fast[1] and len(slow[1]) == 1, (fast, slow)


@gluon.jit
def takes_descriptors(first, number, second):
    pass


def the_launchers_encode_the_same_descriptors():
    tensors = {"a": torch.empty(3, 200, 64, dtype=torch.bfloat16)[:, ::2], "b": torch.empty(2, 40, 48)}
    ours, theirs = [], []
    for name, tensor in tensors.items():
        box, layout = (1, 16, 64), gl.NVMMASharedLayout(64, 8 * tensor.itemsize, rank=3)
        view = View(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.stride())
        ours.append(TensorMap(view, box, layout))
        theirs.append(TensorDescriptor.from_tensor(tensor, list(box), layout))
    launches, _ = run(Plan([Launch(takes_descriptors, 2, (ours[0], 7, ours[1]))]), tensors)
    tensor_maps = list(cuda.tensor_maps)
    cuda.tensor_maps.clear()
    cuda.formats["takes_descriptors"] = cuda.formats[launches[0].name]
    launches[0].name = "takes_descriptors"
    takes_descriptors[(2,)](theirs[0], 7, theirs[1])
    assert (launches, tensor_maps) == (cuda.launches[-1:], cuda.tensor_maps), (launches, cuda.launches)


@triton.jit
def needs_scratch(x):
    tl.make_tensor_descriptor(x, [64, 64], [64, 1], [16, 64]).store([0, 0], tl.zeros([16, 64], tl.float32))


def the_fallback_gives_scratch_memory_and_loads_in_each_context():
    plan = Plan([Launch(needs_scratch, 1, (Pointer(View.dense("x", "float32", (64, 64)), aligned=True),))])
    tensors, green = {"x": torch.empty(64, 64)}, cuda.create_context(0)
    with patch("torch.empty", lambda size, **_: SimpleNamespace(data_ptr=lambda: 4096)):
        for context in (cuda.primary[0], green, cuda.primary[0]):
            cuda.stack[:] = [context]
            (seen,), _ = run(plan, tensors)
            assert seen.context is context and seen.parameters == [tensors["x"].data_ptr(), 4096, 0], seen


def the_next_family_takes_a_call_that_the_fallback_cannot_launch():
    call, chosen = all_candidates(problem("forward", dim=256), H100)[0].call, []
    tensors = {view.buffer: torch.empty(64) for view in call.views.values()}

    def plan():
        chosen.append(select(call, H100))
        return chosen[-1].plan

    (fast, said_nothing), (slow, said) = run(plan, tensors), unknown_convention(plan, tensors)
    assert [one.choice.kernel for one in chosen] == ["hopper.forward", "portable.forward"]
    assert len(fast) == len(slow) == 1 and tensors["q"].data_ptr() in slow[0].parameters
    assert not said_nothing and len(said) == 1 and "calling convention" in said[0], said


if __name__ == "__main__":
    install(sys.argv[1])
    for check in (
        the_launchers_pass_the_same_bytes,
        the_launchers_encode_the_same_descriptors,
        the_fallback_gives_scratch_memory_and_loads_in_each_context,
        the_next_family_takes_a_call_that_the_fallback_cannot_launch,
    ):
        check()
        print("passed:", check.__name__)
