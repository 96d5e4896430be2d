"""Run by test_describe.py: adds two score terms to the table before anything reads it, and uses them."""

from dataclasses import field, make_dataclass

from flashtune.core import score_terms

# ruff: noqa: E402
SINE = score_terms.ScoreTerm(
    "sine", "sine", lambda score, size, _: score + size * score.sin(), lambda score, size, _: 1 + size * score.cos()
)
RAMP = score_terms.ScoreTerm(
    "ramp",
    "ramp_slopes",
    lambda score, slope, distance: score + slope * distance,
    axes=("heads",),
    sample=lambda problem: [head / 4 for head in range(problem.heads)],
)
score_terms.SCORE_TERMS = (SINE, RAMP, *score_terms.SCORE_TERMS)

from flashtune.core import problem

fields = [("sine", float, field(default=0.0)), ("ramp", bool, field(default=False))]
problem.Problem = make_dataclass("Problem", fields, bases=(problem.Problem,), frozen=True)

import torch
from support import recorded
from torch.testing import assert_close

from flashtune.api.attend import attend
from flashtune.measure.inputs import make_inputs
from flashtune.measure.reference import reference
from flashtune.runtime.describe import call_of
from flashtune.runtime.request import Options

wanted = problem.Problem("backward", "float64", 2, 2, 1, 5, 7, 8, 8, sine=0.5, ramp=True)
inputs = make_inputs(wanted, "cpu")
expected = reference(inputs, torch.float64)
assert wanted.features == ("sine", "ramp")


def public_function(q, k, v, ramp_slopes):
    return attend({"q": q, "k": k, "v": v, "ramp_slopes": ramp_slopes}, Options(score_numbers=(("sine", 0.5),)))[0]


def mapped(*tensors):
    return torch.vmap(public_function)(*(tensor[None] for tensor in tensors))[0]


q, k, v, slopes = inputs.tensors.values()
scores = torch.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]) / 8**0.5
scores = scores + scores.sin() / 2 + slopes[:, None, None] * torch.arange(7)
assert_close(expected["out"], torch.einsum("bhqk,bkd->bqhd", scores.softmax(-1), v[:, :, 0]))
for function in (mapped, torch.compile(public_function, fullgraph=True, backend="aot_eager"), public_function):
    with recorded() as ran:
        out = function(q, k, v, slopes)
        gradients = torch.autograd.grad(out, (q, k, v), inputs.d_out)
    assert_close([out, *gradients], [expected[name] for name in ("out", "d_q", "d_k", "d_v")])
assert ran[-1].call == call_of(wanted)
print("passed")
