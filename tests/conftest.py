"""With no GPU, the portable kernels run in Triton's interpreter. That must be settled before Triton is imported."""

import gc
import os

import pytest
import torch
from gpu_run import is_host_only, long_tests_first

AMPERE = ("ampere-a100", "ampere-rtx4090")
FAMILIES = ("portable", "hopper", *AMPERE)
# With no GPU, the families that are written in Gluon run only these tests, unless FLASHTUNE_TEST_GLUON asks for all.
INTERPRETED = {
    "ampere": "test_ampere.py test_nan_ test_huge_ test_chunked_prefill".split(),
    "hopper": "test_nan_ test_huge_ test_chunked_prefill bad_metadata test_mla test_wide _tiles.py test_topk".split(),
}
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    gc.set_threshold(100_000)  # the interpreter makes millions of small objects
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in filter(is_host_only, items):
        item.add_marker("host")
    yield  # pytest deselects by marker here
    if HAS_GPU:
        items[:] = long_tests_first(items, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))


def _family_of(item):
    """The family of kernels that a test runs for, if any."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    named = (parameters.get(f"{kind}device") for kind in ("", "kernel_", "ampere_", "hopper_"))
    return next((name.partition("-")[0] for name in named if name in FAMILIES), None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("alone") and HAS_GPU and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("needs the GPU to itself; .ci/gpu runs it after the others")
    is_slow = not HAS_GPU and not any(name in item.nodeid for name in INTERPRETED.get(_family_of(item), [""]))
    if is_slow and not os.environ.get("FLASHTUNE_TEST_GLUON"):
        pytest.skip("needs an NVIDIA GPU, or FLASHTUNE_TEST_GLUON=1 and some minutes in the interpreter")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A test that runs for a family of kernels passes only if that family ran."""
    if not (family := _family_of(item)):
        return (yield)
    from families import assert_family_ran
    from support import recorded

    from flashtune.runtime import dispatch

    with recorded() as ran:
        yield
    assert_family_ran(family, ran, dispatch.device_of(torch.device("cuda:0" if HAS_GPU else "cpu")))


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same inputs whichever tests its worker ran before."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def gpu_memory_is_returned():
    """The workers share one card, which would fill up if each kept what its largest test needed."""
    yield
    if torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def profile_dir(tmp_path, monkeypatch):
    """No test sees or changes the user's own profiles."""
    from flashtune.core import errors
    from flashtune.runtime import passes
    from flashtune.store import lookup

    monkeypatch.setenv("FLASHTUNE_PROFILE_DIR", str(tmp_path / "profiles"))
    monkeypatch.setattr(errors, "_said", set())
    lookup.forget()
    with passes.using(passes.Policy()):
        yield tmp_path / "profiles"


def _as_card(card, monkeypatch):
    """A Hopper emulates it. Another card, or the interpreter, stands for it if it has the same shared memory."""
    from flashtune.hardware.cards import CARDS
    from flashtune.runtime.dispatch import device_of

    here = device_of(torch.device("cuda:0" if HAS_GPU else "cpu"))
    if here.runs_on in (90, 100):
        monkeypatch.setenv("FLASHTUNE_EMULATE", card)
    elif here.shared_per_block != CARDS[card].device.shared_per_block:
        pytest.skip(f"needs a Hopper GPU, or a card like the {card}")
    elif not HAS_GPU:
        import ampere_interpreter

        ampere_interpreter.install(monkeypatch)


def _prefer_own_kernels(monkeypatch):
    """The card's own kernels also take the small problems that they would leave to the portable ones."""
    monkeypatch.setattr("flashtune.runtime.dispatch.in_default_order", lambda kernels, *_: list(kernels))


@pytest.fixture
def own_kernels(monkeypatch):
    _prefer_own_kernels(monkeypatch)


def _backend(name, monkeypatch):
    from flashtune.runtime import passes

    if name.startswith("ampere"):
        _as_card(name.partition("-")[2], monkeypatch)
    if name == "hopper" and not HAS_GPU:
        import hopper_interpreter

        hopper_interpreter.install(monkeypatch)
    elif name == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if name == "cpu":
        monkeypatch.setattr(passes, "uses_kernels", lambda q: False)
    monkeypatch.setattr("flashtune.kernels.common.split_kv.SHORT", 64)  # so that small caches are split too
    if name not in ("cpu", "portable"):
        _prefer_own_kernels(monkeypatch)
    if name == "portable":
        monkeypatch.setenv("FLASHTUNE_KERNELS", name)
    with passes.using(passes.Policy(use_profiles=False, poison=True)):
        yield "cuda" if HAS_GPU and name != "cpu" else "cpu"


@pytest.fixture(params=["cpu", *FAMILIES])
def device(request, monkeypatch):
    """Runs a test on the plain PyTorch path and on each family of kernels. Gives the device for its tensors."""
    yield from _backend(request.param, monkeypatch)


@pytest.fixture(params=FAMILIES)
def kernel_device(request, monkeypatch):
    """Like `device`, for kernels only."""
    yield from _backend(request.param, monkeypatch)


@pytest.fixture(params=AMPERE)
def ampere_device(request, monkeypatch):
    """Like `device`, for the Ampere kernels only."""
    yield from _backend(request.param, monkeypatch)


@pytest.fixture(params=["hopper"])
def hopper_device(request, monkeypatch):
    """Like `device`, for the Hopper kernels only."""
    yield from _backend(request.param, monkeypatch)


@pytest.fixture(params=["a100", "rtx4090"])
def older_card(request, monkeypatch):
    """Calls go as on that card, to whichever family takes them."""
    _as_card(request.param, monkeypatch)


@pytest.fixture
def switched(monkeypatch):
    """Turns the switch on, whatever the bundled measurements say. Gives the keywords for tensors that it takes."""
    import flashtune
    from flashtune.core.counts import counts

    if HAS_GPU and torch.cuda.get_device_capability()[0] not in (8, 9, 12):
        pytest.skip("on this card the switch passes every call on")
    monkeypatch.setattr("flashtune.integrations.switch.verdict._measured_speedup", lambda *_: (0.0, ""))
    counts.clear()
    flashtune.enable()
    yield {"device": "cuda", "dtype": torch.float16} if HAS_GPU else {"device": "cpu", "dtype": torch.float32}
    flashtune.disable()


@pytest.fixture
def cpu_path(monkeypatch):
    """CPU tensors take the plain PyTorch path, which is much quicker than Triton's interpreter."""
    monkeypatch.setattr("flashtune.runtime.passes.uses_kernels", lambda q: q.is_cuda)
