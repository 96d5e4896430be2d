"""Shared prefixes in flashtune.yaml, in the inputs that are measured, in FlashInfer's cascade, and in `trace`."""

import sys
from dataclasses import replace

import pytest
import stand_in_flashinfer
import torch
from support import assert_accurate, entry, problem

from flashtune.bench.peers import flashinfer, present_peers
from flashtune.bench.peers.contract import UnsupportedError
from flashtune.bench.suites import SUITES
from flashtune.core.errors import FlashtuneError
from flashtune.core.problem import step_sizes
from flashtune.core.profile import Profile
from flashtune.hardware.cards import CARDS
from flashtune.measure.inputs import make_inputs, shuffle_sequences
from flashtune.store import codec
from flashtune.trace.readers import sharing_reader
from flashtune.trace.steps import sampled_step, with_typical_step
from flashtune.workloads.file import read_workloads
from flashtune.workloads.writer import workload_text

pytestmark = [pytest.mark.host, pytest.mark.usefixtures("cpu_path")]

SMALL = {"heads": 4, "kv_heads": 2, "dim": 16, "dtype": "float32"}
WORKLOAD = "workloads:\n  - heads: 32\n    head_dim: 128\n    {}\n"


def step(*kinds, page_size=16, **more):
    paged = {"causal": True, "varlen": True, "page_size": page_size, "step": kinds}
    return problem("forward", **step_sizes(kinds) | SMALL | paged | more).as_dispatched()


NESTED = step((12, 1, 150), shared=((6, 32), (3, 64)))


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "w.yaml").write_text(text)
        return list(read_workloads(tmp_path / "w.yaml").problems)

    return read


def test_a_workload_and_a_profile_keep_their_prefixes(read):
    nested, unrelated = read(WORKLOAD.format("step: 64 x 1:8k\n    shared: [64 x 1k + 8 × 4096, none]"))
    assert (nested.shared, unrelated.shared) == (((64, 1024), (8, 4096)), ())
    assert str(nested).endswith("step=64x1:8192 shared=64x1024+8x4096")
    assert read(workload_text("again", [nested, unrelated])) == [nested, unrelated]
    profile = Profile(CARDS["h100"].device, (entry(nested),))
    assert codec.loads(codec.dumps(profile)).entries[0].problem == nested


def test_prefixes_go_to_the_pass_that_has_pages(read):
    keys = "passes: [backward, decode]\n    batch: 8\n    seq_len: 2k\n    page_size: 16\n    shared: 4 x 1k"
    assert [one.shared for one in read(WORKLOAD.format(keys))] == [(), ((4, 1024),)]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("step: 8 x 1:256\n    shared: 8 x 8k", "shared has 8192 keys; a sequence's 256 must include them"),
        ("step: 8 x 1:4k\n    shared: 2 x 1k + 4 x 1k", "get smaller at each level"),
        ("step: 8 x 1:4k\n    shared: 1 x 1k", "groups of 2 or more"),
        ("step: 8 x 1:4k\n    shared: 1024", "expected sequences x keys"),
        ("passes: decode\n    seq_len: 4k\n    shared: 2 x 1k", "need a page_size"),
    ],
)
def test_bad_prefixes_are_named(read, keys, words):
    with pytest.raises(FlashtuneError, match=words):
        read(WORKLOAD.format(keys))


def test_nested_groups_name_the_same_pages_and_no_others():
    table = make_inputs(NESTED, "cpu").tensors["block_table"]
    common = (table[:, None] == table).sum(-1)
    expected = [
        [10 if a == b else 6 if a // 3 == b // 3 else 2 * (a // 6 == b // 6) for b in range(12)] for a in range(12)
    ]
    assert common.tolist() == expected
    assert len(table.unique()) == 2 * 2 + 4 * 4 + 12 * 4


def test_a_sequence_shares_only_whole_pages_before_its_queries():
    table = make_inputs(step((1, 30, 70), (1, 1, 20), (2, 1, 200), shared=((4, 100),)), "cpu").tensors["block_table"]
    assert (table == table[2]).sum(1).tolist() == [2, 1, 13, 6]


@pytest.mark.parametrize(("window", "keys_saved"), [(-1, 10 * 32 + 8 * 64), (100, 8 * 47), (20, 0)])
def test_a_shared_page_counts_once_in_the_bytes(window, keys_saved):
    shared = replace(NESTED, window=(window, -1))
    assert replace(shared, shared=()).bytes_moved - shared.bytes_moved == keys_saved * 2 * 32 * 4
    assert replace(shared, shared=()).flops == shared.flops


def test_shuffled_sequences_keep_their_lengths_and_pages():
    inputs = make_inputs(step((1, 20, 70), (3, 1, 90), (3, 3, 200), shared=((4, 48),)), "cpu")

    def sequences():
        queries = inputs.tensors["cu_seqlens_q"].diff().tolist()
        return [
            *zip(queries, *(inputs.tensors[name].tolist() for name in ("cache_seqlens", "block_table")), strict=True)
        ]

    before = sequences()
    shuffle_sequences(inputs)
    assert sequences() != before and sorted(sequences()) == sorted(before)
    assert_accurate(inputs)


def test_the_suite_reads_each_page_once_at_its_ceiling():
    megabytes = [round(case.problem.bytes_moved / 1e6) for case in SUITES["prefix"]]
    assert megabytes == [202, 152, 1212] and all(case.problem.pass_ == "decode" for case in SUITES["prefix"])


@pytest.mark.parametrize("window", [-1, 130])
def test_trace_finds_the_groups_in_any_order(window):
    posed = step((24, 1, 150), shared=((12, 32), (3, 64)), window=(window, -1))
    inputs = make_inputs(posed, "cpu")
    shuffle_sequences(inputs)
    pages_by_readers = sharing_reader(posed, inputs.tensors)().tolist()
    sample = sampled_step(posed, posed.lengths, pages_by_readers)
    assert with_typical_step(replace(posed, step=(), shared=()), [sample]) == posed
    outer = 2 if window < 0 else 1  # pages of the first prefix that are seen
    assert sample.repeated == pytest.approx(1 - (2 * outer + 8 * 4 + 24 * 3) / (24 * (outer + 7)))


def test_trace_does_not_take_unused_entries_for_shared_pages():
    posed = step((2, 1, 150), (2, 1, 40), window=(40, -1))
    inputs = make_inputs(posed, "cpu")
    inputs.tensors["block_table"][:2, :6] = inputs.tensors["block_table"][2:, 3:] = 0
    sample = sampled_step(posed, posed.lengths, sharing_reader(posed, inputs.tensors)().tolist())
    assert (sample.shared, sample.repeated) == ((), 0)


@pytest.fixture
def peers(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", stand_in_flashinfer)
    monkeypatch.setattr(flashinfer, "_workspace", lambda *_: None)
    return present_peers()


PLAIN = {"flashinfer", "flashinfer-fa3"}
CASCADES = {"flashinfer-cascade", "flashinfer-cascade-fa3"}
FLASHINFER_CASES = {
    "nested": (NESTED, {*PLAIN, *CASCADES, "flashinfer-persistent", "flashinfer-xqa"}),
    "drafts": (step((5, 3, 90), shared=((4, 8), (2, 40)), softcap=2.0), PLAIN | CASCADES),
    "too short to share": (step((1, 30, 40), (3, 1, 90), shared=((4, 48),)), {*PLAIN, "flashinfer-persistent"}),
    "window": (step((2, 20, 70), window=(9, -1), page_size=1), PLAIN),
    "no pages": (problem("decode", queries=1, keys=50, **SMALL), {*PLAIN, "flashinfer-persistent"}),
    "mla": (replace(SUITES["mla"][0].problem, batch=2, keys=100, dtype="float32"), PLAIN),
    "no cache": (problem("forward", **SMALL), set()),
}


@pytest.mark.parametrize("case", FLASHINFER_CASES)
@pytest.mark.parametrize("name", flashinfer.FLASHINFER)
def test_flashinfer_computes_the_case_or_says_what_it_lacks(peers, name, case):
    posed, able = FLASHINFER_CASES[case]
    inputs = make_inputs(posed, "cpu")
    if name in able:
        torch.testing.assert_close(peers[name](inputs)(), inputs.run())
    else:
        with pytest.raises(UnsupportedError):
            peers[name](inputs)


def test_the_cascade_reads_each_prefix_once(peers):
    peers["flashinfer-cascade"](make_inputs(NESTED, "cpu"))()
    assert stand_in_flashinfer.keys_read[-3:] == [12 * 54, 2 * 32, 4 * 64]
