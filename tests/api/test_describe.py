"""One description of a call, the score terms that it carries, and the choice of a kernel family."""

from pathlib import Path

import pytest
import torch
from support import ROOT, inputs_for, problem, python, randn, recorded

from flashtune import explain, flash_attn_func, flash_attn_with_kvcache
from flashtune.core.errors import FlashtuneError
from flashtune.core.score_terms import SCORE_TERMS
from flashtune.measure.inputs import make_inputs
from flashtune.runtime import passes
from flashtune.runtime.describe import call_of

SHAPES = [
    problem("forward", queries=9, heads=4, kv_heads=2, v_dim=32, causal=True, softcap=5.0, alibi=True, mask="dense"),
    problem("forward", queries=9, dropout=0.1, window=(3, 2), varlen=True),
    problem("backward", queries=9, keys=12, mask="keys", sinks=True, deterministic=True),
    problem("decode", queries=1, keys=48, page_size=16, fp8_cache=True),
]


@pytest.mark.parametrize("wanted", SHAPES, ids=str)
def test_a_problem_gives_the_call_that_its_tensors_give(wanted, monkeypatch):
    monkeypatch.setattr(passes, "uses_kernels", lambda q: False)
    inputs = make_inputs(wanted, "cpu", [wanted.keys] * wanted.batch)
    with recorded() as ran:
        out = inputs.run()
        if inputs.leaves:
            out.backward(inputs.d_out)
    assert ran[-1].call == call_of(wanted)


@pytest.mark.parametrize(
    ("shape", "may_decode", "pass_"),
    [
        ({"queries": 1, "keys": 4}, True, "decode"),
        ({"queries": 1, "keys": 3}, True, "forward"),
        ({"queries": 1, "keys": 99}, False, "forward"),
        ({"queries": 1, "keys": 99, "dropout": 0.1}, True, "forward"),
        ({"queries": 32, "keys": 999, "heads": 4, "kv_heads": 1}, True, "decode"),
        ({"queries": 33, "keys": 999, "heads": 4, "kv_heads": 1}, True, "forward"),
        ({"queries": 127, "keys": 2048, "heads": 4, "kv_heads": 1}, True, "decode"),
        ({"queries": 300, "keys": 2048}, True, "forward"),  # it splits its keys, which the next three cannot
        ({"queries": 300, "keys": 2048, "dtype": "float32"}, True, "decode"),
        ({"queries": 300, "keys": 2048, "window": (1500, -1)}, True, "decode"),
        ({"queries": 300, "keys": 2048, "varlen": True}, True, "decode"),
    ],
)
def test_what_counts_as_decoding(shape, may_decode, pass_):
    assert problem("forward", **shape).routed(may_decode).pass_ == pass_


def test_one_query_is_causal_only_from_the_top_left():
    one = problem("forward", queries=1, keys=9, causal=True)
    assert not one.routed(True).causal and one.routed(True, top_left=True).causal


def test_the_score_terms_mean_what_flash_attn_says():
    """The reference takes its formulas from the table, so here they are written out."""
    inputs = inputs_for("cpu", "forward", queries=5, keys=7, dtype="float64", softcap=2.0, alibi=True, mask="dense")
    q, k, v, slopes, bias = (inputs.tensors[n].double() for n in ("q", "k", "v", "alibi_slopes", "attn_mask"))
    scores = 2 * torch.tanh(torch.einsum("bqhd,bkhd->bhqk", q, k) / 8 / 2) + bias
    scores -= slopes[:, None, None] * (torch.arange(2, 7)[:, None] - torch.arange(7)).abs()
    wanted = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
    torch.testing.assert_close(inputs.run(), wanted)
    assert inputs.problem.score_terms == SCORE_TERMS


def test_a_new_score_term_needs_only_its_description():
    done = python(ROOT / "tests/support/new_score_terms.py")
    assert done.returncode == 0 and done.stdout == "passed\n", done.stderr


def test_the_operators_accept_what_earlier_releases_saved():
    """Parameters may be added, at the end and with defaults."""
    for line in "".join(map(Path.read_text, (ROOT / "tests/data").glob("operators-*.txt"))).splitlines():
        saved = torch._C.parse_schema(line)
        ours = getattr(torch.ops.flashtune, saved.name.partition("::")[2]).default._schema
        assert str(ours).startswith(line.partition(") ->")[0]) and ours.is_backward_compatible_with(saved)


def test_recorded_lists_the_kernels_that_ran(kernel_device, request):
    q, cache = randn(kernel_device, 1, 1, 2, 64), randn(kernel_device, 1, 64, 2, 64)
    with recorded() as ran:
        for _ in range(2):
            flash_attn_with_kvcache(q, cache, cache.clone(), q, q, cache_seqlens=9)
    flash_attn_func(q, q, q)
    decode = "hopper.decode" if request.node.callspec.id == "hopper" else "portable.decode"
    assert [one.kernel for one in ran] == ["portable.append", decode] * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize("function", [flash_attn_func, explain])
def test_an_unknown_family_is_an_error(monkeypatch, dtype, function):
    monkeypatch.setenv("FLASHTUNE_KERNELS", "portible")
    with pytest.raises(FlashtuneError, match=r"FLASHTUNE_KERNELS is 'portible'; expected .*portable"):
        function(*[randn("cpu", 1, 4, 1, 16, dtype=dtype)] * 3)


@pytest.mark.gpu
def test_the_variable_chooses_the_family_on_a_gpu(monkeypatch):
    monkeypatch.setenv("FLASHTUNE_KERNELS", "portable")
    inputs = inputs_for("cuda", queries=256)
    with recorded() as ran:
        inputs.run().backward(inputs.d_out)
    assert [one.kernel for one in ran] == ["portable.forward", "portable.backward"]
