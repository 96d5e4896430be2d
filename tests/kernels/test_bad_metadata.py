"""Lengths, offsets and page numbers that are wrong give NaN, and never another sequence's keys."""

import random
from itertools import accumulate

import pytest
import torch
from support import INF, NAN, randn

from flashtune import flash_attn_varlen_func, flash_attn_with_kvcache

HUGE = 2**31 - 1


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def attend_alone(q, k, v, stored=True, left=HUGE):
    """Causal attention of one sequence with one KV head, over the keys that are `stored`."""
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    visible = ((distance >= 0) & (distance <= left) & stored).to(q.device)
    k, v = (x[:, 0].double().nan_to_num() for x in (k, v))
    scores = (q.double().transpose(0, 1) @ k.T * q.shape[-1] ** -0.5).where(visible, -INF)
    return (scores.softmax(-1).nan_to_num() @ v).transpose(0, 1)


def assert_close(got, expected):
    torch.testing.assert_close(got.double(), expected.double(), atol=3e-2, rtol=3e-2)


def paged_cache(device, batch, keys, size, dim=64, dtype=torch.bfloat16):
    """The first and the last page, where a clamped number would land, belong to no sequence and hold NaN."""
    pages = -(-keys // size)
    k, v = randn(device, 2, batch * pages + 2, size, 1, dim)
    k[0] = v[0] = k[-1] = v[-1] = NAN
    k, table = k.to(dtype), 1 + torch.randperm(batch * pages, device=device).int().view(batch, pages)
    return k, k[..., :512] if dim == 576 else v.to(dtype), table


def attend_to_pages(q, k, v, pages, length, left=HUGE):
    stored = (pages >= 0).repeat_interleave(k.shape[1])[:length].cpu()
    return attend_alone(
        q, *(x.float()[pages.clamp(0, len(x) - 1)].flatten(0, 1)[:length] for x in (k, v)), stored, left
    )


def check_bad_pages(device, queries, size, left=HUGE, keys=290, **cache):
    k, v, table = paged_cache(device, 4, keys, size, **cache)
    q, last = randn(device, 4, queries, 2, k.shape[-1]), (keys - 1) // size
    table[0, 0], table[0, 130 // size], table[0, last] = -1, -(2**31), -7
    table[0, max(keys - queries - left, 0) // size] = table[1] = -1
    table[2, last] = len(k)  # a causal mask hides it from the first queries
    options = {"block_table": table, "causal": True, "window_size": (left if left < HUGE else -1, -1)}
    out, lse = flash_attn_with_kvcache(q, k, v, cache_seqlens=ints(device, [keys] * 4), **options, return_lse=True)
    assert out[2].isnan().all() and lse[2].isnan().all() and (lse[1] == -INF).all()
    for n in (0, 1, 3):
        assert_close(out[n], attend_to_pages(q[n], k, v, table[n], keys, left))


@pytest.mark.parametrize(("queries", "size"), [(1, 16), (20, 3), (80, 16)])
def test_nan_past_the_last_page_and_no_keys_in_a_negative_one(device, queries, size):
    check_bad_pages(device, queries, size)


@pytest.mark.parametrize(
    "case",
    [
        {"queries": 80, "size": 16, "left": 100},
        {"queries": 80, "size": 1},
        {"queries": 2, "size": 16, "dtype": torch.float8_e4m3fn},
        {"queries": 2, "size": 64, "dim": 576},
        pytest.param({"queries": 80, "size": 16, "dtype": torch.float8_e4m3fn}, marks=pytest.mark.gpu),
        pytest.param({"queries": 80, "size": 1, "keys": 9000}, marks=pytest.mark.gpu),
    ],
    ids=lambda case: "-".join(map(str, case.values())),
)
def test_bad_pages_in_other_kernels(device, case):
    check_bad_pages(device, **case)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(
    "wrong",
    [
        {"cache_seqlens": [31, 32, HUGE, -1, -(2**31)]},
        {"cache_batch_idx": [7, HUGE, -1]},
        {"cache_leftpad": [-1], "cache_seqlens": [31]},
        {"block_table": [[1, 7], [1, -1], [-1, -1], [1, HUGE], [1, 2]], "cache_seqlens": [16, 16, 0, 20, 31]},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_an_append_that_has_no_place_gives_nan_and_changes_nothing_else(device, wrong, queries):
    """The first sequence is sound, and each of the others is not."""
    sound = {"cache_seqlens": 3, "cache_batch_idx": 0, "cache_leftpad": 0, "block_table": [0, -1]}
    batch, rows = 1 + len(next(iter(wrong.values()))), 16 if "block_table" in wrong else 32
    arguments = {n: ints(device, [sound[n], *v]) for n, v in ({"cache_seqlens": [3] * (batch - 1)} | wrong).items()}
    guarded, q, new = (
        randn(device, 2, 9, 64, 1, 64),
        randn(device, batch, queries, 2, 64),
        randn(device, batch, 2, 1, 64),
    )
    expected = guarded.clone()
    expected[:, 1, 19:21] = new[0]
    out = flash_attn_with_kvcache(q, *guarded[:, 1:8, 16 : 16 + rows], new, new, causal=True, **arguments)
    assert out[1:].isnan().all() and torch.equal(guarded, expected)
    assert_close(out[0], attend_alone(q[0], *expected[:, 1, 16:21]))


def test_without_an_append_a_negative_row_holds_no_keys(device):
    q, k = randn(device, 4, 1, 2, 64), randn(device, 3, 32, 1, 64)
    rows, pads = ints(device, [-1, 3, 2, 2]), ints(device, [0, 0, -1, 0])
    out = flash_attn_with_kvcache(q, k, k, cache_batch_idx=rows, cache_leftpad=pads)
    assert not out[0].any() and out[1:3].isnan().all()
    assert_close(out[3], attend_alone(q[3], k[2], k[2]))


def run_step(device, offsets, longest, lengths=(50, 45, 20), bad_page=None):
    """Three requests in eight slots, and 52 rows. Also returns the right result for the offsets 0, 1, 41, 43."""
    k, v, table = paged_cache(device, 8, 64, 16)
    q, used, table[3:] = randn(device, 52, 2, 64), ints(device, [*lengths, 0, 0, 0, 0, 0]), -1
    if bad_page is not None:
        table[:3, 1] = bad_page
    options = {"causal": True, "block_table": table, "seqused_k": used}
    out = flash_attn_varlen_func(q, k, v, ints(device, offsets), None, longest, 1, **options)
    parts = zip(q[:43].split([1, 40, 2]), table, (50, 45, 20), strict=False)
    return out, torch.cat([*(attend_to_pages(rows, k, v, pages, n) for rows, pages, n in parts), q[43:] * 0])


@pytest.mark.parametrize("spare", [[-1] * 5, [43, 0, 0, -9, 0]], ids=str)
@pytest.mark.parametrize("longest", [40, 2])
def test_a_step_with_spare_slots(device, spare, longest):
    out, expected = run_step(device, [0, 1, 41, 43, *spare], longest, bad_page=-1)
    if longest < 40:
        assert out[1:41].isnan().all()
        out[1:41] = expected[1:41] = 0
    assert_close(out, expected)


@pytest.mark.parametrize("longest", [40, 2])
def test_a_step_with_offsets_out_of_order_is_nan(device, longest):
    assert run_step(device, [0, 1, 41, 43, 0, 2, 30, 30, 30], longest)[0].isnan().all()


def test_a_step_with_wrong_lengths_or_pages_is_nan(device):
    offsets = [0, 1, 41, *[43] * 6]
    for wrong in ({"lengths": (65, -1, HUGE)}, {"bad_page": HUGE}):
        out = run_step(device, offsets, 40, **wrong)[0]
        assert out[:43].isnan().all() and not out[43:].any()


def packed_results(qkv, offsets_q, offsets_k, longest=40, **options):
    q, k, v = (x.detach().requires_grad_() for x in qkv)
    offsets = (ints(q.device, one) for one in (offsets_q, offsets_k))
    out = flash_attn_varlen_func(q, k, v, *offsets, longest, longest, causal=True, **options)
    return out, *torch.autograd.grad(out, (q, k, v), torch.ones_like(out))


def test_spare_offsets_and_a_small_max_seqlen_change_nothing_in_training(device):
    qkv, offsets = randn(device, 3, 50, 1, 64), [0, 0, 40, 45]
    expected = packed_results(qkv, offsets, offsets)
    for spare, longest in ((-1, 1), (0, 0)):
        for found in zip(packed_results(qkv, *[[*offsets, spare, spare]] * 2, longest), expected, strict=True):
            assert_close(*found)


@pytest.mark.parametrize(
    ("offsets_q", "offsets_k", "used", "first_nan"),
    [
        ([0, 40, 20, 50], [0, 20, 40, 50], None, 0),
        ([0, 20, 40, 50], [0, 20, 40, 0], None, 0),
        ([0, 20, 40, 51], [0, 20, 40, 50], None, 40),
        ([0, 20, 40, 50], [0, 20, 40, HUGE], None, 40),
        ([0, 20, 40, 50], [0, 20, 40, 50], [20, 20, 11], 40),
    ],
    ids=["q out of order", "queries in a spare slot", "q too long", "k too long", "seqused_k"],
)
def test_wrong_offsets_give_nan_in_training(device, offsets_q, offsets_k, used, first_nan):
    qkv = randn(device, 3, 50, 1, 64)
    for result in packed_results(qkv, offsets_q, offsets_k, seqused_k=used and ints(device, used)):
        assert result[first_nan:].isnan().all() and result[:first_nan].isfinite().all()


def test_a_sequence_past_max_seqlen_q_is_right_or_nan(device):
    q, (k, v) = randn(device, 96, 2, 64), randn(device, 2, 130, 1, 64)
    out = flash_attn_varlen_func(q, k, v, ints(device, [0, 95, 96]), ints(device, [0, 100, 130]), 1, 9, causal=True)
    assert out[:95].isnan().all()
    assert_close(out[95:], attend_alone(q[95:], k[100:], v[100:]))
    out = flash_attn_varlen_func(q, k, v, ints(device, [0, 95, 96]), ints(device, [0, 100, 130]), 1, 1, causal=True)
    assert_close(out[:95], attend_alone(q[:95], k[:100], v[:100]))


@pytest.mark.gpu
@pytest.mark.parametrize("longest", [100, 2])
def test_many_slots_with_random_faults_agree_with_the_cpu_path(kernel_device, longest):
    draw, slots = random.Random(0), 700
    for real in (3, 200, 690):
        k, v, table = paged_cache("cuda", slots, 300, 16)
        table[torch.rand(table.shape, device="cuda") < 0.05] = -1
        table[torch.rand(table.shape, device="cuda") < 0.01] = len(k)
        offsets = [0, *accumulate(draw.choice([0, 1, 1, 2, 40]) for _ in range(real))]
        q, used = randn("cuda", offsets[-1] + 9, 2, 64), ints("cuda", [draw.randint(-9, 320) for _ in range(slots)])
        given = q, k, v, ints("cuda", offsets + [-1] * (slots - real)), table, used
        got, expected = (
            flash_attn_varlen_func(*tensors, None, longest, 1, causal=True, block_table=pages, seqused_k=lengths)
            for *tensors, pages, lengths in (given, [tensor.cpu() for tensor in given])
        )
        torch.testing.assert_close(got.cpu(), expected, atol=3e-2, rtol=3e-2, equal_nan=True)


def test_spare_offsets_leave_the_gradient_of_sinks_as_it_is(cpu_path):
    qkv, sinks = randn("cpu", 3, 50, 1, 64), torch.zeros(1, requires_grad=True)
    outs = (flash_attn_varlen_func(*qkv, *[ints("cpu", cu)] * 2, 40, 40, sinks=sinks) for cu in ([0, 40], [0, 40, -1]))
    plain, spare = (torch.autograd.grad(out.sum(), sinks)[0] for out in outs)
    assert plain == spare != 0
