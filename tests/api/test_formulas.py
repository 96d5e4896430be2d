"""Random functions keep PyTorch's meaning as formulas, as text and as Triton code."""

import random
from dataclasses import replace
from functools import partial
from itertools import cycle

import pytest
import torch
import triton
import triton.language as tl
from flex_mods import captured, flex_inputs
from random_mods import TYPED_LEAVES, TYPED_OPERATIONS, random_function, random_mods
from support import assert_accurate, problem

from flashtune.api.tracing import trace
from flashtune.core.call import Call, View
from flashtune.core.plan import Plan, Pointer
from flashtune.cpu.formula import evaluate
from flashtune.formulas.derivative import by_score
from flashtune.formulas.graph import apply
from flashtune.formulas.text import fingerprint, formula_refusal, parse, text_of
from flashtune.kernels.common.user_functions import function_argument, run_function
from flashtune.measure.functions import functions_of
from flashtune.runtime import dispatch
from flashtune.runtime.describe import layouts_of

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
SMALL = problem(batch=2, queries=32, keys=32, dtype="float32")
FAMILIES = cycle(["portable", "hopper", "ampere-a100", "hopper"])


@pytest.mark.parametrize(
    ("device", "seed"), [*zip(FAMILIES, range(12), strict=False), *zip(cycle(["cpu"]), range(40))], indirect=["device"]
)
def test_random_mods_meet_the_accuracy_rule(device, seed):
    rng, longest = random.Random(seed), 500 if device == "cuda" else 90
    shape = {"queries": rng.randint(1, longest), "keys": rng.randint(1, longest), "kv_heads": rng.choice([1, 2])}
    shape |= {"dim": rng.choice([32, 64, 128]), "dtype": rng.choice(["float16", "bfloat16"])}
    assert_accurate(flex_inputs(device, *random_mods(rng), block_size=rng.choice([32, 128]), **shape))


def traced(seed, device):
    """Also what PyTorch gives for a block of scores, and its derivative."""
    rng, tensors = random.Random(seed), captured(SMALL, device)
    typed = (TYPED_OPERATIONS, TYPED_LEAVES) if seed % 2 else ()
    function = random_function(rng, ("int", "bool", "float")[seed % 3], 4 - seed % 2, *typed)
    positions = torch.arange(32, device=device)
    scores = torch.linspace(-3, 3, 1024, device=device).view(32, 32).requires_grad_()
    arguments = scores, positions[1], positions[1], positions[:, None], positions
    expected = function(tensors, *arguments).float() + scores * 0
    slope = torch.autograd.grad(expected.sum(), scores)[0]
    return trace(partial(function, tensors), "score_mod", device), arguments, [expected.detach(), slope]


def test_formulas_keep_their_meaning_and_their_text():
    for seed in range(900):
        (text, tensors), arguments, expected = traced(seed, torch.device("cpu"))
        results = [parse(text or "score"), by_score(parse(text or "score"))]
        named = dict(zip(("score", "batch", "head", "query", "key"), arguments, strict=True))
        values = evaluate(results, named, dict(enumerate(tensors.values())), torch.float32)
        found = [values[node].expand(32, 32) for node in results]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4, msg=text)
        if text:
            assert text_of(parse(text))[0] == text
            replayed = functions_of(replace(SMALL, score_mod=text)).score_mod(tensors)
            assert trace(replayed, "score_mod", torch.device("cpu")).text == text


@triton.jit
def evaluating_kernel(function, scores, results):
    query, key, one = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :], tl.program_id(0) + 1
    found = run_function(function, tl.load(scores + query * 32 + key), one, one, query, key)
    for n in tl.static_range(2):
        tl.store(results + n * 1024 + query * 32 + key, found[n])


@pytest.mark.parametrize("first", [0, 30])
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("float16", 4e-3)])
def test_triton_code_keeps_their_meaning(first, dtype, error):
    for seed in range(first, first + 30):
        (text, tensors), arguments, expected = traced(seed, DEVICE)
        formula, results = parse(text or "score"), torch.empty(2, 32, 32, device=DEVICE)
        function = function_argument(
            Call(replace(SMALL, dtype=dtype), layouts_of(tensors), 1.0), "score_mod", [formula, by_score(formula)]
        )
        plan, device = Plan(), dispatch.device_of(DEVICE)
        plan.add(evaluating_kernel, 1, function, *(Pointer(View.dense(name, "float32", (1,))) for name in "sr"))
        binaries = [] if dispatch.INTERPRETED else dispatch.compile_plan(plan, device)
        launch = dispatch.launcher(dispatch.Selection(None, plan, binaries, None, {}), device, DEVICE)
        launch(tensors | {"s": arguments[0].detach(), "r": results})
        torch.testing.assert_close(list(results), expected, atol=error, rtol=error, msg=text)


def test_only_run_time_numbers_leave_the_fingerprint_alone():
    assert fingerprint("score * 0.5 + (key < 7)") == fingerprint("score * 0.25 + (key < 1024)")
    others = "score * 0.5 - (key < 7)", "score * 0.5 + (query < 7)", "score + key // 2", "score + key // 3"
    assert len({fingerprint(text) for text in (*others, "score * 0.5 + (key < 7)")}) == 5
    assert text_of(apply("mul", parse("score"), 2.5))[0] == "score * 2.5"


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').system('true')",
        "score.__class__",
        "import os; score",
        "(lambda: 1)()",
        "t0: object; t0[key]",
        "t0[key]",
        "'a'",
        "score +",
        "-" * 20_000 + "score",
        "score" + " + key" * 600,
        "score + 99999999999999999999",
        "score\0",
        "",
    ],
    ids=lambda text: repr(text[:20]),
)
def test_other_text_is_refused_and_never_run(text):
    assert formula_refusal(text, is_mask=False)
