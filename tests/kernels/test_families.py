"""A test that is run for the Hopper kernels cannot pass on the portable ones."""

from types import SimpleNamespace

import pytest
from families import assert_family_ran
from support import inputs_for, recorded

from flashtune.hardware.cards import CARDS
from flashtune.kernels.registry import kernels_for

H100 = CARDS["h100"].device


@pytest.fixture
def as_if_run(cpu_path, monkeypatch):
    """A forward and a backward pass, as though they had run on these kernels."""

    def refusal(self, call, device):  # the real ones refuse everything under Triton's interpreter
        return "no float32" if call.problem.dtype == "float32" else None

    for pass_ in ("forward", "backward"):
        monkeypatch.setattr(type(kernels_for(H100, pass_)[0]), "refusal", refusal)

    def run(*kernels, **features):
        inputs = inputs_for("cpu", **features)
        with recorded() as ran:
            inputs.run().backward(inputs.d_out)
        return [SimpleNamespace(kernel=kernel, call=entry.call) for kernel, entry in zip(kernels, ran, strict=True)]

    return run


def test_a_fast_kernel_that_was_passed_over_fails_the_test(as_if_run):
    assert_family_ran("hopper", as_if_run("hopper.forward", "hopper.backward"), H100)
    with pytest.raises(AssertionError, match=r"hopper\.backward accepts .* but portable\.backward ran"):
        assert_family_ran("hopper", as_if_run("hopper.forward", "portable.backward"), H100)


def test_a_family_that_did_not_load_fails_the_test(as_if_run):
    with pytest.raises(AssertionError, match="no hopper kernel is loaded"):
        assert_family_ran("hopper", as_if_run("portable.forward", "portable.backward"), CARDS["b200"].device)


@pytest.mark.parametrize("dim", [64, 512])
def test_calls_that_the_family_refuses_do_not_count_as_a_pass(as_if_run, dim):
    with pytest.raises(pytest.skip.Exception, match="take none of its calls"):
        assert_family_ran("hopper", as_if_run("portable.forward", "portable.backward", dtype="float32", dim=dim), H100)
