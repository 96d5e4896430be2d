"""The launcher, against a stand-in for the CUDA driver."""

import shutil
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from stand_in_driver import StandInDriver
from support import ROOT, python

from flashtune.compiler import driver, executable, launcher
from flashtune.compiler.compile import Binary
from flashtune.core.call import View
from flashtune.core.errors import FlashtuneError
from flashtune.core.plan import COUNTER, Constant, Launch, Plan, Pointer, Stride, TensorMap
from flashtune.hardware.cards import CARDS

H100 = CARDS["h100"].device


@pytest.fixture
def cuda(monkeypatch):
    """Device 0's primary context is current. `streams` holds PyTorch's current stream of each device."""
    stand_in = StandInDriver()
    stand_in.streams = [0, 0]
    stand_in.stack.append(stand_in.primary[0])
    monkeypatch.setattr(driver, "libcuda", lambda: stand_in.library)
    monkeypatch.setattr(executable, "libcuda", lambda: stand_in.library)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", stand_in.streams.__getitem__, raising=False)
    driver.open_gpu.cache_clear()
    yield stand_in
    driver.open_gpu.cache_clear()


def bind(cuda, launch, formats, tensor_maps=(), index=0):
    cuda.formats["kernel"] = formats
    binary = Binary("kernel", b"", 100_000, 0, launcher.ABI(384, tensor_maps))
    return executable.make_executable(Plan([launch]), H100, torch.device("cuda", index), [binary])


def at(**addresses):
    return {name: SimpleNamespace(data_ptr=lambda address=address: address) for name, address in addresses.items()}


def test_a_launch_asks_for_a_binarys_padding_too(cuda):
    cuda.formats["kernel"] = "P"
    binary = Binary("kernel", b"", 20_000, 0, launcher.ABI(128, []), padding_bytes=30_000)
    executable.make_executable(Plan([Launch(None, 1, (Pointer(COUNTER),))]), H100, torch.device("cuda", 0), [binary])(
        {}
    )
    assert cuda.launches[-1].shared == 50_000


def counting(cuda, index=0):
    """Runs a kernel whose one parameter is the tile counter, and returns what the driver saw."""
    run = bind(cuda, Launch(None, 1, (Pointer(COUNTER),)), "P", index=index)

    def launch():
        run({})
        seen = cuda.launches[-1]
        counter = cuda.memory[seen.parameters[0]]
        assert counter.context is seen.context and counter.filled == (0, 1, seen.stream)
        return SimpleNamespace(context=seen.context, stream=seen.stream, counter=seen.parameters[0])

    return launch


def test_a_call_runs_in_the_current_context_with_a_counter_of_its_own(cuda):
    launch, green = counting(cuda), cuda.create_context(0)
    before = launch()
    cuda.stack.append(green)
    inside = launch()
    assert inside.context is green and inside.counter != before.counter and launch() == inside
    cuda.stack.pop()
    assert launch() == before and before.context is cuda.primary[0] and len(cuda.functions) == 2


def test_a_new_context_with_a_destroyed_ones_handle_starts_afresh(cuda):
    launch = counting(cuda)
    cuda.stack.append(cuda.create_context(0))
    first = launch()
    cuda.stack[-1] = cuda.create_context(0, handle=first.context.handle)
    assert launch().context is cuda.stack[-1]


def test_another_devices_tensors_run_in_its_primary_context(cuda):
    cuda.streams[1] = 0x5500_0000_0100
    for current in (cuda.primary[0], cuda.create_context(0)):
        cuda.stack[:] = [current]
        seen = counting(cuda, 1)()
        assert (seen.context, seen.stream, cuda.stack) == (cuda.primary[1], cuda.streams[1], [current])


def test_a_thread_with_no_context_borrows_the_primary_one(cuda):
    launch = counting(cuda)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(lambda: (launch().context, cuda.stack)).result() == (cuda.primary[0], [])


def test_each_stream_has_a_counter(cuda):
    launch = counting(cuda)
    first = launch()
    cuda.streams[0] = 0x5500_0000_0100
    assert launch().counter != first.counter and launch().stream == cuda.streams[0]


FAR = 0x7A00_0000_0000
ROWS = View("k", "bfloat16", (3, 100, 64), (2**33, 128, 1), offset=256)


@pytest.mark.parametrize("pdl", [False, True])
def test_the_driver_gets_every_parameter_and_the_launch_config(cuda, pdl):
    q = Pointer(View.dense("q", "float16", (4,), offset=6))
    arguments = (q, (Stride(-(2**40)), None, (Constant(9), -7)), 0.25, 1e99, Pointer(ROWS), True)
    run = bind(cuda, Launch(None, 70_000, arguments, pdl=pdl), "QqiffQiQQ")
    for base in (FAR, 2 * FAR):
        run(at(q=base, k=base + 4096))
        assert cuda.launches[-1].parameters == [base + 6, -(2**40), -7, 0.25, float("inf"), base + 4352, 1, 0, 0]
    seen = cuda.launches[-1]
    assert (seen.grid, seen.block, seen.shared) == ((70_000, 1, 1), (384, 1, 1), 100_000)
    assert seen.attributes == [(6, 1)] * pdl


def test_a_tma_descriptor_follows_its_tensor(cuda):
    launch = Launch(None, 1, (5, TensorMap(ROWS, (1, 32, 64), None), 6))
    run = bind(cuda, launch, "iQiiiqqqi", tensor_maps=[([1, 32, 64], 3)])
    for base in (FAR, FAR, 2 * FAR):
        run(at(k=base))
    assert [one["base"] for one in cuda.tensor_maps] == [FAR + 256, FAR + 256, 2 * FAR + 256]
    assert [seen.parameters for seen in cuda.launches] == [[5, n, 3, 100, 64, 2**33, 128, 1, 6] for n in range(3)]
    wanted = {"dtype": 9, "shape": (64, 100, 3), "strides": (256, 2**34), "box": (64, 32, 1), "swizzle": 3}
    assert wanted.items() <= cuda.tensor_maps[-1].items()


@pytest.mark.parametrize(
    "call", ["cuModuleLoadData", "cuFuncSetAttribute", "cuTensorMapEncodeTiled", "cuLaunchKernelEx"]
)
def test_a_failure_of_the_driver_is_raised_and_the_next_call_tries_again(cuda, call):
    run = bind(cuda, Launch(None, 1, (TensorMap(ROWS, (1, 32, 64), None),)), "Q", tensor_maps=[([1, 32, 64], 3)])
    cuda.failing[call] = 2
    with pytest.raises(FlashtuneError, match=r"CUDA error 2 while .*: stand-in failure"):
        run(at(k=FAR))
    cuda.failing.clear()
    run(at(k=FAR))
    (seen,) = cuda.launches
    assert cuda.tensor_maps[seen.parameters[0]]["base"] == FAR + 256


POINTER, INT, LONG = ".u64 .ptr .global .align 1", ".u32", ".u64"
METADATA = {"tensordesc_meta": [], "global_scratch_size": 0, "profile_scratch_size": 0, "num_ctas": 1}


def abi_of(parameters=(POINTER, LONG, INT, POINTER, POINTER), metadata=METADATA):
    declared = ",\n".join(f"\t.param {form} kernel_param_{number}" for number, form in enumerate(parameters))
    launch = Launch(None, 1, (Pointer(ROWS), Stride(1), 2))
    return launcher.read_abi(launch, f".entry kernel(\n{declared}\n)\n.reqntid 256\n{{", SimpleNamespace(**metadata))


@pytest.mark.parametrize(
    "change",
    [
        {"parameters": (POINTER, LONG, INT, POINTER, POINTER, POINTER)},
        {"parameters": (POINTER, LONG, INT, POINTER)},
        {"parameters": (LONG, POINTER, INT, POINTER, POINTER)},
        {"parameters": (POINTER, LONG, LONG, POINTER, POINTER)},
        {"metadata": METADATA | {"global_scratch_size": 128}},
        {"metadata": METADATA | {"num_ctas": 2}},
        {"metadata": METADATA | {"tensordesc_meta": [{"box": [8]}]}},
        {"metadata": {}},
    ],
    ids=["one more", "one fewer", "reordered", "wider", "scratch", "clusters", "new descriptors", "new metadata"],
)
def test_a_changed_calling_convention_is_noticed(change):
    assert abi_of() == (256, []) and abi_of(**change) is None


@pytest.mark.compiles
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is in the stand-in's place")
@pytest.mark.skipif(
    not (shutil.which("cc") and Path(sysconfig.get_paths()["include"], "Python.h").exists()),
    reason="Triton's launcher needs a C compiler and Python.h",
)
def test_both_launchers_on_compiled_kernels(tmp_path):
    done = python(ROOT / "tests/support/launch_compiled.py", tmp_path, TRITON_LIBCUDA_PATH=tmp_path)
    assert (done.returncode, done.stdout.count("passed")) == (0, 4), done.stdout + done.stderr
