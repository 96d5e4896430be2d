"""Sizes, strides and offsets at the edges of what a kernel can index."""

from dataclasses import replace

import pytest
import torch
from support import INF, NAN, assert_accurate, inputs_for, randn, replace_tensor

from flashtune import flash_attn_func, flash_attn_varlen_func, scaled_dot_product_attention
from flashtune.measure.accuracy import Checker


def cut_from_nan(tensor):
    batch, rows, heads, dim = tensor.shape
    buffer = tensor.new_full((batch, rows + 2, heads + 1, dim + 8), NAN)
    return buffer[:, 1:-1, :heads, :dim].copy_(tensor.detach())


@pytest.mark.parametrize(
    ("dim", "heads", "kv_heads", "length"),
    [
        (8, 71, 1, 1),
        (40, 12, 2, 127),
        (72, 28, 4, 1),
        (80, 2, 2, 129),
        (96, 2, 1, 127),
        (192, 1, 1, 129),
        (256, 2, 1, 129),
        (5, 2, 2, 33),
    ],
)
def test_odd_sizes_cut_from_a_nan_buffer(device, dim, heads, kv_heads, length):
    inputs = inputs_for(device, batch=1, queries=length, heads=heads, kv_heads=kv_heads, dim=dim, causal=True)
    for name in "qkv":
        replace_tensor(inputs, name, cut_from_nan(inputs.tensors[name]))
    inputs.d_out = cut_from_nan(inputs.d_out)
    assert_accurate(inputs)


LAYOUTS = {
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "fused": lambda x: torch.stack([x, x, x], 2)[:, :, 1],
    "stride 0": lambda x: x[:1].expand_as(x),
    "last stride 2": lambda x: torch.stack([x, x], -1)[..., 0],
    "offset by one": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
    "contiguous": lambda x: x.contiguous(),
}


def test_layouts_alternate_in_one_process(device):
    for layout in LAYOUTS.values():
        inputs = inputs_for(device, queries=70, causal=True)
        for name in "qkv":
            replace_tensor(inputs, name, layout(inputs.tensors[name].detach()))
        inputs.d_out = layout(inputs.d_out)
        assert_accurate(inputs)


def test_gradient_of_a_sum(device):
    inputs = inputs_for(device, queries=70)
    inputs.d_out = torch.ones_like(inputs.d_out)
    inputs.run().sum().backward()
    assert Checker(inputs).refusal({f"d_{name}": leaf.grad for name, leaf in inputs.leaves.items()}) is None


@pytest.mark.parametrize("name", ["q", "k", "v", "d_out"])
def test_offsets_past_32_bits(kernel_device, name):
    inputs = inputs_for(kernel_device, batch=1)
    far = torch.empty(130 * 2**24, dtype=torch.bfloat16, device=kernel_device).as_strided(
        (1, 130, 2, 64), (0, 2**24, 64, 1)
    )
    if name == "d_out":
        inputs.d_out = far.copy_(inputs.d_out)
    else:
        replace_tensor(inputs, name, far.copy_(inputs.tensors[name].detach()))
    assert_accurate(inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (2048, 32)])
def test_more_heads_than_a_grid_axis_holds(kernel_device, batch, heads):
    assert_accurate(inputs_for(kernel_device, batch=batch, queries=4, heads=heads, dim=16))


@pytest.mark.gpu
def test_80000_packed_sequences(kernel_device):
    inputs = inputs_for(kernel_device, batch=80000, queries=3, heads=1, dim=16)
    offsets = torch.arange(80001, dtype=torch.int32, device="cuda") * 3
    out = flash_attn_varlen_func(*(inputs.tensors[name].flatten(0, 1) for name in "qkv"), offsets, offsets, 3, 3)
    out.backward(inputs.d_out.flatten(0, 1))
    results = {f"d_{name}": leaf.grad for name, leaf in inputs.leaves.items()}
    assert Checker(inputs).refusal(results | {"out": out.detach().view_as(inputs.d_out)}) is None


@pytest.mark.gpu
def test_dropout_past_2_to_the_31_scores(kernel_device):
    """The last rows of one head of 2^32 scores."""
    from flashtune.measure.reference import dropout_keeps

    q = torch.zeros(1, 2**16, 1, 64, device="cuda", dtype=torch.bfloat16)
    v = q.clone()
    v[0, -64:, 0] = torch.eye(64, device="cuda")
    torch.manual_seed(0)
    seed = torch.randint(-(2**31), 2**31 - 1, (3,), dtype=torch.int32, device="cuda").tolist()
    torch.manual_seed(0)
    last = torch.arange(2**16 - 64, 2**16, device="cuda")
    expected = dropout_keeps(seed, last[:1] * 0, last[:, None], last, 0.3)
    assert torch.equal(flash_attn_func(q, q, v, 0.3)[0, -64:, 0] > 0, expected)


def test_rows_that_no_sequence_owns_are_zero(device):
    q, k, v = (randn(device, 128, 2, 64, grad=True) for _ in range(3))
    offsets = torch.tensor([0, 40, 100], dtype=torch.int32, device=device)
    out = flash_attn_varlen_func(q, k, v, offsets, offsets, 60, 60)
    for result in (out, *torch.autograd.grad(out, (q, k, v), torch.randn_like(out))):
        assert result[:100].isfinite().all() and result[:100].any() and not result[100:].any()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_axes(device, batch, queries, keys):
    q, k, v = (randn(device, batch, rows, 2, 64, grad=True) for rows in (queries, keys, keys))
    out, lse = flash_attn_func(q, k, v, return_lse=True)
    assert out.shape == q.shape and (lse == -INF).all()
    assert not any(result.any() for result in (out, *torch.autograd.grad(out, (q, k, v), torch.ones_like(out))))
    with torch.no_grad():
        assert not flash_attn_func(q, k, v).any()


def test_empty_packed_sequences(device):
    inputs = inputs_for(device, batch=4, queries=90, varlen=True, causal=True, lengths=[0, 90, 0, 33])
    assert_accurate(inputs)
    inputs.q_lengths = [20, 70, 33, 0]  # queries with no keys, and keys with no queries
    inputs.tensors["cu_seqlens_q"] = torch.tensor([0, 20, 90, 123, 123], dtype=torch.int32, device=device)
    assert_accurate(inputs)


@pytest.mark.parametrize(
    ("queries", "keys", "bottom_right", "top_left"),
    [(2, 5, [1.5, 2], [0, 0.5]), (5, 2, [0, 0, 0, 0, 0.5], [0, 0.5, 0.5, 0.5, 0.5])],
)
def test_causal_corner(device, queries, keys, bottom_right, top_left):
    q, k = randn(device, 1, queries, 1, 64) * 0, randn(device, 1, keys, 1, 64)
    v = torch.arange(keys, device=device, dtype=q.dtype).view(1, keys, 1, 1).repeat(1, 1, 1, 64)
    assert flash_attn_func(q, k, v, causal=True)[0, :, 0, 0].tolist() == bottom_right
    heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
    assert scaled_dot_product_attention(*heads_first, is_causal=True)[0, 0, :, 0].tolist() == top_left


@pytest.mark.gpu
def test_memory_is_linear_in_the_length():
    def requested(statistic):  # the allocated bytes would depend on the blocks that earlier tests left
        return torch.cuda.memory_stats().get(f"requested_bytes.all.{statistic}", 0)

    def peak(tokens):
        before = requested("current")
        inputs = inputs_for("cuda", batch=1, queries=tokens, heads=16, dim=128, causal=True)
        torch.cuda.reset_peak_memory_stats()
        held = requested("current")
        out = inputs.run()
        assert requested("peak") - held <= out.nbytes + 2 * 4 * 16 * tokens + 4096
        out.backward(inputs.d_out)
        return requested("peak") - before

    whole, half = peak(65536), peak(32768)
    print(f"peak GiB: {whole / 2**30:.3f} and {half / 2**30:.3f}")
    assert whole < 3.5 * 2**30 and 0.45 < half / whole < 0.55


@pytest.mark.gpu
def test_a_new_length_does_not_recompile(kernel_device):
    from flashtune.compiler.compile import _binaries
    from flashtune.measure.inputs import make_inputs

    for length in (48, 256):  # short sequences have kernels of their own
        first = inputs_for(kernel_device, queries=length, causal=True)
        first.run().backward(first.d_out)
    compiled = len(_binaries)
    for length in (1, 17, 333, 1024):
        assert_accurate(make_inputs(replace(first.problem, queries=length, keys=length), kernel_device))
    assert len(_binaries) == compiled
