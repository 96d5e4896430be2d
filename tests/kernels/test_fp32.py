"""fp32 on the tensor cores, which the interpreter does not model."""

import pytest
import torch
from support import INF, assert_accurate, inputs_for

from flashtune.measure.accuracy import Checker

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["", "rtx3090"], ids=["as it is", "emulated"])
def card(request, monkeypatch):
    monkeypatch.setenv("FLASHTUNE_EMULATE", request.param)


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dim", [32, 64, 128, 256])
def test_long_sums_keep_the_accuracy_rule(card, dim):
    assert_accurate(inputs_for("cuda", batch=1, queries=3000, heads=2, dim=dim, dtype="float32", spread=2.0))


def test_tf32_is_used_only_while_pytorch_allows_it(request):
    inputs = inputs_for("cuda", queries=300, dtype="float32")
    strict = Checker(inputs)
    assert strict.refusal(strict.flashtune_results()) is None
    request.getfixturevalue("tf32")
    assert strict.refusal(assert_accurate(inputs)) is not None


def test_an_infinite_value_stays_infinite():
    inputs = inputs_for("cuda", "forward", dtype="float32")
    inputs.tensors["v"][0, 5, 0, 3] = INF
    out = inputs.run()
    assert (out[0, :, 0, 3] == INF).all() and out.isfinite().sum() == out.numel() - 130
