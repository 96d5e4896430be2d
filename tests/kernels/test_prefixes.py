"""Sequences whose block tables name the same pages: the results are right, and the pages are read once."""

import random

import pytest
import torch
from support import NAN, problem

from flashtune.core.plan import Plan
from flashtune.core.problem import step_sizes
from flashtune.measure.accuracy import Checker
from flashtune.measure.inputs import make_inputs
from flashtune.runtime import passes

ON_GPU = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def small_batches_are_searched(monkeypatch):
    monkeypatch.setattr("flashtune.kernels.common.split_kv.SEARCHED", 0)


def paged_inputs(device, lengths, packed=False, **features):
    """`lengths` has each sequence's queries and keys. Unless they are `packed`, all have the first one's queries."""
    features = {"heads": 4, "kv_heads": 1, "causal": True, "page_size": 16} | features
    step = tuple((1, *pair) for pair in lengths)
    if packed:
        return make_inputs(problem("forward", varlen=True, step=step, **step_sizes(step) | features), device)
    wanted = problem("decode", **step_sizes(step) | {"queries": lengths[0][0]} | features)
    return make_inputs(wanted, device, [keys for _, keys in lengths])


def copy_prefixes(inputs, parents):
    """`parents` says for some sequences whose pages they take, and for how many keys."""
    table, size = inputs.tensors["block_table"], inputs.problem.page_size
    for child, (parent, keys) in parents.items():
        table[child, : keys // size] = table[parent, : keys // size]
    for name in {"k_descale", "v_descale"} & inputs.tensors.keys():
        inputs.tensors[name][:] = inputs.tensors[name][0].clone()


def assert_right(inputs):
    checker = Checker(inputs)
    assert checker.refusal(checker.flashtune_results()) is None


NESTED = {0: (3, 128), 2: (3, 256), 4: (0, 384), 5: (3, 300), 6: (2, 400)}
KEYS = [400, 300, 420, 310, 390, 305, 417]


@pytest.mark.parametrize(
    ("queries", "features"),
    [
        (1, {}),
        (1, {"heads": 14, "kv_heads": 2, "page_size": 1, "dim": 128, "sinks": True, "softcap": 5.0}),
        (2, {"heads": 16, "page_size": 24, "window": (280, -1), "alibi": True}),
        (1, {"fp8_cache": True, "dim": 128, "kv_heads": 2, "dtype": "float16"}),
        (3, {"draft": True, "window": (300, -1), "heads": 2}),
        (1, {"heads": 8, "dim": 576, "v_dim": 512, "page_size": 64}),
        (1, {"dim": 256, "page_size": 256}),
    ],
    ids=str,
)
def test_nested_prefixes(device, queries, features):
    inputs = paged_inputs(device, [(queries, keys) for keys in KEYS], **features)
    copy_prefixes(inputs, NESTED)
    assert_right(inputs)


def test_each_shared_key_is_read_once_for_a_tile_of_tokens(kernel_device, monkeypatch):
    inputs, plans, buffers = paged_inputs(kernel_device, [(1, 700)] * 6, heads=2), [], []
    copy_prefixes(inputs, {1: (4, 256), 3: (4, 640), 5: (1, 512)})
    add, allocate = Plan.add, passes.allocate
    monkeypatch.setattr(Plan, "add", lambda plan, *more, **named: plans.append(plan) or add(plan, *more, **named))
    monkeypatch.setattr(passes, "allocate", lambda *both: buffers.extend(allocate(*both)) or buffers)
    inputs.run()
    _, _, splits, own_begins, *_ = plans[-1].launches[0].arguments

    def read(pointer):
        return buffers[-1][pointer.view.offset :].view(torch.int32)[:6].tolist()

    assert read(own_begins.base) == [0, 512, 0, 640, 640, 512]
    assert sum(read(splits.sharing.led)) * splits.block.value == 256 + 256 + 384


def random_tree(draw, keys, most):
    """Each sequence but the first in a random order takes a prefix of an earlier one, or nothing."""
    order, cuts = draw.sample(range(len(keys)), len(keys)), [draw.randint(0, most) for _ in range(4)]
    pairs = ((child, draw.choice(order[:place])) for place, child in enumerate(order) if place)
    return {child: (parent, min(draw.choice(cuts), keys[child], keys[parent])) for child, parent in pairs}


@pytest.mark.parametrize("seed", range(10 if ON_GPU else 4))
def test_random_prefix_trees(device, seed):
    draw, most = random.Random(seed), 3000 if ON_GPU else 450
    features = [{}, {"page_size": 1}, {"heads": 14, "page_size": 48}, {"window": (most * 2 // 3, -1)}][seed % 4]
    features |= {"heads": features.get("heads", 8), "kv_heads": 2 if ON_GPU else 1}
    for _ in range(3 if ON_GPU else 1):
        count = draw.choice([5, 40, 300]) if ON_GPU else 8
        queries = [draw.choice([0, 1, 1, 1, 1, 3, 12]) if seed % 3 else 1 for _ in range(count)]
        keys = [most - draw.choice([0, 0, 5, draw.randint(0, most - 40)]) for _ in range(count)]
        inputs = paged_inputs(device, [*zip(queries, keys, strict=True)], True, **features)
        copy_prefixes(inputs, random_tree(draw, keys, most))
        assert_right(inputs)


def test_a_bad_sequence_spoils_no_other_of_its_group(device):
    inputs = paged_inputs(device, [(1, 400)] * 5)
    copy_prefixes(inputs, {1: (0, 384), 2: (0, 128), 3: (0, 128), 4: (2, 384)})
    tensors, expected = inputs.tensors, inputs.run()
    tensors["v"][tensors["block_table"][0, 10]] = NAN  # of the first two
    tensors["block_table"][4, -1] = 2**20
    found = inputs.run()
    assert found[[0, 1, 4]].isnan().all() and torch.equal(found[2:4], expected[2:4])


def test_sequences_with_descales_of_their_own_keep_them(device):
    inputs = paged_inputs(device, [(1, 300)] * 4, fp8_cache=True, dim=128)
    copy_prefixes(inputs, dict.fromkeys((1, 2, 3), (0, 256)))
    inputs.tensors["k_descale"][1] *= 2
    inputs.tensors["v_descale"][2] *= 2
    assert_right(inputs)


def test_a_batch_invariant_call_has_the_same_bits_whatever_is_shared(device):
    inputs = paged_inputs(device, [(1, 300)] * 3)
    alone = inputs.run(num_splits=2)[0]
    copy_prefixes(inputs, dict.fromkeys((1, 2), (0, 256)))
    assert torch.equal(inputs.run(num_splits=2)[0], alone)


@pytest.mark.gpu
def test_one_graph_serves_while_the_groups_change():
    draw, keys = random.Random(0), [4000] * 48
    inputs = paged_inputs("cuda", [(1, 4000)] * 48, heads=8, kv_heads=2, dim=128)
    table, graph = inputs.tensors["block_table"].clone(), torch.cuda.CUDAGraph()
    inputs.run()
    with torch.cuda.graph(graph):
        out = inputs.run()
    for shares in (True, False, True, True):
        inputs.tensors["block_table"].copy_(table)
        copy_prefixes(inputs, random_tree(draw, keys, 4000) if shares else {})
        graph.replay()
        assert Checker(inputs).refusal({"out": out}, skip=("lse",)) is None
