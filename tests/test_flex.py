"""flex_attention against float64, in which the same Python functions run on whole tensors."""

import pytest
from flex_mods import MASK_MODS, SCORE_MODS, flex_inputs
from support import assert_accurate


def lengths(device):
    return {"queries": 333, "keys": 461} if device == "cuda" else {"queries": 70, "keys": 140}


@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_mods_and_the_gradients_of_their_tensors(device, name):
    assert_accurate(flex_inputs(device, SCORE_MODS[name], kv_heads=1, spread=2.0, **lengths(device)))


@pytest.mark.parametrize("name", MASK_MODS)
def test_mask_mods(device, name):
    assert_accurate(flex_inputs(device, mask=MASK_MODS[name], kv_heads=1, spread=2.0, **lengths(device)))
