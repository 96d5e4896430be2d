"""Each Hopper kernel on a few tiles, which is quick enough for the interpreter."""

import pytest
from support import assert_accurate, inputs_for
from test_serving import assert_right, step_inputs


@pytest.mark.parametrize(
    "features",
    [
        {"causal": True},
        {"dim": 128, "window": (70, 3), "kv_heads": 1},
        {"dim": 256, "deterministic": True, "dropout": 0.1},
    ],
    ids=str,
)
def test_forward_and_backward(hopper_device, features):
    assert_accurate(inputs_for(hopper_device, **features))


@pytest.mark.parametrize(
    "features",
    [
        {"dim": 512, "causal": True, "queries": 200, "keys": 400},
        {"dim": 320, "window": (130, 20), "softcap": 5.0, "alibi": True, "sinks": True, "dtype": "float16"},
        {"dim": 512, "v_dim": 64, "varlen": True, "causal": True, "dropout": 0.2, "keys": 60},
        {"dim": 72, "v_dim": 264, "mask": "keys", "queries": 30, "keys": 100, "heads": 4, "kv_heads": 1},
        {"dim": 384, "mask": "dense"},
        {"dim": 448, "score_mod": "score * 0.5", "mask_mod": "query >= key", "block_size": (64, 32)},
    ],
    ids=str,
)
def test_the_wide_forward_kernel(hopper_device, features):
    assert_accurate(inputs_for(hopper_device, "forward", **features))


@pytest.mark.parametrize("features", [{"page_size": 128, "window": (130, -1)}, {"page_size": 3}], ids=str)
def test_a_wide_serving_step(hopper_device, features):
    assert_right(step_inputs(hopper_device, [(1, 150), (40, 120), (9, 250), (0, 9), (9, 9)], dim=512, **features)[1])


def test_a_serving_step_over_one_cache_for_k_and_v(hopper_device):
    inputs = inputs_for(
        hopper_device,
        "forward",
        2,
        40,
        150,
        4,
        1,
        512,
        varlen=True,
        causal=True,
        page_size=16,
        step=((1, 1, 150), (1, 40, 70)),
    )
    inputs.tensors["v"] = inputs.tensors["k"]
    assert_accurate(inputs)


@pytest.mark.parametrize(
    "features",
    [
        {"dim": 512, "heads": 8, "kv_heads": 2, "page_size": 16},
        {"dim": 320, "v_dim": 512, "heads": 20, "kv_heads": 1, "queries": 2, "window": (90, -1)},
        {"dim": 192, "v_dim": 128, "page_size": 64},
        {"dim": 192, "v_dim": 128, "heads": 12, "kv_heads": 1, "queries": 4},
        {"dim": 64, "v_dim": 256, "fp8_cache": True},
    ],
    ids=str,
)
def test_decoding_at_any_pair_of_dims(hopper_device, features):
    assert_accurate(inputs_for(hopper_device, "decode", **{"queries": 1, "keys": 300, "causal": True} | features))
