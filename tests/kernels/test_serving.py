"""A serving engine's step: mixed batches over pages, drafts, `out`, and results that do not depend on the batch."""

import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from support import NAN, assert_accurate, inputs_for, problem, randn, recorded

import flashtune
from flashtune import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flashtune.core.problem import step_sizes
from flashtune.measure.accuracy import Checker
from flashtune.measure.inputs import make_inputs
from flashtune.runtime.passes import Policy, using

ON_GPU = torch.cuda.is_available()
MIX = [(1, 300), (70, 100), (0, 50), (3, 0), (8, 133), (9, 70), (1, 1)]
SMALL = [(1, 20), (9, 30)]


def ints(device, values):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def step_inputs(device, lengths, spare_rows=0, seed=0, **features):
    """Of sequences with these queries and keys. What no sequence uses holds NaN, or a page number out of range."""
    step = tuple((1, queries, keys) for queries, keys in [*lengths, (spare_rows, 0)])
    features = {"heads": 4, "kv_heads": 1, "causal": True, "page_size": 16} | features
    wanted = problem("forward", varlen=True, step=step, **step_sizes(step) | features)
    inputs = make_inputs(replace(wanted, queries=max(wanted.queries, 1), keys=max(wanted.keys, 1)), device, seed=seed)
    tensors, size = inputs.tensors, wanted.page_size
    tensors["cu_seqlens_q"][-1] -= spare_rows
    inputs.q_lengths[-1] = 0
    checker, positions = Checker(inputs), torch.arange(tensors["block_table"].shape[1] * size, device=device)
    if "sinks" in tensors and spare_rows:
        checker.expected["lse"][:, -spare_rows:] = tensors["sinks"][:, None]
    for table, queries, keys in zip(tensors["block_table"], inputs.q_lengths, inputs.k_lengths, strict=True):
        first = max(keys - queries - wanted.window[0], 0) if wanted.window[0] >= 0 else 0
        unused = positions[(positions < first) | (positions >= keys)]
        for cache in (tensors["k"], tensors["v"]):
            cache.view(torch.uint8)[table[unused // size].long(), unused % size] = 255
        table[: first // size], table[-(-keys // size) :] = 2**30, -1
    return inputs, checker


def assert_right(checker, skip=()):
    assert checker.refusal(checker.flashtune_results(), skip) is None


@pytest.mark.parametrize(
    "features",
    [
        {"spare_rows": 3},
        {"page_size": 1, "dim": 128},
        {"page_size": 24, "window": (40, -1), "sinks": True, "dim": 80},
        {"fp8_cache": True, "page_size": 8, "dtype": "float16", "softcap": 5.0},
        {"heads": 6, "kv_heads": 2, "alibi": True, "causal": False, "page_size": 128},
        {"heads": 16, "alibi": True, "sinks": True, "dim": 128},
        {"window": (17, -1), "dim": 128},
    ],
    ids=str,
)
def test_a_mixed_step(device, features):
    assert_right(step_inputs(device, MIX, **features)[1])


@pytest.mark.gpu
def test_steps_back_to_back_each_see_the_last_ones_output():
    """Prefill and decoding run side by side, so nothing but the kernels' own waits orders one step after another."""
    inputs = step_inputs("cuda", [(700, 3000), *[(1, 6000)] * 40, (40, 500)], heads=16, kv_heads=4, dim=128)[0]

    def chain(between):
        q = first = inputs.tensors["q"]
        for _ in range(20):
            q = inputs.tensors["q"] = inputs.run(softmax_scale=4.0)
            between()
        inputs.tensors["q"] = first
        return q

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(10**7)  # so that the launches queue up
    assert torch.equal(chain(lambda: None), expected) and expected.isfinite().all()


def draw_features(draw):
    return {
        "page_size": draw.choice([1, 1, 3, 16, 16, 48, 64, 256]),
        "window": draw.choice([(-1, -1), (-1, -1), (draw.randint(0, 200), -1)]),
        "fp8_cache": draw.random() < 0.3,
        "heads": draw.choice([2, 8, 14]),
        "kv_heads": 2,
        "dim": draw.choice([64, 128]),
    }


def draw_lengths(draw, count):
    longest = 1500 if ON_GPU else 150
    queries = (draw.choice([0, 1, 1, 1, draw.randint(2, 12), draw.randint(1, longest // 2)]) for _ in range(count))
    return [(one, draw.choice([0, one, one + draw.randint(0, longest), longest])) for one in queries]


@pytest.mark.parametrize("seed", range(12 if ON_GPU else 5))
def test_random_steps(device, seed):
    draw = random.Random(seed)
    features = draw_features(draw)
    for _ in range(8 if ON_GPU else 1):
        lengths = [(1, 9), *draw_lengths(draw, draw.randint(0, 40 if ON_GPU else 5))]
        inputs, checker = step_inputs(device, draw.sample(lengths, len(lengths)), draw.choice([0, 5]), **features)
        inputs.extra["deterministic"] = draw.random() < 0.3
        assert_right(checker)


@pytest.mark.parametrize("seed", range(8 if ON_GPU else 3))
def test_random_drafts(device, seed):
    draw = random.Random(seed)
    features, queries = draw_features(draw), draw.choice([2, 7, 16, 64 if ON_GPU else 21])
    lengths = [draw.choice([queries, queries - 1, draw.randint(queries, 300)]) for _ in range(3)]
    features |= {"page_size": draw.choice([0, features["page_size"]]), "causal": draw.random() < 0.5, "draft": True}
    assert_accurate(inputs_for(device, "decode", batch=3, queries=queries, keys=300, lengths=lengths, **features))


def test_a_draft_token_sees_the_prefix_and_its_ancestors(device):
    q, k = torch.zeros(1, 3, 1, 16, device=device).half(), randn(device, 1, 8, 1, 16).half()
    v = torch.arange(8.0, device=device).half()[None, :, None, None].repeat(1, 1, 1, 16)
    tree = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 0, 1]], device=device).bool()
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=5, draft_mask=tree)
    assert out[0, :, 0, 0].tolist() == [1, 1.5, 1.75]


@pytest.mark.parametrize(
    ("parents", "left", "causal", "appended"),
    [([-1, 0, 0, 1, 2, 2, 5], 15, True, 7), ([-1, 0, 0, 2, 3, 1, 4], 1, True, 9), ([3, 0, 3, -1, 2], -1, False, 5)],
)
@pytest.mark.parametrize("heads", [2, pytest.param(8, marks=pytest.mark.gpu)])
def test_a_tree_is_as_if_each_branch_were_decoded_alone(device, monkeypatch, heads, parents, left, causal, appended):
    """Under a window, ALiBi and the rotary embedding. The last tree lists some children before their parents."""
    count, angles = len(parents), torch.rand(128, 16, device=device) * 6
    q, new, caches = (
        randn(device, 1, count, heads, 64),
        randn(device, 1, appended, 1, 64),
        randn(device, 2, 1, 128, 1, 64),
    )
    turns, slopes = (angles.cos(), angles.sin()), torch.linspace(0.1, 0.5, heads, device=device)
    given = new, new, *turns, ints(device, [90 - appended])
    branches, tree = [[token] for token in range(count)], torch.zeros(count, count, dtype=torch.bool, device=device)
    for token, branch in enumerate(branches):
        while parents[branch[0]] >= 0:
            branch.insert(0, parents[branch[0]])
        tree[token, branch] = True
    options = {"window_size": (left, -1), "alibi_slopes": slopes}
    out = flash_attn_with_kvcache(q, *caches.clone(), *given, causal=causal, draft_mask=tree, **options).cpu()

    monkeypatch.setattr("flashtune.runtime.passes.uses_kernels", lambda q: False)
    q, new, caches, options["alibi_slopes"], *rest = (x.cpu() for x in (q, new, caches, slopes, *given[2:]))
    with using(Policy()):
        for token, branch in enumerate(branches):
            chain = [*range(appended - count), *(appended - count + one for one in branch)]
            queries, keys = q[:, [token] * len(chain)], new[:, chain]
            alone = flash_attn_with_kvcache(queries, *caches.clone(), keys, keys, *rest, causal=True, **options)
            torch.testing.assert_close(out[:, token], alone[:, -1], atol=2e-2, rtol=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
def test_one_graph_follows_the_lengths_and_the_mix(kernel_device, seed):
    draw, graph = random.Random(seed), torch.cuda.CUDAGraph()
    features = draw_features(draw) | {"queries": 750, "keys": 2250}
    steps = [[(1, 9), *draw_lengths(draw, 11)] for _ in range(5)]
    rows = max(sum(queries for queries, _ in step) for step in steps)
    posed = [step_inputs("cuda", step, rows - sum(queries for queries, _ in step), **features) for step in steps]
    static = replace(posed[0][0], tensors={name: tensor.clone() for name, tensor in posed[0][0].tensors.items()})
    out = static.run()
    with torch.cuda.graph(graph):
        static.run(out=out)
    for inputs, checker in posed:
        for name, tensor in inputs.tensors.items():
            static.tensors[name].copy_(tensor)
        out.fill_(NAN)
        graph.replay()
        assert checker.refusal({"out": out}) is None


def test_a_step_decodes_its_short_sequences(kernel_device):
    function, tensors, options = step_inputs(kernel_device, MIX)[0].public_call()
    passes = flashtune.explain(function, *tensors, **options).passes
    assert list(passes) == ["forward", "decode"] and " 8x8:304x4/1x64 " in passes["decode"].problem


def test_cu_seqlens_k_may_give_the_lengths_of_paged_sequences(device):
    inputs, checker = step_inputs(device, SMALL)
    del inputs.tensors["cache_seqlens"]
    inputs.tensors["cu_seqlens_k"] = ints(device, [0, *accumulate(inputs.k_lengths)])
    assert_right(checker)


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cache_seqlens", "block_table"])
@pytest.mark.parametrize("page_size", [1, 16])
def test_no_wrong_number_writes_outside(device, name, page_size):
    inputs = inputs_for(device, "forward", 4, 40, 48, 4, 1, varlen=True, causal=True, page_size=page_size)
    wrong = inputs.tensors[name].view(-1)
    wrong[:4] = ints(device, [2**31 - 1, -(2**31), 10**6, -1])
    out = torch.stack([inputs.tensors["q"] * 0] * 3)
    inputs.run(out=out[1])
    assert out[1].isnan().any() and not out[0].any() and not out[2].any()


@pytest.mark.parametrize("pass_", ["backward", "decode"])
def test_seqused_k_shortens_packed_sequences(device, pass_):
    inputs = inputs_for(device, pass_, 3, 4 if pass_ == "decode" else 90, 150, varlen=True, causal=True)
    room, inputs.k_lengths = inputs.k_lengths, [70, 0, inputs.k_lengths[2]]
    inputs.tensors["cache_seqlens"] = ints(device, inputs.k_lengths)
    checker = Checker(inputs)
    with torch.no_grad():
        inputs.tensors["k"][70 : room[0] + room[1]] = inputs.tensors["v"][70 : room[0] + room[1]] = NAN
    assert_right(checker)


def test_left_padding_over_pages(device):
    for queries in (2, 140):
        inputs = inputs_for(device, "decode", 2, queries, 200, causal=True, page_size=16, lengths=[200, 170])
        inputs.tensors["cache_leftpad"] = ints(device, [5, 37])
        checker = Checker(inputs)
        inputs.tensors["v"][inputs.tensors["block_table"][1, 2], :5] = NAN
        assert_right(checker)


@pytest.mark.parametrize("varlen", [False, True])
def test_fp8_keys_need_no_cache(device, varlen):
    inputs = inputs_for(device, "forward", queries=70, causal=True, fp8_cache=True, varlen=varlen)
    inputs.tensors.pop("cache_seqlens", None)
    assert_accurate(inputs)
    inputs.tensors["q"].requires_grad_()
    with torch.autocast(device, torch.bfloat16), pytest.raises(RuntimeError, match=r"no backward pass .* FP8"):
        inputs.run().sum().backward()


@pytest.mark.parametrize("feature", [{"mask": "keys"}, {"mask": "dense"}, {"dropout": 0.25}], ids=str)
def test_fp8_keys_with_a_mask_or_dropout_are_a_problem_like_any_other(kernel_device, feature):
    inputs = inputs_for(kernel_device, "forward", queries=70, fp8_cache=True, **feature)
    inputs.tensors.pop("cache_seqlens", None)
    assert inputs.problem.refusal() is None
    assert_accurate(inputs)


@pytest.mark.parametrize("layout", ["contiguous", "strided", "q itself"])
@pytest.mark.parametrize("varlen", [False, True])
def test_out_is_filled_and_returned(device, layout, varlen):
    inputs = step_inputs(device, SMALL)[0] if varlen else inputs_for(device, "decode", queries=2, keys=40)
    expected, q = inputs.run(), inputs.tensors["q"]
    out = {"contiguous": torch.full_like(q, NAN), "strided": torch.stack([q, q], -1)[..., 0], "q itself": q}[layout]
    version = out._version
    assert inputs.run(out=out) is out and torch.equal(out, expected) and out._version > version


def test_out_takes_no_allocation_and_compiles_whole(cpu_path):
    inputs = step_inputs("cuda" if ON_GPU else "cpu", SMALL)[0]
    (function, tensors, options), expected = inputs.public_call(), inputs.run()
    outs = torch.full((2, *expected.shape), NAN, dtype=expected.dtype, device=expected.device)
    with recorded() as ran:
        inputs.run(out=outs[0])
    torch.compile(function, fullgraph=True, backend="aot_eager")(*tensors, **options, out=outs[1])
    assert "out" not in ran[0].results and (outs == expected).all()


def test_bad_arguments_are_named():
    q, cu = randn("cpu", 4, 2, 16), ints("cpu", [0, 4])
    varlen, cached = (q, q, q, cu, cu, 4, 4), (q[None], q[None], q[None])
    for function, arguments, keywords, words in [
        (flash_attn_varlen_func, varlen, {"out": q[:3].clone()}, r"out has shape \(3, 2, 16\) on cpu; expected \(4"),
        (flash_attn_varlen_func, varlen, {"out": q[:1]}, "out has shape"),
        (flash_attn_varlen_func, varlen, {"out": q.float()}, "out has dtype torch.float32"),
        (flash_attn_varlen_func, varlen, {"out": q.clone().requires_grad_()}, "out= has no gradient"),
        (flash_attn_varlen_func, varlen, {"out": 3}, "out must be a torch.Tensor"),
        (flash_attn_varlen_func, varlen, {"seqused_k": cu}, r"seqused_k has shape \(2,\)"),
        (flash_attn_varlen_func, varlen, {"seqused_k": cu[1:].long()}, "seqused_k has dtype"),
        (flash_attn_varlen_func, varlen, {"k_descale": torch.ones(1)}, "k_descale is for .* but k has dtype"),
        (flash_attn_varlen_func, (q, q, q, cu, None, 4, 4), {"seqused_k": cu[1:]}, "cu_seqlens_k may be None only"),
        (flash_attn_with_kvcache, cached, {"draft_mask": torch.ones(1, 4, 4)}, "draft_mask has dtype"),
        (flash_attn_with_kvcache, cached, {"draft_mask": torch.ones(1, 4, 5).bool()}, "draft_mask has shape"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            function(*arguments, **keywords)


@pytest.mark.parametrize("own", [(1, 700), (5, 130), (12, 400)])
def test_a_deterministic_step_gives_a_sequence_the_same_bits_in_any_company(device, own):
    crowd = [(1, 260), (70, 90), own, (2, 900), *[(1, 3000)] * (200 * ON_GPU)]
    dtype = "bfloat16" if ON_GPU else "float32"
    inputs = step_inputs(device, crowd, heads=2, dtype=dtype)[0]
    q, k, v, cu, used, table = (inputs.tensors[n] for n in [*"qkv", "cu_seqlens_q", "cache_seqlens", "block_table"])
    results = []
    for first, end in ((0, len(crowd)), (2, 3), (2, 4)):
        rows, longest = q[cu[first] : cu[end]], max(queries for queries, _ in crowd[first:end])
        pages = table[first:end, : -(-int(used[first:end].max()) // 16)]
        options = {"causal": True, "deterministic": True, "block_table": pages, "seqused_k": used[first:end]}
        out, lse = flash_attn_varlen_func(
            rows, k, v, cu[first : end + 1] - cu[first], None, longest, 0, **options, return_lse=True
        )
        at = slice(int(cu[2] - cu[first]), int(cu[3] - cu[first]))
        results.append((out[at], lse[:, at]))
    assert all(torch.equal(a, b) for result in results for a, b in zip(result, results[0], strict=True))


@pytest.mark.parametrize("splits", [1, 3, 1000])
def test_a_fixed_num_splits_does_so_for_a_cache(device, splits):
    lengths = [333, 700, 20, *[900] * (100 * ON_GPU)]
    inputs = inputs_for(device, "decode", len(lengths), 2, 900, 2, 1, lengths=lengths)
    (q, k, v), options = (inputs.tensors[name] for name in "qkv"), {"num_splits": splits, "return_lse": True}
    together = inputs.run(**options)
    alone = flash_attn_with_kvcache(q[1:2], k[1:2, :700], v[1:2, :700], cache_seqlens=ints(device, [700]), **options)
    assert all(torch.equal(part, whole[1:2]) for part, whole in zip(alone, together, strict=True))


@pytest.mark.parametrize("queries", [3, 150])
def test_deterministic_does_so_for_a_plain_batch(device, queries):
    q, k = (randn(device, 300 if ON_GPU else 3, length, 2, 64) for length in (queries, 2048 if ON_GPU else 300))
    options = {"deterministic": True, "return_lse": True}
    together, alone = flash_attn_func(q, k, k, **options), flash_attn_func(q[1:2], k[1:2], k[1:2], **options)
    assert all(torch.equal(part, whole[1:2]) for part, whole in zip(alone, together, strict=True))
