"""Working with the rest of PyTorch: compile, autocast, graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_accurate, inputs_for, randn

from flashtune import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, scaled_dot_product_attention
from flashtune.measure.accuracy import Checker
from flashtune.ops.operators import APPEND, ATTENTION
from flashtune.runtime.request import Options

COMPILED = {
    "plain": lambda q, k, v: flash_attn_func(q, k, v, causal=True, window_size=(50, 0), softmax_scale=0.2),
    "sinks": lambda q, k, v: flash_attn_func(q, k, v, sinks=v[0, 0, :, 0].float(), return_lse=True)[1],
    "sdpa": lambda q, k, v: scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True),
    "broadcast": lambda q, k, v: scaled_dot_product_attention(q[:, :, 0], k[0, :, 0], v[0, :, 0], q[0, :, 0, :1]),
    "varlen": lambda q, k, v: flash_attn_varlen_func(
        *(t.flatten(0, 1) for t in (q, k, v)),
        *[torch.arange(3, device=q.device, dtype=torch.int32) * q.shape[1]] * 2,
        *[q.shape[1]] * 2,
    ),
}


@pytest.fixture
def compiler(device):
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield "inductor" if device == "cuda" else "aot_eager"


@pytest.mark.parametrize("name", COMPILED)
def test_compiles_once_for_all_lengths(device, compiler, name):
    compiled = torch.compile(COMPILED[name], fullgraph=True, dynamic=True, backend=compiler)
    for length in (65, 64, 200 if device == "cuda" else 70):
        leaves = [randn(device, 2, length, 2, 48, grad=True) for _ in range(3)]
        outs = compiled(*leaves), COMPILED[name](*leaves)
        torch.testing.assert_close(*outs)
        upstream = torch.randn_like(outs[0])
        torch.testing.assert_close(*(torch.autograd.grad(out, leaves, upstream) for out in outs), atol=0.05, rtol=0.02)


def test_compiled_dropout_draws_anew(device, compiler):
    compiled = torch.compile(
        lambda q: (flash_attn_func(q, q, q, 0.5), flash_attn_func(q, q, q, 0.5)), fullgraph=True, backend=compiler
    )
    q = randn(device, 1, 32, 1, 64, grad=True)
    (a, b), (c, _) = compiled(q), compiled(q)
    assert not torch.equal(a, b) and not torch.equal(a, c)


def test_compiled_append_writes_in_place(device, compiler):
    q, lengths = randn(device, 2, 1, 2, 64), torch.tensor([3, 20], dtype=torch.int32, device=device)
    caches = [randn(device, 2, 32, 2, 64) for _ in range(2)]
    copies = [cache.clone() for cache in caches]

    def step(k_cache, v_cache):
        return flash_attn_with_kvcache(q, k_cache, v_cache, q * 2, q * 4, cache_seqlens=lengths)

    assert torch.equal(torch.compile(step, fullgraph=True, backend=compiler)(*caches), step(*copies))
    assert torch.equal(caches[1], copies[1]) and torch.equal(caches[0][1, 20], q[1, 0] * 2)


def test_opcheck(device):
    tensors = {name: randn(device, 2, 20, 2, 64, grad=True) for name in "qkv"}
    options = Options(causal=True, training=True, wants_lse=True, deterministic=True)
    results = torch.library.opcheck(ATTENTION.overload, ATTENTION.flatten(tensors, options))
    tensors = {name: tensor.detach() for name, tensor in tensors.items()}
    tensors |= {name: randn(device, 2, 1, 2, 64) for name in ("q", "new_k", "new_v")}
    options = Options(cached=True, cache_length=4, appended=1)
    appending = torch.library.opcheck(APPEND.overload, APPEND.flatten(tensors, options))
    assert {*results.values(), *appending.values()} == {"SUCCESS"}


def test_autocast_casts_mixed_inputs(device):
    q, k, v = (
        randn(device, 1, 40, 2, 64, dtype=kind, grad=True) for kind in (torch.float32, torch.float32, torch.bfloat16)
    )
    with torch.autocast(device, torch.bfloat16):
        out = flash_attn_func(q, k, v)
        assert scaled_dot_product_attention(q, k, v).dtype == torch.bfloat16
    assert torch.equal(out, flash_attn_func(q.bfloat16(), k.bfloat16(), v))
    assert [gradient.dtype for gradient in torch.autograd.grad(out.sum(), (q, k, v))] == [q.dtype, k.dtype, v.dtype]
    with pytest.raises(TypeError, match=r"v has dtype torch\.bfloat16"):
        flash_attn_func(q, k, v)


def test_autocast_to_another_dtype_leaves_a_rotary_append_as_it_is(cpu_path):
    q, k, v, cache = (randn("cpu", 1, rows, 2, 16, dtype=torch.float16) for rows in (1, 1, 1, 8))
    cos, sin = randn("cpu", 2, 8, 4, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        out = flash_attn_with_kvcache(q, cache.clone(), cache.clone(), k, v, cos, sin, 3)
    assert torch.equal(out, flash_attn_with_kvcache(q, cache.clone(), cache.clone(), k, v, cos, sin, 3))


def test_inference_mode(device):
    with torch.inference_mode():
        assert_accurate(inputs_for(device, "forward", queries=40))


def test_float64_on_the_cpu_passes_gradcheck():
    q, k, v = (randn("cpu", 1, 5, heads, 4, dtype=torch.float64, grad=True) for heads in (2, 1, 1))
    assert torch.autograd.gradcheck(
        lambda *qkv: flash_attn_func(*qkv, causal=True, softcap=2.0, return_lse=True), (q, k, v)
    )


@pytest.mark.gpu
def test_a_training_step_replays_in_a_graph(kernel_device):
    inputs, graph = inputs_for("cuda", batch=8, queries=700, heads=8, causal=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = inputs.run()
        gradients = torch.autograd.grad(out, list(inputs.leaves.values()), inputs.d_out)
    for _ in range(2):
        inputs.tensors["q"].data.normal_()
        graph.replay()
    results = {"out": out.detach()} | {f"d_{name}": g for name, g in zip(inputs.leaves, gradients, strict=True)}
    assert Checker(inputs).refusal(results) is None


@pytest.mark.gpu
def test_reduce_overhead_mode():
    compiled = torch.compile(COMPILED["plain"], mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        tensors = [randn("cuda", 2, 300, 2, 64) for _ in range(3)]
        assert torch.equal(compiled(*tensors), COMPILED["plain"](*tensors))


@pytest.mark.gpu
def test_threads_on_side_streams(kernel_device):
    batches = [[randn("cuda", 4, 2000, 8, 64) for _ in range(3)] for _ in range(4)]
    expected = [flash_attn_func(*tensors, causal=True) for tensors in batches]
    torch.cuda.synchronize()

    def work(tensors):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)
            late = [tensor.clone() for tensor in tensors]  # a launch on another stream would not wait for this
            outs = [flash_attn_func(*late, causal=True) for _ in range(20)]
            torch.cuda.current_stream().synchronize()
            return outs

    with ThreadPoolExecutor(4) as threads:
        for outs, wanted in zip(threads.map(work, batches), expected, strict=True):
            assert all(torch.equal(out, wanted) for out in outs)


@pytest.mark.gpu
def test_a_call_never_synchronises(kernel_device):
    inputs = inputs_for("cuda", queries=300, varlen=True, dropout=0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        inputs.run().backward(inputs.d_out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert inputs.tensors["q"].grad.isfinite().all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    assert_accurate(inputs_for("cuda:1", causal=True))
    assert torch.cuda.current_device() == 0
