"""The JVP and the double backward against float64, by the accuracy rule.

FLASHTUNE_TEST_VARIANTS sets the number of random variants.
"""

import os
import random
from dataclasses import replace

import pytest
import torch
from support import INF, NAN, inputs_for, randn, recorded, replace_tensor
from test_property import ON_GPU, draw_shape, draw_variant
from test_shapes import LAYOUTS
from torch import func
from torch.testing import assert_close

import flashtune
from flashtune.compiler.executable import UnusableError, compile_plan
from flashtune.core.kernel import Choice
from flashtune.core.problem import DERIVATIVE_PASSES
from flashtune.kernels.registry import kernels_for
from flashtune.measure.accuracy import Checker
from flashtune.measure.derivatives import derivatives_of
from flashtune.measure.inputs import Inputs, make_inputs, raise_scores
from flashtune.runtime import passes
from flashtune.runtime.describe import call_of
from flashtune.runtime.dispatch import device_of

VARIANTS = int(os.environ.get("FLASHTUNE_TEST_VARIANTS", 24 if ON_GPU else 4))
WHERE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")


@pytest.fixture(autouse=True)
def poisoned():
    with passes.using(passes.Policy(poison=True)):
        yield


def assert_accurate(inputs):
    """The gradient of the sinks is a known exception to the rule (docs/features.md), so it has a wider bound."""
    checker = Checker(inputs)
    results = checker.flashtune_results()
    assert checker.refusal(results, skip=("d_sinks",)) is None
    if "d_sinks" in results:
        wanted, eps = checker.expected["d_sinks"], torch.finfo(inputs.d_out.dtype).eps
        assert_close(results["d_sinks"].to(wanted), wanted, rtol=0, atol=16 * eps * max(float(wanted.abs().max()), 1))


def draw_config(draw, shape):
    """Any that the tuner could pick."""
    device = device_of(WHERE)
    (kernel,) = kernels_for(device, shape.pass_)
    while True:
        config = draw.choice(kernel.configs(shape, device)[: None if ON_GPU else 2])  # small tiles interpret slowly
        try:
            if ON_GPU:
                compile_plan(kernel.plan(call_of(shape), config, device), device)
            return Choice.of(kernel, config)
        except UnusableError:
            continue


def give_learned_bias(inputs, shape):
    bias = randn(WHERE, *shape, dtype=inputs.d_out.dtype, grad=inputs.problem.pass_ == "double_backward")
    inputs.tensors["attn_mask"], inputs.tangents["attn_mask"] = bias, torch.randn_like(bias)


@pytest.mark.parametrize("seed", range(VARIANTS))
def test_random_problems(seed):
    draw = random.Random(seed)
    variant = replace(draw_variant(draw), pass_=DERIVATIVE_PASSES[seed % 2], page_size=0)
    shape = draw_shape(draw, variant)
    shape = shape if ON_GPU else replace(shape, batch=min(shape.batch, 2), heads=2, kv_heads=1)
    lengths = [shape.keys] + [
        draw.choice([0, draw.randint(min(5, shape.keys), shape.keys)]) for _ in range(shape.batch - 1)
    ]
    is_uneven = shape.varlen or shape.mask == "keys"
    inputs = make_inputs(shape, WHERE, lengths if is_uneven else None, seed, spread=draw.choice([1.0, 1.0, 4.0]))
    if shape.mask == "dense":
        give_learned_bias(inputs, (draw.choice([1, shape.batch]), shape.heads, shape.queries, shape.keys))
    layout = LAYOUTS[draw.choice(["contiguous", "transposed", "fused"] * 3 + ["offset by one", "last stride 2"])]
    for name in "qkv":
        tensor = inputs.tensors[name].detach()
        replace_tensor(inputs, name, layout(tensor) if tensor.ndim == 4 else layout(tensor[None])[0])
    forced = {pass_: draw_config(draw, replace(shape, pass_=pass_)) for pass_ in DERIVATIVE_PASSES}
    print(shape, *map(str, forced.values()), sep="; ")
    with passes.using(passes.Policy(forced=forced, poison=True)), recorded() as ran:
        assert_accurate(inputs)
    assert f"portable.{shape.pass_}" in [one.kernel for one in ran]


FEATURES = {
    "causal": {"causal": True, "queries": 40, "keys": 200, "kv_heads": 1},
    "all at once": {
        "window": (20, 9),
        "softcap": 4.0,
        "alibi": True,
        "sinks": True,
        "dropout": 0.2,
        "varlen": True,
        "batch": 2,
    },
    "fp32": {"dtype": "float32", "softcap": 4.0, "sinks": True, "dim": 24, "v_dim": 40},
}


@pytest.mark.parametrize("name", FEATURES)
def test_features(name):
    assert_accurate(inputs_for(WHERE, "double_backward", **{"queries": 40, "batch": 1} | FEATURES[name]))


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "v_dim", "keys"), [(128, 128, 700), (72, 72, 129), (192, 128, 64)])
def test_a_jvp_that_prefetches_its_full_blocks(dim, v_dim, keys):
    assert_accurate(inputs_for(WHERE, "jvp", queries=200, keys=keys, kv_heads=1, dim=dim, v_dim=v_dim))


@pytest.mark.parametrize(
    ("v_dim", "features"), [(256, {"causal": True, "sinks": True}), (160, {"dropout": 0.2, "dtype": "float16"})]
)
def test_a_jvp_takes_a_wide_v_in_two_launches(monkeypatch, v_dim, features):
    monkeypatch.setattr("flashtune.kernels.portable.derivative_plans._split_pays", lambda *_: True)
    dim = v_dim if ON_GPU and device_of(WHERE).capability == 90 else 16  # most cards lack the shared memory for more
    sizes = {"batch": 1, "kv_heads": 1, "queries": 130 if ON_GPU else 20, "keys": 150, "dim": dim}
    with recorded() as ran:
        assert_accurate(inputs_for(WHERE, "jvp", v_dim=v_dim, **sizes, **features))
    assert "v_splits=2" in ran[0].choice


@pytest.mark.parametrize(("mask", "shape"), [("dense", (2, 30, 30)), ("keys", (1, 1, 1, 30))])
def test_a_learned_bias(mask, shape):
    inputs = inputs_for(WHERE, "double_backward", batch=1, queries=30, mask=mask, causal=True, softcap=4.0)
    give_learned_bias(inputs, shape)
    assert_accurate(inputs)


@pytest.mark.parametrize(
    ("dtype", "key", "nats"), [("bfloat16", 70, 20), ("bfloat16", 70, 99), ("float16", 70, 20), ("float32", 3, 30)]
)
def test_one_hot_rows(dtype, key, nats):
    """Key 70 lies in a full block, where the larger lead and fp16 overflow under the fixed maximum."""
    inputs = inputs_for(WHERE, "double_backward", batch=1, heads=1, queries=16, keys=130, dtype=dtype)
    raise_scores(inputs, (torch.arange(130, device=WHERE) == key) * float(nats))
    assert_accurate(inputs)


def test_what_is_hidden_may_be_nan():
    inputs = inputs_for(WHERE, "double_backward", queries=30, heads=1, mask="keys", lengths=[30, 9])
    hidden = ~inputs.tensors["attn_mask"]
    give_learned_bias(inputs, hidden.shape)
    inputs.tensors["attn_mask"].data.masked_fill_(hidden, -INF)
    wanted = derivatives_of(Inputs.run, inputs)
    inputs.tangents["attn_mask"].masked_fill_(hidden, NAN)
    for name in "kv":
        inputs.tensors[name].data[1, 9:] = inputs.tangents[name][1, 9:] = NAN
    assert_close(derivatives_of(Inputs.run, inputs), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(0, 4, 4), (1, 0, 4), (1, 4, 0)])
def test_empty_things(shape):
    q, k = (randn(WHERE, shape[0], length, 2, 16, grad=True) for length in shape[1:])
    tangent = func.jvp(lambda q, k: flashtune.flash_attn_func(q, k, k), (q, k), (q, k))[1]
    assert tangent.shape == q.shape
    assert not any(one.any() for one in (tangent, *torch.autograd.grad(tangent.sum(), (q, k))))


def test_a_tangent_of_the_queries_alone_passes_through_a_merge():
    q, k, t_q = (randn(WHERE, 1, 20, 1, 16, dtype=torch.float32) for _ in range(3))

    def in_halves(q):
        parts = [flashtune.flash_attn_func(q, half, half, return_lse=True) for half in k.chunk(2, 1)]
        return flashtune.merge_attention(*zip(*parts, strict=True))[0]

    wanted = func.jvp(flashtune.flash_attn_func, (q, k, k.clone()), (t_q, k * 0, k * 0))
    assert_close(func.jvp(in_halves, (q,), (t_q,)), wanted)
