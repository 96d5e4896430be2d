"""Top-k attention and its indexer, under every strategy, against attention with a dense mask."""

import os
import random
from dataclasses import replace

import pytest
import torch
from support import NAN, problem, recorded

from flashtune.core.kernel import Choice
from flashtune.hardware.cards import CARDS
from flashtune.kernels.portable.topk import forward_by_keys, indexer_plan, lists
from flashtune.kernels.registry import kernels_for
from flashtune.measure.accuracy import Checker, IndexChecker
from flashtune.measure.inputs import make_inputs, raise_scores
from flashtune.measure.topk import named_keys
from flashtune.runtime import dispatch, passes
from flashtune.runtime.describe import call_of

WHERE = "cuda" if torch.cuda.is_available() else "cpu"
VARIANTS = int(os.environ.get("FLASHTUNE_TEST_VARIANTS", 8))
PAIRS = [("gather", "gather"), ("union", "union"), ("by_keys", "by_keys"), ("union", "two_sweeps")]

LATENT = {"pass_": "forward", "kv_heads": 1, "dim": 576, "v_dim": 512, "k_is_v": True, "topk": 2048}
FOURS = {"heads": 24, "kv_heads": 2, "dim": 256, "queries": 2**17, "topk": 512, "topk_block": 4}


@pytest.fixture
def card(monkeypatch):
    """In the interpreter, configs are those of an H100, which has the most of them."""
    if WHERE == "cpu":
        monkeypatch.setattr(dispatch, "device_of", lambda where: replace(CARDS["h100"].device, sms=4))
    return dispatch.device_of(torch.device(WHERE, 0))


def choices(wanted, card, strategy=None):
    kernel = kernels_for(card, wanted.operation)[-1]
    configs = kernel.configs(wanted, card)
    fitting = [config for config in configs if strategy in (None, getattr(config, "strategy", None))]
    return [Choice.of(kernel, config) for config in fitting or configs]


def forcing(wanted, card, forward, backward, draw=None):
    pick = draw.choice if draw else lambda found: found[0]
    shapes = {wanted.in_pass("forward"): forward, wanted: backward}
    forced = {shape.operation: pick(choices(shape, card, strategy)) for shape, strategy in shapes.items()}
    print(wanted, *forced.values(), sep="; ")
    return passes.using(passes.Policy(forced=forced, poison=True))


def disorder(inputs, draw):
    """Puts the indices in any order, with bad ones among them, and empties some rows."""
    indices = inputs.tensors["indices"].to(draw.choice([torch.int32, torch.int64]))
    units = -(-inputs.problem.keys // inputs.problem.topk_block)
    limits = torch.iinfo(indices.dtype)
    bad = indices.new_tensor([-1, -7, units, units + 3, limits.min, limits.max, limits.max // 2 + 2])
    holes = (torch.rand(indices.shape, device=WHERE) < 0.2) | (torch.rand(*indices.shape[:-1], 1, device=WHERE) < 0.1)
    indices = indices.where(~holes, bad[torch.randint(len(bad), indices.shape, device=WHERE)])
    inputs.tensors["indices"] = indices.gather(-1, torch.rand(indices.shape, device=WHERE).argsort(-1))


def poison_unseen_keys(inputs):
    wanted = inputs.problem
    seen = named_keys(wanted, inputs.tensors["indices"])
    seen = seen.tril(wanted.first_position) if wanted.causal else seen
    unseen = ~seen.any(2).expand(-1, wanted.heads, -1)[:, :: wanted.group].mT
    for name in "kv":
        inputs.tensors[name].data[unseen] = NAN


def assert_accurate_with_nan(inputs, d_lse=None):
    checker = Checker(inputs, d_lse)
    poison_unseen_keys(inputs)
    refusal = checker.refusal(checker.flashtune_results(), skip=("d_sinks",) * (inputs.problem.dtype == "float32"))
    assert refusal is None, f"{inputs.problem}: {refusal}"


def draw_inputs(draw, blocks=(1, 1, 3, 4, 16, 50, 160)):
    """The rule compares largest errors, and those of a handful of fp32 values are a matter of luck."""
    dtype = draw.choice(["bfloat16", "float16", "float32"])
    kv_heads, block = draw.choice([1, 2]), draw.choice(blocks)
    dim, v_dim = draw.choice([(16, 16), (40, 24), (64, 64), (192, 128)])
    wanted = problem(
        batch=draw.choice([1, 2]) if kv_heads == 1 else 1,
        queries=13 if dtype == "float32" else draw.choice([1, 7, 13]),
        keys=draw.choice([70, 333] if dtype == "float32" else [5, 70, 333]),
        heads=kv_heads * draw.choice([1, 3, 12]),
        kv_heads=kv_heads,
        dim=dim,
        v_dim=v_dim,
        dtype=dtype,
        causal=draw.random() < 0.6,
        sinks=draw.random() < 0.3,
        topk=draw.choice([1, 5, 70]) if block < 16 else draw.choice([1, 3]),
        topk_block=block,
        topk_per_head=kv_heads > 1 and draw.random() < 0.5,
        k_is_v=dim == v_dim and draw.random() < 0.4,
    )
    # Drawn without the causal rule, some indices lie past a query's position.
    inputs = make_inputs(replace(wanted, causal=draw.random() < 0.5), WHERE, spread=draw.choice([1.0, 4.0]))
    inputs.problem = wanted
    inputs.extra = draw.choice([{}, {}, {"softmax_scale": -0.2}])
    disorder(inputs, draw)
    d_lse = torch.randn(wanted.batch, wanted.heads, wanted.queries, device=WHERE)
    return inputs, draw.choice([None, d_lse])


@pytest.mark.parametrize("seed", range(2 * VARIANTS))
def test_random_calls_are_accurate_under_every_strategy(seed, card):
    draw = random.Random(seed)
    inputs, d_lse = draw_inputs(draw, (32, 50, 160)) if seed % 8 in (2, 3) else draw_inputs(draw)  # large blocks
    with forcing(inputs.problem, card, *PAIRS[seed % len(PAIRS)], draw):
        assert_accurate_with_nan(inputs, d_lse)


@pytest.mark.parametrize("seed", range(4 * VARIANTS))
def test_random_calls_are_accurate_on_the_cpu_path(seed, cpu_path, monkeypatch):
    monkeypatch.setitem(globals(), "WHERE", "cpu")
    monkeypatch.setattr("flashtune.cpu.topk._ELEMENTS_IN_A_BLOCK", 2**14)
    with passes.using(passes.Policy(poison=True)):
        assert_accurate_with_nan(*draw_inputs(random.Random(seed)))


@pytest.mark.parametrize(("forward", "backward"), PAIRS)
@pytest.mark.parametrize("dims", [(576, 512), (512, 512)], ids=str)
def test_a_latent_is_read_as_keys_and_values(dims, forward, backward, card):
    wanted = problem(batch=1, queries=3, keys=40, heads=4, kv_heads=1, dim=dims[0], v_dim=dims[1], topk=9, k_is_v=True)
    with forcing(wanted, card, forward, backward):
        assert_accurate_with_nan(make_inputs(wanted, WHERE))


def test_a_latent_in_fp32_is_accurate(card):
    wanted = problem("backward", 1, 2, 20, 6, 1, 576, 512, topk=17, k_is_v=True, dtype="float32")
    with forcing(wanted, card, "gather", "two_sweeps"):
        assert_accurate_with_nan(make_inputs(wanted, WHERE))


def test_a_group_of_heads_may_fill_several_tiles_and_keys_several_splits(card):
    for heads, topk in ((150, 20), (2, 600)):
        wanted = problem(batch=1, queries=1, keys=700, heads=heads, kv_heads=1, dim=16, topk=topk, sinks=True)
        with forcing(wanted, card, "gather", "gather"):
            assert_accurate_with_nan(make_inputs(wanted, WHERE))


@pytest.mark.parametrize("strategy", ["by_keys", "two_sweeps"])
def test_the_lists_of_a_tile_of_keys_may_be_cut_into_spans(strategy, card, monkeypatch):
    monkeypatch.setattr(lists, "ROWS_OF_A_LIST", 1)
    monkeypatch.setattr(forward_by_keys, "BAND_BYTES", 512 * 32)  # one span
    wanted = problem(batch=1, queries=530, keys=60, heads=1, dim=16, topk=1, topk_block=32)
    with forcing(wanted, card, "by_keys", strategy):
        assert_accurate_with_nan(make_inputs(wanted, WHERE))


@pytest.mark.parametrize(("forward", "backward"), PAIRS)
def test_one_hot_rows_are_accurate(forward, backward, card):
    wanted = problem(batch=1, queries=5, keys=90, heads=4, kv_heads=1, dim=32, topk=80)
    inputs = make_inputs(wanted, WHERE)
    raise_scores(inputs, (torch.arange(90, device=WHERE) == 77) * 25.0)
    with forcing(wanted, card, forward, backward):
        assert_accurate_with_nan(inputs)


def assert_accurate_under_a_mask(family, seed):
    draw, card = random.Random(seed), dispatch.device_of(torch.device(WHERE, 0))
    more = {"causal": bool(seed), "sinks": bool(seed), "topk_block": 1 + 2 * seed}
    inputs = make_inputs(problem(batch=2, queries=21, keys=75, kv_heads=1, topk=9, **more), WHERE)
    disorder(inputs, draw)
    forced = {}
    for shape in (inputs.problem.in_pass("forward"), inputs.problem):
        kernel = next(kernel for kernel in kernels_for(card, shape.operation) if kernel.configs(shape, card))
        assert kernel.family == family
        forced[shape.operation] = Choice.of(kernel, kernel.configs(shape, card)[0])
    with passes.using(passes.Policy(forced=forced, poison=True)):
        assert_accurate_with_nan(inputs, torch.randn(2, 2, 21, device=WHERE))


@pytest.mark.parametrize("seed", range(2))
def test_the_ampere_kernels_are_accurate_under_a_mask_of_the_indices(seed, older_card):
    assert_accurate_under_a_mask("ampere", seed)


@pytest.mark.parametrize("seed", range(2))
def test_the_hopper_kernels_are_accurate_under_a_mask_of_the_indices(seed, hopper_device):
    assert_accurate_under_a_mask("hopper", seed)


@pytest.mark.parametrize(
    "features",
    [
        {"pass_": "backward", "batch": 2, "queries": 3, "heads": 4, "causal": True, "sinks": True, "topk": 70},
        {"dim": 512, "batch": 1, "queries": 20, "heads": 66, "causal": True, "topk": 4, "topk_block": 7, "keys": 26},
        {"batch": 1, "queries": 1, "keys": 700, "heads": 4, "kv_heads": 2, "topk": 600, "dtype": "float16"},
    ],
    ids=str,
)
def test_the_hopper_mla_kernel_takes_each_querys_keys_as_pages(features, hopper_device):
    latent = {"pass_": "forward", "keys": 90, "kv_heads": 1, "dim": 576, "v_dim": 512, "k_is_v": True}
    inputs = make_inputs(problem(**latent | features), WHERE)
    disorder(inputs, random.Random(0))
    with recorded() as ran:
        assert_accurate_with_nan(inputs)
    assert ran[0].kernel == "hopper.paged_topk"


@pytest.mark.parametrize(
    "features",
    [
        {"batch": 2, "queries": 19, "heads": 8, "causal": True, "sinks": True, "topk": 30, "keys": 150},
        {"dim": 512, "queries": 5, "heads": 70, "causal": True, "topk": 12, "topk_block": 7, "dtype": "float16"},
        {"queries": 9, "heads": 24, "kv_heads": 2, "topk": 2, "topk_block": 64, "topk_per_head": True, "keys": 200},
        {"queries": 40, "heads": 1, "topk": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("holds_v", [False, True])
def test_the_hopper_latent_kernels_are_accurate(features, holds_v, hopper_device, monkeypatch):
    latent = {"batch": 1, "keys": 90, "kv_heads": 1, "dim": 576, "v_dim": 512, "k_is_v": True}
    inputs, held = make_inputs(wanted := problem(**latent | features), WHERE), []
    disorder(inputs, random.Random(0))
    if holds_v:
        public_call = type(inputs).public_call
        monkeypatch.setattr(type(inputs), "public_call", lambda own: held.append(public_call(own)) or held[-1])
    card, forced = dispatch.device_of(torch.device(WHERE, 0)), {}
    for shape in (wanted.in_pass("forward"), wanted):
        (kernel,) = (kernel for kernel in kernels_for(card, shape.operation) if "latent" in kernel.name)
        forced[shape.operation] = Choice.of(kernel, *kernel.configs(shape, card))
    with passes.using(passes.Policy(forced=forced, poison=True)), recorded() as ran:
        assert_accurate_with_nan(inputs, torch.randn(wanted.batch, wanted.heads, wanted.queries, device=WHERE))
    assert ("d_v" in ran[-1].results) == (holds_v and wanted.head_dim == 576)


@pytest.mark.parametrize(
    ("shape", "kernel", "strategy"),
    [
        (LATENT | {"heads": 8, "queries": 8192}, "hopper.latent_forward", "union"),
        (LATENT | {"heads": 8, "queries": 4096, "keys": 65536}, "hopper.paged_topk", None),
        (FOURS | {"pass_": "forward"}, "portable.topk_forward", "gather"),
        (FOURS | {"pass_": "backward"}, "portable.topk_backward", "two_sweeps"),
    ],
    ids=str,
)
def test_the_default_strategy_follows_the_share_of_keys_that_are_named(shape, kernel, strategy):
    wanted, card = problem(batch=1, causal=True, **shape), CARDS["h100"].device
    kernels = dispatch.in_default_order(kernels_for(card, wanted.operation), wanted, card)
    chosen, config = next((one, config) for one in kernels for config in one.configs(wanted, card))
    assert (chosen.name, getattr(config, "strategy", None)) == (kernel, strategy)


def test_a_deterministic_backward_pass_has_no_atomic_addition(card):
    wanted = problem(batch=1, queries=4096, heads=16, kv_heads=1, topk=4, topk_block=128, deterministic=True)
    kernel = kernels_for(card, wanted.operation)[-1]
    for config in kernel.configs(wanted, card):
        names = [launch.function.__name__ for launch in kernel.plan(call_of(wanted), config, card).launches]
        assert config.strategy == "two_sweeps" and "round_kernel" not in names


def draw_indexer_inputs(draw, where):
    per_head = draw.random() < 0.5
    causal, topk = draw.random() < 0.7, draw.choice([2, 5, 40])
    wanted = problem(
        "forward",
        batch=draw.choice([1, 2]),
        queries=draw.choice([1, 6]),
        keys=draw.choice([3, 70, 300]),
        heads=draw.choice([1, 3] if per_head else [1, 3, 40]),
        kv_heads=1,
        dim=draw.choice([16, 40]),
        dtype=draw.choice(["bfloat16", "float16", "float32"]),
        causal=causal,
        topk=topk,
        indexer=True,
        k_is_v=True,
        topk_per_head=per_head,
        topk_block=draw.choice([1, 3, 16, 100]) if per_head else 1,
        local_blocks=draw.choice([0, 1, 2]) if per_head else 0,
        compress_ratio=draw.choice([1, 4]) if causal else 1,
    )
    inputs = make_inputs(wanted, where)
    if draw.random() < 0.4:
        ends = torch.randint(-9, wanted.keys + 9, (wanted.batch, wanted.queries, 2), device=where).int()
        inputs.tensors["key_range"] = ends.where(torch.rand_like(ends[..., :1].float()) < 0.2, ends.sort().values)
        inputs.problem = replace(wanted, causal=False, compress_ratio=1)
    return inputs


@pytest.mark.parametrize("seed", range(2 * VARIANTS))
def test_the_indexer_picks_the_best_keys(seed, card, monkeypatch):
    draw = random.Random(seed)
    inputs = draw_indexer_inputs(draw, WHERE)
    if seed % 2:  # a band for each tile
        monkeypatch.setattr(indexer_plan, "MOST_BAND_BYTES", 1)
    choice, checker = draw.choice(choices(inputs.problem, card)), IndexChecker(inputs)
    with passes.using(passes.Policy(forced={"indexer": choice}, poison=True)):
        assert checker.refusal(checker.flashtune_results()) is None, f"{inputs.problem}; {choice}"


@pytest.mark.parametrize("seed", range(4 * VARIANTS))
def test_the_indexer_picks_the_best_keys_on_the_cpu_path(seed, cpu_path):
    checker = IndexChecker(draw_indexer_inputs(random.Random(seed), "cpu"))
    assert checker.refusal(checker.flashtune_results()) is None


@pytest.mark.parametrize("per_head", [False, True])
def test_ties_go_to_the_lower_index_in_the_kernels_as_on_the_cpu(per_head, monkeypatch):
    """Small integers make every score exact, and most of them equal to others. Zeros come with either sign."""
    more = {"topk_per_head": per_head, "topk_block": 1 + per_head, "indexer": True, "k_is_v": True}
    inputs = make_inputs(problem("forward", 1, 2, 1100, 2, 1, 16, topk=400, causal=True, **more), WHERE)
    for tensor in inputs.tensors.values():
        tensor.mul_(0.6).round_()
    found = inputs.run()
    inputs.tensors = {name: tensor.cpu() for name, tensor in inputs.tensors.items()}
    monkeypatch.setattr(passes, "uses_kernels", lambda q: False)
    with passes.using(passes.Policy()):
        assert torch.equal(found.cpu(), inputs.run())


def test_the_check_of_an_indexer_notices_a_wrong_choice(cpu_path):
    inputs = make_inputs(problem("forward", 1, 9, 50, 2, 1, 16, topk=5, indexer=True, k_is_v=True), "cpu")
    checker, found = IndexChecker(inputs), inputs.run()
    assert "ascending" in checker.refusal({"out": found.flip(-1)})
    assert "number" in checker.refusal({"out": found.where(torch.arange(5) < 4, -1)})
    assert "higher" in checker.refusal({"out": torch.arange(5).expand_as(found)})


def test_the_indexers_memory_does_not_grow_with_the_square_of_the_tokens(card):
    wanted = problem("forward", 1, 131072, None, 64, 1, 128, topk=2048, causal=True, indexer=True, k_is_v=True)
    kernel = kernels_for(card, "indexer")[0]
    assert kernel.plan(call_of(wanted), kernel.configs(wanted, card)[0], card).scratch_bytes <= 4 * 131072 * 2048
