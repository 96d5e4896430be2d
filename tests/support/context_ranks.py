"""Run by test_distributed.py: context parallelism over gloo, against one process. Arguments: file, ranks, device."""

import sys
from datetime import timedelta

import pytest
import torch
from support import inputs_for, recorded
from torch import distributed
from torch.testing import assert_close

from flashtune import flash_attn_func, flash_attn_varlen_func
from flashtune.distributed import attention, shard, unshard
from flashtune.measure.accuracy import Checker
from flashtune.runtime import dispatch

LENGTH, HEADS = 48, 12
STRATEGIES = ("ring", "ulysses")


def wide(*shape):
    return torch.randn(shape, dtype=torch.float64)


def one_process(q, k, v, cu_seqlens=None, **options):
    if cu_seqlens is None:
        return flash_attn_func(q, k, v, **options, return_lse=True)
    packing = cu_seqlens, cu_seqlens, LENGTH, LENGTH
    return [x[None] for x in flash_attn_varlen_func(q[0], k[0], v[0], *packing, **options, return_lse=True)]


def compare(strategy, kv_heads=HEADS, keys=LENGTH, **options):
    batch = 1 if "cu_seqlens" in options else 2
    qkv = wide(batch, LENGTH, HEADS, 8), wide(batch, keys, kv_heads, 8), wide(batch, keys, kv_heads, 4)
    leaves = [x.requires_grad_() for x in qkv] + [x for x in options.values() if getattr(x, "requires_grad", False)]
    out, lse = attention(*(shard(x, strategy=strategy) for x in qkv), strategy=strategy, **options, return_lse=True)
    found, wanted = (unshard(out, strategy=strategy), unshard(lse, -1, strategy=strategy)), one_process(*qkv, **options)
    assert_close(found, tuple(wanted), msg=lambda text: f"{strategy} {options}: {text}")
    incoming = [torch.randn_like(x) for x in wanted]
    gradients = [gradient.contiguous() for gradient in torch.autograd.grad(found, leaves, incoming)]
    for gradient in gradients:
        distributed.all_reduce(gradient)
    assert_close(gradients, torch.autograd.grad(wanted, leaves, incoming), msg=lambda text: f"{options}: {text}")


def check_features(strategy):
    slopes, sinks = wide(HEADS).abs() / 4, wide(HEADS).requires_grad_()
    for causal in (False, True):
        for window in ((-1, -1), (0, 0), (5, 2), (13, -1), (-1, 20)):
            compare(strategy, 3, causal=causal, window_size=window)
        compare(strategy, 1, causal=causal, alibi_slopes=slopes, softcap=2.0, softmax_scale=0.7)
        compare(strategy, 2, causal=causal, sinks=sinks, attn_mask=torch.rand(2, 1, LENGTH, LENGTH) < 0.1)
        compare(strategy, causal=causal, attn_mask=torch.arange(LENGTH) > 17)
        for keys in (24, 72):
            compare(strategy, keys=keys, causal=causal, window_size=(9, -1))
        for offsets in ([0, 48], [0, 1, 1, 12, 13, 41, 48], [3, 24, 40], [0]):
            cu_seqlens = torch.tensor(offsets, dtype=torch.int32)
            compare(strategy, 4, causal=causal, cu_seqlens=cu_seqlens)
            compare(strategy, causal=causal, cu_seqlens=cu_seqlens, window_size=(7, 3), alibi_slopes=slopes)
    if strategy == "ulysses":
        compare(strategy, attn_mask=wide(HEADS, LENGTH, LENGTH).requires_grad_())


def check_dropout(strategy):
    """With V the identity the output shows the mask, and dV is its transpose times dO."""
    q, d_out = torch.zeros(1, LENGTH, HEADS, 8), torch.randn(1, LENGTH, HEADS, LENGTH)
    v = torch.eye(LENGTH)[None, :, None].repeat(1, 1, HEADS, 1).requires_grad_()
    shards = (shard(x, strategy=strategy) for x in (q, q, v))
    out = unshard(attention(*shards, strategy=strategy, dropout_p=0.5), strategy=strategy)
    (d_v,) = torch.autograd.grad(out, v, d_out)
    distributed.all_reduce(d_v)
    assert_close(d_v, torch.einsum("bqhk,bqhd->bkhd", out, d_out))
    kept = out[0] > 0
    tiles = kept.view(8, 6, HEADS, 8, 6).permute(0, 2, 3, 1, 4).flatten(0, 2)
    assert 0.48 < kept.float().mean() < 0.52 and len(tiles.unique(dim=0)) == len(tiles)


def check_errors(rank, size):
    x = torch.randn(1, 4, HEADS, 8)
    mistakes = {
        "disagree on q: .* on rank 1": lambda: attention(x[:, : 4 - 2 * (rank == 1)], x, x),
        "disagree on causal": lambda: attention(x, x, x, causal=rank == 0),
        "with a gradient": lambda: attention(x.clone().requires_grad_(rank == 0), x, x),
        "disagree on cu_seqlens": lambda: attention(x, x, x, cu_seqlens=torch.tensor([0, rank])),
        "k has dtype": lambda: attention(x, x.half() if rank == 1 else x, x),
        "q has length 3": lambda: attention(x[:, :3], x, x),
        "5 heads": lambda: attention(*[x[:, :, :5]] * 3, strategy="ulysses"),
        "whole length": lambda: attention(x, x, x, cu_seqlens=torch.tensor([0, 4 * size + 1])),
        "'ring' or 'ulysses'": lambda: attention(x, x, x, strategy="star"),
        "does not divide": lambda: shard(torch.zeros(1, 3 * size)),
        "disagree on the shape": lambda: unshard(x[:, :, rank:]),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((ValueError, TypeError), match=message):
            mistake()
    x.requires_grad_()
    (gradient,) = torch.autograd.grad(attention(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="flashtune has no second derivative"):
        gradient.sum().backward()


def check_a_subgroup(rank, size):
    group = distributed.new_group([0, size - 1])
    x = wide(1, 8, 2, 4)
    if rank in (0, size - 1):
        out = attention(*[shard(x, group=group)] * 3, group=group, causal=True)
        assert_close(unshard(out, group=group), flash_attn_func(x, x, x, causal=True))


def check_accuracy(device, strategy, queries, lengths=None, extreme=False, **features):
    """The accuracy rule, in 16 bits."""
    inputs = inputs_for(
        device, batch=len(lengths or [0]), queries=queries, kv_heads=2, heads=4, lengths=lengths, **features
    )
    if extreme:
        for name in "qk":
            inputs.tensors[name].detach().fill_(133120)
    _, qkv, options = inputs.public_call()
    if lengths:
        qkv, options["cu_seqlens"] = [x[None] for x in qkv], options["cu_seqlens_q"]
    options = {name: value for name, value in options.items() if not name.endswith(("_q", "_k"))}
    out = unshard(
        attention(*(shard(x, strategy=strategy) for x in qkv), strategy=strategy, **options), strategy=strategy
    )
    results = {"out": out.detach().view(inputs.d_out.shape)}
    gradients = torch.autograd.grad(out, list(inputs.leaves.values()), inputs.d_out.view(out.shape))
    for name, gradient in zip(inputs.leaves, gradients, strict=True):
        distributed.all_reduce(total := gradient.float().cpu())
        results[f"d_{name}"] = total.to(device)
    assert all(result.isfinite().all() for result in results.values())
    refusal = Checker(inputs).refusal(results, skip=("d_q", "d_k") if extreme else ())
    assert refusal is None, f"{strategy} {inputs.problem}: {refusal}"


def check_kernels(device):
    length = 1024 if device == "cuda" else 64
    fast = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    if fast:  # also on the short blocks that it would leave to the portable kernels
        dispatch.in_default_order = lambda kernels, *_: list(kernels)
    with recorded() as ran:
        check_accuracy(device, "ulysses", length, causal=True)
        check_accuracy(device, "ring", length, causal=True)
        check_accuracy(device, "ring", length, causal=True, extreme=True)
        check_accuracy(device, "ring", length, causal=True, window=(length // 3, -1))
        check_accuracy(device, "ring", length, [5, length, 3, length - 8], causal=True, varlen=True)
    assert {prepared.kernel.partition(".")[0] for prepared in ran} == {"hopper" if fast else "portable"}
    check_accuracy(device, "ring", length, causal=True, alibi=True, softcap=5.0)


def main(rank, rendezvous, size, what):
    timeout = timedelta(seconds=200)
    distributed.init_process_group("gloo", f"file://{rendezvous}", timeout, rank=rank, world_size=size)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if what == "plain":
        for strategy in STRATEGIES:
            check_features(strategy)
            check_dropout(strategy)
        check_errors(rank, size)
        check_a_subgroup(rank, size)
    else:
        check_kernels(what)
    distributed.barrier()
    distributed.destroy_process_group()
    print("passed", flush=True)


if __name__ == "__main__":
    size = int(sys.argv[2])
    torch.multiprocessing.start_processes(main, (sys.argv[1], size, sys.argv[3]), nprocs=size, start_method="fork")
