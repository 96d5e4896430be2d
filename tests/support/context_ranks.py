"""Run by test_distributed.py: context parallelism against one process."""

import faulthandler
import os
from contextlib import contextmanager
from datetime import timedelta
from math import inf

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
SECONDS = 200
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
    some_sinks = sinks.detach().masked_fill(torch.arange(HEADS) % 2 == 0, -inf).requires_grad_()
    for causal in (False, True):
        for window in ((-1, -1), (0, 0), (5, 2), (13, -1), (-1, 20)):
            compare(strategy, 3, causal=causal, window_size=window)
        compare(strategy, 1, causal=causal, alibi_slopes=slopes, softcap=2.0, softmax_scale=0.7)
        compare(strategy, 2, causal=causal, sinks=sinks, attn_mask=torch.rand(2, 1, LENGTH, LENGTH) < 0.1)
        compare(strategy, causal=causal, attn_mask=torch.arange(LENGTH) > 17)
        compare(strategy, causal=causal, sinks=some_sinks, attn_mask=torch.arange(LENGTH)[:, None] % 5 > 0)
        for keys in (24, 72):
            compare(strategy, keys=keys, causal=causal, window_size=(9, -1))
        for offsets in ([0, 48], [0, 1, 1, 12, 13, 41, 48], [3, 24, 40], [0]):
            cu_seqlens = torch.tensor(offsets, dtype=torch.int32)
            compare(strategy, 4, causal=causal, cu_seqlens=cu_seqlens)
            compare(strategy, causal=causal, cu_seqlens=cu_seqlens, window_size=(7, 3), alibi_slopes=slopes)
    if strategy == "ulysses":
        compare(strategy, attn_mask=wide(HEADS, LENGTH, LENGTH).requires_grad_())


def check_uneven_losses(strategy, rank):
    """Rank 0 trains on the output and the LSE, rank 1 on the output, and any other on the LSE. K is frozen."""
    q, k, v = (wide(1, LENGTH, HEADS, 8).requires_grad_(name != "k") for name in "qkv")
    shards = (shard(x, strategy=strategy) for x in (q, k, v))
    found = attention(*shards, strategy=strategy, causal=True, return_lse=True)
    wanted = [
        shard(x, dim, strategy=strategy) for x, dim in zip(one_process(q, k, v, causal=True), (1, 2), strict=True)
    ]

    def gradients(out, lse):
        loss = sum(x.square().sum() for x in [[out, lse], [out], [lse]][min(rank, 2)])
        total = torch.stack(torch.autograd.grad(loss, (q, v), materialize_grads=True))
        distributed.all_reduce(total)
        return total

    assert_close(gradients(*found), gradients(*wanted))


def check_order_of_shards(rank, size):
    x, weight = wide(1, LENGTH, HEADS, 8), wide(8, 8)
    wanted = flash_attn_func(*[x @ weight] * 3, causal=True)
    placed = {"causal": True, "window_size": (3, -1), "alibi_slopes": wide(HEADS), "attn_mask": wide(LENGTH)}
    for taken, used in (STRATEGIES, STRATEGIES[::-1]):
        for name, value in (placed | {"cu_seqlens": torch.tensor([0, 7, LENGTH])}).items():
            with pytest.raises(ValueError, match=f"'{used}', but q comes from shards for '{taken}'"):
                attention(*[shard(x, strategy=taken) @ weight] * 3, strategy=used, **{name: value})
        out = attention(*[shard(x, strategy=taken)] * 3, strategy=taken, causal=True)
        with pytest.raises(ValueError, match=f"x comes from shards for '{taken}'"):
            unshard(out @ weight, strategy=used)
        out = attention(*[shard(x, strategy=taken)] * 3, strategy=used)  # with no positions, any order is right
        assert_close(unshard(out, strategy=taken), flash_attn_func(x, x, x))
    own = (x @ weight).chunk(size, 1)[rank]
    assert_close(attention(own, own, own, strategy="ulysses", causal=True), wanted.chunk(size, 1)[rank])
    both = {strategy: shard(x, strategy=strategy) for strategy in STRATEGIES}
    with pytest.raises(ValueError, match="k comes from shards for 'ring'"):
        attention(both["ulysses"], both["ring"].detach(), both["ulysses"], strategy="ulysses", causal=True)
    for strategy, held in both.items():
        out = attention(*[held @ weight] * 3, strategy=strategy, causal=True)
        assert_close(out, shard(wanted, strategy=strategy))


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


def check_errors(rank, size, device="cpu"):
    x = torch.randn(1, 4, HEADS, 8, device=device)
    mistakes = {
        "disagree on q: .* on rank 1": lambda: attention(x[:, : 4 - 2 * (rank == 1)], x, x),
        "disagree on causal": lambda: attention(x, x, x, causal=rank == 0),
        "with a gradient": lambda: attention(x.clone().requires_grad_(rank == 0), x, x),
        "disagree on cu_seqlens": lambda: attention(x, x, x, cu_seqlens=torch.tensor([0, rank])),
        "not in a shard": lambda: attention(x, x, x, cu_seqlens=torch.tensor([0, 1, 4])),
        "q must be a torch.Tensor": lambda: attention(None if rank == 1 else x, x, x),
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


def check_second_derivative():
    x = torch.randn(1, 4, HEADS, 8, requires_grad=True)
    (gradient,) = torch.autograd.grad(attention(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="flashtune has no second derivative"):
        gradient.sum().backward()


def check_a_subgroup(rank, size):
    group = distributed.new_group([0, size - 1])
    x = wide(1, 8, 2, 4)
    if rank in (0, size - 1):
        out = attention(*[shard(x, group=group)] * 3, group=group, causal=True)
        assert_close(unshard(out, group=group), flash_attn_func(x, x, x, causal=True))


def check_accuracy(device, strategy, queries, lengths=None, extreme=False, trains_lse=False, **features):
    """The accuracy rule, in 16 bits. With `trains_lse`, the LSE is in the loss of rank 0 alone."""
    heads = {"kv_heads": 2, "heads": 4} | features
    inputs = inputs_for(device, batch=len(lengths or [0]), queries=queries, lengths=lengths, **heads)
    if extreme:
        for name in "qk":
            inputs.tensors[name].detach().fill_(133120)
    _, qkv, options = inputs.public_call()
    if lengths:
        qkv, options["cu_seqlens"] = [x[None] for x in qkv], options["cu_seqlens_q"]
    options = {name: value for name, value in options.items() if not name.endswith(("_q", "_k"))}
    shards = (shard(x, strategy=strategy) for x in qkv)
    found = attention(*shards, strategy=strategy, **options | {"return_lse": trains_lse})
    out, d_lse = unshard(found[0] if trains_lse else found, strategy=strategy), None
    loss = (out * inputs.d_out.view(out.shape)).sum()
    if trains_lse:
        weights = torch.full_like(found[1], distributed.get_rank() == 0)
        d_lse = unshard(weights, -1, strategy=strategy)
        loss = loss + found[1].sum() if distributed.get_rank() == 0 else loss
    results = {"out": out.detach().view(inputs.d_out.shape)}
    for name, gradient in zip(inputs.leaves, torch.autograd.grad(loss, list(inputs.leaves.values())), strict=True):
        distributed.all_reduce(total := gradient.float().contiguous())
        results[f"d_{name}"] = total
    assert all(result.isfinite().all() for result in results.values())
    refusal = Checker(inputs, d_lse).refusal(results, skip=("d_q", "d_k") if extreme else ())
    assert refusal is None, f"{strategy} {inputs.problem}: {refusal}"


@contextmanager
def on_the_fastest_kernels(device):
    fast = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    if fast:  # also on the short blocks that it would leave to the portable kernels
        dispatch.in_default_order = lambda kernels, *_: list(kernels)
    with recorded() as ran:
        yield
    if fast or "TRITON_INTERPRET" in os.environ:
        assert {prepared.kernel.partition(".")[0] for prepared in ran} == {"hopper" if fast else "portable"}


def check_transfers(rank, size, device):
    """Every kind of message between the ranks, on few variants of the kernels."""
    check_errors(rank, size, device)
    length = (512 if device == "cuda" else 8) * size
    with on_the_fastest_kernels(device):
        for strategy in STRATEGIES:
            check_accuracy(device, strategy, length, trains_lse=True, causal=True, heads=12, kv_heads=6)


def check_kernels(rank, size, device):
    length = 1024 if device == "cuda" else 64
    with on_the_fastest_kernels(device):
        check_accuracy(device, "ulysses", length, causal=True)
        check_accuracy(device, "ring", length, causal=True)
        check_accuracy(device, "ring", length, causal=True, extreme=True)
        check_accuracy(device, "ring", length, causal=True, window=(length // 3, -1))
        check_accuracy(device, "ring", length, [5, length, 3, length - 8], causal=True, varlen=True)
    check_accuracy(device, "ring", length, causal=True, alibi=True, softcap=5.0)


def check_all_in_plain_pytorch(rank, size, device):
    check_second_derivative()
    check_transfers(rank, size, device)
    check_order_of_shards(rank, size)
    for strategy in STRATEGIES:
        check_features(strategy)
        check_uneven_losses(strategy, rank)
        check_dropout(strategy)
    check_a_subgroup(rank, size)


def run_rank(rank, check, size, backend, device, rendezvous):
    """NCCL refuses two ranks on one card of one host. So each claims a host of its own, and they meet on loopback."""
    faulthandler.dump_traceback_later(SECONDS, exit=True)
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    timeout = timedelta(seconds=90 if backend == "nccl" else SECONDS)
    distributed.init_process_group(backend, f"file://{rendezvous}", timeout, rank=rank, world_size=size)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    globals()[check](rank, size, device)
    distributed.all_reduce(done := torch.ones((), device=device))
    assert done.item() == size
    distributed.destroy_process_group()
    print("passed", flush=True)


def start(check, size, *settings):
    torch.multiprocessing.start_processes(run_rank, (check, size, *settings), nprocs=size, start_method="fork")
