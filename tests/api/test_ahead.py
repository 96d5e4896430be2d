"""A first step compiles all that later steps need, whatever their lengths."""

import random
from types import SimpleNamespace

import null_gpu
import pytest
import torch
from support import python

import flashtune
from flashtune.compiler.signature import variant_of
from flashtune.runtime import ahead, dispatch, shape_class


@pytest.fixture
def program(monkeypatch, request):
    """Notes what workers are given and what is run. Nothing is compiled, and the first binary is a miss."""
    functions = "cuLaunchKernelEx", "cuTensorMapEncodeTiled", "cuTensorMapReplaceAddress"
    driver = SimpleNamespace(formats={}, **dict.fromkeys(functions, "".format))
    null_gpu.install(monkeypatch, driver, getattr(request, "param", "h200"))
    seen, compile_plan = SimpleNamespace(given=set(), needed=[], unforeseen=[], waits=0), dispatch.compile_plan

    class Workers:
        def __init__(self, modules):
            pass

        def take(self, needed, later):
            seen.needed.append([job.launch().label.partition("_")[0] for job in needed if job.launch().label])
            seen.given |= {variant_of(job.launch()) for job in needed + later}

        def wait(self, seconds):
            seen.waits += 1

    def noting(plan, device):
        seen.unforeseen += [launch.name for launch in plan.launches if variant_of(launch) not in seen.given]
        return compile_plan(plan, device)

    monkeypatch.setenv("FLASHTUNE_COMPILE_WORKERS", "15")
    monkeypatch.setattr(shape_class.Layout, "is_cuda", True)
    monkeypatch.setattr(dispatch, "compile_plan", noting)
    monkeypatch.setattr(dispatch, "is_compiled", lambda *_: bool(seen.given))
    for name, value in {"Workers": Workers, "_asked": set(), "_awaited": []}.items():
        monkeypatch.setattr(ahead, name, value)
    ahead._announce.cache_clear()
    return seen


def empty(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, requires_grad=grad)


def sdpa(batch, queries, keys, heads=(4, 4), dim=64, mask=None, grad=True, **settings):
    q, k = empty(batch, heads[0], queries, dim, grad=grad), empty(batch, heads[1], keys, dim, grad=grad)
    out = flashtune.scaled_dot_product_attention(q, k, k, mask, enable_gqa=True, **settings)
    return grad and torch.autograd.grad(out, q, out)


def packed(batch, length):
    q, offsets = empty(batch * length, 4, 128, grad=True), empty(batch + 1, dtype=torch.int32)
    out = flashtune.flash_attn_varlen_func(q, q[:, :2], q[:, :2], offsets, offsets, length, length, causal=True)
    torch.autograd.grad(out, q, out)


def serving(batch, queries):
    q, pages, table = empty(batch * queries, 8, 128), empty(9, 16, 2, 128), empty(batch, 1024, dtype=torch.int32)
    offsets, lengths = (empty(size, dtype=torch.int32) for size in (batch + 1, batch))
    more = {"causal": True, "block_table": table, "seqused_k": lengths}
    flashtune.flash_attn_varlen_func(q, pages, pages, offsets, None, queries, 16384, **more)


def generation(batch, length):
    sdpa(batch, length, length, (8, 2), 128, grad=False, is_causal=True)
    sdpa(batch, 1, length + 4, (8, 2), 128, grad=False)


def documents(batch, length):
    document, q = empty(length, dtype=torch.int32), empty(batch, 4, length, 64)
    flashtune.flex_attention(q, q, q, lambda score, b, h, i, j: score * (document[i] == document[j]))


def bools(*shape):
    return empty(*shape, dtype=torch.bool)


STEPS = {
    "causal": lambda batch, n: sdpa(batch, n, n, (8, 2), is_causal=True),
    "key mask": lambda batch, n: sdpa(batch, n, n, dim=128, mask=bools(batch, 1, 1, n)),
    "dense mask": lambda batch, n: sdpa(batch, n, n, mask=bools(batch, 1, n, n)),
    "learned bias": lambda batch, n: sdpa(batch, n, n, mask=empty(1, 4, n, n, grad=True)),
    "cross": lambda batch, n: sdpa(batch, n // 3 + 2, n * 7 % 3001 + 2),
    "decode": lambda batch, n: sdpa(batch, 1, n + 4, (8, 2), 128, bools(batch, 1, 1, n + 4), grad=False),
    "generation": generation,
    "packed": packed,
    "serving": lambda batch, n: serving(batch, n // 2),
    "score_mod": documents,
}


@pytest.mark.host
@pytest.mark.parametrize(
    ("program", "name"),
    [*(("h200", name) for name in STEPS), ("a100", "causal"), ("rtx4090", "dense mask"), ("a100", "generation")],
    indirect=["program"],
)
def test_no_length_needs_a_binary_that_the_first_step_did_not_compile(program, name):
    rng = random.Random(0)
    STEPS[name](3, 301)
    for length in (16, 64, 65, 128, 512, 513, 8200, *(int(2 * 2000 ** rng.random()) for _ in range(10))):
        STEPS[name](rng.choice([1, 3, 3, 5]), length)
    assert len(program.needed) == 1 and program.unforeseen == []


@pytest.mark.host
def test_the_backward_pass_compiles_with_the_forward_and_stderr_is_told_once(program, capsys):
    q = empty(2, 4, 300, 64, grad=True)
    out = flashtune.scaled_dot_product_attention(q, q, q, dropout_p=0.1)
    assert (program.needed, program.waits) == ([["backward", "forward"]], 0)
    out.backward(out)
    with torch.no_grad():
        flashtune.scaled_dot_product_attention(q, q, q)
    assert (program.waits, program.unforeseen) == (1, [])
    program.given.clear()
    sdpa(2, 300, 300, dim=128)
    assert len(program.needed) == 2 and capsys.readouterr().err.count("flashtune: compiling") == 1


@pytest.mark.host
def test_no_workers_start_if_none_are_wanted(program, monkeypatch):
    monkeypatch.setenv("FLASHTUNE_COMPILE_WORKERS", "0")
    sdpa(2, 300, 300)
    assert program.needed == [] and program.unforeseen


TRAINING = """
import os, pathlib, torch, flashtune
def step(length):
    q = torch.randn(2, 4, length, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    out = flashtune.scaled_dot_product_attention(q, q, q, is_causal=True)
    expected = torch.nn.functional.scaled_dot_product_attention(*[q.float()] * 3, is_causal=True)
    assert torch.allclose(out.float(), expected, atol=0.05)
    out.backward(out)
    return set(pathlib.Path(os.environ["TRITON_CACHE_DIR"]).rglob("*"))
print(step(300) == step(17) == step(1024) == step(8200))
"""


@pytest.mark.gpu
def test_in_a_fresh_process_only_the_first_step_compiles(tmp_path):
    first = python("-c", TRAINING, TRITON_CACHE_DIR=tmp_path / "cache", FLASHTUNE_COMPILE_WORKERS=8)
    assert (first.stdout, first.stderr.count("flashtune: compiling")) == ("True\n", 1), first.stderr
    moved = python("-c", TRAINING, TRITON_CACHE_DIR=(tmp_path / "cache").rename(tmp_path / "moved"))
    assert moved.stdout == "True\n" and "compiling" not in moved.stderr, moved.stderr
