"""Users' functions and dense masks on each family of kernels, against the same Python functions in float64."""

from itertools import cycle

import pytest
import torch
from flex_mods import MASK_MODS, SCORE_MODS, TABLE, flex_inputs
from support import INF, NAN, assert_accurate, inputs_for, randn, recorded
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import flashtune
from flashtune.compiler import compile as compiler
from flashtune.runtime.dispatch import device_of
from flashtune.runtime.passes import Policy, using
from flashtune.tune.space import all_candidates

PAIRS = list(zip(SCORE_MODS, cycle([None, *MASK_MODS])))
OLDER = cycle(["ampere-a100", "ampere-rtx4090"])


def lengths(device):
    return {"queries": 333, "keys": 461} if device == "cuda" else {"batch": 1, "queries": 140, "keys": 135}


def on_each_family(cases):
    """The two emulated cards take turns, since each case compiles kernels of its own."""
    return [(family, *case) for case in cases for family in ("cpu", "portable", "hopper", next(OLDER))]


@pytest.mark.parametrize(("device", "score", "mask"), on_each_family(PAIRS), indirect=["device"])
def test_score_mods_and_the_gradients_of_their_tensors(device, score, mask):
    mods = SCORE_MODS[score], MASK_MODS.get(mask)
    inputs = flex_inputs(device, *mods, kv_heads=1, spread=2.0, **lengths(device))
    assert_accurate(inputs, d_lse=torch.randn_like(inputs.run(return_lse=True)[1]) if mask == "causal" else None)


@pytest.mark.parametrize("name", SCORE_MODS)
def test_each_score_mod_alone_in_fp32(cpu_path, name):
    assert_accurate(flex_inputs("cpu", SCORE_MODS[name], queries=40, keys=50, dtype="float32"))


@pytest.mark.parametrize(("device", "mask"), on_each_family((name,) for name in MASK_MODS), indirect=["device"])
def test_mask_mods_and_the_gradient_of_the_lse(device, mask):
    inputs = flex_inputs(device, mask=MASK_MODS[mask], kv_heads=1, spread=2.0, **lengths(device))
    assert_accurate(inputs, d_lse=torch.randn_like(inputs.run(return_lse=True)[1]))


@pytest.mark.parametrize(
    ("device", "size"), on_each_family([(None,), (16,), ((48, 200),)]), indirect=["device"], ids=str
)
def test_any_block_size_or_none(device, size):
    assert_accurate(flex_inputs(device, mask=MASK_MODS["documents"], block_size=size, **lengths(device)))


def test_full_and_empty_blocks_overrule_the_mask_mod(device):
    """Out-of-range entries and those past a row's count are passed over."""
    q, k, v = (randn(device, 1, 1, 96, 64) for _ in range(3))
    lists = [[1, 1, 0], [[0, 2, 2], [99, 0, 0], [0, 1, 2]], [1, 1, 0], [[2, 1, 1], [1, 0, 0], [0, 1, 2]]]
    lists = (torch.tensor([[one]], dtype=torch.int32, device=device) for one in lists)
    mask = BlockMask.from_kv_blocks(*lists, 32, lambda b, h, q, k: q >= k, (96, 96), compute_q_blocks=False)
    visible = torch.zeros(96, 96, dtype=torch.bool, device=device)
    visible[:32, :32], visible[:32, 64:], visible[32:64, 32:64] = torch.ones(32, 32).tril().bool(), True, True
    expected = (q.double() @ k.double().mT / 8).where(visible, -INF).softmax(-1).nan_to_num() @ v.double()
    torch.testing.assert_close(flashtune.flex_attention(q, k, v, block_mask=mask).double(), expected, atol=0.02, rtol=0)


def test_a_visible_score_with_no_value_is_nan(device):
    """Rows 30 on read past a table's end, and row 3 divides by zero. Row 5's mask reads past the end of another."""
    q, table, rows = randn(device, 1, 1, 40, 64), torch.randn(30, device=device), torch.arange(40, device=device)
    places, flags = rows.where(rows != 5, 2**40), torch.ones(40, dtype=torch.bool, device=device)

    def score_mod(s, b, h, q, k):
        return s + (table[k] > 0) + 40 // (q - 3)

    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 40, 40, device)
    mask.mask_mod = lambda b, h, q, k: (q >= k) & flags[places[q]]
    found, bad = flashtune.flex_attention(q, q, q, score_mod, mask)[0, 0], (rows >= 30) | (rows == 3) | (rows == 5)
    scores = (q.double() @ q.double().mT / 8 + (table[rows % 30] > 0)).where(rows[:, None] >= rows, -INF)
    expected = (scores.softmax(-1) @ q.double())[0, 0].masked_fill(bad[:, None], NAN)
    torch.testing.assert_close(found.double(), expected, atol=0.03, rtol=0, equal_nan=True)


def test_float64_and_bfloat16_tables_are_computed_as_in_pytorch(device):
    q, rows = randn(device, 1, 1, 40, 64), torch.arange(40, device=device)
    times, coarse = 1.7e9 + 7 * rows.double(), (rows % 5 / 10).bfloat16()

    def score_mod(s, b, h, q, k):
        return s * 0.3 - (times[q] - times[k]).abs().clamp(max=90.5).sqrt() + 2 * (coarse[k] <= 0.3)

    def mask_mod(b, h, q, k):
        return (times[q] - times[k]) % 21 < 7.5

    found = flashtune.flex_attention(q, q, q, score_mod, create_block_mask(mask_mod, None, None, 40, 40, device))
    at = 0, 0, rows[:, None], rows
    expected = score_mod(q.double() @ q.double().mT / 8, *at).where(mask_mod(*at), -INF).softmax(-1) @ q.double()
    torch.testing.assert_close(found.double(), expected, atol=0.03, rtol=0)


LISTED = 3


def paged_mask(device, queries, keys, size):
    """Each of two sequences lists every third of the first blocks, and the rest are free. The last row sees nothing."""
    count, rows = min(keys // size // 3, LISTED), -(-queries // size)
    indices = (3 * torch.arange(count) + torch.arange(2).view(2, 1, 1, 1)).expand(2, 1, rows, -1)
    lists = (one.int().to(device) for one in (torch.full((2, 1, rows), count), indices))
    options = {"BLOCK_SIZE": size, "seq_lengths": (queries, keys), "compute_q_blocks": False}
    return BlockMask.from_kv_blocks(*lists, mask_mod=lambda b, h, q, k: q < queries - 1, **options)


@pytest.mark.parametrize(("entries", "queries", "keys", "size"), [(2, 20, 96, 16), (1, 4, 400, 16), (2, 20, 384, 128)])
def test_nan_in_blocks_that_are_not_listed_is_as_zeros(device, entries, queries, keys, size):
    mask, q = paged_mask(device, queries, keys, size), randn(device, 2, 1, queries, 64, grad=True)
    blocks, pool = torch.arange(keys, device=device)[:, None] // size, randn(device, 2, entries, 1, keys, 64)
    is_free = (blocks % 3 == 2) | (blocks >= 3 * LISTED)

    def run(filler):
        k, v = (one.masked_fill(is_free, filler).requires_grad_() for one in pool)
        out = flashtune.flex_attention(q, k, v, block_mask=mask)
        return out, *torch.autograd.grad(out, (q, k, v), q.detach())

    found, seen = run(NAN), (blocks.T % 3 == torch.arange(2, device=device).view(2, 1, 1, 1)) & ~is_free.T
    expected = (q.double() @ pool[0].double().mT / 8).where(seen, -INF).softmax(-1) @ pool[1].double()
    torch.testing.assert_close(found[0][:, :, :-1].double(), expected[:, :, :-1], atol=0.03, rtol=0)
    torch.testing.assert_close(found, run(0.0), atol=0.01, rtol=0.01)
    pool[1, ..., size, 5] = NAN  # in a block of the second sequence alone
    spoilt = flashtune.flex_attention(q.detach(), *pool, block_mask=mask)
    assert torch.equal(spoilt[0], found[0][0]) and spoilt[1, 0, :-1, 5].isnan().all()


def test_a_hidden_score_may_be_nan(device):
    def score_mod(t, s, b, h, q, k):
        return s * torch.sqrt((q - k + 1).float()) / 8

    def guarded(t, s, b, h, q, k):
        return s * torch.sqrt((q - k + 1).clamp(min=1).float()) / 8

    found, expected = (flex_inputs(device, mod, MASK_MODS["causal"], queries=70) for mod in (score_mod, guarded))
    gradients = torch.autograd.grad(found.run(), list(found.leaves.values()), found.d_out)
    results = assert_accurate(expected)
    torch.testing.assert_close(gradients, tuple(results[f"d_{name}"] for name in "qkv"), atol=0.01, rtol=0.02)


def dense_mask(kind, queries, keys, device):
    query, key = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
    blocks = (query // 130 == key // 130) & (query != 3)
    padding = (key < torch.tensor([keys // 3, keys], device=device)[:, None]).view(2, 1, 1, keys)
    return {
        "bool": blocks,
        "random": torch.rand(2, 2, queries, keys, device=device) < 0.5,
        "bias": randn(device, 1, 2, queries, keys).where(blocks | (key < 2), -INF).requires_grad_(),
        "fp32": torch.where(query >= key, 0.0, -INF),
        "padding": padding.repeat(1, 2, 1, 1),
    }[kind]


DENSE = [(kind, 272) for kind in ("bool", "random", "bias", "fp32", "padding")] + [("bias", 275)]


@pytest.mark.parametrize(("device", "kind", "keys"), on_each_family(DENSE), indirect=["device"])
def test_dense_masks_with_empty_full_and_partial_blocks(device, kind, keys):
    queries, dim = (400, 128) if device == "cuda" else (135, 16)
    inputs = inputs_for(device, queries=queries, keys=keys, kv_heads=1, dim=dim, mask="dense")
    inputs.tensors["attn_mask"] = dense_mask(kind, queries, keys, device)
    assert_accurate(inputs)


def test_an_empty_block_is_never_read(kernel_device):
    inputs = inputs_for(kernel_device, batch=1, queries=64, keys=512, heads=1, mask="dense")
    inputs.tensors["attn_mask"] = (torch.arange(512, device=kernel_device) < 200).repeat(64, 1)
    expected = inputs.run()
    with torch.no_grad():
        inputs.tensors["k"][:, 256:] = inputs.tensors["v"][:, 256:] = NAN
    assert torch.equal(inputs.run(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("kind", ["functions", "dense"])
def test_every_config_of_the_cards_own_family(kind, dim):
    shape = {"queries": 600, "keys": 720, "dim": dim}
    for pass_ in ("forward", "backward"):
        inputs = inputs_for("cuda", pass_, mask="dense", **shape)
        if kind == "functions":
            inputs = flex_inputs("cuda", SCORE_MODS["table"], MASK_MODS["prefix"], pass_=pass_, **shape)
        with recorded() as ran:
            assert_accurate(inputs)
        default, *others = all_candidates(ran[-1].call.problem, device_of(ran[-1].device))
        for other in (one for one in others if one.kernel is default.kernel):
            with using(Policy({pass_: other.choice}, poison=True)):
                assert_accurate(inputs)


@pytest.mark.gpu
def test_new_lengths_numbers_and_values_compile_nothing():
    def run(length, factor):
        inputs = flex_inputs(
            "cuda",
            lambda t, s, b, h, q, k: s * factor + t[TABLE][h, (q - k).clamp(-16, 16) + 16],
            lambda t, b, h, q, k: (q - k).abs() < length // 3,
            queries=length,
        )
        inputs.tensors[TABLE].detach().mul_(factor)
        assert_accurate(inputs)
        return len(compiler._binaries)

    assert run(400, 0.5) == run(777, 0.25) == run(2048, 2.0)


@pytest.mark.gpu
def test_a_sparse_pattern_over_128k_tokens_trains_in_linear_memory():
    length, rows = 2**17, torch.arange(1024, device="cuda", dtype=torch.int32)
    indices = torch.stack([rows, rows - 1], -1)[None, None]
    lists = (rows > 0).int()[None, None] + 1, indices.clamp(min=0), None, None
    mask = BlockMask.from_kv_blocks(*lists, 128, lambda b, h, q, k: (q >= k) & (q - k < 100), (length, length), False)
    q, k, v = (randn("cuda", 1, 2, length, 64, grad=True) for _ in range(3))
    table = torch.randn(100, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = flashtune.flex_attention(q, k, v, lambda s, b, h, q, k: s + table[q - k], mask)
    out.backward(out.detach())
    assert torch.cuda.max_memory_allocated() - before < 10 * q.nbytes
    scores = q[0, :, -1:].double() @ k[0, :, -100:].double().mT / 8 + table.flip(0)
    torch.testing.assert_close(out[0, :, -1:].double(), scores.softmax(-1) @ v[0, :, -100:].double(), atol=0.02, rtol=0)
    assert table.grad.isfinite().all() and table.grad.any()


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_tensors_and_its_block_mask():
    inputs = flex_inputs("cuda", SCORE_MODS["table"], MASK_MODS["documents"], queries=500)

    def step():
        return torch.autograd.grad(inputs.run(), list(inputs.leaves.values()), inputs.d_out)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    inputs.tensors[TABLE].detach().neg_()
    inputs.tensors["kv_num_blocks"].clamp_(max=1)
    graph.replay()
    torch.testing.assert_close(replayed, step(), atol=0.02, rtol=0.02)
