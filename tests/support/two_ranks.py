"""Run by test_subclasses.py: DTensors and PyTorch's context_parallel, on two CPU processes."""

import sys

import pytest
import torch
from torch import distributed
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.testing import assert_close

import flashtune
from flashtune import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flashtune import scaled_dot_product_attention as sdpa
from flashtune.integrations.switch import verdict

WHOLE = Replicate()


def compare(mesh, function, *arguments):
    """Each argument is a shape and a placement. The result must be sharded as the first one is."""
    whole = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape, _ in arguments]
    shards = [distribute_tensor(t, mesh, [place]) for t, (_, place) in zip(whole, arguments, strict=True)]
    out, wanted = function(*shards), function(*whole)
    assert out.placements == shards[0].placements
    assert_close(out.full_tensor(), wanted)
    gradients = torch.autograd.grad(out.full_tensor().square().sum(), shards)
    assert_close([g.full_tensor() for g in gradients], list(torch.autograd.grad(wanted.square().sum(), whole)))


def check_dtensors(mesh):
    for place in (Shard(0), Shard(1), WHOLE):
        compare(mesh, lambda *t: sdpa(*t, is_causal=True), *[((3, 4, 5, 8), place)] * 3, ((5, 5), WHOLE))
    for kv_heads, place in ((2, Shard(2)), (1, WHOLE), (3, Shard(2)), (6, Shard(0))):
        slopes = torch.rand(6)
        compare(
            mesh,
            lambda q, k, sinks, slopes=slopes: flash_attn_func(q, k, k, sinks=sinks, alibi_slopes=slopes),
            ((2, 5, 6, 8), Shard(2)),
            ((2, 5, kv_heads, 8), place),
            ((6,), WHOLE),
        )
    cu = torch.tensor([0, 2, 5], dtype=torch.int32)
    compare(mesh, lambda q: flash_attn_varlen_func(q, q, q, cu, cu, 3, 3), ((5, 4, 8), Shard(1)))
    compare(mesh, torch.compile(sdpa, fullgraph=True, backend="aot_eager"), *[((2, 4, 5, 8), Shard(1))] * 3)

    whole = [torch.randn(2, length, 4, 8) for length in (1, 9, 9, 1, 1)]
    shards = [distribute_tensor(tensor.clone(), mesh, [Shard(2)]) for tensor in whole]
    out = flash_attn_with_kvcache(*shards, cache_seqlens=4)
    assert_close(out.full_tensor(), flash_attn_with_kvcache(*whole, cache_seqlens=4))
    assert_close(shards[1].full_tensor(), whole[1])

    x = torch.randn(1, 1, 16, 8)
    halves = sdpa(*[DTensor.from_local(x, mesh, [Shard(1)])] * 3, dropout_p=0.5).full_tensor()
    assert not torch.equal(halves[:, 0], halves[:, 1])
    with pytest.raises(ValueError, match="sharded over the sequence"):
        sdpa(*[distribute_tensor(x, mesh, [Shard(2)])] * 3)


def check_context_parallel(mesh):
    x = torch.randn(1, 2, 16, 8)
    with context_parallel(mesh, buffers=[x], buffer_seq_dims=[2]):
        with pytest.raises(RuntimeError, match="flashtune cannot run inside PyTorch's context_parallel"):
            sdpa(x, x, x, is_causal=True)
    assert_close(sdpa(x, x, x), torch.nn.functional.scaled_dot_product_attention(x, x, x))


def check_the_switch_leaves_dtensors_alone(mesh):
    x = torch.randn(1, 2, 16, 8)
    flashtune.enable()
    verdict.INTERPRETED = True  # so that it would take CPU tensors
    with context_parallel(mesh, buffers=[x], buffer_seq_dims=[2]):
        assert "context_parallel" in verdict.early_refusal(x, x)
    shards = [distribute_tensor(x, mesh, [Shard(1)])] * 3
    assert "subclass" in verdict.early_refusal(*shards)
    flashtune.disable()


def main(rank, rendezvous):
    distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    check_dtensors(mesh)
    check_context_parallel(mesh)
    check_the_switch_leaves_dtensors_alone(mesh)
    distributed.destroy_process_group()
    print("passed", flush=True)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), nprocs=2, start_method="fork")
