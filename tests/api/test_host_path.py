"""The way from a call to the driver: what a known call and a new length cost, and that neither takes a wrong turn."""

import ctypes
import random
import struct
import sys
import weakref
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import null_gpu
import numpy
import pytest
import torch
import torch.nn.functional as F
from support import problem, recorded

import flashtune
from flashtune.core.sizes import Untraceable, gcd, record
from flashtune.measure.inputs import make_inputs
from flashtune.runtime import passes

pytestmark = pytest.mark.host


@pytest.fixture
def silent(monkeypatch):
    """The driver's functions take anything and give a false status."""
    functions = "cuLaunchKernelEx", "cuTensorMapEncodeTiled", "cuTensorMapReplaceAddress"
    null_gpu.install(monkeypatch, SimpleNamespace(formats={}, **dict.fromkeys(functions, "".format)))


def python_calls(call):
    """Of flashtune's functions. Python 3.12 inlines comprehensions, so those are left out."""
    names = Counter()

    def note(frame, event, _):
        code = frame.f_code
        is_ours = frame.f_globals.get("__name__", "").startswith("flashtune") or code.co_name == "replay"
        names[code.co_name] += event == "call" and is_ours and not code.co_name.endswith(("comp>", "genexpr>"))

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return +names


def draw(length=256, grad=False, dtype=torch.bfloat16):
    return [torch.empty(2, 4, length, 64, dtype=dtype, requires_grad=grad) for _ in range(3)]


def step(attend, *inputs, **settings):
    def run():
        out = attend(*inputs, **settings)
        return out.requires_grad and torch.autograd.grad(out, inputs[0], out)

    return run


def sdpa(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


def compiled(grad):
    attend = torch.compile(lambda *qkv: flashtune.scaled_dot_product_attention(*qkv))
    return step(attend, *draw(grad=grad))


OFFSETS = torch.tensor([0, 1, 4], dtype=torch.int32)
PADDING = torch.ones(2, 1, 1, 256, dtype=torch.bool)
PATHS = {
    "inference": (lambda: step(flashtune.scaled_dot_product_attention, *draw()), 7),
    "training": (lambda: step(flashtune.scaled_dot_product_attention, *draw(grad=True)), 15),
    "dropout": (lambda: step(flashtune.scaled_dot_product_attention, *draw(grad=True), dropout_p=0.1), 17),
    "masked": (lambda: step(flashtune.scaled_dot_product_attention, *draw(), PADDING), 7),
    "flash-attn": (lambda: step(flashtune.flash_attn_func, *draw()), 11),
    "packed": (lambda: step(flashtune.flash_attn_varlen_func, *(x[0] for x in draw()), OFFSETS, OFFSETS, 3, 3), 16),
    "cached": (lambda: step(flashtune.flash_attn_with_kvcache, *draw(), cache_seqlens=OFFSETS[:2]), 14),
    "switch, inference": (lambda: step(sdpa, *draw()), 7),
    "switch, numpy's scale": (lambda: step(sdpa, *draw(), scale=1 / numpy.sqrt(64)), 7),
    "switch, training": (lambda: step(sdpa, *draw(grad=True)), 15),
    "switch, masked training": (lambda: step(sdpa, *draw(grad=True), PADDING), 17),
    "switch, passed on": (lambda: step(sdpa, *draw(8, dtype=torch.float64)), 7),
    "compiled inference": (lambda: compiled(False), 8),
    "compiled training": (lambda: compiled(True), 16),
}


@pytest.mark.parametrize("path", PATHS)
def test_a_known_call_makes_few_python_calls(silent, path):
    make, most = PATHS[path]
    with flashtune.enable() if "switch" in path else nullcontext():
        (run := make())(), run()  # Under torch.compile, the first call is made in a dispatch mode.
        calls = python_calls(run)
    assert 0 < calls.total() <= most, calls


@pytest.mark.parametrize(("switch", "grad", "most"), [(False, False, 26), (False, True, 57), (True, False, 42)])
def test_a_new_length_makes_few_python_calls(silent, switch, grad, most):
    attend = sdpa if switch else flashtune.scaled_dot_product_attention
    with flashtune.enable() if switch else nullcontext():
        *_, calls = (python_calls(step(attend, *draw(length, grad), is_causal=True)) for length in (301, 302, 303))
    assert calls["replay"] and calls.total() <= most, calls


@pytest.mark.parametrize("attend", [sdpa, flashtune.scaled_dot_product_attention])
def test_a_route_keeps_no_tensor_alive(silent, attend):
    with flashtune.enable():
        for dtype, settings in ((torch.bfloat16, {}), (torch.bfloat16, {"dropout_p": 0.1}), (torch.float64, {})):
            inputs = [*draw(8, True, dtype), torch.ones(8, 8, dtype=torch.bool)]
            step(attend, *inputs, **settings)()
            references, inputs = [*map(weakref.ref, inputs)], None
            assert [reference() for reference in references] == [None] * 4


class Driver:
    """Notes all that a launch is given."""

    def __init__(self):
        self.formats, self.seen, self.descriptors = {}, [], []

    def cuTensorMapEncodeTiled(self, target, dtype, rank, address, *arrays):
        sizes = [ctypes.string_at(at, n) for at, n in zip(arrays, (8 * rank, 8 * rank - 8, 4 * rank), strict=False)]
        self.descriptors.append((dtype, *sizes))
        ctypes.c_uint64.from_address(target.value).value = len(self.descriptors) - 1
        self.cuTensorMapReplaceAddress(target, address)

    def cuTensorMapReplaceAddress(self, target, address):
        ctypes.c_uint64.from_address(target.value + 8).value = address.value

    def cuLaunchKernelEx(self, config, function, places, extra):
        parameters = []
        for form, place in zip(self.formats[function], places, strict=True):
            if form.endswith("s"):
                number, address = struct.unpack("2Q", ctypes.string_at(place, 16))
                parameters.append((self.descriptors[number], address))
            else:
                parameters.append(ctypes.string_at(place, struct.calcsize(form)))
        self.seen.append((function, ctypes.string_at(config, 28), parameters))


FEATURES = [
    {"causal": True, "heads": 8, "kv_heads": 2, "dim": 128},
    {"window": (100, 20), "dropout": 0.1},
    {"varlen": True, "causal": True},
    {"mask": "keys", "deterministic": True},
    {"mask": "dense", "dtype": "float32"},
    {"score_mod": "score * 0.5", "mask_mod": "query >= key", "block_size": (128, 128)},
    {"score_mod": "t0: float32; score + t0[head, key]", "mask_mod": "query >= key", "block_size": (16, 16)},
    {"pass_": "decode", "heads": 8, "kv_heads": 1, "page_size": 16},
    {"pass_": "decode", "fp8_cache": True},
    {"pass_": "decode", "heads": 16, "kv_heads": 1, "dim": 576, "v_dim": 512},
    {"pass_": "forward", "varlen": True, "causal": True, "page_size": 16},
    {"dim": 512, "heads": 16, "kv_heads": 1, "causal": True},
    {"topk": 2, "topk_block": 32, "causal": True},
    {"pass_": "forward", "topk": 9, "heads": 32, "kv_heads": 1, "dim": 576, "v_dim": 512, "k_is_v": True},
    {"pass_": "forward", "kv_heads": 1, "topk": 8, "indexer": True, "k_is_v": True},
]


@pytest.mark.parametrize("card", ["h200", "rtx4090"])
@pytest.mark.parametrize("features", FEATURES, ids=lambda features: "-".join(map(str, features)))
def test_a_replayed_plan_is_the_one_that_planning_gives(monkeypatch, card, features):
    null_gpu.install(monkeypatch, driver := Driver(), card)
    monkeypatch.setattr("flashtune.kernels.common.key_splits.FEWEST_KEYS", 200)
    draws, kept, planned, prepare = random.Random(0), passes.Policy(), Counter(), passes._prepare
    monkeypatch.setattr(passes, "_prepare", lambda *request: planned.update([request[-1]]) or prepare(*request))
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda _: 2**20)  # so that what is left of an address is its offset

    def launches(inputs, policy):
        driver.seen = []
        with passes.using(policy), recorded() as ran:
            out = inputs.run()
            if out.requires_grad:
                torch.autograd.grad(out, inputs.tensors["q"], inputs.d_out)
        return driver.seen, [(bound.choice, bound._allocations) for bound in ran]

    first, fresh = problem(**features), []
    for batch, keys in ((2, 130), (5, 520), (3, 63)):
        for _ in range(4):
            keys += draws.randrange(1, 5)
            inputs = make_inputs(
                replace(first, batch=batch, keys=keys, queries=keys // 300 + 2 if first.pass_ == "decode" else keys),
                "cpu",
            )
            fresh.append(passes.Policy())
            assert launches(inputs, kept) == launches(inputs, fresh[-1]) == launches(inputs, kept)
    assert planned[kept] < sum(planned[policy] for policy in fresh)


def test_a_recorded_function_gives_the_same_or_declines():
    def work(sizes):
        a, b, c = sizes
        tiles = min(-(-a // 8) * c, 40) + (b > a) * gcd(a, b)
        return tiles, (1 << (b - 1).bit_length(), [0] * (a % 2), "long" if a * 1.5 >= b else "short")

    draws, given = random.Random(0), 0
    for _ in range(50):
        replay = record(work, [draws.randrange(60), draws.randrange(60), 3], [True, True, False])
        for sizes in ([draws.randrange(60), draws.randrange(60), draws.choice([3, 3, 4])] for _ in range(50)):
            assert replay(*sizes) in (None, work(sizes))
            given += replay(*sizes) is not None
    assert given > 50
    with pytest.raises(Untraceable):
        record(lambda sizes: {sizes[0]: 1}, [5], [True])


def test_a_route_is_not_taken_once_anything_has_changed(silent):
    q, k, v = draw(dtype=torch.float32)
    shifted = torch.empty(q.numel() + 1)[1:].view_as(q)
    scale = torch.tensor(0.5)

    def ran(*inputs, **settings):
        with recorded() as bounds:
            flashtune.scaled_dot_product_attention(*inputs, **settings)
        return bounds[0]

    first = ran(q, k, v)
    assert ran(q.clone(), k, v) is first and ran(q, q, q).call == first.call
    assert not ran(q, shifted, v).call.views["k"].aligned and ran(shifted, k, v).call.views["k"].aligned
    assert ran(q, k, v.mT.contiguous().mT).call.views["v"].strides[-1] != 1
    assert ran(q, k.clone().requires_grad_(), v).options.training
    assert [ran(q, k, v, scale=scale.mul_(2)).call.scale for _ in range(2)] == [1, 2]
    for dtype in ("bfloat16", "float16"):
        with torch.autocast("cpu", getattr(torch, dtype)):
            assert ran(q, k, v).call.problem.dtype == ran(*draw()).call.problem.dtype == dtype
    torch.set_float32_matmul_precision("high")
    try:
        assert ran(q, k, v).call.tf32 and not first.call.tf32
    finally:
        torch.set_float32_matmul_precision("highest")
