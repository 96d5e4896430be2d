"""Every feature, alone and in pairs, forward and backward, against float64."""

from itertools import combinations

import pytest
import torch
from support import INF, assert_accurate, inputs_for, randn

import flashtune

FEATURES = {
    "causal": {"causal": True},
    "window": {"window": (70, 20)},
    "dropout": {"dropout": 0.25},
    "softcap": {"softcap": 2.0},
    "alibi": {"alibi": True},
    "sinks": {"sinks": True},
    "varlen": {"varlen": True},
    "key-mask": {"mask": "keys"},
    "dense-mask": {"mask": "dense"},
}
LAYOUTS = {"varlen", "key-mask", "dense-mask"}
PAIRS = [pair for pair in combinations(FEATURES, 2) if not set(pair) <= LAYOUTS]


@pytest.mark.parametrize("names", [(), *((name,) for name in FEATURES), *PAIRS], ids="+".join)
def test_features_alone_and_in_pairs(kernel_device, names):
    features = {key: value for name in names for key, value in FEATURES[name].items()}
    queries, keys = (333, 461) if kernel_device == "cuda" else (70, 150)
    inputs = inputs_for(kernel_device, queries=queries, keys=keys, kv_heads=1, spread=2.0, **features)
    assert_accurate(inputs)


@pytest.mark.parametrize("name", [name for name in FEATURES if name != "dropout"])
def test_lse_has_a_gradient(device, name):
    inputs = inputs_for(device, queries=70, kv_heads=1, **FEATURES[name])
    assert_accurate(inputs, d_lse=torch.randn_like(inputs.run(return_lse=True)[1]))


@pytest.mark.parametrize(
    "shape", [(2, 2, 40, 70), (1, 2, 40, 70), (2, 1, 1, 70), (40, 70), (2, 2, 40, 1), (70,)], ids=str
)
def test_additive_mask_gets_a_gradient_of_its_own_shape(device, shape):
    inputs = inputs_for(device, queries=40, keys=70, causal=True, mask="dense")
    inputs.tensors["attn_mask"] = randn(device, *shape, grad=True)
    assert assert_accurate(inputs)["d_attn_mask"].shape == shape


@pytest.mark.parametrize("shape", [(1, 1, 70, 70), (1, 3, 70, 70), (70,)], ids=str)
def test_programs_share_the_many_sequences_of_one_mask(device, shape, monkeypatch):
    monkeypatch.setattr("flashtune.kernels.portable.mask_gradient.FEWEST_STEPS", 2)
    inputs = inputs_for(device, batch=5, queries=70, heads=3, kv_heads=1, causal=True, mask="dense")
    inputs.tensors["attn_mask"] = randn(device, *shape, grad=True)
    assert_accurate(inputs)


def test_key_mask_with_holes(device):
    inputs = inputs_for(device, queries=100, keys=400, kv_heads=1, mask="keys")
    inputs.tensors["attn_mask"] = torch.rand(2, 1, 1, 400, device=device) < 0.6
    assert_accurate(inputs)


@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim"), [("float32", 40, 40), ("float16", 192, 128), ("float16", 512, 512), ("bfloat16", 32, 96)]
)
def test_wide_types_and_dims(device, dtype, dim, v_dim):
    assert_accurate(inputs_for(device, batch=1, queries=50, dim=dim, v_dim=v_dim, dtype=dtype, causal=True))


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("packing", ["qkv", "kv"])
def test_packed_functions_match_the_plain_one(device, packing, varlen):
    inputs = inputs_for(device, queries=70, causal=True, varlen=varlen, deterministic=True)
    q, k, v = (inputs.tensors[name] for name in "qkv")
    tensors = [torch.stack([q, k, v], -3)] if packing == "qkv" else [q, torch.stack([k, v], -3)]
    offsets = [inputs.tensors["cu_seqlens_q"]] * len(tensors) + [70] * len(tensors) if varlen else []
    function = getattr(flashtune, f"flash_attn_{'varlen_' * varlen}{packing}packed_func")
    outs = function(*tensors, *offsets, causal=True, deterministic=True), inputs.run()
    assert torch.equal(*outs)
    for packed, plain in zip(*(torch.autograd.grad(out, (q, k, v), inputs.d_out) for out in outs), strict=True):
        assert torch.equal(packed, plain)


def test_return_attn_probs_marks_an_empty_row_as_flash_attn_does(device):
    q, k = randn(device, 1, 5, 2, 64), randn(device, 1, 2, 2, 64)
    _, lse, probabilities = flashtune.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
    assert probabilities is None
    assert lse.shape == (1, 2, 5)
    assert (lse[..., :3] == INF).all() and lse[..., 3:].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("globally", [False, True])
def test_deterministic_gives_the_same_bits(globally):
    inputs = inputs_for("cuda", queries=3000, heads=8, kv_heads=2, causal=True, deterministic=not globally)
    torch.use_deterministic_algorithms(globally)
    try:
        runs = [torch.autograd.grad(inputs.run(), list(inputs.leaves.values()), inputs.d_out) for _ in range(4)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(runs[0], run, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FEATURES)
def test_features_stay_on_the_hopper_kernels(name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    function, tensors, options = inputs_for("cuda", queries=4096, heads=16, kv_heads=4, **FEATURES[name]).public_call()
    passes = flashtune.explain(function, *tensors, **options).passes
    assert [explained.kernel for explained in passes.values()] == ["hopper.forward", "hopper.backward"]
