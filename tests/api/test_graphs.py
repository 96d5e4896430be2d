"""PyTorch's tools that record a program: fx, TorchScript, export and the FLOP counter."""

import pytest
import torch
from support import python, randn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from flashtune import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flashtune import scaled_dot_product_attention as sdpa


class Block(torch.nn.Module):
    def forward(self, x):
        x = x + sdpa(x, x, x, is_causal=True) + sdpa(x[0], x[0], x[0])
        return x + flash_attn_func(x, x, v=x, window_size=(1, 0))


def doubles(*shape, grad=False):
    return randn("cpu", *shape, dtype=torch.float64, grad=grad)


ANY_LENGTH = [{2: torch.export.Dim.DYNAMIC}]
RECORDERS = {
    "fx": lambda block, x: torch.fx.symbolic_trace(block),
    "jit": lambda block, x: torch.jit.trace(block, x),
    "export": lambda block, x: torch.export.export(block, (x,), dynamic_shapes=ANY_LENGTH).module(),
    "strict export": lambda block, x: torch.export.export(block, (x,), dynamic_shapes=ANY_LENGTH, strict=True).module(),
}


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", RECORDERS)
def test_a_recorded_program_runs_and_trains_on_other_inputs(name):
    recorded, x = RECORDERS[name](Block(), doubles(2, 3, 5, 8)), doubles(2, 3, 7, 8, grad=True)
    outs = recorded(x), Block()(x)
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in outs))


@pytest.mark.parametrize("imports", ["flashtune, torch", "torch, flashtune"])
def test_importing_flashtune_is_enough_to_load_a_program(tmp_path, imports):
    x = doubles(2, 3, 5, 8)
    torch.export.save(torch.export.export(Block(), (x,)), tmp_path / "block.pt2")
    torch.save((x, Block()(x)), tmp_path / "pair.pt")
    check = "x, y = torch.load('pair.pt'); torch.testing.assert_close(torch.export.load('block.pt2').module()(x), y)"
    done = python("-c", f"import {imports}; {check}", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("read", [lambda longest: longest, lambda longest: longest.item()])
def test_a_computed_max_seqlen_compiles(read):
    def attend(q, cu):
        longest = read(cu.diff().max())
        return flash_attn_varlen_func(q, q, q, cu, cu, longest, longest, causal=True)

    torch.compiler.reset()
    compiled, q = torch.compile(attend, fullgraph=True, backend="aot_eager"), doubles(9, 2, 8, grad=True)
    for offsets in ([0, 4, 9], [0, 8, 9]):
        cu = torch.tensor(offsets, dtype=torch.int32)
        outs = compiled(q, cu), attend(q, cu)
        assert_close(*outs)
        assert_close(*(torch.autograd.grad(out.square().sum(), q) for out in outs))


def test_a_traced_max_seqlen_is_not_frozen():
    def attend(q, cu):
        return flash_attn_varlen_func(q, q, q, cu, cu, cu.diff().max(), cu.diff().max())

    q, traced_on, run_on = doubles(9, 2, 8), *torch.tensor([[0, 4, 9], [0, 8, 9]], dtype=torch.int32)
    assert_close(make_fx(attend)(q, traced_on)(q, run_on), attend(q, run_on))


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_flops_are_counted_as_pytorch_counts_them(where):
    x = randn(where, 1, 12, 64, 64, dtype=torch.float64, grad=True)
    with FlopCounterMode(display=False) as forward:
        out = sdpa(x, x, x)
    with FlopCounterMode(display=False) as backward:
        out.sum().backward()
    assert (forward.get_total_flops(), backward.get_total_flops()) == (12_582_912, 31_457_280)


def test_flops_of_a_packed_batch_and_of_a_cache():
    q, cu = doubles(1, 9, 2, 8), torch.tensor([0, 2, 9], dtype=torch.int32)
    with FlopCounterMode(display=False) as packed:
        flash_attn_varlen_func(q[0], q[0], q[0], cu, cu, 7, 7)
    with FlopCounterMode(display=False) as cached:
        flash_attn_with_kvcache(q[:, :1], q, q, cache_seqlens=5)
    assert (packed.get_total_flops(), cached.get_total_flops()) == (64 * (4 + 49), 64 * 5)
